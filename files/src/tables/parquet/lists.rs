//! Lists of numbers with no null and no empty list, such as tokens and embeddings.
//!
//! Parquet stores two levels beside each value, in long runs. The general reader expands both to an
//! entry for each value and walks those, which takes several times as long as the values do. Here the
//! runs give the lists' ends, and the library reads the values as a plain column.

use std::sync::Arc;

use arrow_schema::DataType;
use bytes::Bytes;
use parquet::{
    basic::{Encoding, Repetition},
    column::{
        page::{Page, PageMetadata, PageReader},
        reader::{ColumnReader, ColumnReaderImpl, get_column_reader},
    },
    data_type::{self, SliceAsBytes},
    errors::ParquetError,
    file::{metadata::ColumnChunkMetaData, serialized_reader::SerializedPageReader},
    schema::types::{ColumnDescriptor, Type},
};
use shardfeed_proto::DType;

use crate::{
    column::Column,
    error::{Error, Result, bad},
    limits,
    tables::types,
};

/// Values at a time, so that they are copied from the cache.
const STEP: usize = 1 << 15;

fn damaged() -> Error {
    bad!("it is damaged: a page does not agree with its header or the footer")
}

/// The type in which the library gives a list's items, if they are plain numbers.
fn item_type(arrow: &DataType) -> Option<DType> {
    use DataType::*;
    let (List(item) | LargeList(item) | FixedSizeList(item, _)) = arrow else { return None };
    match item.data_type() {
        Int8 | Int16 | UInt8 | UInt16 => types::stored(&Int32),
        own @ (Int32 | Int64 | UInt32 | UInt64 | Float32 | Float64) => types::stored(own),
        _ => None,
    }
}

/// Adds a column chunk's rows. Returns false, and adds nothing, if it is not of this kind.
pub fn append(
    stored: &Bytes,
    chunk: &ColumnChunkMetaData,
    arrow: &DataType,
    rows: u64,
    into: &mut Column<'_>,
) -> Result<bool> {
    let descriptor = chunk.column_descr();
    let Some(dtype) = item_type(arrow).filter(|_| descriptor.max_rep_level() == 1) else {
        return Ok(false);
    };
    let defined = descriptor.max_def_level() as u8;
    let mut levels =
        Levels { defined, rows, most: chunk.num_values() as u64, values: 0, starts: Vec::new() };
    // The footer's count has been held against the limit, and so the pages are held against it.
    let (mut pages, mut room) = (Vec::new(), 16 * levels.most + limits::PIECE);
    for page in SerializedPageReader::new(Arc::new(stored.clone()), chunk, rows as usize, None)? {
        let Some(page) = levels.take_from(page?)? else { return Ok(false) };
        room = room.checked_sub(page.buffer().len() as u64).ok_or_else(damaged)?;
        pages.push(page);
    }
    if levels.starts.len() as u64 != rows || levels.starts.first() != Some(&0) {
        return Err(damaged());
    }

    let plain = Type::primitive_type_builder("item", descriptor.physical_type());
    let plain = Arc::new(plain.with_repetition(Repetition::REQUIRED).build()?);
    let plain = Arc::new(ColumnDescriptor::new(plain, 0, 0, "item".into()));
    let items = into.items()?;
    let before = items.rows();
    match get_column_reader(plain, Box::new(Pages(pages.into_iter()))) {
        ColumnReader::Int32ColumnReader(reader) => copy(reader, dtype, items),
        ColumnReader::Int64ColumnReader(reader) => copy(reader, dtype, items),
        ColumnReader::FloatColumnReader(reader) => copy(reader, dtype, items),
        ColumnReader::DoubleColumnReader(reader) => copy(reader, dtype, items),
        _ => Err(damaged()),
    }?;
    if items.rows() - before != levels.values {
        return Err(damaged());
    }
    let mut ends = levels.starts[1..].iter().chain([&levels.values]);
    ends.try_for_each(|end| into.end_list(before + end)).map(|()| true)
}

fn copy<T: data_type::DataType>(
    mut reader: ColumnReaderImpl<T>,
    dtype: DType,
    into: &mut Column<'_>,
) -> Result<()> {
    let mut values = Vec::with_capacity(STEP);
    while reader.read_records(STEP, None, None, &mut values)?.0 > 0 {
        into.elements(dtype, T::T::slice_as_bytes(&values))?;
        values.clear();
    }
    Ok(())
}

