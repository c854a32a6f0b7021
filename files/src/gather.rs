//! Rows of decoded blocks as a batch. docs/files.md tells what each type becomes.

use shardfeed_proto::{
    DType, copy,
    layout::{Layout, Planner},
    v1::{Mapping, Node, Null, Sequence, node::Kind as Value},
};

use crate::{
    Misread,
    block::Row,
    images,
    number::{self, Class},
    schema::{Kind, Meaning, Number, Raw, Style, Type},
    text::json,
};

/// What to make of a batch's rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Collated,
    /// The only row as it is.
    Single,
    /// A list of the rows as they are.
    Listed,
}

/// A batch's tree, and where its bytes are to come from.
pub struct Gathered<'a> {
    pub root: Node,
    planner: Planner,
    rows: &'a [Row<'a>],
    copies: Vec<(usize, &'a [u8])>,
    /// Columns of numbers, which have a cell in each row, with the size of a cell.
    cells: Vec<(usize, &'a Type, usize)>,
    images: Option<images::Batch<'a>>,
    /// Where the tensor of each row's image starts.
    tensors: Vec<usize>,
}

pub fn dict(fields: impl Iterator<Item = (String, Node)>) -> Node {
    let (keys, values) = fields.map(|(name, value)| (Node::from(Value::Text(name)), value)).unzip();
    Value::Mapping(Mapping { keys, values }).into()
}

pub fn list(items: impl Iterator<Item = Node>) -> Node {
    Value::List(Sequence { items: items.collect() }).into()
}

impl<'a> Gathered<'a> {
    pub(crate) fn new(
        schema: &'a Type,
        rows: &'a [Row<'a>],
        form: Form,
        images: Option<images::Batch<'a>>,
    ) -> Self {
        let mut this = Self {
            root: Node::default(),
            planner: Planner::default(),
            rows,
            copies: Vec::new(),
            cells: Vec::new(),
            images,
            tensors: Vec::new(),
        };
        this.root = match form {
            Form::Collated => this.column(schema),
            Form::Single => this.value(schema, rows[0], true),
            Form::Listed => this.values(schema),
        };
        this
    }

    /// Its tree, and the bytes that the spans refer to.
    pub fn into_parts(self, about_to: &dyn Fn(usize)) -> Result<(Node, Vec<u8>), Misread> {
        let mut payload = vec![0; self.planner.size()];
        self.write(&mut payload, about_to).map(|()| (self.root, payload))
    }

    /// Call it once, when the root is final.
    pub fn layout(&mut self) -> Layout {
        std::mem::take(&mut self.planner).finish(&self.root)
    }

    /// Only an image can fail. `about_to` is told the offset of each one's row.
    pub fn write(&self, payload: &mut [u8], about_to: &dyn Fn(usize)) -> Result<(), Misread> {
        for (index, &(offset, bytes)) in self.copies.iter().enumerate() {
            self.copies
                .get(index + copy::AHEAD)
                .into_iter()
                .for_each(|later| copy::prefetch(later.1));
            copy::fill(payload, offset, bytes);
        }
        for &(offset, column, size) in &self.cells {
            for (target, row) in payload[offset..].chunks_exact_mut(size).zip(self.rows) {
                target.copy_from_slice(&row.values(column)[row.index * size..][..size]);
            }
        }
        let Some(images) = &self.images else { return Ok(()) };
        self.tensors.iter().enumerate().try_for_each(|(offset, &start)| {
            about_to(offset);
            images.decode(offset, &mut payload[start..][..images.size(offset)])
        })
    }

    /// A tensor for the next row's image or, if they are `stacked`, for all. `None` for any other field.
    fn image(&mut self, of: &Type, stacked: bool) -> Option<Node> {
        let images = self.images.as_ref().filter(|images| images.field.slot == of.slot)?;
        let (next, count) = (self.tensors.len(), if stacked { self.rows.len() } else { 1 });
        let shape =
            stacked.then_some(count as u64).into_iter().chain(images.each[next].1).collect();
        let (node, span) = self.planner.tensor(images.options.dtype(), shape);
        self.tensors.extend((0..count).map(|row| span.offset as usize + row * images.size(next)));
        Some(node)
    }

    fn column(&mut self, of: &'a Type) -> Node {
        if let Some(images) = self.images.as_ref().filter(|images| images.field.slot == of.slot) {
            let stacked = images.options.size.is_some().then(|| self.image(of, true)).flatten();
            return stacked.unwrap_or_else(|| self.values(of));
        }
        let count = self.rows.len() as u64;
        let no_null = || !of.nullable && !self.rows.iter().any(|row| row.is_null(of));
        match &of.kind {
            Kind::Struct(fields, Style::Places) => {
                list(fields.iter().map(|(_, it)| self.column(it)))
            }
            Kind::Struct(fields, _) => {
                dict(fields.iter().map(|(name, field)| (name.clone(), self.column(field))))
            }
            Kind::Number(number) if number::is_float(number.dtype) || no_null() => {
                let shape = [&[count], &number.shape[..]].concat();
                let (node, span) = self.planner.tensor(number.dtype, shape);
                self.cells.push((span.offset as usize, of, number.bytes()));
                node
            }
            _ => self.stack(of).unwrap_or_else(|| self.values(of)),
        }
    }

    /// One tensor for lists, if the schema promises one shape and these rows keep to it.
    fn stack(&mut self, of: &'a Type) -> Option<Node> {
        let (mut inner, mut promised) = (of, Vec::new());
        while let (Kind::List(item, length), false) = (&inner.kind, inner.nullable) {
            promised.push((*length)?);
            inner = item;
        }
        let Kind::Number(Number { dtype, .. }) = inner.kind else { return None };
        if inner.nullable && !number::is_float(dtype) {
            return None;
        }
        let mut shape = Vec::new();
        let alike = |&row| Some(dense(of, row, &mut shape)?.1).filter(|_| shape == promised);
        let pieces: Vec<_> = self.rows.iter().map(alike).collect::<Option<_>>()?;
        promised.insert(0, pieces.len() as u64);
        Some(self.tensor(dtype, promised, pieces))
    }

    fn tensor(
        &mut self,
        dtype: DType,
        shape: Vec<u64>,
        pieces: impl IntoIterator<Item = &'a [u8]>,
    ) -> Node {
        let (node, span) = self.planner.tensor(dtype, shape);
        let mut offset = span.offset as usize;
        for piece in pieces {
            self.copies.push((offset, piece));
            offset += piece.len();
        }
        node
    }

    fn values(&mut self, of: &'a Type) -> Node {
        list(self.rows.iter().map(|&row| self.value(of, row, true)))
    }

    /// One row's value. Unless it is `outermost`, that is within no list, it holds no tensor.
    fn value(&mut self, of: &'a Type, row: Row<'a>, outermost: bool) -> Node {
        if let Some(image) = self.image(of, false) {
            return image;
        }
        let nan = outermost && matches!(&of.kind, Kind::Number(n) if number::is_float(n.dtype));
        if row.is_null(of) && !nan {
            return Value::Null(Null {}).into();
        }
        match &of.kind {
            Kind::Null | Kind::Cells(_) => Value::Null(Null {}).into(),
            Kind::Number(number) => {
                let bytes = &row.values(of)[row.index * number.bytes()..][..number.bytes()];
                let alone = scalar(number, bytes).map(Node::from);
                alone.unwrap_or_else(|| self.tensor(number.dtype, number.shape.clone(), [bytes]))
            }
            Kind::Text => {
                let bytes = &row.values(of)[row.extent(of)];
                // The strict check is several times as fast.
                let text = str::from_utf8(bytes)
                    .map_or_else(|_| String::from_utf8_lossy(bytes), Into::into);
                Value::Text(text.into()).into()
            }
            Kind::Json(_) => json::node(&row.values(of)[row.extent(of)]),
            Kind::Bytes => {
                let bytes = &row.values(of)[row.extent(of)];
                let span = self.planner.span(bytes.len());
                self.copies.push((span.offset as usize, bytes));
                Value::Blob(span).into()
            }
            Kind::List(item, _) => {
                let mut shape = Vec::new();
                match outermost.then(|| dense(of, row, &mut shape)).flatten() {
                    Some((dtype, bytes)) => self.tensor(dtype, shape, [bytes]),
                    None => list(row.extent(of).map(|at| self.value(item, row.at(at), false))),
                }
            }
            Kind::Struct(fields, style @ (Style::Tuple | Style::Places)) => {
                let outermost = *style == Style::Places;
                let items = fields.iter().map(|(_, it)| self.value(it, row, outermost)).collect();
                Value::Tuple(Sequence { items }).into()
            }
            Kind::Struct(fields, style) => {
                let may_lack = |field: &Type| {
                    *style == Style::Members || matches!(field.kind, Kind::Json(Raw::Field))
                };
                let there = fields.iter().filter(|(_, f)| !(may_lack(f) && row.is_null(f)));
                dict(there.map(|(name, field)| (name.clone(), self.value(field, row, outermost))))
            }
        }
    }
}

