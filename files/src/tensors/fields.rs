//! Collects rows of tensors into fields, and cuts those into blocks.

use std::collections::HashMap;

use super::{
    Coding, Contents, Layout, Piece, Source,
    value::{Place, Storage, View},
};
use crate::{
    error::{Result, usage},
    limits::{self, Allowance},
    number,
    options::is_within,
    outline::{Cut, Input, Outline},
    schema::{self, Kind, Meaning, Number, Origin, Style, Type},
};

pub type Locate<'a> = &'a mut dyn FnMut(usize) -> Result<Storage>;

#[derive(Default)]
pub struct Field {
    of: Type,
    rows: u64,
    pieces: Vec<Piece>,
    /// The count of rows before each empty tensor.
    gaps: Vec<u64>,
}

pub struct Fields<'a> {
    input: &'a Input<'a>,
    locate: Locate<'a>,
    fields: Vec<(String, Field)>,
    layouts: HashMap<Layout, u32>,
    inline: Vec<u8>,
    last_field: usize,
    pub tensors: usize,
    /// The bytes of all rows.
    pub bytes: u64,
}

impl<'a> Fields<'a> {
    /// `locate` is asked only for the storages that are needed.
    pub fn new(input: &'a Input<'a>, locate: Locate<'a>) -> Self {
        let (fields, layouts, inline) = Default::default();
        Self { input, locate, fields, layouts, inline, last_field: 0, tensors: 0, bytes: 0 }
    }

    /// Gives bytes that are not in the file a place in the index.
    pub fn keep(&mut self, bytes: &[u8]) -> Result<Place> {
        let (offset, size) = (self.inline.len() as u64, bytes.len() as u64);
        limits::check_piece("what it has of Python's numbers and texts", offset + size)?;
        self.inline.extend_from_slice(bytes);
        Ok(Place::Known(Storage { offset, size, source: Source::Inline }))
    }

    /// Of the field that was added to last.
    pub fn latest_rows(&self) -> u64 {
        self.fields.get(self.last_field).map_or(0, |(_, field)| field.rows)
    }

    pub fn rows_within(&self, name: &str) -> impl Iterator<Item = u64> {
        self.within(name).map(|(_, field)| field.rows)
    }

    fn within(&self, name: &str) -> impl Iterator<Item = &(String, Field)> {
        self.fields.iter().filter(move |(own, _)| name.is_empty() || is_within(own, name))
    }

    pub fn check_even(&self, name: &str) -> Result<()> {
        let mut fields = self.within(name);
        let Some((first, Field { rows, .. })) = fields.next() else { return Ok(()) };
        fields.find(|(_, field)| field.rows != *rows).map_or(Ok(()), |(other, field)| {
            Err(usage!(
                "the field {first:?} has {rows} rows, but {other:?} has {}; pick some with columns, \
                 or one with select, or pass row_dims=\"all\" if each tensor is one sample",
                field.rows
            ))
        })
    }

    pub fn field(&mut self, name: &str) -> Result<&mut Field> {
        let known = schema::position(&self.fields, name, self.last_field);
        if known.is_none() {
            self.fields.push((name.to_owned(), Field::default()));
            limits::check_fields(self.fields.len())?;
        }
        self.last_field = known.unwrap_or(self.fields.len() - 1);
        Ok(&mut self.fields[self.last_field].1)
    }

    /// Adds every row of a view of at least one dimension.
    pub fn add(&mut self, view: &View, name: &str, meaning: Meaning) -> Result<()> {
        self.tensors += 1;
        limits::check_elements(self.tensors)?;
        if view.is_empty() {
            return self.field(name).map(|field| field.gaps.push(field.rows));
        }
        let storage = match view.storage {
            Place::Numbered(number) => (self.locate)(number)?,
            Place::Known(storage) => storage,
        };
        let mut view = view.clone();
        if view.text.is_some() && view.dimensions.len() > 1 {
            return Err(usage!(
                "a row of {name:?} has several texts; pass row_dims=0, or leave it out"
            ));
        }
        view.dimensions.extend(view.text.map(|(_, length)| (length, view.dtype.size() as u64)));
        view.check(&storage)?;
        let (&(rows, stride), inner) = view.dimensions.split_first().expect("it has a dimension");
        let (dtype, big_endian, text) = (view.dtype, view.big_endian, view.text.map(|text| text.0));
        let layout =
            Layout { dtype, big_endian, dimensions: inner.into(), text, source: storage.source };
        self.bytes = self.bytes.saturating_add(rows * layout.bytes());

        let origin = Origin { file: self.input.number, line: 0 };
        let of = Type::new(self.kind(&layout, name, meaning)?, origin);
        let count = self.layouts.len() as u32;
        let layout = *self.layouts.entry(layout).or_insert(count);

        let field = self.field(name)?;
        field.of.join(of).map_err(|conflict| conflict.within(name).explain(|_| None))?;
        let offset = storage.offset + view.offset;
        match field.pieces.last_mut() {
            Some(last)
                if storage.source == Source::Inline && last.is_before(offset, stride, layout) =>
            {
                last.rows += rows
            }
            _ => field.pieces.push(Piece { first: field.rows, rows, offset, stride, layout }),
        }
        field.rows = field.rows.saturating_add(rows);
        Ok(())
    }

