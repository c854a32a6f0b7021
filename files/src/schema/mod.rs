//! The type of a dataset's rows.

mod join;
mod records;
mod summary;

use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;

pub use self::summary::Summary;
use crate::{
    number::{self, Class},
    text::csv::cell::Cells,
};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Type {
    pub kind: Kind,
    pub nullable: bool,
    /// Some rows lack the field, which is more than that it is null in them.
    pub optional: bool,
    /// It has an integer that float64 cannot hold.
    pub exceeds_float: bool,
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
    /// Values that are kept as JSON text, and arrive as they are written.
    Json(Raw),
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Raw {
    /// A field of a record, with any values. A sample whose record lacks it lacks it too.
    Field,
    /// Lists with objects in them.
    Objects,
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
    /// A JSON record: a field whose types disagree is raw.
    Record,
    /// The entry of a map.
    Tuple,
    /// Of a tar sample: a field that is null is absent.
    Members,
    /// Of a tensor file: every file has every field.
    Tensors,
    /// Likewise, where the fields are the parts of a tuple, and arrive as one.
    Places,
}

impl Number {
    pub fn plain(dtype: DType) -> Self {
        Self { dtype, shape: Vec::new(), meaning: Meaning::Plain }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<u64>() as usize * self.dtype.size()
    }
}

impl Type {
    pub fn new(kind: Kind, origin: Origin) -> Self {
        Self { kind, origin, ..Self::default() }
    }

    pub fn fields(&self) -> &[(String, Type)] {
        if let Kind::Struct(fields, _) = &self.kind { fields } else { &[] }
    }

    /// Says that all of it was seen in this file.
    pub fn set_file(&mut self, file: u32) {
        self.origin.file = file;
        match &mut self.kind {
            Kind::List(item, _) => item.set_file(file),
            Kind::Struct(fields, _) => {
                fields.iter_mut().for_each(|(_, field)| field.set_file(file))
            }
            _ => {}
        }
    }

    pub fn note_absence(&mut self) {
        (self.nullable, self.optional) = (true, true);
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
