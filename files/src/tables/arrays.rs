//! Copies Arrow arrays into a block's columns.

use std::{ops::Range, sync::Arc};

use arrow_array::{Array, ArrayRef, cast::AsArray, downcast_primitive_array, types::*};
use arrow_schema::DataType;
use shardfeed_proto::DType;

use super::types;
use crate::{
    column::{Column, unexpected},
    error::{Error, Result, bad},
    number,
    schema::{self, Kind, Meaning, Number},
};

type Starts<'a> = Box<dyn Fn(usize) -> usize + 'a>;

/// The items of any kind of list, and where each row's start.
pub fn as_lists(array: &ArrayRef) -> Option<(ArrayRef, Starts<'_>)> {
    Some(match array.data_type() {
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            (lists.values().clone(), Box::new(|row| lists.value_offsets()[row] as usize))
        }
        DataType::LargeList(_) => {
            let lists = array.as_list::<i64>();
            (lists.values().clone(), Box::new(|row| lists.value_offsets()[row] as usize))
        }
        DataType::FixedSizeList(_, length) => {
            (array.as_fixed_size_list().values().clone(), Box::new(|row| row * *length as usize))
        }
        DataType::Map(..) => {
            let maps = array.as_map();
            (Arc::new(maps.entries().clone()), Box::new(|row| maps.value_offsets()[row] as usize))
        }
        _ => return None,
    })
}

/// Adds to those of a struct's fields that a file has. The caller ends the rows.
pub fn append_fields<'a>(
    fields: impl Iterator<Item = (&'a String, &'a ArrayRef)>,
    rows: Range<usize>,
    into: &mut Column<'_>,
) -> Result<()> {
    for (guess, (name, array)) in fields.enumerate() {
        let index = schema::position(into.of.fields(), name, guess).ok_or_else(unexpected)?;
        let at = |error: Error| error.at(format_args!("field {name:?}"));
        append(array, rows.clone(), &mut into.parts[index]).map_err(at)?;
    }
    Ok(())
}

/// What lies under a null is never looked at, since it may be anything.
fn append(array: &ArrayRef, rows: Range<usize>, into: &mut Column<'_>) -> Result<()> {
    if array.data_type().is_null() {
        return into.nulls(rows.len() as u64);
    }
    let Some(nulls) = array.nulls().filter(|nulls| nulls.null_count() > 0) else {
        return append_valid(array, rows, into);
    };
    let mut done = 0;
    for (start, end) in nulls.inner().slice(rows.start, rows.len()).set_slices() {
        into.nulls((start - done) as u64)?;
        append_valid(array, rows.start + start..rows.start + end, into)?;
        done = end;
    }
    into.nulls((rows.len() - done) as u64)
}

fn append_valid(array: &ArrayRef, mut rows: Range<usize>, into: &mut Column<'_>) -> Result<()> {
    use DataType::*;
    macro_rules! each {
        ($array:expr, |$value:ident| $add:expr) => {{
            let array = $array;
            rows.try_for_each(|row| {
                let $value = array.value(row);
                $add
            })
        }};
    }
    macro_rules! decimals {
        ($type:ty) => {
            rows.try_for_each(|row| {
                decimal(&array.as_primitive::<$type>().value_as_string(row), into)
            })
        };
    }
    match array.data_type() {
        _ if rows.is_empty() => Ok(()),
        Boolean => each!(array.as_boolean(), |value| into.boolean(value)),
        Utf8 => each!(array.as_string::<i32>(), |text| into.bytes(text.as_bytes())),
        LargeUtf8 => each!(array.as_string::<i64>(), |text| into.bytes(text.as_bytes())),
        Utf8View => each!(array.as_string_view(), |text| into.bytes(text.as_bytes())),
        Binary => each!(array.as_binary::<i32>(), |bytes| into.bytes(bytes)),
        LargeBinary => each!(array.as_binary::<i64>(), |bytes| into.bytes(bytes)),
        BinaryView => each!(array.as_binary_view(), |bytes| into.bytes(bytes)),
        FixedSizeBinary(_) => each!(array.as_fixed_size_binary(), |bytes| into.bytes(bytes)),
        Decimal32(..) => decimals!(Decimal32Type),
        Decimal64(..) => decimals!(Decimal64Type),
        Decimal128(..) => decimals!(Decimal128Type),
        Decimal256(..) => decimals!(Decimal256Type),
        Dictionary(..) => {
            let part = array.slice(rows.start, rows.len());
            let (part, values) = (part.as_any_dictionary(), array.as_any_dictionary().values());
            part.normalized_keys()
                .into_iter()
                .try_for_each(|key| append(values, key..key + 1, into))
        }
        Struct(fields) => {
            let names = fields.iter().map(|field| field.name());
            append_fields(names.zip(array.as_struct().columns()), rows.clone(), into)?;
            into.end_struct(rows.len() as u64)
        }
        _ => match as_lists(array) {
            Some((items, start_of)) => {
                let (before, first) = (into.items()?.rows(), start_of(rows.start));
                append(&items, first..start_of(rows.end), into.items()?)?;
                rows.try_for_each(|row| into.end_list(before + (start_of(row + 1) - first) as u64))
            }
            None => numbers(array, rows, into),
        },
    }
}

fn decimal(text: &str, into: &mut Column<'_>) -> Result<()> {
    match (&into.of.kind, text.parse()) {
        (Kind::Number(own), _) if number::is_float(own.dtype) => {
            into.real(text.parse().map_err(|_| unexpected())?)
        }
        (_, Ok(integer)) => into.integer(integer),
        (_, Err(_)) => Err(bad!("the decimal {text} does not fit in int64")),
    }
}

fn numbers(array: &ArrayRef, rows: Range<usize>, into: &mut Column<'_>) -> Result<()> {
    use DataType::{Date64, Duration, Time32, Time64, Timestamp};
    let (arrow, array) = (array.data_type(), array.as_ref());
    let dtype = types::stored(arrow).ok_or_else(unexpected)?;
    let all: &[u8] =
        downcast_primitive_array!(array => array.values().inner(), _ => return Err(unexpected()));
    let bytes = &all[rows.start * dtype.size()..rows.end * dtype.size()];

    let (factor, divisor) = match (arrow, &into.of.kind) {
        (Date64, _) => (1, 86_400_000),
        (
            Timestamp(own, _) | Time32(own) | Time64(own) | Duration(own),
            Kind::Number(Number { meaning: Meaning::Time(_, unit), .. }),
        ) if *unit > types::unit(own) => (1000_i64.pow((unit - types::unit(own)).into()), 1),
        _ => return into.elements(dtype, bytes),
    };
    bytes.chunks_exact(dtype.size()).try_for_each(|bytes| {
        let mut wide = [0; 8];
        number::convert(dtype, bytes, DType::INT64, &mut wide)?;
        let time = i64::from_le_bytes(wide).div_euclid(divisor).checked_mul(factor);
        into.integer(
            time.ok_or_else(|| bad!("a time does not fit in the finer unit of another file"))?,
        )
    })
}
