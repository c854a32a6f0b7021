//! Types in words.

use serde::Serialize;

use super::{Kind, Meaning, Number, Style, Type};

/// A field, as `shardfeed inspect` shows it.
#[derive(Debug, Serialize)]
pub struct Summary {
    pub name: String,
    pub r#type: String,
    /// Of one sample. `None` is a length that varies.
    pub shape: Vec<Option<u64>>,
    pub nullable: bool,
}

impl Type {
    /// A line for each field that is not made of further fields.
    pub fn summarize(&self, name: String, into: &mut Vec<Summary>) {
        if let Kind::Struct(fields, _) = &self.kind {
            let dot = if name.is_empty() { "" } else { "." };
            for (part, field) in fields {
                field.summarize(format!("{name}{dot}{part}"), into);
            }
            return;
        }
        let (mut inner, mut shape) = (self, Vec::new());
        while let Kind::List(item, length) = &inner.kind {
            shape.push(*length);
            inner = item;
        }
        if let Kind::Number(number) = &inner.kind {
            shape.extend(number.shape.iter().copied().map(Some));
        }
        into.push(Summary { name, r#type: inner.element(), shape, nullable: self.nullable });
    }

    fn element(&self) -> String {
        match &self.kind {
            Kind::Null => "null".into(),
            Kind::Number(Number { meaning: Meaning::Time(clock, unit), .. }) => {
                format!("{clock:?}[{}]", ["s", "ms", "us", "ns"][*unit as usize]).to_lowercase()
            }
            Kind::Number(Number { meaning: Meaning::Days, .. }) => "date".into(),
            Kind::Number(number) => number.dtype.name().into(),
            Kind::Text | Kind::Cells(_) => "text".into(),
            Kind::Json(_) => "json".into(),
            Kind::Bytes => "bytes".into(),
            Kind::List(..) => "list".into(),
            Kind::Struct(_, Style::Tuple | Style::Places) => "tuple".into(),
            Kind::Struct(..) => "dict".into(),
        }
    }
}

impl std::fmt::Display for Type {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.kind {
            Kind::Null => f.write_str("missing"),
            Kind::Number(Number { shape, .. }) if !shape.is_empty() => {
                write!(f, "{} {shape:?}", self.element())
            }
            Kind::List(..) | Kind::Struct(..) => write!(f, "a {}", self.element()),
            _ => f.write_str(&self.element()),
        }
    }
}
