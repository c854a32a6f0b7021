//! Which rows of which tensors are a file's samples. docs/files.md gives the rules.

use super::{
    Contents,
    fields::{Fields, Locate},
    plain, tuples,
    value::{self, Value, View},
};
use crate::{
    error::{Error, Result, bad, usage},
    limits::{self, Allowance},
    options::{Dimensions, Options, Rows, is_within},
    outline::{Input, Outline},
    schema::{Kind, Meaning, Number, Style, Type},
};

const NAMES_KEPT: usize = 64;

struct Chooser<'a> {
    options: &'a Options,
    fields: Fields<'a>,
    /// All of Python's own values are read, and not only those that `columns` names.
    reads_plain: bool,
    /// A vector has a row for each number.
    are_columns: bool,
    /// The lists around the value at hand.
    lists: usize,
    unwanted: Vec<String>,
    /// Where Python's values are passed over. The name is empty for those outside of any dict.
    left_out: Vec<String>,
}

/// The outline of a file that holds `root`.
pub fn outline(input: &Input<'_>, root: &Value, locate: Locate<'_>) -> Result<Outline<Contents>> {
    let options = input.options;
    if !root.holds_tensors() && options.columns.is_empty() && !is_empty(root) {
        return Err(bad!(
            "it holds no tensor; to read Python's numbers or texts, name them with columns"
        ));
    }
    let select = options.select.as_deref();
    let (root, select) =
        select.and_then(|key| root.get(key)).map_or((root, select), |it| (it, None));
    let are_columns = matches!(root, Value::Dataset(_));
    let mut read =
        |root: &Value, style| choose(input, root, select, (style, are_columns), &mut *locate);
    let Some(records) = tuples::as_records(root).filter(|_| select.is_none()) else {
        return read(root, Style::Tensors);
    };
    if are_columns || tuples::are_named(&options.columns) {
        return read(&records, Style::Places);
    }
    match read(root, Style::Tensors) {
        Ok(mut outline) => {
            let is_settled = options.row_dims.is_some() || !outline.warnings.is_empty();
            outline.warnings.extend(tuples::doubt(root).filter(|_| !is_settled));
            Ok(outline)
        }
        // Their parts are not alike, so they are fields.
        Err(error @ Error::Usage(_)) => read(&records, Style::Places)
            .map_err(|own| if tuples::doubt(root).is_some() { own } else { error }),
        Err(error) => Err(error),
    }
}

fn is_empty(value: &Value) -> bool {
    value.items().is_some_and(<[_]>::is_empty)
}

fn choose(
    input: &Input<'_>,
    root: &Value,
    select: Option<&str>,
    (style, are_columns): (Style, bool),
    locate: Locate<'_>,
) -> Result<Outline<Contents>> {
    let (options, mut locate) = (input.options, |number| locate(number));
    let mut chooser = Chooser {
        options,
        fields: Fields::new(input, &mut locate),
        reads_plain: style == Style::Places && options.columns.is_empty(),
        are_columns,
        lists: 0,
        unwanted: Vec::new(),
        left_out: Vec::new(),
    };
    chooser.walk(root, "", select)?;
    let Chooser { fields, unwanted, left_out, .. } = chooser;
    if let Some(select) = &options.select
        && fields.tensors + unwanted.len() == 0
        && !is_empty(root)
    {
        return Err(usage!("select={select} picks no tensor"));
    }
    // A stride of 0 lets a few bytes stand for any number of rows.
    Allowance::of_file(input.object.size, options.shuffle_window).check(fields.bytes)?;
    let mut outline = Outline { unwanted, ..fields.finish(style)? };
    outline.warnings.extend(doubt(input, &outline, &left_out));
    Ok(outline)
}

fn doubt(input: &Input<'_>, outline: &Outline<Contents>, left_out: &[String]) -> Option<String> {
    let is_vector =
        |of: &Type| matches!(of.kind, Kind::Number(Number { meaning: Meaning::Vector, .. }));
    let is_one_row = matches!(&outline.cuts[..], [only] if only.rows == 1);
    let has_vectors =
        is_vector(&outline.schema) || outline.schema.fields().iter().any(|(_, it)| is_vector(it));
    match left_out {
        [] if is_one_row && has_vectors && input.is_alone && input.options.row_dims.is_none() => Some(
            "it is read as one sample, since a vector is one row; pass row_dims=0 if each number is \
             a row, seq_len if they are tokens, or else row_dims=1"
                .into(),
        ),
        [] => None,
        [name] if name.is_empty() => Some(
            "values beside its tensors are left out; pass columns=[\"0\", \"1\"] to read the parts \
             of tuples as fields, or select to pick one part"
                .into(),
        ),
        names => Some(format!("{names:?} are left out, as they are not tensors; name what to read with columns")),
    }
}

