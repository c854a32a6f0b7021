//! Python values as a batch. The tree is walked first and the arrays are copied afterwards, once,
//! straight into the shared buffer.

use std::io;

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{
        PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMapping, PySequence,
        PyString, PyTuple,
    },
};
use shardfeed_proto::{
    copy,
    layout::{MAX_DEPTH, Planner},
    v1::{Label, Mapping, NamedTuple, Node, Null, Sequence, node::Kind},
};
use shardfeed_worker::Output;

use crate::arrays::{Arrays, Borrowed, Dense};

pub type Object<'py> = Bound<'py, PyAny>;

/// A value that a batch cannot hold, or samples that do not fit together.
pub struct Unfit {
    pub error: PyErr,
    /// The way to the field, from the inside out, as in `['image']`.
    pub path: Vec<String>,
    /// The offset in the batch of the sample to blame, and whether the batch would be right without it.
    pub culprit: Option<(usize, bool)>,
}

impl From<PyErr> for Unfit {
    fn from(error: PyErr) -> Self {
        Self { error, path: Vec::new(), culprit: None }
    }
}

pub type Encoded = Result<Node, Unfit>;

pub struct Encoder<'a, 'py> {
    pub arrays: &'a mut Arrays,
    planner: Planner,
    /// What goes at which offset of the payload.
    copies: Vec<(usize, Borrowed<'py>)>,
    depth: usize,
    /// It refuses whatever would not arrive as the very same type.
    pub exact: bool,
    /// What it refuses can still go as a pickle.
    may_pickle: bool,
}

/// The parts of a container, as far as they are the same for one value and for a column of them.
pub enum Container<'py> {
    Mapping(Vec<Object<'py>>),
    NamedTuple(NamedTuple),
    Tuple(usize),
    List(usize),
}

impl<'py> Container<'py> {
    pub fn of(value: &Object<'py>) -> PyResult<Option<Self>> {
        if let Ok(tuple) = value.cast::<PyTuple>() {
            let fields = value.getattr_opt(intern!(value.py(), "_fields"))?;
            let fields = fields.and_then(|fields| fields.extract::<Vec<String>>().ok());
            let Some(fields) = fields.filter(|fields| fields.len() == tuple.len()) else {
                return Ok(Some(Self::Tuple(tuple.len())));
            };
            let class = value.get_type();
            let (name, module) = (class.qualname()?.to_string(), class.module()?.to_string());
            return Ok(Some(Self::NamedTuple(NamedTuple {
                name,
                module,
                fields,
                items: Vec::new(),
            })));
        }
        Ok(if let Ok(mapping) = value.cast::<PyMapping>() {
            Some(Self::Mapping(mapping.keys()?.into_iter().collect()))
        } else if let Ok(sequence) = value.cast::<PySequence>() {
            Some(Self::List(sequence.len()?))
        } else {
            None
        })
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Mapping(keys) => keys.len(),
            Self::NamedTuple(tuple) => tuple.fields.len(),
            Self::Tuple(length) | Self::List(length) => *length,
        }
    }

    pub fn part(&self, of: &Object<'py>, index: usize) -> PyResult<Object<'py>> {
        match (self, of.cast_exact::<PyTuple>()) {
            (Self::Mapping(keys), _) => of.get_item(&keys[index]),
            (_, Ok(tuple)) => tuple.get_item(index),
            (_, Err(_)) => of.get_item(index),
        }
    }

    fn label(&self, index: usize) -> String {
        match self {
            Self::Mapping(keys) => format!("[{:?}]", keys[index]),
            Self::NamedTuple(tuple) => format!(".{}", tuple.fields[index]),
            Self::Tuple(_) | Self::List(_) => format!("[{index}]"),
        }
    }
}

impl<'a, 'py> Encoder<'a, 'py> {
    pub fn new(arrays: &'a mut Arrays, exact: bool, output: &Output<'_>) -> Self {
        let (planner, may_pickle) = (Planner::default(), output.may_pickle());
        Self { arrays, planner, copies: Vec::new(), depth: 0, exact, may_pickle }
    }

    pub fn write(self, root: &Node, samples: usize, output: &mut Output<'_>) -> io::Result<()> {
        let payload = output.add(&self.planner.finish(root), samples)?;
        for (offset, source) in &self.copies {
            copy::fill(payload, *offset, source.bytes());
        }
        Ok(())
    }

