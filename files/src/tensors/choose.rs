//! Which rows of which tensors are a file's samples. docs/files.md gives the rules.

use std::collections::HashMap;

use super::{
    Contents, Layout, Piece,
    value::{self, Storage, Value, View},
};
use crate::{
    error::{Result, bad, usage},
    limits::{self, Allowance},
    number,
    options::{Rows, is_within},
    outline::{Cut, Input, Outline},
    schema::{self, Kind, Meaning, Number, Origin, Style, Type},
};

#[derive(Default)]
struct Field {
    of: Type,
    rows: u64,
    pieces: Vec<Piece>,
    /// The count of rows before each empty tensor.
    gaps: Vec<u64>,
}

pub struct Chooser<'a> {
    input: &'a Input<'a>,
    locate: &'a mut dyn FnMut(usize) -> Result<Storage>,
    fields: Vec<(String, Field)>,
    unwanted: Vec<String>,
    layouts: HashMap<Layout, u32>,
    last_field: usize,
    tensors: usize,
    /// The bytes of all rows.
    pub bytes: u64,
}

/// The outline of a file that holds `root`. `locate` is asked only for the storages that are needed.
pub fn outline(
    input: &Input<'_>,
    root: &Value,
    locate: &mut dyn FnMut(usize) -> Result<Storage>,
) -> Result<Outline<Contents>> {
    let is_empty = matches!(root, Value::List(items) if items.is_empty());
    if !root.holds_tensors() && !is_empty {
        return Err(bad!("it holds no tensor"));
    }
    let mut chooser = Chooser::new(input, locate);
    let select = input.options.select.as_deref();
    match select.and_then(|key| root.get(key)) {
        Some(value) => chooser.walk(value, "", None)?,
        None => chooser.walk(root, "", select)?,
    }
    if let Some(select) =
        select.filter(|_| chooser.tensors + chooser.unwanted.len() == 0 && !is_empty)
    {
        return Err(usage!("select={select} picks no tensor"));
    }
    // A stride of 0 lets a few bytes stand for any number of rows.
    Allowance::of_file(input.object.size, input.options.shuffle_window).check(chooser.bytes)?;
    chooser.finish()
}

impl<'a> Chooser<'a> {
    pub fn new(input: &'a Input<'a>, locate: &'a mut dyn FnMut(usize) -> Result<Storage>) -> Self {
        Self {
            input,
            locate,
            fields: Vec::new(),
            unwanted: Vec::new(),
            layouts: HashMap::new(),
            last_field: 0,
            tensors: 0,
            bytes: 0,
        }
    }

    /// Adds the rows of a value, with `select` applied to each of its elements.
    fn walk(&mut self, value: &Value, name: &str, select: Option<&str>) -> Result<()> {
        match (value, select) {
            (Value::Tensor(view), None) => self.tensor(view, name),
            (Value::Tensor(view), Some(select)) => self.stacked(view, name, select),
            (Value::List(items), None) => {
                items.iter().try_for_each(|item| self.walk(item, name, None))
            }
            (Value::List(items), Some(select)) => {
                items.iter().try_for_each(|item| self.walk(&item.select(select)?, name, None))
            }
            (Value::Dict(_), _) => self.dict(value, name, select),
            (Value::Refused(error), _) => Err(error.clone()),
            (Value::Other, _) => Ok(()),
        }
    }

    fn tensor(&mut self, view: &View, name: &str) -> Result<()> {
        match view.dimensions.len() {
            0 => self.one(view, name, Meaning::Row),
            1 => self.one(view, name, Meaning::Vector),
            _ => self.rows(view, name),
        }
    }

    fn one(&mut self, view: &View, name: &str, meaning: Meaning) -> Result<()> {
        let mut view = view.clone();
        view.dimensions.insert(0, (1, 0));
        self.add(&view, name, meaning)
    }

    /// Those of its first dimension that `rows` asks for.
    fn rows(&mut self, view: &View, name: &str) -> Result<()> {
        match (self.input.options.rows, view.dimensions[0].0) {
            (Rows::Last, count @ 1..) => self.one(&view.at(0, count - 1), name, Meaning::Row),
            _ => self.add(view, name, Meaning::Row),
        }
    }

