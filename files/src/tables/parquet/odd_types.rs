//! Types that are older or newer than those that the library reads well.

use std::sync::Arc;

use arrow_schema::{DataType, TimeUnit};
use parquet::{
    basic::{LogicalType, Type as Physical},
    column::{page::PageReader, reader::ColumnReaderImpl},
    data_type::{Int96, Int96Type},
    file::{
        metadata::ColumnChunkMetaData, reader::ChunkReader, serialized_reader::SerializedPageReader,
    },
    schema::types::{Type, TypePtr},
};

use super::values;
use crate::{
    error::{Result, bad},
    tables::types,
};

/// The Julian day of 1 January 1970.
const EPOCH: i128 = 2_440_588;
const NANOSECONDS_A_DAY: i128 = 86_400_000_000_000;

/// A column of an unknown logical type is read as it is stored, as the format asks.
pub fn without_unknown_types(of: &TypePtr) -> Result<TypePtr> {
    let info = of.get_basic_info();
    let is_unknown = matches!(info.logical_type_ref(), Some(LogicalType::_Unknown { .. }));
    Ok(Arc::new(match &**of {
        Type::PrimitiveType { .. } if !is_unknown => return Ok(of.clone()),
        &Type::PrimitiveType { physical_type, type_length, .. } => {
            let plain = Type::primitive_type_builder(info.name(), physical_type);
            plain.with_repetition(info.repetition()).with_length(type_length).build()?
        }
        Type::GroupType { fields, .. } => {
            let fields = fields.iter().map(without_unknown_types).collect::<Result<_>>()?;
            match is_unknown && info.has_repetition() {
                true => Type::group_type_builder(info.name())
                    .with_repetition(info.repetition())
                    .with_fields(fields)
                    .build()?,
                false => Type::GroupType { basic_info: info.clone(), fields },
            }
        }
    }))
}

/// The library gives Spark's INT96 as nanoseconds, and lets those wrap around.
pub fn check_timestamps(
    stored: &(impl ChunkReader + Clone + 'static),
    chunk: &ColumnChunkMetaData,
    arrow: &DataType,
    rows: u64,
) -> Result<()> {
    if chunk.column_type() != Physical::INT96 || !has_nanoseconds(arrow) {
        return Ok(());
    }
    let pages = || SerializedPageReader::new(Arc::new(stored.clone()), chunk, rows as usize, None);
    values::check_dictionaries(&mut pages()?)?;
    let pages: Box<dyn PageReader> = Box::new(pages()?);
    let mut reader = ColumnReaderImpl::<Int96Type>::new(chunk.column_descr_ptr(), pages);
    loop {
        let (mut defined, mut repeated, mut times) = (Vec::new(), Vec::new(), Vec::new());
        if reader.read_records(1 << 12, Some(&mut defined), Some(&mut repeated), &mut times)?.0 == 0
        {
            return Ok(());
        }
        if !times.iter().all(fits_nanoseconds) {
            return Err(bad!(
                "a timestamp of INT96 lies outside of the years 1677 to 2262, which nanoseconds span; \
                 write microseconds, or leave it out with columns"
            ));
        }
    }
}

/// A file that has Arrow's schema may ask for a coarser unit.
fn has_nanoseconds(arrow: &DataType) -> bool {
    matches!(arrow, DataType::Timestamp(TimeUnit::Nanosecond, _))
        || types::parts(arrow).into_iter().any(has_nanoseconds)
}

fn fits_nanoseconds(time: &Int96) -> bool {
    let &[low, high, day] = time.data() else { return false };
    let within_day = (i64::from(high) << 32) | i64::from(low);
    i64::try_from((i128::from(day as i32) - EPOCH) * NANOSECONDS_A_DAY + i128::from(within_day))
        .is_ok()
}