struct Levels {
    /// The definition level of a value that is there.
    defined: u8,
    /// The rows and values that the footer states.
    rows: u64,
    most: u64,
    values: u64,
    /// The first value of each row.
    starts: Vec<u64>,
}

impl Levels {
    /// The page without its levels. `None` if it has a null or an empty list, or an old encoding.
    fn take_from(&mut self, page: Page) -> Result<Option<Page>> {
        let (mut buf, num_values, encoding) =
            (page.buffer().clone(), page.num_values(), page.encoding());
        let mut cut = |size: Option<u32>| {
            let size = size.or_else(|| bytes::Buf::try_get_u32_le(&mut buf).ok());
            size.map(|size| size as usize)
                .filter(|&size| size <= buf.len())
                .map(|size| buf.split_to(size))
                .ok_or_else(damaged)
        };
        let (repetition, definition) = match page {
            Page::DictionaryPage { .. } => return Ok(Some(page)),
            Page::DataPage {
                rep_level_encoding: Encoding::RLE,
                def_level_encoding: Encoding::RLE,
                ..
            } => (cut(None)?, cut(None)?),
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
                (cut(Some(rep_levels_byte_len))?, cut(Some(def_levels_byte_len))?)
            }
            Page::DataPage { .. } => return Ok(None),
        };
        if self.values + u64::from(num_values) > self.most {
            return Err(damaged());
        }
        let (mut whole, width) = (true, u8::BITS - self.defined.leading_zeros());
        runs(&definition, width, num_values.into(), |level, _| whole &= level == self.defined)?;
        runs(&repetition, 1, num_values.into(), |level, count| {
            // One more than the footer states is enough to find it out.
            let room = (self.rows + 1).saturating_sub(self.starts.len() as u64);
            self.starts
                .extend(self.values..self.values + if level == 0 { count.min(room) } else { 0 });
            self.values += count;
        })?;
        let (rep_level_encoding, def_level_encoding) = (Encoding::RLE, Encoding::RLE);
        let statistics = None;
        Ok(whole.then_some(Page::DataPage {
            buf,
            num_values,
            encoding,
            rep_level_encoding,
            def_level_encoding,
            statistics,
        }))
    }
}

/// Calls `each` with a level and how often it comes, for `left` levels of up to 8 bits. A header's lowest
/// bit tells a repeated level from groups of eight that are packed, the lowest bits first.
fn runs(mut bytes: &[u8], width: u32, mut left: u64, mut each: impl FnMut(u8, u64)) -> Result<()> {
    while left > 0 {
        let length =
            1 + bytes.iter().take(5).position(|byte| byte & 0x80 == 0).ok_or_else(damaged)?;
        let header = bytes.split_off(..length).into_iter().flatten().rev();
        let header = header.fold(0, |high, byte| high << 7 | u64::from(byte & 0x7f));
        if header & 1 == 0 {
            let count = left.min(header >> 1);
            each(*bytes.split_off_first().ok_or_else(damaged)?, count);
            left -= count;
            continue;
        }
        let count = left.min(8 * (header >> 1));
        let packed = bytes
            .split_off(..(count * u64::from(width)).div_ceil(8) as usize)
            .ok_or_else(damaged)?;
        for first in (0..count as usize).map(|index| index * width as usize) {
            let bits =
                (first..first + width as usize).rev().map(|bit| packed[bit / 8] >> (bit % 8) & 1);
            each(bits.fold(0, |high, bit| high << 1 | bit), 1);
        }
        left -= count;
    }
    Ok(())
}

struct Pages(std::vec::IntoIter<Page>);

impl Iterator for Pages {
    type Item = Result<Page, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(Ok)
    }
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>, ParquetError> {
        Ok(self.0.next())
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>, ParquetError> {
        Ok(self.0.as_slice().first().map(|page| PageMetadata {
            num_rows: None,
            num_levels: Some(page.num_values() as usize),
            is_dict: page.is_dictionary_page(),
        }))
    }

    fn skip_next_page(&mut self) -> Result<(), ParquetError> {
        self.get_next_page().map(drop)
    }
}