    /// A tensor that stands for the list of its rows.
    fn stacked(&mut self, view: &View, name: &str, select: &str) -> Result<()> {
        let length = view.dimensions.get(1).map_or(0, |&(size, _)| size);
        let selected =
            view.at(1.min(view.dimensions.len()), value::index(select, length, "a tensor")?);
        match selected.dimensions[..] {
            [_] | [_, _] => self.add(&selected, name, Meaning::Row),
            _ => {
                let elements = selected.dimensions[0].0;
                limits::check_elements(elements as usize)?;
                (0..elements).try_for_each(|index| self.rows(&selected.at(0, index), name))
            }
        }
    }

    fn dict(&mut self, dict: &Value, name: &str, select: Option<&str>) -> Result<()> {
        if let Some(key) = select.filter(|key| key.parse::<i64>().is_err()) {
            return Err(dict.no_key(key));
        }
        let mut parts = Vec::new();
        flatten(dict, name, &mut parts)?;
        let first_size = |value: &Value, least| match value {
            Value::Tensor(view) if view.dimensions.len() >= least => Some(view.dimensions[0].0),
            _ => None,
        };
        let heights: Vec<_> = parts.iter().filter_map(|(_, value)| first_size(value, 2)).collect();

        let (before, mut most, mut vectors) =
            (self.rows_within(name).max().unwrap_or(0), 0, Vec::new());
        for (name, value) in &parts {
            let columns = &self.input.options.columns;
            if !self.input.options.wants(name) && !columns.iter().any(|c| is_within(c, name)) {
                if self.unwanted.len() < 64 && !self.unwanted.contains(name) {
                    self.unwanted.push(name.clone());
                }
            } else if let (Value::Tensor(view), None) = (value, first_size(value, 2)) {
                // It keeps its place among the fields, though its rows have to wait for the others'.
                self.field(name)?;
                vectors.push((name, view));
            } else {
                self.walk(value, name, select)?;
                most =
                    most.max(self.fields.get(self.last_field).map_or(0, |(_, field)| field.rows));
            }
        }
        let is_list_of =
            |value: &Value, size| matches!(value, Value::List(items) if items.len() as u64 == size);
        let added = most.saturating_sub(before);
        for (name, view) in vectors {
            match view.dimensions.first() {
                Some((size, _)) if select.is_none() && heights.contains(size) => {
                    self.rows(view, name)
                }
                Some((size, _))
                    if *size == added
                        || (*size > 1 && parts.iter().any(|(_, v)| is_list_of(v, *size))) =>
                {
                    self.add(view, name, Meaning::Row)
                }
                _ => self.tensor(view, name),
            }?;
        }
        self.check_even(name)
    }

    fn rows_within(&self, name: &str) -> impl Iterator<Item = u64> {
        self.within(name).map(|(_, field)| field.rows)
    }

    fn within(&self, name: &str) -> impl Iterator<Item = &(String, Field)> {
        self.fields.iter().filter(move |(own, _)| name.is_empty() || is_within(own, name))
    }

    fn check_even(&self, name: &str) -> Result<()> {
        let mut fields = self.within(name);
        let Some((first, Field { rows, .. })) = fields.next() else { return Ok(()) };
        fields.find(|(_, field)| field.rows != *rows).map_or(Ok(()), |(other, field)| {
            Err(usage!(
                "the field {first:?} has {rows} rows, but {other:?} has {}; pick some with columns, \
                 or one with select",
                field.rows
            ))
        })
    }