fn note(names: &mut Vec<String>, name: &str) {
    if names.len() < NAMES_KEPT && !names.iter().any(|known| known == name) {
        names.push(name.to_owned());
    }
}

impl Chooser<'_> {
    /// Adds the rows of a value, with `select` applied to each of its elements.
    fn walk(&mut self, value: &Value, name: &str, select: Option<&str>) -> Result<()> {
        match (value, select) {
            (Value::Tensor(view), None) => self.tensor(view, name),
            (Value::Tensor(view), Some(select)) => self.stacked(view, name, select),
            (Value::List(items) | Value::Tuple(items), _) => {
                self.lists += 1;
                for item in items.iter() {
                    match select {
                        Some(select) => self.walk(&item.select(select)?, name, None),
                        None => self.walk(item, name, None),
                    }?;
                }
                self.lists -= 1;
                Ok(())
            }
            (Value::Dataset(_), _) => Err(usage!(
                "a TensorDataset is read only as a whole file, or by select as a key's value"
            )),
            (Value::Dict(_), _) => self.dict(value, name, select),
            (Value::Refused(error), _) => Err(error.clone()),
            _ => {
                note(&mut self.left_out, name);
                Ok(())
            }
        }
    }

    /// How many dimensions count the rows, by `row_dims`.
    fn outer(&self, view: &View) -> Option<usize> {
        self.options.row_dims.map(|row_dims| match row_dims {
            Dimensions::Last(count) => view.dimensions.len().saturating_sub(count.into()),
            Dimensions::All => 0,
        })
    }

    fn tensor(&mut self, view: &View, name: &str) -> Result<()> {
        let has_rows = view.dimensions.len() > usize::from(view.text.is_none());
        self.split(view, name, self.outer(view).unwrap_or(has_rows.into()))
    }

    /// Adds the rows along its first `outer` dimensions, or the last ones if `rows` asks for those.
    fn split(&mut self, view: &View, name: &str, outer: usize) -> Result<()> {
        match (outer, &view.dimensions[..]) {
            (0, [_]) => self.one(view, name, Meaning::Vector),
            (0, _) => self.one(view, name, Meaning::Row),
            (1, &[(count @ 1.., _), ..]) if self.options.rows == Rows::Last => {
                self.one(&view.at(0, count - 1), name, Meaning::Row)
            }
            _ if outer == 1 || view.is_empty() => self.fields.add(view, name, Meaning::Row),
            (_, &[(count, stride), (inner, step), ..])
                if (outer > 2 || self.options.rows == Rows::All)
                    && inner.checked_mul(step) == Some(stride) =>
            {
                let mut joined = view.at(0, 0);
                joined.dimensions[0].0 = count.saturating_mul(inner);
                self.split(&joined, name, outer - 1)
            }
            _ => self.each(view, |this, element| this.split(element, name, outer - 1)),
        }
    }

    /// For each index of its first dimension.
    fn each(&mut self, view: &View, add: impl Fn(&mut Self, &View) -> Result<()>) -> Result<()> {
        let elements = view.dimensions[0].0;
        limits::check_elements(elements as usize)?;
        (0..elements).try_for_each(|index| add(self, &view.at(0, index)))
    }

    fn one(&mut self, view: &View, name: &str, meaning: Meaning) -> Result<()> {
        let mut view = view.clone();
        view.dimensions.insert(0, (1, 0));
        self.fields.add(&view, name, meaning)
    }

    /// A tensor that stands for the list of its rows.
    fn stacked(&mut self, view: &View, name: &str, select: &str) -> Result<()> {
        let length = view.dimensions.get(1).map_or(0, |&(size, _)| size);
        let selected =
            view.at(1.min(view.dimensions.len()), value::index(select, length, "a tensor")?);
        let inner = selected.at(0, 0);
        match self.outer(&inner).unwrap_or((inner.dimensions.len() > 1).into()) {
            0 => self.fields.add(&selected, name, Meaning::Row),
            outer => self.each(&selected, |this, element| this.split(element, name, outer)),
        }
    }

    fn dict(&mut self, dict: &Value, name: &str, select: Option<&str>) -> Result<()> {
        if let Some(key) = select.filter(|key| key.parse::<i64>().is_err()) {
            return Err(dict.no_key(key));
        }
        let mut parts = Vec::new();
        self.flatten(dict, name, &mut parts)?;
        let tensors = || parts.iter().filter_map(|(_, value)| value.tensor());
        let heights: Vec<_> = tensors()
            .filter(|view| view.dimensions.len() > 1)
            .map(|view| view.dimensions[0].0)
            .collect();
        // Labels `[batch, seq]` are cut as the activations `[batch, seq, width]` beside them are.
        let wanted = parts.iter().filter(|(name, _)| self.wants(name));
        let deepest = wanted.filter_map(|(_, it)| it.tensor()).max_by_key(|it| it.dimensions.len());
        let grid = deepest
            .filter(|_| select.is_none())
            .and_then(|view| Some(view.shape()[..self.outer(view)?].to_vec()));

        let before = self.fields.rows_within(name).max().unwrap_or(0);
        let (mut most, mut vectors) = (0, Vec::new());
        for (name, value) in &parts {
            match (value, &grid) {
                _ if !self.wants(name) => note(&mut self.unwanted, name),
                _ if !value.holds_tensors() => {
                    let rows = self.plain_rows(value, &heights);
                    plain::add(&mut self.fields, rows, name)?;
                }
                (Value::Tensor(view), Some(grid)) if view.shape().starts_with(grid) => {
                    self.split(view, name, grid.len())?;
                }
                (Value::Tensor(view), _) if view.dimensions.len() < 2 => {
                    // It keeps its place among the fields, though its rows have to wait for the others'.
                    self.fields.field(name)?;
                    vectors.push((name, view));
                }
                _ => {
                    self.walk(value, name, select)?;
                    most = most.max(self.fields.latest_rows());
                }
            }
        }
        let lists = self.lists;
        let has_list_of = |size| {
            let columns = parts.iter().filter(|(_, it)| it.holds_tensors() || lists == 0);
            columns.filter_map(|(_, it)| it.items()).any(|items| items.len() as u64 == size)
        };
        let has_texts = |size| tensors().any(|view| view.text.is_some() && view.shape() == [size]);
        let added = most.saturating_sub(before);
        for (name, view) in vectors {
            match view.dimensions.first() {
                Some(&(size, _))
                    if select.is_none()
                        && (self.are_columns || heights.contains(&size) || has_texts(size)) =>
                {
                    self.split(view, name, 1)
                }
                Some(&(size, _)) if size == added || (size > 1 && has_list_of(size)) => {
                    self.fields.add(view, name, Meaning::Row)
                }
                _ => self.tensor(view, name),
            }?;
        }
        self.fields.check_even(name)
    }

    /// A list has a row for each element. But as for tensors, one of numbers within a listed record
    /// is one row, unless a tensor beside it has that many.
    fn plain_rows<'v>(&self, value: &'v Value, heights: &[u64]) -> &'v [Value] {
        let whole = std::slice::from_ref(value);
        let Some(items) = value.items() else { return whole };
        let is_vector = items.iter().all(|item| item.items().is_none());
        let is_column = self.lists == 0 || heights.contains(&(items.len() as u64));
        match self.options.row_dims {
            Some(Dimensions::All) => whole,
            Some(Dimensions::Last(0)) => items,
            _ if is_vector && !is_column => whole,
            _ => items,
        }
    }

    fn wants(&self, name: &str) -> bool {
        self.options.wants(name)
            || self.options.columns.iter().any(|column| is_within(column, name))
    }

    /// The values of a dict and of the dicts within it that may be read, with dotted names.
    fn flatten<'v>(
        &mut self,
        value: &'v Value,
        name: &str,
        into: &mut Vec<(String, &'v Value)>,
    ) -> Result<()> {
        let dot = if name.is_empty() { "" } else { "." };
        match value {
            Value::Dict(entries) => {
                for (key, value) in entries.iter() {
                    self.flatten(value, &format!("{name}{dot}{key}"), into)?;
                }
            }
            _ if value.holds_tensors()
                || self.reads_plain
                || self.options.columns.iter().any(|it| it == name) =>
            {
                into.push((name.to_owned(), value));
            }
            _ if !self.options.wants(name) => note(&mut self.unwanted, name),
            Value::None => {}
            _ => note(&mut self.left_out, name),
        }
        limits::check_fields(into.len())
    }
}
