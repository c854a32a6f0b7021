//! Finds the type of JSON records. A field that no column can hold is raw.

use shardfeed_proto::DType;

use super::parse::{Member, Value};
use crate::{
    error::{Result, bad},
    limits::{self, FIELDS},
    options::Options,
    schema::{self, Kind, Number, Origin, Raw, Style, Type},
};

const UNWANTED_SHOWN: usize = 64;

/// A value does not fit the column that its field has been so far.
struct Misfit;

pub struct Observer<'a> {
    options: &'a Options,
    pub origin: Origin,
    /// At any depth.
    fields: usize,
    pub unwanted: Vec<String>,
}

impl<'a> Observer<'a> {
    pub fn new(options: &'a Options, origin: Origin) -> Self {
        Self { options, origin, fields: 0, unwanted: Vec::new() }
    }

    /// Makes `of` the type that holds this record too.
    pub fn record(&mut self, members: &[Member<'_>], of: &mut Type) -> Result<()> {
        limits::check_fields(members.len())?;
        let Ok(mut keys) = Keys::of(of, Style::Record, self.origin) else {
            unreachable!("it has held nothing but records")
        };
        for Member { key, value, .. } in members {
            let name = str::from_utf8(key).map_err(|_| {
                bad!("the key {:?} has half of a surrogate pair", String::from_utf8_lossy(key))
            })?;
            if !self.options.wants(name) {
                self.pass_over(name);
                continue;
            }
            limits::check_depth(1 + depth(value))
                .map_err(|e| e.at(format_args!("field {name:?}")))?;
            let field = keys.field(name, &mut self.fields);
            if matches!(field.kind, Kind::Json(Raw::Field)) {
                field.nullable |= *value == Value::Null;
            } else if self.options.is_raw(name) || self.value(value, field).is_err() {
                self.fields -= field.count_fields();
                field.make_raw();
                field.nullable |= *value == Value::Null;
            }
        }
        limits::check_fields(keys.finish())
    }

    fn pass_over(&mut self, name: &str) {
        if self.unwanted.len() < UNWANTED_SHOWN && !self.unwanted.iter().any(|it| it == name) {
            self.unwanted.push(name.to_owned());
        }
    }

    fn value(&mut self, value: &Value<'_>, of: &mut Type) -> Result<(), Misfit> {
        let number = |dtype| Kind::Number(Number::plain(dtype));
        let kind = match value {
            Value::Null => {
                of.nullable = true;
                return Ok(());
            }
            Value::Bool(_) => number(DType::BOOL),
            Value::Integer(integer) => {
                of.exceeds_float |= *integer as f64 as i128 != i128::from(*integer);
                number(DType::INT64)
            }
            Value::Real(_) => number(DType::FLOAT64),
            Value::String(string) if !string.has_surrogate => Kind::Text,
            Value::String(_) | Value::BigInteger(_) => return Err(Misfit),
            Value::Array(items) if items.iter().any(has_object) => Kind::Json(Raw::Objects),
            Value::Array(items) => Kind::List(Box::default(), Some(items.len() as u64)),
            Value::Object(members) => return self.object(members, of),
        };
        of.join(Type::new(kind, self.origin)).map_err(|_| Misfit)?;
        if let (Value::Array(items), Kind::List(item, _)) = (value, &mut of.kind) {
            items.iter().try_for_each(|value| self.value(value, item))?;
        }
        Ok(())
    }

    fn object(&mut self, members: &[Member<'_>], of: &mut Type) -> Result<(), Misfit> {
        if members.len() > FIELDS {
            return Err(Misfit);
        }
        let mut keys = Keys::of(of, Style::Dict, self.origin)?;
        for Member { key, value, .. } in members {
            let before = self.fields;
            let field = keys.field(str::from_utf8(key).map_err(|_| Misfit)?, &mut self.fields);
            if self.fields > before.max(FIELDS) {
                return Err(Misfit);
            }
            self.value(value, field)?;
        }
        keys.finish();
        Ok(())
    }
}

/// Matches the keys of one object with the fields of its type.
struct Keys<'a> {
    fields: &'a mut Vec<(String, Type)>,
    origin: Origin,
    is_first: bool,
    seen: Vec<bool>,
    next: usize,
}

impl<'a> Keys<'a> {
    fn of(of: &'a mut Type, style: Style, origin: Origin) -> Result<Self, Misfit> {
        let is_first = matches!(of.kind, Kind::Null);
        if is_first {
            (of.kind, of.origin) = (Kind::Struct(Vec::new(), style), origin);
        }
        let Kind::Struct(fields, _) = &mut of.kind else { return Err(Misfit) };
        Ok(Self { seen: vec![false; fields.len()], fields, origin, is_first, next: 0 })
    }

    /// A new one is added, and counted.
    fn field(&mut self, name: &str, count: &mut usize) -> &mut Type {
        let index = schema::position(self.fields, name, self.next).unwrap_or(self.fields.len());
        if index == self.fields.len() {
            let mut field = Type::new(Kind::Null, self.origin);
            if !self.is_first {
                field.note_absence();
            }
            self.fields.push((name.to_owned(), field));
            self.seen.push(false);
            *count += 1;
        }
        (self.seen[index], self.next) = (true, index + 1);
        &mut self.fields[index].1
    }

    /// Returns how many fields the type has.
    fn finish(self) -> usize {
        let unseen = self.fields.iter_mut().zip(self.seen).filter(|(_, seen)| !seen);
        unseen.for_each(|((_, field), _)| field.note_absence());
        self.fields.len()
    }
}

pub fn has_object(value: &Value<'_>) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_object),
        other => matches!(other, Value::Object(_)),
    }
}

/// The levels below a value.
pub fn depth(value: &Value<'_>) -> usize {
    match value {
        Value::Array(items) => items.iter().map(|item| 1 + depth(item)).max(),
        Value::Object(members) => members.iter().map(|member| 1 + depth(&member.value)).max(),
        _ => None,
    }
    .unwrap_or(0)
}
