//! Joins the types of rows and files into one.

use shardfeed_proto::DType;

use super::{Kind, Meaning, Number, Origin, Raw, Style, Type, position};
use crate::{error::usage, number};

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
                "the field {path:?} is {one}, but {other}; fix the files, or leave it out with columns"
            ),
        }
    }
}

impl Number {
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
        self.optional |= other.optional;
        self.exceeds_float |= other.exceeds_float;
        let ragged = self.vectors().filter(|&dtype| other.vectors() == Some(dtype));
        let origins = (self.origin, other.origin);
        match (&mut self.kind, other.kind) {
            (_, Kind::Null) | (Kind::Text, Kind::Text) | (Kind::Bytes, Kind::Bytes) => {}
            (Kind::Null, kind) => (self.kind, self.origin) = (kind, other.origin),
            (Kind::Json(Raw::Objects), Kind::Json(Raw::Objects) | Kind::List(..)) => {}
            (Kind::List(..), kind @ Kind::Json(Raw::Objects)) => self.kind = kind,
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
}

fn join_fields(
    own: &mut Vec<(String, Type)>,
    others: Vec<(String, Type)>,
    style: Style,
    origins: (Origin, Origin),
) -> Result<(), Box<Conflict>> {
    let lacking = |name: &str, field: &mut Type, origin| {
        field.note_absence();
        let conflict = || Conflict::new(field, &Type::new(Kind::Null, origin)).within(name).into();
        if matches!(style, Style::Tensors | Style::Places) {
            Err(conflict())
        } else {
            Ok::<_, Box<Conflict>>(())
        }
    };
    let (mut seen, mut next) = (vec![false; own.len()], 0);
    for (name, mut field) in others {
        if let Some(index) = position(&own[..seen.len()], &name, next) {
            match own[index].1.join(field) {
                Ok(()) => {}
                Err(_) if style == Style::Record => own[index].1.make_raw(),
                Err(conflict) => return Err(conflict.within(&name).into()),
            }
            (seen[index], next) = (true, index + 1);
        } else {
            lacking(&name, &mut field, origins.0)?;
            own.push((name, field));
        }
    }
    let mut unseen = own.iter_mut().zip(seen).filter(|(_, seen)| !seen);
    unseen.try_for_each(|((name, field), _)| lacking(name, field, origins.1))
}
