//! JSON records: one on each line, or in an array.

mod parse;
mod records;
mod string;
mod types;

use std::path::Path;

use serde::{Deserialize, Serialize};
use shardfeed_proto::v1::{Mapping, Node, Null, Sequence, node::Kind as NodeKind};

use self::{
    parse::{Chars, Member, Value},
    records::{Each, Record, Scanner},
    types::{Observer, has_object},
};
use super::Text;
use crate::{
    column::{Column, unexpected},
    error::Result,
    limits,
    outline::{
        Access, Certainty, Contents, Cut, Empty, FormatReader, Input, Outline, Pieces, extension,
    },
    schema::{self, Kind, Origin, Type},
    stream::{self, Cutter},
};

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Json {
    Lines,
    Document,
}

impl FormatReader for Json {
    const EXTENSIONS: &[&str] = &["jsonl", "ndjson", "json"];
    const ACCESS: Access = Access::Stream;
    const WHEN_EMPTY: Empty = Empty::NoRows;
    type Contents = Self;

    fn outline(input: &Input<'_>) -> Result<Outline<Self>> {
        let is_document = input.options.select.is_some()
            || Scanner::new(Text::open(input)?.reader).finds_document()?;
        let layout = if is_document { Self::Document } else { Self::Lines };
        layout.outline(input)
    }

    fn certainty(path: &Path) -> Certainty {
        if extension(path) == "json" { Certainty::Doubtful } else { Certainty::Sure }
    }
}

impl Json {
    fn scan(self, input: &Input<'_>, scanner: Scanner<'_>, each: Each<'_>) -> Result<()> {
        match self {
            Self::Lines => scanner.lines(each),
            Self::Document => scanner.document(input.options.select.as_deref(), each),
        }
    }

    fn outline(self, input: &Input<'_>) -> Result<Outline<Self>> {
        let Text { reader, offset } = Text::open(input)?;
        let base = offset.unwrap_or(0);
        let mut observer = Observer::new(input.options, Origin { file: input.number, line: 0 });
        let (mut schema, mut cutter) =
            (Type::default(), Cutter::new(input, offset.is_some(), base));
        let (mut count, mut whole, mut twice) = (0, None, None);
        self.scan(input, Scanner::new(reader), &mut |record| {
            let Record { members, repeated, is_listed, line, start, end } = record;
            if let (0, Self::Document) = (count, self) {
                cutter = Cutter::new(input, offset.is_some(), base + start);
            }
            cutter.row(base + end);
            whole = (count == 0 && !is_listed).then(|| doubt_of_whole(input, members)).flatten();
            count += 1;
            if let (None, Some(key)) = (&twice, repeated) {
                twice = Some(format!(
                    "line {line} has the key {key:?} twice, and its last value counts"
                ));
            }
            observer.origin.line = line;
            observer.record(members, &mut schema).map_err(|e| e.at(format_args!("line {line}")))
        })?;
        let (warnings, cuts) = (whole.into_iter().chain(twice).collect(), cutter.finish(input)?);
        Ok(Outline { schema, unwanted: observer.unwanted, warnings, cuts, contents: self })
    }
}

/// For a `.json` file of one object, if that rather holds the samples than is one.
fn doubt_of_whole(input: &Input<'_>, members: &[Member<'_>]) -> Option<String> {
    let options = input.options;
    if extension(input.path) != "json" || !options.raw.is_empty() || !options.columns.is_empty() {
        return None;
    }
    let lists = members.iter().filter_map(|member| match &member.value {
        Value::Array(items) if items.iter().any(has_object) => Some((items.len(), &member.key)),
        _ => None,
    });
    if let Some((_, key)) = lists.max_by_key(|(length, _)| *length) {
        let key = String::from_utf8_lossy(key);
        return Some(format!(
            "it is read as one sample; pass select={key:?} if that key holds the records, or else \
             raw={key:?}"
        ));
    }
    let holds_values =
        |member: &Member<'_>| matches!(member.value, Value::Array(_) | Value::Object(_));
    let is_table = members.len() > 1 && members.iter().all(holds_values);
    (is_table || (input.is_alone && members.iter().any(holds_values))).then(|| {
        "it is read as one sample; if it holds many, write them as an array of objects, as pandas \
         does with orient=\"records\", and if not, name its fields with columns"
            .into()
    })
}

