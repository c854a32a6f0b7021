//! The default collation, with the results of torch's `default_collate`.
//!
//! The common cases are done here, with no array in between. The rest, and finding the sample to
//! blame, are in `_worker/columns.py`.

use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    types::{PyBool, PyBytes, PyFloat, PyInt, PyString},
};
use shardfeed_proto::{
    DType,
    v1::{Label, Sequence, node::Kind},
};

use crate::{
    arrays::Borrowed,
    encode::{Container, Encoded, Encoder, Object, Unfit, inexact, is_plain, types},
};

impl<'py> Encoder<'_, 'py> {
    /// One batch of at least one sample.
    pub fn collate(&mut self, samples: &[Object<'py>]) -> Encoded {
        self.column(samples, Kind::List)
    }

    /// The values that one field has in the samples. Strings stay in the container that torch's
    /// transposition leaves them in, which `strings` makes.
    fn column(&mut self, column: &[Object<'py>], strings: fn(Sequence) -> Kind) -> Encoded {
        let mut node = self.join(column, strings)?;
        if !self.exact && node.labels.is_empty() && self.arrays.is_subclass(&column[0]) {
            let label = types(column[0].py())?.call_method1("label_of_stack", (&column[0],))?;
            let label = label.extract::<Option<_>>()?;
            node.labels.extend(label.map(|(name, details)| Label { name, details }));
        }
        Ok(node)
    }

    fn join(&mut self, column: &[Object<'py>], strings: fn(Sequence) -> Kind) -> Encoded {
        let first = &column[0];
        if first.is_instance_of::<PyString>() || first.is_instance_of::<PyBytes>() {
            let items = column.iter().enumerate().map(|(offset, item)| {
                self.value(item).map_err(|unfit| Unfit { culprit: Some((offset, true)), ..unfit })
            });
            return Ok(strings(Sequence { items: items.collect::<Result<_, _>>()? }).into());
        }
        if let Some(node) = self.numbers(column).or_else(|| self.stack(column)) {
            return node;
        }
        let scalars = || column.iter().all(|item| item.get_type().is(first.get_type()));
        if self.exact && !is_plain(first) && !(self.is_numpy_scalar(first) && scalars()) {
            return Err(inexact());
        }
        let container = match Container::of(first)?.filter(|_| !self.arrays.is_array(first)) {
            // torch has always made a list of a tuple.
            Some(Container::Tuple(length)) => Container::List(length),
            Some(container) => container,
            None => {
                let columns = first.py().import("shardfeed._worker.columns")?;
                let stacked = columns.call_method1("stack", (column,)).map_err(Unfit::from);
                return stacked
                    .and_then(|stacked| self.loosely(&stacked))
                    .map_err(|unfit| explain(column, unfit.error));
            }
        };
        let by_key = matches!(container, Container::Mapping(_));
        if !by_key && column.iter().any(|item| item.len().ok() != Some(container.len())) {
            return Err(explain(column, PyValueError::new_err("the samples differ in length")));
        }
        self.container(container, |this, container, index| {
            let parts: PyResult<Vec<_>> =
                column.iter().map(|item| container.part(item, index)).collect();
            let parts = parts.map_err(|error| explain(column, error))?;
            this.column(&parts, if by_key { Kind::List } else { Kind::Tuple })
        })
    }

    /// What `columns.stack` gives is to arrive as a tensor, even if it is an array.
    fn loosely(&mut self, stacked: &Object<'py>) -> Encoded {
        let exact = std::mem::replace(&mut self.exact, false);
        let node = self.value(stacked);
        self.exact = exact;
        node
    }

    /// `None` unless they are all Python numbers of one kind.
    fn numbers(&mut self, column: &[Object<'py>]) -> Option<Encoded> {
        let first = &column[0];
        let (dtype, bytes) = if first.is_instance_of::<PyBool>() {
            (
                DType::BOOL,
                pack(column, |item| Some([item.cast::<PyBool>().ok()?.is_true().into()]))?,
            )
        } else if first.is_instance_of::<PyInt>() {
            let number = |item: &Object<'_>| item.cast::<PyInt>().ok()?.extract().ok();
            (DType::INT64, pack(column, |item| number(item).map(i64::to_le_bytes))?)
        } else if first.is_instance_of::<PyFloat>() {
            (DType::FLOAT64, pack(column, |item| item.extract().ok().map(f64::to_le_bytes))?)
        } else {
            return None;
        };
        let bytes = Borrowed::of_bytes(PyBytes::new(first.py(), &bytes));
        Some(self.tensor(dtype, vec![column.len() as u64], [bytes]))
    }

    /// `None` unless they are all arrays of one type and shape.
    fn stack(&mut self, column: &[Object<'py>]) -> Option<Encoded> {
        // A subclass of tensor may stack in a way of its own.
        if self.exact && self.arrays.is_tensor_subclass(&column[0]) {
            return None;
        }
        let mut dense = |item| self.arrays.is_array(item).then(|| self.arrays.dense(item).ok())?;
        let first = dense(&column[0])?;
        let mut pieces = Vec::with_capacity(column.len());
        pieces.push(first.data);
        for item in &column[1..] {
            let next = dense(item)
                .filter(|next| next.dtype == first.dtype && next.shape == first.shape)?;
            pieces.push(next.data);
        }
        Some(self.tensor(first.dtype, [&[column.len() as u64], &first.shape[..]].concat(), pieces))
    }
}

fn pack<const N: usize>(
    column: &[Object<'_>],
    bytes: impl Fn(&Object<'_>) -> Option<[u8; N]>,
) -> Option<Vec<u8>> {
    Some(column.iter().map(bytes).collect::<Option<Vec<_>>>()?.into_flattened())
}

/// Looks for the sample that is unlike the others.
fn explain(column: &[Object<'_>], cause: PyErr) -> Unfit {
    let explained = || {
        let columns = column[0].py().import("shardfeed._worker.columns")?;
        let (error, culprit) = columns.call_method1("explain", (column, cause))?.extract()?;
        PyResult::Ok(Unfit { error: PyErr::from_value(error), path: Vec::new(), culprit })
    };
    explained().unwrap_or_else(Unfit::from)
}
