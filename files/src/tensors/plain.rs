//! Python's own numbers and texts in a pickle, as rows.

use shardfeed_proto::DType;

use super::{
    Coding,
    fields::Fields,
    value::{Value, View},
};
use crate::{
    error::{Result, usage},
    schema::Meaning,
};

pub fn add(fields: &mut Fields<'_>, rows: &[Value], name: &str) -> Result<()> {
    let dtype = widest(rows);
    for row in rows {
        let (mut shape, mut bytes, mut inner) = (vec![1], Vec::new(), row);
        while let Some(items) = inner.items() {
            shape.push(items.len() as u64);
            inner = items.first().unwrap_or(&Value::None);
        }
        let view = if let Value::Text(text) = row {
            let place = fields.keep(&[text.as_bytes(), &[0]].concat())?;
            View {
                text: Some((Coding::Utf8, text.len() as u64 + 1)),
                ..View::packed(DType::UINT8, &shape, place)
            }
        } else {
            write(row, &shape[1..], dtype, &mut bytes).ok_or_else(|| {
                usage!("{name:?} has a value that is not a number, a string or a list of numbers of one shape; leave it out with columns")
            })?;
            View::packed(dtype, &shape, fields.keep(&bytes)?)
        };
        let meaning = match shape.len() {
            1 => Meaning::Plain,
            2 => Meaning::Vector,
            _ => Meaning::Row,
        };
        fields.add(&view, name, meaning)?;
    }
    Ok(())
}

/// The type that holds all their numbers, as `torch.tensor` would choose it, but in 64 bits.
fn widest(values: &[Value]) -> DType {
    let own = |value: &Value| match value {
        Value::Integer(_) => DType::INT64,
        Value::Real(_) => DType::FLOAT64,
        _ => widest(value.items().unwrap_or_default()),
    };
    let rank = |dtype: &DType| (dtype.size(), *dtype == DType::FLOAT64);
    values.iter().map(own).max_by_key(rank).unwrap_or(DType::BOOL)
}

/// `None` unless it is numbers of this shape, of which there are some.
fn write(value: &Value, shape: &[u64], dtype: DType, into: &mut Vec<u8>) -> Option<()> {
    match (value, shape) {
        (_, [size, inner @ ..]) if *size > 0 => {
            let items = value.items().filter(|items| items.len() as u64 == *size)?;
            return items.iter().try_for_each(|item| write(item, inner, dtype, into));
        }
        (&Value::Bool(flag), []) if dtype == DType::BOOL => into.push(flag.into()),
        (&Value::Integer(integer), []) if dtype == DType::INT64 => {
            into.extend(integer.to_le_bytes())
        }
        (&Value::Integer(integer), []) => into.extend((integer as f64).to_le_bytes()),
        (&Value::Real(real), []) => into.extend(real.to_le_bytes()),
        _ => return None,
    }
    Some(())
}
