//! Parquet files. A block is a row group, or a stretch of a large one, recoded as Arrow.
//!
//! A footer grows with the number of row groups, so it is not read again for each. Indexing keeps
//! the schema and the places of the wanted column chunks, and decoding makes a footer of those.

mod group;
mod hybrid;
mod lists;
mod odd_types;
mod paged;
mod values;

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::{reader::StreamReader, writer::StreamWriter};
use arrow_schema::{DataType, Field, FieldRef};
use parquet::{
    arrow::{ARROW_SCHEMA_META_KEY, encode_arrow_schema, parquet_to_arrow_schema},
    basic::{CompressionCodec, Type as Physical},
    errors::ParquetError,
    file::metadata::{
        ColumnChunkMetaData, FileMetaData, FooterTail, KeyValue, ParquetMetaData,
        ParquetMetaDataReader, ParquetMetaDataWriter,
    },
    schema::types::SchemaDescriptor,
};
use serde::{Deserialize, Serialize};

use self::group::Group;
use super::{Sink, tensors, types::Leaf};
use crate::{
    column::{Column, unexpected},
    error::{Error, Result, bad},
    limits::{self, Allowance},
    outline::{Access, Contents, Cut, FormatReader, Input, Outline, Pieces},
    schema,
};

const TAIL: u64 = 8;
/// Rows are decoded about this many bytes at a time, so that they are copied from the cache.
const STEP: u64 = 256 << 10;

const CODECS: [CompressionCodec; 7] = {
    use CompressionCodec::*;
    [UNCOMPRESSED, SNAPPY, GZIP, BROTLI, LZ4, ZSTD, LZ4_RAW]
};

pub struct Parquet;

impl FormatReader for Parquet {
    const EXTENSIONS: &[&str] = &["parquet", "pq"];
    const ACCESS: Access = Access::InPlace;
    type Contents = Chunks;

    fn outline(input: &Input<'_>) -> Result<Outline<Chunks>> {
        outline(input)
    }
}

/// A footer with only the schema, and the wanted chunks.
#[derive(Deserialize, Serialize)]
pub struct Chunks {
    footer: Arc<[u8]>,
    chunks: Vec<Chunk>,
}

impl Contents for Chunks {
    fn decode(&self, input: &Input<'_>, cut: &Cut, into: &mut Column<'_>) -> Result<()> {
        decode(input, &self.footer, chunks_of(&self.chunks, cut), cut, into)
    }

    fn recode(&self, input: &Input<'_>, run: &[&Cut], each: Pieces<'_>) -> Result<()> {
        let mut is_enough = false;
        let sink = &mut |batch: &RecordBatch| {
            let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
            writer.write(&super::compact::compact(batch)?)?;
            is_enough = !each(writer.into_inner()?)?;
            if is_enough { Err(bad!("no more is wanted")) } else { Ok(()) }
        };
        let (chunks, rows) = (chunks_of(&self.chunks, run[0]), run.iter().map(|it| it.rows).sum());
        let result = Group::stream(input, (&self.footer, chunks), (rows, run[0].rows), sink);
        if is_enough { Ok(()) } else { result }
    }

    fn decode_piece(
        &self,
        _: &Input<'_>,
        cut: &Cut,
        piece: Vec<u8>,
        into: &mut Column<'_>,
    ) -> Result<()> {
        StreamReader::try_new(&piece[..], None)?.try_for_each(|it| super::append(&it?, into))?;
        into.end_struct(cut.rows)
    }

    fn common(&mut self) -> Option<&mut Arc<[u8]>> {
        Some(&mut self.footer)
    }
}

/// One column of one row group. A cut's range counts these.
#[derive(Deserialize, Serialize)]
pub struct Chunk {
    start: u64,
    size: u64,
    values: i64,
    codec: u8,
}

fn chunks_of<'a>(all: &'a [Chunk], cut: &Cut) -> &'a [Chunk] {
    &all[cut.range.start as usize..cut.range.end as usize]
}

/// How many rows are decoded at a time.
fn step(cut: &Cut) -> u64 {
    (STEP.saturating_mul(cut.rows) / cut.weight).clamp(1, 8192)
}