impl Contents for Json {
    fn decode(&self, input: &Input<'_>, cut: &Cut, into: &mut Column<'_>) -> Result<()> {
        let mut scanner = Scanner::new(Text::of_block(input, cut)?);
        let each = &mut |record: Record<'_>| add_object(record.members, into);
        match (self, stream::bytes_of(cut)) {
            (Self::Document, Some(_)) => scanner.take(b',').and_then(|_| scanner.run(each)),
            _ => self.scan(input, scanner, each),
        }
    }

    fn recode(&self, input: &Input<'_>, run: &[&Cut], each: Pieces<'_>) -> Result<()> {
        stream::recode(Text::open(input)?.reader, run, each)
    }

    fn is_new(&self) -> bool {
        matches!(self, Self::Document)
    }
}

fn add_object(members: &[Member<'_>], into: &mut Column<'_>) -> Result<()> {
    let Kind::Struct(fields, _) = &into.of.kind else { return Err(unexpected()) };
    let mut next = 0;
    for Member { key, value, text } in members {
        let name = String::from_utf8_lossy(key);
        let Some(index) = schema::position(fields, &name, next) else { continue };
        let field = &mut into.parts[index];
        let added = match field.of.kind {
            Kind::Json(_) => {
                limits::check_depth(types::depth(value)).and_then(|()| field.bytes(text.as_bytes()))
            }
            _ => add(value, field),
        };
        added.map_err(|error| error.at(format_args!("field {name:?}")))?;
        next = index + 1;
    }
    into.end_struct(1)
}

fn add(value: &Value<'_>, into: &mut Column<'_>) -> Result<()> {
    match value {
        Value::Null => into.nulls(1),
        Value::Bool(value) => into.boolean(*value),
        Value::Integer(value) => into.integer(*value),
        Value::BigInteger(_) => Err(unexpected()),
        Value::Real(value) => into.real(*value),
        Value::String(string) => into.bytes_with(|values| {
            string.append_to(values);
            Ok(())
        }),
        Value::Array(values) => {
            let items = into.items()?;
            values.iter().try_for_each(|value| add(value, items))?;
            let end = items.rows();
            into.end_list(end)
        }
        Value::Object(members) => add_object(members, into),
    }
}

/// A raw value of a decoded block, as `json.loads` would give it.
pub fn node(json: &[u8]) -> Node {
    let text = str::from_utf8(json).expect("decoding has read it as text");
    node_of(parse::parse(text).expect("decoding has parsed it").value)
}

fn text_of(chars: Chars<'_>) -> NodeKind {
    String::from_utf8(chars.into_owned())
        .map_or_else(|error| NodeKind::SurrogateText(error.into_bytes()), NodeKind::Text)
}

fn node_of(value: Value<'_>) -> Node {
    let kind = match value {
        Value::Null => NodeKind::Null(Null {}),
        Value::Bool(value) => NodeKind::Boolean(value),
        Value::Integer(value) => NodeKind::Integer(value),
        Value::BigInteger(digits) => NodeKind::BigInteger(digits.to_owned()),
        Value::Real(value) => NodeKind::Real(value),
        Value::String(string) => text_of(string.chars()),
        Value::Array(items) => {
            NodeKind::List(Sequence { items: items.into_iter().map(node_of).collect() })
        }
        Value::Object(members) => {
            let pair = |Member { key, value, .. }| (Node::from(text_of(key)), node_of(value));
            let (keys, values) = members.into_iter().map(pair).unzip();
            NodeKind::Mapping(Mapping { keys, values })
        }
    };
    kind.into()
}
