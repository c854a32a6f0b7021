//! JSON Lines, with the `NaN` and `Infinity` that Python writes.

use std::{
    io::{BufRead, BufReader, Read},
    path::Path,
};

use jiter::{JsonErrorType, JsonValue};
use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;

use super::{Text, misencoded};
use crate::{
    column::{Column, unexpected},
    error::{Error, Result, bad},
    limits::{self, PIECE},
    options::Options,
    outline::{Access, Certainty, Contents, Cut, FormatReader, Input, Outline, extension},
    schema::{self, Conflict, Kind, Number, Origin, Style, Type},
    stream::Cutter,
};

#[derive(Deserialize, Serialize)]
pub struct Jsonl;

impl FormatReader for Jsonl {
    const EXTENSIONS: &[&str] = &["jsonl", "ndjson", "json"];
    const ACCESS: Access = Access::Stream;
    type Contents = Self;

    fn outline(input: &Input<'_>) -> Result<Outline<Self>> {
        outline(input)
    }

    fn certainty(path: &Path) -> Certainty {
        if extension(path) == "json" { Certainty::Doubtful } else { Certainty::Sure }
    }
}

impl Contents for Jsonl {
    fn decode(&self, input: &Input<'_>, cut: &Cut, into: &mut Column<'_>) -> Result<()> {
        scan(Text::of_block(input, cut)?, |members, _, _| add_object(members, into))
    }
}

type Members<'a> = [(std::borrow::Cow<'a, str>, JsonValue<'a>)];

/// Calls `each` with every line's members, its number, and the offset of its end.
fn scan(text: impl Read, mut each: impl FnMut(&Members<'_>, u64, u64) -> Result<()>) -> Result<()> {
    let (mut text, mut bytes, mut end) = (BufReader::with_capacity(64 << 10, text), Vec::new(), 0);
    for line in 1.. {
        bytes.clear();
        if text.by_ref().take(PIECE + 1).read_until(b'\n', &mut bytes)? == 0 {
            break;
        }
        end += bytes.len() as u64;
        if bytes.len() as u64 > PIECE {
            return Err(limits::too_long(&format!("line {line}")));
        }
        // Files that were joined with `cat` have their byte-order marks within.
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii_end();
        if json.is_empty() {
            continue;
        }
        match JsonValue::parse(json, true) {
            Ok(JsonValue::Object(members)) => each(&members, line, end)?,
            Err(_) if json.contains(&0) || str::from_utf8(json).is_err() => {
                return Err(misencoded(line, json));
            }
            Err(error) if error.error_type == JsonErrorType::RecursionLimitExceeded => {
                return limits::check_depth(usize::MAX)
                    .map_err(|e| e.at(format_args!("line {line}")));
            }
            Err(error) if json.trim_ascii().starts_with(b"{") && json.trim_ascii() != b"{" => {
                let (cause, byte) = (error.error_type, error.index + 1);
                return Err(bad!(
                    "line {line} is malformed or truncated: {cause} at its byte {byte}"
                ));
            }
            _ => {
                return Err(bad!(
                    "line {line} is no JSON object; JSON Lines has a whole one on each line, and \
                     `jq -c '.[]'` makes that of an array"
                ));
            }
        }
    }
    Ok(())
}

/// Why a value cannot join its field.
enum Misfit {
    Conflict(Box<Conflict>),
    Other(Error),
}

impl From<Error> for Misfit {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Finds the type of a file's rows.
struct Observer<'a> {
    options: &'a Options,
    origin: Origin,
    fields: usize,
    unwanted: Vec<String>,
}

impl Observer<'_> {
    fn value(&mut self, value: &JsonValue<'_>, of: &mut Type, depth: usize) -> Result<(), Misfit> {
        limits::check_depth(depth)?;
        let number = |dtype| Kind::Number(Number::plain(dtype));
        let kind = match value {
            JsonValue::Null => {
                of.nullable = true;
                return Ok(());
            }
            JsonValue::Bool(_) => number(DType::BOOL),
            JsonValue::Int(_) => number(DType::INT64),
            JsonValue::BigInt(big) if i64::try_from(big).is_ok() => number(DType::INT64),
            JsonValue::BigInt(_) => {
                return Err(bad!("an integer does not fit in int64; write it as a string").into());
            }
            JsonValue::Float(_) => number(DType::FLOAT64),
            JsonValue::Str(_) => Kind::Text,
            JsonValue::Array(items) => Kind::List(Box::default(), Some(items.len() as u64)),
            JsonValue::Object(members) => return self.object(members, of, depth),
        };
        of.join(Type::new(kind, self.origin)).map_err(Misfit::Conflict)?;
        if let (JsonValue::Array(items), Kind::List(item, _)) = (value, &mut of.kind) {
            items.iter().try_for_each(|value| self.value(value, item, depth + 1))?;
        }
        Ok(())
    }

    fn object(&mut self, members: &Members<'_>, of: &mut Type, depth: usize) -> Result<(), Misfit> {
        limits::check_fields(members.len())?;
        let is_first = !matches!(of.kind, Kind::Struct(..));
        if is_first {
            let empty = Type::new(Kind::Struct(Vec::new(), Style::Dict), self.origin);
            of.join(empty).map_err(Misfit::Conflict)?;
        }
        let Kind::Struct(fields, _) = &mut of.kind else { unreachable!("it has just joined one") };
        let (mut seen, mut next) = (vec![false; fields.len()], 0);
        for (name, value) in members {
            if depth == 0 && !self.options.wants(name) {
                if self.unwanted.len() < 64 && !self.unwanted.iter().any(|known| known == name) {
                    self.unwanted.push(name.to_string());
                }
                continue;
            }
            let index = schema::position(fields, name, next).unwrap_or(fields.len());
            if index == fields.len() {
                self.fields += 1;
                limits::check_fields(self.fields)?;
                fields.push((name.to_string(), Type { nullable: !is_first, ..Type::default() }));
                seen.push(false);
            }
            if std::mem::replace(&mut seen[index], true) {
                return Err(bad!("the key {name:?} comes twice").into());
            }
            self.value(value, &mut fields[index].1, depth + 1).map_err(|misfit| match misfit {
                Misfit::Conflict(conflict) => Misfit::Conflict(conflict.within(name).into()),
                Misfit::Other(error) if depth == 0 => {
                    error.at(format_args!("field {name:?}")).into()
                }
                other => other,
            })?;
            next = index + 1;
        }
        fields.iter_mut().zip(seen).for_each(|((_, field), seen)| field.nullable |= !seen);
        Ok(())
    }
}