    fn field(&mut self, name: &str) -> Result<&mut Field> {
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
        let storage = (self.locate)(view.storage)?;
        view.check(&storage)?;
        let (&(rows, stride), inner) = view.dimensions.split_first().expect("it has a dimension");
        let (dtype, big_endian, deflated) = (view.dtype, view.big_endian, storage.deflated);
        let layout = Layout { dtype, big_endian, dimensions: inner.into(), deflated };
        self.bytes = self.bytes.saturating_add(rows * layout.bytes());

        let delivered = match self.input.options.cast {
            cast if !name.is_empty() => schema::cast_among_fields(dtype, cast),
            Some(cast) if !number::can_convert(dtype, cast) => {
                return Err(usage!("cast cannot convert {} to {}", dtype.name(), cast.name()));
            }
            cast => cast.unwrap_or(dtype),
        };
        let shape = inner.iter().map(|&(size, _)| size).collect();
        let origin = Origin { file: self.input.number, line: 0 };
        let of = Type::new(Kind::Number(Number { dtype: delivered, shape, meaning }), origin);
        let count = self.layouts.len() as u32;
        let layout = *self.layouts.entry(layout).or_insert(count);

        let field = self.field(name)?;
        field.of.join(of).map_err(|conflict| conflict.within(name).explain(|_| None))?;
        let offset = storage.offset + view.offset;
        field.pieces.push(Piece { first: field.rows, rows, offset, stride, layout });
        field.rows = field.rows.saturating_add(rows);
        Ok(())
    }

    pub fn finish(self) -> Result<Outline<Contents>> {
        self.check_even("")?;
        let mut gapped = self.fields.iter().filter(|(_, field)| !field.gaps.is_empty());
        if let Some((first, Field { gaps, .. })) = gapped.next()
            && let Some((other, _)) = gapped.find(|(_, field)| field.gaps != *gaps)
        {
            return Err(usage!(
                "{first:?} and {other:?} have empty tensors in different places, so their rows do not pair up"
            ));
        }
        let Self { input, unwanted, bytes, .. } = self;
        let rows = self.fields.first().map_or(0, |(_, field)| field.rows);
        let mut layouts: Vec<_> = self.layouts.into_iter().collect();
        layouts.sort_by_key(|&(_, number)| number);
        let layouts: Vec<_> = layouts.into_iter().map(|(layout, _)| layout).collect();

        let row_bytes = bytes.div_ceil(rows.max(1)).max(1);
        let mut step = (input.options.block_bytes() / row_bytes).max(1);
        if layouts.iter().any(|layout| layout.deflated.is_some()) {
            step = rows;
        }
        Allowance::of_block(input.object.size, input.options.shuffle_window)
            .check(step.min(rows) * row_bytes)?;
        if rows / step > 16 * limits::ELEMENTS as u64 {
            return Err(usage!(
                "it has more blocks than the limit; raise shuffle_window, or stride"
            ));
        }
        let cuts = (0..rows).step_by(step as usize).map(|first| {
            let count = step.min(rows - first);
            Cut { rows: count, weight: count * row_bytes, range: first..first + count }
        });

        let parts =
            self.fields.into_iter().map(|(name, f)| ((name.clone(), f.of), (name, f.pieces)));
        let (mut types, fields): (Vec<_>, Vec<_>) = parts.unzip();
        let schema = match types.iter().position(|(name, _)| name.is_empty()) {
            None => Type::new(
                Kind::Struct(types, Style::Tensors),
                Origin { file: input.number, line: 0 },
            ),
            Some(_) if types.len() == 1 => types.remove(0).1,
            Some(_) => return Err(usage!("it has both bare tensors and dicts; pick with select")),
        };
        let contents = Contents { fields, layouts };
        Ok(Outline { warnings: Vec::new(), schema, unwanted, cuts: cuts.collect(), contents })
    }
}

/// The values of a dict and of the dicts within it that hold tensors, with dotted names.
fn flatten<'a>(value: &'a Value, name: &str, into: &mut Vec<(String, &'a Value)>) -> Result<()> {
    let Value::Dict(entries) = value else {
        into.extend(value.holds_tensors().then(|| (name.to_owned(), value)));
        return limits::check_fields(into.len());
    };
    let dot = if name.is_empty() { "" } else { "." };
    entries.iter().try_for_each(|(key, value)| flatten(value, &format!("{name}{dot}{key}"), into))
}