    /// A value as it is.
    pub fn value(&mut self, value: &Object<'py>) -> Encoded {
        if is_plain(value) || (self.exact && self.arrays.is_plain_tensor(value)) {
            return self.unlabelled(value);
        }
        if self.exact {
            return Err(inexact());
        }
        if self.arrays.is_array(value) && !self.arrays.is_subclass(value) {
            return self.unlabelled(value);
        }
        let flattened = types(value.py())?.call_method1("flatten", (value, self.may_pickle))?;
        let Some(((name, details), inner)) = flattened.extract::<Option<(_, Object<'py>)>>()?
        else {
            return self.unlabelled(value);
        };
        self.descend()?;
        let mut node = self.value(&inner)?;
        self.depth -= 1;
        node.labels.push(Label { name, details });
        Ok(node)
    }

    fn descend(&mut self) -> PyResult<()> {
        self.depth += 1;
        match self.depth < MAX_DEPTH {
            true => Ok(()),
            false => Err(PyValueError::new_err(format!(
                "it is nested deeper than the limit of {MAX_DEPTH}"
            ))),
        }
    }

    fn unlabelled(&mut self, value: &Object<'py>) -> Encoded {
        let py = value.py();
        let kind = if value.is_none() {
            Kind::Null(Null {})
        } else if let Ok(text) = value.cast::<PyString>() {
            match text.to_str() {
                Ok(text) => Kind::Text(text.to_owned()),
                Err(_) => Kind::SurrogateText(
                    text.call_method1("encode", ("utf-8", "surrogatepass"))?.extract()?,
                ),
            }
        } else if let Ok(bytes) = value.cast::<PyBytes>() {
            self.blob(bytes.clone())
        } else if let Ok(bytes) = value.cast::<PyByteArray>() {
            self.blob(PyBytes::new(py, &bytes.to_vec()))
        } else if self.arrays.is_array(value) || self.is_numpy_scalar(value) {
            let Dense { dtype, shape, data } = self.arrays.dense(value)?;
            return self.tensor(dtype, shape, [data]);
        } else if let Ok(flag) = value.cast::<PyBool>() {
            Kind::Boolean(flag.is_true())
        } else if value.is_instance_of::<PyInt>() {
            match value.extract() {
                Ok(integer) => Kind::Integer(integer),
                // A subclass may print itself otherwise.
                Err(_) => Kind::BigInteger(
                    py.get_type::<PyInt>().call_method1("__repr__", (value,))?.extract()?,
                ),
            }
        } else if let Ok(number) = value.cast::<PyFloat>() {
            Kind::Real(number.value())
        } else if let Some(container) = Container::of(value)? {
            return self.container(container, |this, container, index| {
                this.value(&container.part(value, index)?)
            });
        } else {
            return Err(PyTypeError::new_err(format!(
                "a {} cannot be sent; a batch holds tensors, arrays, numbers, strings, bytes and \
                 None, in dicts, lists and tuples, and the classes of shardfeed.register_type",
                value.get_type().fully_qualified_name()?
            ))
            .into());
        };
        Ok(kind.into())
    }

    pub fn is_numpy_scalar(&self, value: &Object<'py>) -> bool {
        value.is_instance(self.arrays.numpy_scalar.bind(value.py())).unwrap_or(false)
    }

    /// A container whose parts `encode` makes.
    pub fn container(
        &mut self,
        container: Container<'py>,
        mut encode: impl FnMut(&mut Self, &Container<'py>, usize) -> Encoded,
    ) -> Encoded {
        self.descend()?;
        let mut items = Vec::new();
        for index in 0..container.len() {
            items.push(encode(self, &container, index).map_err(|mut unfit| {
                unfit.path.push(container.label(index));
                unfit
            })?);
        }
        let kind = match container {
            Container::Mapping(keys) => {
                let keys = keys.iter().map(|key| self.key(key)).collect::<Result<_, _>>()?;
                Kind::Mapping(Mapping { keys, values: items })
            }
            Container::NamedTuple(tuple) => Kind::NamedTuple(NamedTuple { items, ..tuple }),
            Container::Tuple(_) => Kind::Tuple(Sequence { items }),
            Container::List(_) => Kind::List(Sequence { items }),
        };
        self.depth -= 1;
        Ok(kind.into())
    }

    /// As a tensor, a NumPy scalar would no longer find its entry.
    fn key(&mut self, key: &Object<'py>) -> Encoded {
        if !self.exact && self.is_numpy_scalar(key) {
            self.value(&key.call_method0("item")?)
        } else {
            self.value(key)
        }
    }

    /// A tensor whose bytes are those of `pieces`, one after the other.
    pub fn tensor(
        &mut self,
        dtype: shardfeed_proto::DType,
        shape: Vec<u64>,
        pieces: impl IntoIterator<Item = Borrowed<'py>>,
    ) -> Encoded {
        if shape.len() > MAX_DEPTH {
            return Err(
                PyValueError::new_err(format!("it has more than {MAX_DEPTH} dimensions")).into()
            );
        }
        let (node, span) = self.planner.tensor(dtype, shape);
        let mut offset = span.offset as usize;
        for piece in pieces {
            let size = piece.bytes().len();
            self.copies.push((offset, piece));
            offset += size;
        }
        Ok(node)
    }

    fn blob(&mut self, bytes: Bound<'py, PyBytes>) -> Kind {
        let span = self.planner.span(bytes.as_bytes().len());
        self.copies.push((span.offset as usize, Borrowed::of_bytes(bytes)));
        Kind::Blob(span)
    }
}

/// The module that knows the labels of types.
pub fn types(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static TYPES: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(TYPES.get_or_try_init(py, || py.import("shardfeed._types").map(Bound::unbind))?.bind(py))
}

/// Whether it is of exactly one of the built-in types that a tree holds.
pub fn is_plain(value: &Object<'_>) -> bool {
    value.is_exact_instance_of::<PyTuple>()
        || value.is_exact_instance_of::<PyList>()
        || value.is_exact_instance_of::<PyDict>()
        || value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyBool>()
        || value.is_exact_instance_of::<PyBytes>()
        || value.is_none()
}

/// An exact encoder's refusal. The caller goes another way, so nobody reads it.
pub fn inexact() -> Unfit {
    PyTypeError::new_err(()).into()
}
