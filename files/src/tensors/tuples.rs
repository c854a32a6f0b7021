//! Tuples such as `(inputs, targets)`, whose parts are fields, and not runs of rows.

use super::value::Value;

/// A list with more parts is a sequence of things that are alike, such as layers.
const FEW: usize = 3;

/// With dicts, keyed by place, for the tuple that it is or for the tuples that it lists.
pub fn as_records(root: &Value) -> Option<Value> {
    match root {
        Value::List(items)
            if items.iter().all(|item| item.items().is_some()) && !items.is_empty() =>
        {
            items.iter().map(record).collect::<Option<_>>().map(Value::List)
        }
        Value::Dataset(tensors) => Some(by_place(tensors)),
        _ => record(root),
    }
}

fn record(value: &Value) -> Option<Value> {
    let is_tuple = matches!(value, Value::Tuple(_));
    let parts =
        value.items().filter(|parts| parts.len() > 1 && (is_tuple || parts.len() <= FEW))?;
    let has_dict = parts.iter().any(|part| matches!(part, Value::Dict(_)));
    (!has_dict).then(|| by_place(parts))
}

fn by_place(parts: &[Value]) -> Value {
    let entries =
        parts.iter().enumerate().map(|(place, it)| (place.to_string().into(), it.clone()));
    Value::Dict(entries.collect())
}

/// Whether `columns` asks for places.
pub fn are_named(columns: &[String]) -> bool {
    !columns.is_empty() && columns.iter().all(|column| column.parse::<usize>().is_ok())
}

/// For a file whose tuples are read as runs of rows, if their parts could as well be fields.
pub fn doubt(root: &Value) -> Option<String> {
    let first = if let Value::List(items) = root { items.first()? } else { root };
    matches!(first, Value::Tuple(parts) if parts.len() > 1).then(|| {
        "the parts of a tuple are read one after the other; pass columns=[\"0\", \"1\"] if they are \
         the inputs and targets of the same samples, or else row_dims"
            .into()
    })
}
