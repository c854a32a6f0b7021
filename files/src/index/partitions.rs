//! Fields that Hive keeps in the names of folders, such as `label=3`.

use std::{borrow::Cow, path::Path};

use percent_encoding::percent_decode_str;
use shardfeed_proto::DType;

use crate::{
    column::{Column, unexpected},
    error::Result,
    schema::{Kind, Number, Type},
};

const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// Each key with its value, from the outside in.
pub fn of(file: &Path) -> impl Iterator<Item = (&str, &str)> {
    file.parent().into_iter().flatten().filter_map(|folder| folder.to_str()?.split_once('='))
}

fn value<'a>(file: &'a Path, key: &str) -> Option<Cow<'a, str>> {
    let (_, value) = of(file).filter(|(own, _)| *own == key).last()?;
    (value != NULL).then(|| percent_decode_str(value).decode_utf8_lossy())
}

/// Integers if all values are, as in Arrow and Spark, and otherwise text. `None` if no file has the key.
pub fn field<'a>(files: impl Iterator<Item = &'a Path> + Clone, key: &str) -> Option<Type> {
    files.clone().flat_map(of).find(|(own, _)| *own == key)?;
    let mut values = files.map(|file| value(file, key));
    let is_whole = values.clone().flatten().all(|value| value.parse::<i64>().is_ok());
    let kind = if is_whole { Kind::Number(Number::plain(DType::INT64)) } else { Kind::Text };
    Some(Type { kind, nullable: values.any(|value| value.is_none()), ..Type::default() })
}

/// Adds rows of a file to the column of a key.
pub fn fill(file: &Path, key: &str, rows: u64, into: &mut Column<'_>) -> Result<()> {
    let Some(value) = value(file, key) else { return into.nulls(rows) };
    if let Kind::Text = into.of.kind {
        return (0..rows).try_for_each(|_| into.bytes(value.as_bytes()));
    }
    let integer = value.parse().map_err(|_| unexpected())?;
    (0..rows).try_for_each(|_| into.integer(integer))
}