/// A table's number as Python's. `None` for a tensor's, and for one that 64 signed bits cannot hold.
fn scalar(number: &Number, bytes: &[u8]) -> Option<Value> {
    let wide = |to| {
        let mut wide = [0; 8];
        number::convert(number.dtype, bytes, to, &mut wide).ok().map(|()| wide)
    };
    match Class::of(number.dtype)? {
        _ if matches!(number.meaning, Meaning::Row | Meaning::Vector) => None,
        Class::Bool => Some(Value::Boolean(bytes[0] != 0)),
        Class::Float => wide(DType::FLOAT64).map(f64::from_le_bytes).map(Value::Real),
        _ => wide(DType::INT64).map(i64::from_le_bytes).map(Value::Integer),
    }
}

/// The bytes of a row's lists, if a tensor can hold them. Their shape is left in `shape`.
fn dense<'a>(mut of: &Type, row: Row<'a>, shape: &mut Vec<u64>) -> Option<(DType, &'a [u8])> {
    shape.clear();
    let mut range = row.index..row.index + 1;
    loop {
        let nulls = row.has_null(of, range.clone());
        match &of.kind {
            Kind::List(item, _) if !nulls => {
                let first = range.clone().next().map_or(0..0, |at| row.at(at).extent(of));
                if range.clone().skip(1).any(|at| row.at(at).extent(of).len() != first.len()) {
                    return None;
                }
                shape.push(first.len() as u64);
                (range, of) = (first.start..first.start + range.len() * first.len(), item);
            }
            Kind::Number(Number { dtype, .. }) if !nulls || number::is_float(*dtype) => {
                let size = dtype.size();
                return Some((*dtype, &row.values(of)[range.start * size..range.end * size]));
            }
            _ => return None,
        }
    }
}
