//! Lists of numbers with no null and no empty list, such as tokens and embeddings.
//!
//! Parquet stores two levels beside each value, in long runs. The general reader expands both to an
//! entry for each value and walks those, which takes several times as long as the values do. Here the
//! runs give the lists' ends, and the values are read as a plain column.

use std::sync::Arc;

use arrow_schema::DataType;
use bytes::Bytes;
use parquet::{
    basic::Encoding,
    column::page::Page,
    file::{metadata::ColumnChunkMetaData, serialized_reader::SerializedPageReader},
};
use shardfeed_proto::DType;

use super::{
    hybrid::{self, Run, damaged},
    values,
};
use crate::{column::Column, error::Result, limits, tables::types};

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

    let items = into.items()?;
    let before = items.rows();
    items.expect_numbers(levels.values);
    values::append(pages, descriptor.physical_type(), dtype, items)?;
    if items.rows() - before != levels.values {
        return Err(damaged());
    }
    let mut ends = levels.starts[1..].iter().chain([&levels.values]);
    ends.try_for_each(|end| into.end_list(before + end)).map(|()| true)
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
            Page::DictionaryPage { .. } => {
                return values::check_dictionary(&page).map(|()| Some(page));
            }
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
        let mut whole = true;
        levels(&definition, self.defined, num_values, |level, _| whole &= level == self.defined)?;
        levels(&repetition, 1, num_values, |level, count| {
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

/// Calls `each` with a level and how often it comes.
fn levels(bytes: &[u8], most: u8, count: u32, mut each: impl FnMut(u8, u64)) -> Result<()> {
    let width = (u8::BITS - most.leading_zeros()) as usize;
    hybrid::runs(bytes, width, count as usize, |run| {
        match run {
            Run::Repeated { number, count } => each(number as u8, count as u64),
            Run::Packed(mut packed) => {
                while packed.count > 0 {
                    let levels = &mut [0; 8][..packed.count.min(8)];
                    packed.take(levels, |level| Some(level as u8));
                    levels.iter().for_each(|&level| each(level, 1));
                }
            }
        }
        Ok(())
    })
}
