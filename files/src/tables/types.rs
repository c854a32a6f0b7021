//! Arrow's types as ours.

use arrow_array::{Array, ArrayRef, cast::AsArray};
use arrow_schema::{DataType, TimeUnit};
use shardfeed_proto::DType;

use super::arrays;
use crate::{
    error::{Result, usage},
    limits,
    schema::{Clock, Kind, Meaning, Number, Origin, Style, Type},
};

/// What a file's metadata tells of a column at the bottom of the schema.
#[derive(Clone, Copy, Default)]
pub struct Leaf {
    /// Values for each row, if every block has the same whole number of them.
    per_row: Option<u64>,
    nulls: bool,
    seen: bool,
}

impl Leaf {
    pub fn note_block(&mut self, rows: u64, values: u64, nulls: bool) {
        let per_row = values.is_multiple_of(rows).then(|| values / rows);
        let agrees = !self.seen || self.per_row == per_row;
        *self =
            Self { per_row: per_row.filter(|_| agrees), nulls: self.nulls || nulls, seen: true };
    }
}

/// Whether any lists of numbers seem to have one length, and whether any of those hold further lists.
#[derive(Default)]
pub struct Lists {
    pub even: bool,
    pub nested: bool,
}

/// The length of a list within a list, until [`refute`] has seen one.
const UNSEEN: u64 = u64::MAX;

pub fn unit(unit: &TimeUnit) -> u8 {
    match unit {
        TimeUnit::Second => 0,
        TimeUnit::Millisecond => 1,
        TimeUnit::Microsecond => 2,
        TimeUnit::Nanosecond => 3,
    }
}

/// How a type's values lie in an array, if as plain numbers.
pub fn stored(arrow: &DataType) -> Option<DType> {
    use DataType::*;
    DType::from_name(match arrow {
        Int8 => "int8",
        Int16 => "int16",
        Int32 | Date32 | Time32(_) => "int32",
        Int64 | Date64 | Time64(_) | Timestamp(..) | Duration(_) => "int64",
        UInt8 => "uint8",
        UInt16 => "uint16",
        UInt32 => "uint32",
        UInt64 => "uint64",
        Float16 => "float16",
        Float32 => "float32",
        Float64 => "float64",
        _ => return None,
    })
}

/// The types directly below one.
pub fn parts(arrow: &DataType) -> Vec<&DataType> {
    use DataType::*;
    match arrow {
        List(item)
        | LargeList(item)
        | FixedSizeList(item, _)
        | Map(item, _)
        | ListView(item)
        | LargeListView(item) => vec![item.data_type()],
        Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
        Union(fields, _) => fields.iter().map(|(_, field)| field.data_type()).collect(),
        RunEndEncoded(ends, values) => vec![ends.data_type(), values.data_type()],
        _ => Vec::new(),
    }
}

/// Takes an entry of `leaves` for each leaf.
pub fn convert(
    arrow: &DataType,
    origin: Origin,
    leaves: &mut dyn Iterator<Item = Leaf>,
    lists: &mut Lists,
) -> Result<Type> {
    let (of, _) = Converter { origin, leaves }.convert(arrow, 1, false)?;
    mark_lists(&of, lists);
    Ok(of)
}

struct Converter<'a> {
    origin: Origin,
    leaves: &'a mut dyn Iterator<Item = Leaf>,
}