/// A row group of more than two blocks becomes a run, in which all but the last have as many rows.
fn split(group: &Cut, block_bytes: u64) -> impl Iterator<Item = Cut> {
    let is_large = group.weight / 2 > block_bytes && !group.range.is_empty();
    let each = group.rows.div_ceil(if is_large { group.weight.div_ceil(block_bytes) } else { 1 });
    let weight =
        |rows: u64| (u128::from(group.weight) * u128::from(rows) / u128::from(group.rows)) as u64;
    (0..group.rows).step_by(each as usize).zip(0..).map(move |(first, piece)| {
        let end = group.rows.min(first + each);
        let cut = Cut::new(end - first, weight(end) - weight(first), group.range.clone());
        Cut { piece: Some(piece), ..cut }
    })
}

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        bad!("it is damaged: {error}")
    }
}

fn wanted_leaves(input: &Input<'_>, schema: &SchemaDescriptor) -> Vec<usize> {
    let wanted = |&leaf: &usize| input.options.wants(schema.get_column_root(leaf).name());
    (0..schema.num_columns()).filter(wanted).collect()
}

fn footer(input: &Input<'_>) -> Result<ParquetMetaData> {
    let tail = input.object.tail(TAIL)?.try_into().ok().and_then(|t| FooterTail::try_new(&t).ok());
    let tail =
        tail.ok_or_else(|| bad!("it is truncated, or not a Parquet file: it has no footer"))?;
    if tail.is_encrypted_footer() {
        return Err(bad!("it is encrypted"));
    }
    let length = tail.metadata_length() as u64;
    limits::check_piece("its footer", length)?;
    let bytes = input.object.read(input.object.size.saturating_sub(TAIL + length), length)?;
    Ok(ParquetMetaDataReader::decode_metadata(&bytes)?)
}

/// Dictionaries and runs make the stored size far less than the decoded one.
fn weight(column: &ColumnChunkMetaData) -> u64 {
    let (width, text) = match column.column_type() {
        Physical::BOOLEAN => (1, None),
        Physical::INT32 | Physical::FLOAT => (4, None),
        Physical::INT64 | Physical::DOUBLE | Physical::INT96 => (8, None),
        Physical::FIXED_LEN_BYTE_ARRAY => (column.column_descr().type_length().max(1) as u64, None),
        Physical::BYTE_ARRAY => (8, column.unencoded_byte_array_data_bytes()),
    };
    let decoded = (column.num_values() as u64).saturating_mul(width);
    decoded.saturating_add(text.unwrap_or(0) as u64).max(column.uncompressed_size() as u64)
}

