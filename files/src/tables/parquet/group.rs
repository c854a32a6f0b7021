//! One row group, as the library reads it.

use std::sync::Arc;

use bytes::Bytes;
use parquet::{
    arrow::{
        ProjectionMask,
        arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder},
    },
    file::{
        metadata::{
            ColumnChunkMetaData, FileMetaData, ParquetMetaData, ParquetMetaDataReader,
            RowGroupMetaData,
        },
        reader::ChunkReader,
        serialized_reader::SerializedPageReader,
    },
};

use super::{CODECS, Chunk, odd_types, paged::Paged, tensors, values, wanted_leaves};
use crate::{
    error::{Result, bad},
    outline::Input,
    tables::Sink,
};

/// The wanted chunks of a row group, as a file of their own.
pub struct Group<R> {
    pub stored: R,
    pub metadata: ArrowReaderMetadata,
    pub leaves: Vec<usize>,
}

impl Group<Bytes> {
    pub fn read(input: &Input<'_>, footer: &[u8], chunks: &[Chunk], rows: u64) -> Result<Self> {
        let mut stored = vec![0; chunks.iter().map(|chunk| chunk.size as usize).sum()];
        let mut rest = &mut stored[..];
        let mut room = |size| rest.split_off_mut(..size as usize).expect("it is their sum");
        input
            .object
            .fill(&mut chunks.iter().map(|c| (c.start, room(c.size))).collect::<Vec<_>>())?;
        Self::new(input, footer, chunks, rows, stored.into())
    }
}

impl Group<Paged> {
    /// Gives `sink` batches of so many rows, and never holds much more of the file than a page of each
    /// column.
    pub fn stream(
        input: &Input<'_>,
        (footer, chunks): (&[u8], &[Chunk]),
        (rows, batch_rows): (u64, u64),
        sink: Sink<'_>,
    ) -> Result<()> {
        let paged = Paged::new(input.object.opener()?, chunks);
        let group = Self::new(input, footer, chunks, rows, paged.clone())?;
        let checked = group.leaves.iter().try_for_each(|&leaf| group.check_timestamps(leaf));
        let result = checked.and_then(|()| group.batches(batch_rows, sink));
        paged.failure().map_or(result, Err)
    }
}

impl<R: ChunkReader + Clone + 'static> Group<R> {
    fn new(
        input: &Input<'_>,
        footer: &[u8],
        chunks: &[Chunk],
        rows: u64,
        stored: R,
    ) -> Result<Self> {
        let bare = ParquetMetaDataReader::decode_metadata(footer)?;
        let (file, schema) = (bare.file_metadata(), bare.file_metadata().schema_descr_ptr());
        let wanted = wanted_leaves(input, &schema);
        let (mut placed, mut offset) = (wanted.iter().zip(chunks).peekable(), 0);
        let columns = schema.columns().iter().enumerate().map(|(leaf, descriptor)| {
            let column = ColumnChunkMetaData::builder(descriptor.clone());
            let Some((_, chunk)) = placed.next_if(|(own, _)| **own == leaf) else {
                return column.build();
            };
            offset += chunk.size as i64;
            column
                .set_data_page_offset(offset - chunk.size as i64)
                .set_total_compressed_size(chunk.size as i64)
                .set_num_values(chunk.values)
                .set_compression_codec(CODECS[chunk.codec as usize])
                .build()
        });
        let group = RowGroupMetaData::builder(schema.clone())
            .set_num_rows(rows as i64)
            .set_column_metadata(columns.collect::<Result<_, _>>()?)
            .build()?;
        let hint = file.key_value_metadata().cloned();
        let file = FileMetaData::new(file.version(), rows as i64, None, hint, schema.clone(), None);
        let metadata = Arc::new(ParquetMetaData::new(file, vec![group]));
        let metadata = ArrowReaderMetadata::try_new(metadata, Default::default())?;
        Ok(Self { stored, metadata, leaves: wanted })
    }

    pub fn check_timestamps(&self, leaf: usize) -> Result<()> {
        let Self { stored, metadata, .. } = self;
        let field = metadata.schema().field(metadata.parquet_schema().get_column_root_idx(leaf));
        if tensors::shape(field).is_some() {
            return Ok(());
        }
        let group = metadata.metadata().row_group(0);
        odd_types::check_timestamps(stored, group.column(leaf), field.data_type(), self.rows())
            .map_err(|error| error.at(format_args!("field {:?}", field.name())))
    }

    fn rows(&self) -> u64 {
        self.metadata.metadata().row_group(0).num_rows() as u64
    }

    fn check_dictionaries(&self, leaf: usize) -> Result<()> {
        let group = self.metadata.metadata().row_group(0);
        let (stored, rows) = (Arc::new(self.stored.clone()), group.num_rows() as usize);
        values::check_dictionaries(&mut SerializedPageReader::new(
            stored,
            group.column(leaf),
            rows,
            None,
        )?)
    }

    pub fn batches(self, batch_rows: u64, sink: Sink<'_>) -> Result<()> {
        if self.leaves.is_empty() {
            return Ok(());
        }
        self.leaves.iter().try_for_each(|&leaf| self.check_dictionaries(leaf))?;
        let stated = self.rows();
        let projection = ProjectionMask::leaves(self.metadata.parquet_schema(), self.leaves);
        let batches =
            ParquetRecordBatchReaderBuilder::new_with_metadata(self.stored, self.metadata)
                .with_projection(projection)
                .with_batch_size(batch_rows as usize)
                .build()?;
        let mut rows = 0;
        for batch in batches {
            let batch = batch?;
            rows += batch.num_rows() as u64;
            sink(&batch)?;
        }
        match rows == stated {
            true => Ok(()),
            false => Err(bad!("it is damaged: a row group has {rows} rows in place of {stated}")),
        }
    }
}