impl Converter<'_> {
    /// Also returns the values for each row, of a number or of lists of numbers.
    fn convert(
        &mut self,
        arrow: &DataType,
        depth: usize,
        listed: bool,
    ) -> Result<(Type, Option<u64>)> {
        use DataType::*;
        limits::check_depth(depth)?;
        let (kind, per_row) = match arrow {
            Dictionary(_, values) => {
                let leaves = &mut std::iter::repeat(self.leaves.next().unwrap_or_default());
                let (of, _) =
                    Converter { origin: self.origin, leaves }.convert(values, depth + 1, listed)?;
                return Ok((of, None));
            }
            List(item) | LargeList(item) | FixedSizeList(item, _) | Map(item, _) => {
                let (mut item, per_row) = self.convert(item.data_type(), depth + 1, true)?;
                if let (Map(..), Kind::Struct(_, style)) = (arrow, &mut item.kind) {
                    *style = Style::Tuple;
                }
                let length = match (arrow, &item.kind) {
                    (FixedSizeList(_, length), _) => Some(*length as u64),
                    (_, Kind::Number(_)) if !listed => per_row,
                    _ => per_row.map(|_| UNSEEN),
                };
                (Kind::List(item.into(), length), per_row)
            }
            Struct(fields) if !fields.is_empty() => {
                let fields = fields.iter().map(|field| {
                    Ok((
                        field.name().clone(),
                        self.convert(field.data_type(), depth + 1, listed)?.0,
                    ))
                });
                (Kind::Struct(fields.collect::<Result<_>>()?, Style::Dict), None)
            }
            _ => {
                let (leaf, kind) = (self.leaves.next().unwrap_or_default(), plain(arrow)?);
                let per_row = leaf.per_row.filter(|_| matches!(kind, Kind::Number(_)));
                // Parquet counts an empty list as a null, so within lists the count tells little.
                let nullable = (leaf.nulls && !listed) || matches!(kind, Kind::Null);
                let per_row = per_row.filter(|_| !leaf.nulls || arrow.is_floating());
                return Ok((Type { nullable, ..Type::new(kind, self.origin) }, per_row));
            }
        };
        Ok((Type::new(kind, self.origin), per_row))
    }
}

fn plain(arrow: &DataType) -> Result<Kind> {
    use DataType::*;
    let counted = |meaning| Kind::Number(Number { meaning, ..Number::plain(DType::INT64) });
    Ok(match arrow {
        Null => Kind::Null,
        Boolean => Kind::Number(Number::plain(DType::BOOL)),
        Utf8 | LargeUtf8 | Utf8View => Kind::Text,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Kind::Bytes,
        Timestamp(own, _) => counted(Meaning::Time(Clock::Timestamp, unit(own))),
        Time32(own) | Time64(own) => counted(Meaning::Time(Clock::Time, unit(own))),
        Duration(own) => counted(Meaning::Time(Clock::Duration, unit(own))),
        Date32 | Date64 => counted(Meaning::Days),
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => {
            Kind::Number(Number::plain(if *scale > 0 { DType::FLOAT64 } else { DType::INT64 }))
        }
        _ => Kind::Number(Number::plain(stored(arrow).ok_or_else(|| {
            usage!("its type {arrow} cannot be read; leave it out with columns")
        })?)),
    })
}

fn mark_lists(of: &Type, lists: &mut Lists) {
    match &of.kind {
        Kind::List(item, length) => {
            lists.even |= length.is_some();
            lists.nested |= *length == Some(UNSEEN);
            mark_lists(item, lists);
        }
        Kind::Struct(fields, _) => fields.iter().for_each(|(_, field)| mark_lists(field, lists)),
        _ => {}
    }
}

/// Holds the lengths of lists against real ones, and fills in those that are unseen.
pub fn refute(of: &mut Type, array: &ArrayRef) {
    match (&mut of.kind, arrays::as_lists(array)) {
        (Kind::List(item, length), Some((items, start_of))) => {
            for row in (0..array.len()).filter(|&row| array.is_valid(row)) {
                let own = (start_of(row + 1) - start_of(row)) as u64;
                *length = length.filter(|&length| length == own || length == UNSEEN).map(|_| own);
            }
            *length = length.filter(|&length| length != UNSEEN);
            of.nullable |= array.null_count() > 0;
            refute(item, &items);
        }
        (Kind::List(_, length), None) => *length = None,
        (Kind::Struct(fields, _), _) => {
            let columns = array.as_struct_opt().map_or(&[][..], |array| array.columns());
            fields.iter_mut().zip(columns).for_each(|((_, field), array)| refute(field, array));
        }
        _ => {}
    }
}