    fn kind(&self, layout: &Layout, name: &str, meaning: Meaning) -> Result<Kind> {
        let stored = layout.dtype;
        let dtype = match (layout.text, self.input.options.cast) {
            (Some(Coding::Bytes), _) => return Ok(Kind::Bytes),
            (Some(_), _) => return Ok(Kind::Text),
            (_, cast) if !name.is_empty() => schema::cast_among_fields(stored, cast),
            (_, Some(cast)) if !number::can_convert(stored, cast) => {
                return Err(usage!("cast cannot convert {} to {}", stored.name(), cast.name()));
            }
            (_, cast) => cast.unwrap_or(stored),
        };
        let shape = layout.dimensions.iter().map(|&(size, _)| size).collect();
        Ok(Kind::Number(Number { dtype, shape, meaning }))
    }

    /// `style` is that of a row with named fields.
    pub fn finish(self, style: Style) -> Result<Outline<Contents>> {
        self.check_even("")?;
        let mut gapped = self.fields.iter().filter(|(_, field)| !field.gaps.is_empty());
        if let Some((first, Field { gaps, .. })) = gapped.next()
            && let Some((other, _)) = gapped.find(|(_, field)| field.gaps != *gaps)
        {
            return Err(usage!(
                "{first:?} and {other:?} have empty tensors in different places, so their rows do not pair up"
            ));
        }
        let Self { input, bytes, inline, .. } = self;
        let rows = self.fields.first().map_or(0, |(_, field)| field.rows);
        let mut layouts: Vec<_> = self.layouts.into_iter().collect();
        layouts.sort_by_key(|&(_, number)| number);
        let layouts: Vec<_> = layouts.into_iter().map(|(layout, _)| layout).collect();

        let row_bytes = bytes.div_ceil(rows.max(1)).max(1);
        // A block is worth what has to be unpacked for it.
        let unpacked = layouts.iter().map(|layout| match layout.source {
            Source::File | Source::Inline => 0,
            Source::Latin1(member) => member.size,
            Source::Deflated(_) => u64::MAX,
        });
        let block_bytes = unpacked.fold(input.options.plain_block_bytes(), u64::max);
        let step = (block_bytes / row_bytes).min(rows).max(1);
        Allowance::of_block(input.object.size, input.options.shuffle_window)
            .check(step.min(rows) * row_bytes)?;
        if rows / step > 16 * limits::ELEMENTS as u64 {
            return Err(usage!(
                "it has more blocks than the limit; raise shuffle_window, or stride"
            ));
        }
        let cuts = (0..rows).step_by(step as usize).map(|first| {
            let count = step.min(rows - first);
            Cut::new(count, count * row_bytes, first..first + count)
        });

        let parts =
            self.fields.into_iter().map(|(name, f)| ((name.clone(), f.of), (name, f.pieces)));
        let (mut types, fields): (Vec<_>, Vec<_>) = parts.unzip();
        let schema = match types.iter().position(|(name, _)| name.is_empty()) {
            None => Type::new(Kind::Struct(types, style), Origin { file: input.number, line: 0 }),
            Some(_) if types.len() == 1 => types.remove(0).1,
            Some(_) => return Err(usage!("it has both bare tensors and dicts; pick with select")),
        };
        let contents = Contents { fields, layouts, inline };
        Ok(Outline {
            warnings: Vec::new(),
            schema,
            unwanted: Vec::new(),
            cuts: cuts.collect(),
            contents,
        })
    }
}