fn outline(input: &Input<'_>) -> Result<Outline<Jsonl>> {
    let Text { reader, offset } = Text::open(input)?;
    let (start, origin) = (offset.unwrap_or(0), Origin { file: input.number, line: 0 });
    let mut observer = Observer { options: input.options, origin, fields: 0, unwanted: Vec::new() };
    let (mut schema, mut cutter) = (Type::default(), Cutter::new(input, offset.is_some(), start));
    scan(reader, |members, line, end| {
        observer.origin.line = line;
        cutter.row(start + end);
        observer.object(members, &mut schema, 0).map_err(|misfit| match misfit {
            Misfit::Conflict(conflict) => conflict.explain(|_| None),
            Misfit::Other(error) => error.at(format_args!("line {line}")),
        })
    })?;
    let (unwanted, cuts) = (observer.unwanted, cutter.finish(input)?);
    Ok(Outline { warnings: Vec::new(), schema, unwanted, cuts, contents: Jsonl })
}

fn add_object(members: &Members<'_>, into: &mut Column<'_>) -> Result<()> {
    let Kind::Struct(fields, _) = &into.of.kind else { return Err(unexpected()) };
    let mut next = 0;
    for (name, value) in members {
        if let Some(index) = schema::position(fields, name, next) {
            add(value, &mut into.parts[index]).map_err(|e| e.at(format_args!("field {name:?}")))?;
            next = index + 1;
        }
    }
    into.end_struct(1)
}

fn add(value: &JsonValue<'_>, into: &mut Column<'_>) -> Result<()> {
    match value {
        JsonValue::Null => into.nulls(1),
        JsonValue::Bool(value) => into.boolean(*value),
        JsonValue::Int(value) => into.integer(*value),
        JsonValue::BigInt(big) => into.integer(big.try_into().map_err(|_| unexpected())?),
        JsonValue::Float(value) => into.real(*value),
        JsonValue::Str(text) => into.bytes(text.as_bytes()),
        JsonValue::Array(values) => {
            let items = into.items()?;
            values.iter().try_for_each(|value| add(value, items))?;
            let end = items.rows();
            into.end_list(end)
        }
        JsonValue::Object(members) => add_object(members, into),
    }
}
