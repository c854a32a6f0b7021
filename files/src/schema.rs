//! The type of a dataset's rows, and how the types of its files are joined into one.

use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;

use crate::{
    error::{Result, usage},
    number::{self, Class},
    text::cell::Cells,
};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Type {
    pub kind: Kind,
    pub nullable: bool,
    /// Where it was first seen to be of this kind.
    pub origin: Origin,
    /// Its place in a decoded block. Set by [`settle`](Self::settle).
    pub slot: usize,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Origin {
    pub file: u32,
    /// 0 where there are no lines.
    pub line: u64,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub enum Kind {
    /// Nothing but nulls has been seen, if anything.
    #[default]
    Null,
    Number(Number),
    Text,
    Bytes,
    /// The length is `None` if it varies.
    List(Box<Type>, Option<u64>),
    Struct(Vec<(String, Type)>, Style),
    /// A CSV column, until all files have been seen.
    Cells(Cells),
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Number {
    pub dtype: DType,
    /// Of one row. Only tensor files have any.
    pub shape: Vec<u64>,
    pub meaning: Meaning,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Meaning {
    Plain,
    /// A row of a tensor.
    Row,
    /// A whole one-dimensional tensor.
    Vector,
    /// A count of units, of which 1000 to this power make a second.
    Time(Clock, u8),
    Days,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Clock {
    Timestamp,
    Time,
    Duration,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Style {
    Dict,
    /// The entry of a map.
    Tuple,
    /// Of a tar sample: a field that is null is absent.
    Members,
    /// Of a tensor file: every file has every field.
    Tensors,
}

/// Two types that no one type can hold.
pub struct Conflict {
    /// From the inside out.
    path: Vec<String>,
    sides: [(String, Origin); 2],
}

impl Conflict {
    pub fn new(one: &Type, other: &Type) -> Self {
        Self { path: Vec::new(), sides: [one, other].map(|side| (side.to_string(), side.origin)) }
    }

    pub fn within(mut self, field: &str) -> Self {
        self.path.push(field.to_owned());
        self
    }

    /// `name` gives a file's, unless the reader knows which file is meant.
    pub fn explain(mut self, name: impl Fn(u32) -> Option<String>) -> crate::Error {
        self.path.reverse();
        let [one, other] = self.sides.map(|(what, Origin { file, line })| {
            let file = name(file).map(|name| format!(" in {name}")).unwrap_or_default();
            let line = if line > 0 { format!(" at line {line}") } else { String::new() };
            format!("{what}{file}{line}")
        });
        match self.path.join(".") {
            path if path.is_empty() => usage!(
                "a row is {one}, but {other}; select picks one part of each element, and cast \
                 makes types agree"
            ),
            path => usage!(
                "the field {path:?} is {one}, but {other}; mend the files, or leave it out with columns"
            ),
        }
    }
}

impl Number {
    pub fn plain(dtype: DType) -> Self {
        Self { dtype, shape: Vec::new(), meaning: Meaning::Plain }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<u64>() as usize * self.dtype.size()
    }

    fn join(&self, other: &Self) -> Option<Self> {
        use Meaning::{Plain, Row, Time, Vector};
        match (&self.meaning, &other.meaning) {
            _ if self == other => Some(self.clone()),
            (Plain, Plain) => number::promote(self.dtype, other.dtype).map(Self::plain),
            (Time(a, x), Time(b, y)) if a == b => Some(if x > y { self } else { other }.clone()),
            (Row, Vector) | (Vector, Row) => {
                let alike = (self.dtype, &self.shape) == (other.dtype, &other.shape);
                alike.then(|| Self { meaning: Row, ..self.clone() })
            }
            _ => None,
        }
    }
}

impl Type {
    pub fn new(kind: Kind, origin: Origin) -> Self {
        Self { kind, origin, ..Self::default() }
    }

    pub fn fields(&self) -> &[(String, Type)] {
        if let Kind::Struct(fields, _) = &self.kind { fields } else { &[] }
    }

    /// The element type, if each row is a one-dimensional tensor of its own.
    fn vectors(&self) -> Option<DType> {
        match &self.kind {
            Kind::Number(Number { dtype, meaning: Meaning::Vector, .. }) => Some(*dtype),
            Kind::List(item, _) => match item.kind {
                Kind::Number(Number { dtype, meaning: Meaning::Row, .. }) => Some(dtype),
                _ => None,
            },
            _ => None,
        }
    }

    /// Makes this the type that holds the rows of both.
    pub fn join(&mut self, other: Self) -> Result<(), Box<Conflict>> {
        self.nullable |= other.nullable;
        let ragged = self.vectors().filter(|&dtype| other.vectors() == Some(dtype));
        let origins = (self.origin, other.origin);
        match (&mut self.kind, other.kind) {
            (_, Kind::Null) | (Kind::Text, Kind::Text) | (Kind::Bytes, Kind::Bytes) => {}
            (Kind::Null, kind) => (self.kind, self.origin) = (kind, other.origin),
            (Kind::Cells(own), Kind::Cells(cells)) => own.join(cells),
            (Kind::Number(own), Kind::Number(number)) if own.join(&number).is_some() => {
                *own = own.join(&number).expect("it was just tried");
            }
            (Kind::List(own, length), Kind::List(item, theirs)) => {
                *length = length.filter(|_| *length == theirs);
                own.join(*item)?;
            }
            (Kind::Struct(own, style), Kind::Struct(fields, theirs)) if *style == theirs => {
                join_fields(own, fields, theirs, origins)?;
            }
            (_, kind) => {
                let other = Self::new(kind, other.origin);
                let dtype = ragged.ok_or_else(|| Conflict::new(self, &other))?;
                let item = Kind::Number(Number { meaning: Meaning::Row, ..Number::plain(dtype) });
                self.kind = Kind::List(Box::new(Self::new(item, self.origin)), None);
            }
        }
        Ok(())
    }

    /// Once all files are joined: decides what CSV columns are, casts, and numbers the slots.
    pub fn settle(&mut self, cast: Option<DType>, slots: &mut usize) {
        self.slot = *slots;
        *slots += 1;
        if let Kind::Cells(cells) = self.kind {
            (self.kind, self.nullable) = (cells.kind(), self.nullable || cells.has_nulls());
        }
        match &mut self.kind {
            Kind::Number(number) if number.meaning == Meaning::Plain => {
                number.dtype = cast_among_fields(number.dtype, cast);
            }
            Kind::List(item, _) => item.settle(cast, slots),
            Kind::Struct(fields, _) => fields.iter_mut().for_each(|(_, field)| {
                field.nullable |= self.nullable;
                field.settle(cast, slots);
            }),
            _ => {}
        }
    }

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
            Kind::Bytes => "bytes".into(),
            Kind::List(..) => "list".into(),
            Kind::Struct(_, Style::Tuple) => "tuple".into(),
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

/// Among named fields, `cast` is for those of its own sort.
pub fn cast_among_fields(dtype: DType, cast: Option<DType>) -> DType {
    let sort = |dtype| match Class::of(dtype) {
        Some(Class::Unsigned) => Some(Class::Signed),
        class => class.or(number::is_float8(dtype).then_some(Class::Float)),
    };
    cast.filter(|&cast| sort(cast) == sort(dtype)).unwrap_or(dtype)
}

/// Where a field is. Files and lines mostly keep to one order, so it is looked for at `guess` first.
pub fn position<T>(fields: &[(String, T)], name: &str, guess: usize) -> Option<usize> {
    let guess = guess.min(fields.len());
    (guess..fields.len()).chain(0..guess).find(|&index| fields[index].0 == name)
}

fn join_fields(
    own: &mut Vec<(String, Type)>,
    others: Vec<(String, Type)>,
    style: Style,
    origins: (Origin, Origin),
) -> Result<(), Box<Conflict>> {
    let lacking = |name: &str, field: &mut Type, origin| {
        field.nullable = true;
        let conflict = || Conflict::new(field, &Type::new(Kind::Null, origin)).within(name).into();
        if style == Style::Tensors { Err(conflict()) } else { Ok::<_, Box<Conflict>>(()) }
    };
    let (mut seen, mut next) = (vec![false; own.len()], 0);
    for (name, mut field) in others {
        if let Some(index) = position(&own[..seen.len()], &name, next) {
            own[index].1.join(field).map_err(|conflict| conflict.within(&name))?;
            (seen[index], next) = (true, index + 1);
        } else {
            lacking(&name, &mut field, origins.0)?;
            own.push((name, field));
        }
    }
    let mut unseen = own.iter_mut().zip(seen).filter(|(_, seen)| !seen);
    unseen.try_for_each(|((name, field), _)| lacking(name, field, origins.1))
}

/// A field, as `shardfeed inspect` shows it.
#[derive(Debug, Serialize)]
pub struct Summary {
    pub name: String,
    pub r#type: String,
    /// Of one sample. `None` is a length that varies.
    pub shape: Vec<Option<u64>>,
    pub nullable: bool,
}
