//! The numbers in pages that have no levels.
//!
//! The two usual encodings are read here, since the library's three passes over a dictionary's
//! indices take twice as long as one does. It reads the others.

use std::sync::Arc;

use parquet::{
    basic::{Encoding, Repetition, Type as Physical},
    column::{
        page::{Page, PageMetadata, PageReader},
        reader::{ColumnReader, ColumnReaderImpl, get_column_reader},
    },
    data_type::{DataType, SliceAsBytes},
    errors::ParquetError,
    schema::types::{ColumnDescriptor, Type},
};
use shardfeed_proto::DType;

use super::hybrid::{self, Run, damaged};
use crate::{column::Column, error::Result};

/// Values at a time, so that they are copied from the cache.
const STEP: usize = 1 << 11;

/// Adds a row for each value.
pub fn append(
    pages: Vec<Page>,
    physical: Physical,
    dtype: DType,
    into: &mut Column<'_>,
) -> Result<()> {
    use Encoding::{PLAIN, PLAIN_DICTIONARY, RLE_DICTIONARY};
    let usual = |page: &Page| matches!(page.encoding(), PLAIN | PLAIN_DICTIONARY | RLE_DICTIONARY);
    match (physical, pages.iter().all(usual)) {
        (Physical::INT32 | Physical::FLOAT, true) => read::<4>(&pages, dtype, into),
        (Physical::INT64 | Physical::DOUBLE, true) => read::<8>(&pages, dtype, into),
        _ => by_library(pages, physical, dtype, into),
    }
}

/// The library makes room for as many values as a dictionary claims, before it reads any.
pub fn check_dictionary(page: &Page) -> Result<()> {
    // Only booleans take less than a byte, and there are two of them.
    if page.num_values() as usize > page.buffer().len() + 1 { Err(damaged()) } else { Ok(()) }
}

pub fn check_dictionaries(pages: &mut impl PageReader) -> Result<()> {
    while let Some(next) = pages.peek_next_page()? {
        match next.is_dict {
            true => pages.get_next_page()?.iter().try_for_each(check_dictionary)?,
            false => pages.skip_next_page()?,
        }
    }
    Ok(())
}

fn read<const SIZE: usize>(pages: &[Page], dtype: DType, into: &mut Column<'_>) -> Result<()> {
    let (mut dictionary, mut values) = (&[][..], [[0; SIZE]; STEP]);
    for page in pages {
        let (bytes, count) = (page.buffer(), page.num_values() as usize);
        let plain = || bytes.as_chunks::<SIZE>().0.get(..count).ok_or_else(damaged);
        if page.is_dictionary_page() {
            dictionary = plain()?;
        } else if page.encoding() == Encoding::PLAIN {
            into.elements(dtype, plain()?.as_flattened())?;
        } else if count > 0 {
            let (&width, indices) = bytes.split_first().ok_or_else(damaged)?;
            let look_up = |index: usize| dictionary.get(index).copied();
            hybrid::runs(indices, width.into(), count, |run| match run {
                Run::Repeated { number, count } => {
                    values[..count.min(STEP)].fill(look_up(number as usize).ok_or_else(damaged)?);
                    let mut sizes = (0..count).step_by(STEP).map(|done| STEP.min(count - done));
                    sizes.try_for_each(|size| into.elements(dtype, values[..size].as_flattened()))
                }
                Run::Packed(mut packed) => {
                    while packed.count > 0 {
                        let values = &mut values[..packed.count.min(STEP)];
                        packed.take(values, look_up).ok_or_else(damaged)?;
                        into.elements(dtype, values.as_flattened())?;
                    }
                    Ok(())
                }
            })?;
        }
    }
    Ok(())
}

fn by_library(
    pages: Vec<Page>,
    physical: Physical,
    dtype: DType,
    into: &mut Column<'_>,
) -> Result<()> {
    let plain = Type::primitive_type_builder("item", physical);
    let plain = Arc::new(plain.with_repetition(Repetition::REQUIRED).build()?);
    let plain = Arc::new(ColumnDescriptor::new(plain, 0, 0, "item".into()));
    match get_column_reader(plain, Box::new(Pages(pages.into_iter()))) {
        ColumnReader::Int32ColumnReader(reader) => copy(reader, dtype, into),
        ColumnReader::Int64ColumnReader(reader) => copy(reader, dtype, into),
        ColumnReader::FloatColumnReader(reader) => copy(reader, dtype, into),
        ColumnReader::DoubleColumnReader(reader) => copy(reader, dtype, into),
        _ => Err(damaged()),
    }
}

fn copy<T: DataType>(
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
