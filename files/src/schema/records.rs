//! Where columns do not suit the fields of JSON records.

use super::{Kind, Origin, Raw, Style, Type};
use crate::number;

impl Type {
    pub fn make_raw(&mut self) {
        self.kind = Kind::Json(Raw::Field);
    }

    /// At any depth.
    pub fn count_fields(&self) -> usize {
        self.fields().iter().map(|(_, field)| 1 + field.count_fields()).sum()
    }

    /// About the bytes that a row takes in a decoded block, even if it is null.
    fn least_bytes(&self) -> u64 {
        let own = match &self.kind {
            Kind::Number(number) => number.bytes() as u64,
            Kind::Text | Kind::Bytes | Kind::List(..) | Kind::Json(_) => 8,
            _ => self.fields().iter().map(|(_, field)| field.least_bytes()).sum(),
        };
        own + u64::from(self.optional)
    }

    /// Makes the widest objects raw until a record fits in this many bytes. Objects whose keys are
    /// data, such as ids, would otherwise fill a block with nulls.
    pub fn fit_records(&mut self, bytes: u64) {
        let mut excess = self.least_bytes().saturating_sub(bytes);
        let Kind::Struct(fields, Style::Record) = &mut self.kind else { return };
        let mut objects: Vec<_> = fields.iter_mut().map(|(_, field)| field).collect();
        objects.retain(|field| !field.fields().is_empty());
        objects.sort_by_cached_key(|field| field.least_bytes());
        while let (1.., Some(widest)) = (excess, objects.pop()) {
            excess = excess.saturating_sub(widest.least_bytes());
            widest.make_raw();
        }
    }

    /// A warning for each field of JSON records whose column changes what is written.
    pub fn altered_fields(&self) -> impl Iterator<Item = (Origin, String)> {
        let is_record = matches!(self.kind, Kind::Struct(_, Style::Record));
        self.fields().iter().filter(move |_| is_record).filter_map(|(name, field)| {
            let (origin, change) = field.change()?;
            Some((
                origin,
                format!("in {name:?}, {change}; pass raw={name:?} to get it as it is written"),
            ))
        })
    }

    fn change(&self) -> Option<(Origin, String)> {
        match &self.kind {
            Kind::Number(own) if self.exceeds_float && number::is_float(own.dtype) => {
                Some((self.origin, "large integers beside fractions lose digits".into()))
            }
            Kind::List(item, _) => item.change(),
            _ => self.fields().iter().find_map(|(key, field)| {
                let added = || format!("the key {key:?} is added as null to records that lack it");
                field.optional.then(|| (field.origin, added())).or_else(|| field.change())
            }),
        }
    }
}