fn outline(input: &Input<'_>) -> Result<Outline<Chunks>> {
    let metadata = footer(input)?;
    let (file, schema) = (metadata.file_metadata(), metadata.file_metadata().schema_descr());
    let deepest = schema.columns().iter().map(|leaf| leaf.path().parts().len()).max();
    limits::check_depth(deepest.unwrap_or(0) / 2)?;
    let wanted = wanted_leaves(input, schema);
    let (mut leaves, mut chunks, mut cuts) = (vec![Leaf::default(); wanted.len()], vec![], vec![]);
    for group in metadata.row_groups().iter().filter(|group| group.num_rows() > 0) {
        let (rows, first) = (group.num_rows() as u64, chunks.len());
        let (mut stored, mut decoded) = (0, 0_u64);
        for (leaf, column) in leaves.iter_mut().zip(wanted.iter().map(|&leaf| group.column(leaf))) {
            let nulls = column.statistics().and_then(|statistics| statistics.null_count_opt());
            leaf.note_block(rows, column.num_values() as u64, nulls.is_some_and(|count| count > 0));
            let codec = CODECS.iter().position(|&codec| codec == column.compression_codec());
            let codec =
                codec.ok_or_else(|| bad!("it is compressed with LZO, which cannot be read"))?;
            // Some writers give 0 for a dictionary that is not there.
            let dictionary = column.dictionary_page_offset().filter(|&offset| offset > 0);
            let start = dictionary.unwrap_or(column.data_page_offset()) as u64;
            let size = column.compressed_size() as u64;
            input.object.range(start, size)?;
            chunks.push(Chunk { start, size, values: column.num_values(), codec: codec as u8 });
            (stored, decoded) = (stored + size, decoded.saturating_add(weight(column)));
        }
        let weight = decoded.max(rows).max(stored);
        let allowance = Allowance::of_run(stored, input.options);
        allowance.check(weight).map_err(|_| allowance.exceeded_by_run())?;
        cuts.push(Cut::new(rows, weight, first as u64..chunks.len() as u64));
    }

    // Without what differs from file to file, such as pandas's notes.
    let known = Arc::new(SchemaDescriptor::new(odd_types::without_unknown_types(
        &schema.root_schema_ptr(),
    )?));
    let mut arrow = parquet_to_arrow_schema(&known, file.key_value_metadata())?;
    arrow.metadata.clear();
    // The library panics on a dictionary of booleans, which is what pandas makes of such a category.
    let plain = |field: &FieldRef| match field.data_type() {
        DataType::Dictionary(_, values) if **values == DataType::Boolean => {
            Field::clone(field).with_data_type(DataType::Boolean).into()
        }
        _ => field.clone(),
    };
    arrow.fields = arrow.fields.iter().map(plain).collect();
    let hint = vec![KeyValue::new(ARROW_SCHEMA_META_KEY.into(), encode_arrow_schema(&arrow))];
    let bare = FileMetaData::new(file.version(), 0, None, Some(hint), known, None);
    let mut footer = Vec::new();
    ParquetMetaDataWriter::new(&mut footer, &ParquetMetaData::new(bare, Vec::new())).finish()?;
    footer.truncate(footer.len() - TAIL as usize);

    let pieces = cuts.iter().flat_map(|group| split(group, input.options.recoded_block_bytes()));
    let pieces: Vec<_> = pieces.take(limits::BLOCKS as usize + 1).collect();
    if pieces.len() as u64 > limits::BLOCKS {
        return Err(bad!(
            "it has more blocks than the limit of {}; raise block_bytes",
            limits::BLOCKS
        ));
    }
    let allowance = Allowance::of_any_block(input.options.shuffle_window);
    pieces.iter().try_for_each(|piece| allowance.check(piece.weight))?;

    let probe = |cut: &Cut, sink: Sink<'_>| match chunks_of(&chunks, cut) {
        chunks if cut.weight > limits::PIECE => {
            Group::stream(input, (&footer, chunks), (cut.rows, step(cut)), sink)
        }
        chunks => Group::read(input, &footer, chunks, cut.rows)?.batches(step(cut), sink),
    };
    let (schema, unwanted) = super::row_type(input, &arrow, leaves, &cuts, probe)?;
    Ok(Outline {
        warnings: super::warnings(input, &arrow),
        schema,
        unwanted,
        cuts: pieces,
        contents: Chunks { footer: footer.into(), chunks },
    })
}

fn decode(
    input: &Input<'_>,
    footer: &[u8],
    chunks: &[Chunk],
    cut: &Cut,
    into: &mut Column<'_>,
) -> Result<()> {
    let mut group = Group::read(input, footer, chunks, cut.rows)?;
    let (metadata, mut others) = (group.metadata.clone(), Vec::new());
    for &leaf in &group.leaves {
        let field = metadata.schema().field(metadata.parquet_schema().get_column_root_idx(leaf));
        let index = schema::position(into.of.fields(), field.name(), 0).ok_or_else(unexpected)?;
        let (chunk, column) =
            (metadata.metadata().row_group(0).column(leaf), &mut into.parts[index]);
        group.check_timestamps(leaf)?;
        let done = match tensors::shape(field) {
            Some(_) => Ok(false),
            None => lists::append(&group.stored, chunk, field.data_type(), cut.rows, column),
        };
        if !done.map_err(|error| error.at(format_args!("field {:?}", field.name())))? {
            others.push(leaf);
        }
    }
    group.leaves = others;
    group.batches(step(cut), &mut |batch| super::append(batch, into))?;
    into.end_struct(cut.rows)
}
