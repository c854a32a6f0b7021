//! A batch as Python objects.
#![allow(unsafe_code)]

use std::{collections::HashSet, ffi::c_int, ops::DerefMut, ptr};

use numpy::{
    PY_ARRAY_API, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray,
    npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, npy_intp},
};
use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    types::{PyBytes, PyDict, PyInt, PyList, PyTuple},
};
use shardfeed_client::Batch;
use shardfeed_proto::v1::{Node, SampleTime, Tensor, node::Kind};

use crate::{arrays::data_of, encode::types};

/// A smaller field gets memory of its own, so that keeping a label does not keep the images.
const COPY_BELOW: usize = 64 << 10;

/// The base of the arrays that are views of a payload. The memory is recycled after the last one.
#[pyclass(frozen, module = "shardfeed._native")]
struct Memory {
    _payload: Box<dyn Send + Sync>,
}

/// How one element type is delivered: in which NumPy type, and what makes a torch tensor of that.
struct Carrier {
    name: String,
    dtype: Py<PyArrayDescr>,
    finish: Option<Py<PyAny>>,
}

pub struct Decoder {
    output: String,
    carriers: Vec<Carrier>,
    /// Only for batches from this process's own workers: the decoder of a pickle's buffers. See
    /// [`Output::envelop`](shardfeed_worker::Output::envelop).
    buffers: Option<Box<Decoder>>,
    /// The values of the latest batch that have lost their type: the way to each, and the reason.
    lost: Vec<(String, String)>,
}

/// A batch whose memory is Python's. Decoding can be interrupted, and is then done again.
pub struct Held {
    root: Node,
    start: usize,
    memory: Py<Memory>,
    samples: u64,
    slowest: Vec<SampleTime>,
}

/// A batch's number of samples, and its slowest with their seconds.
pub type Measured = (u64, Vec<(u64, f64)>);

impl Held {
    pub fn new(py: Python<'_>, batch: Batch) -> PyResult<Self> {
        let (samples, slowest) = (batch.samples(), batch.slowest().to_vec());
        let (root, payload) = batch.into_parts();
        Ok(Self { samples, slowest, ..Self::of_parts(py, root, payload)? })
    }

    /// Of the slowest, only those that took longer than `floor`.
    pub fn measure(&self, floor: f64) -> Measured {
        let slowest = self.slowest.iter().filter(|time| time.seconds > floor);
        (self.samples, slowest.map(|time| (time.sample, time.seconds)).collect())
    }

    /// The tree's spans must lie within the payload.
    pub fn of_parts(
        py: Python<'_>,
        root: Node,
        mut payload: impl DerefMut<Target = [u8]> + Send + Sync + 'static,
    ) -> PyResult<Self> {
        // The bytes stay where they are when the payload moves.
        let start = payload.as_mut_ptr().expose_provenance();
        let memory = Py::new(py, Memory { _payload: Box::new(payload) })?;
        Ok(Self { root, start, memory, samples: 0, slowest: Vec::new() })
    }
}

/// The payload of the batch being decoded.
struct Source<'py> {
    start: *mut u8,
    memory: Bound<'py, Memory>,
}

impl Decoder {
    pub fn new(output: String, pickles: bool) -> Self {
        let buffers = pickles.then(|| Box::new(Self::new("numpy".into(), false)));
        Self { output, carriers: Vec::new(), buffers, lost: Vec::new() }
    }

    /// Hand out only one result for a batch: their large fields would be the same memory.
    pub fn decode<'py>(&mut self, py: Python<'py>, batch: &Held) -> PyResult<Bound<'py, PyAny>> {
        let (root, start) = (&batch.root, ptr::with_exposed_provenance_mut(batch.start));
        let source = Source { start, memory: batch.memory.bind(py).clone() };
        self.lost.clear();
        match (&mut self.buffers, &root.kind) {
            (None, _) => self.node(root, &source),
            (Some(_), Some(Kind::List(envelope))) if envelope.items.len() == 1 => {
                self.node(&envelope.items[0], &source)
            }
            (Some(buffers), _) => {
                let packed = buffers.node(root, &source)?.cast_into::<PyTuple>()?;
                py.import("shardfeed._pickling")?.call_method1("unpack", packed)
            }
        }
    }

    fn nodes<'py>(
        &mut self,
        nodes: &[Node],
        source: &Source<'py>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let item = |(index, node)| self.part(node, source, || format!("[{index}]"));
        nodes.iter().enumerate().map(item).collect()
    }

    /// One for each field of the latest batch that has lost its type. A list's items count as one.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let mut seen = HashSet::new();
        let is_new = move |(path, reason): &&(String, String)| {
            let steps =
                path.split('[').filter(|step| !step.starts_with(|it: char| it.is_ascii_digit()));
            seen.insert((steps.collect::<String>(), reason.clone()))
        };
        self.lost.iter().filter(is_new).map(|(path, reason)| match path.is_empty() {
            true => format!("the batch {reason}"),
            false => format!("the field {path} {reason}"),
        })
    }

    /// `step` leads to it from its container.
    fn part<'py>(
        &mut self,
        node: &Node,
        source: &Source<'py>,
        step: impl Fn() -> String,
    ) -> PyResult<Bound<'py, PyAny>> {
        let before = self.lost.len();
        let value = self.node(node, source)?;
        for (path, _) in &mut self.lost[before..] {
            path.insert_str(0, &step());
        }
        Ok(value)
    }

    fn node<'py>(&mut self, node: &Node, source: &Source<'py>) -> PyResult<Bound<'py, PyAny>> {
        let mut value = self.unlabelled(node, source)?;
        for label in &node.labels {
            let arguments = (&label.name, &label.details, &value);
            let reason: Option<String>;
            (value, reason) = types(value.py())?.call_method1("unflatten", arguments)?.extract()?;
            self.lost.extend(reason.map(|reason| (String::new(), reason)));
        }
        Ok(value)
    }

    fn unlabelled<'py>(
        &mut self,
        node: &Node,
        source: &Source<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = source.memory.py();
        match node.kind.as_ref().expect("the client has checked the tree") {
            Kind::Tensor(tensor) => self.tensor(tensor, source),
            Kind::List(list) => {
                PyList::new(py, self.nodes(&list.items, source)?).map(Bound::into_any)
            }
            Kind::Tuple(tuple) => {
                PyTuple::new(py, self.nodes(&tuple.items, source)?).map(Bound::into_any)
            }
            Kind::NamedTuple(tuple) => {
                let fields = PyTuple::new(py, &tuple.fields)?;
                let item = |(name, node)| self.part(node, source, || format!(".{name}"));
                let items: PyResult<Vec<_>> =
                    tuple.fields.iter().zip(&tuple.items).map(item).collect();
                let arguments = (&tuple.module, &tuple.name, fields, items?);
                py.import("shardfeed._output")?.call_method1("named_tuple", arguments)
            }
            Kind::Mapping(mapping) => {
                let dict = PyDict::new(py);
                for (key, value) in mapping.keys.iter().zip(&mapping.values) {
                    let key = self.node(key, source)?;
                    dict.set_item(&key, self.part(value, source, || format!("[{key:?}]"))?)?;
                }
                Ok(dict.into_any())
            }
            Kind::Null(_) => Ok(py.None().into_bound(py)),
            Kind::Boolean(value) => value.into_bound_py_any(py),
            Kind::Integer(value) => value.into_bound_py_any(py),
            Kind::BigInteger(digits) => py.get_type::<PyInt>().call1((digits,)),
            Kind::Real(value) => value.into_bound_py_any(py),
            Kind::Text(value) => value.into_bound_py_any(py),
            Kind::SurrogateText(bytes) => {
                PyBytes::new(py, bytes).call_method1("decode", ("utf-8", "surrogatepass"))
            }
            Kind::Blob(span) => {
                // SAFETY: the client has checked that the span lies within the payload.
                let bytes = unsafe {
                    std::slice::from_raw_parts(
                        source.start.add(span.offset as usize),
                        span.size as usize,
                    )
                };
                Ok(PyBytes::new(py, bytes).into_any())
            }
        }
    }

    fn carrier(&mut self, py: Python<'_>, name: &str) -> PyResult<&Carrier> {
        if let Some(index) = self.carriers.iter().position(|carrier| carrier.name == name) {
            return Ok(&self.carriers[index]);
        }
        let chosen =
            py.import("shardfeed._output")?.call_method1("carrier", (name, &self.output))?;
        let (dtype, finish) = chosen.extract()?;
        self.carriers.push(Carrier { name: name.to_owned(), dtype, finish });
        Ok(&self.carriers[self.carriers.len() - 1])
    }

    fn tensor<'py>(
        &mut self,
        tensor: &Tensor,
        source: &Source<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = source.memory.py();
        let carrier = self.carrier(py, &tensor.dtype)?;
        let dtype = carrier.dtype.bind(py);
        let span = tensor.data.unwrap_or_default().range();
        let mut shape: Vec<_> = tensor.shape.iter().map(|&n| n as npy_intp).collect();
        assert_eq!(shape.iter().product::<npy_intp>() as usize * dtype.itemsize(), span.len());

        let view = span.len() >= COPY_BELOW;
        // SAFETY: the span lies within the payload and has the array's size. A view gets the
        // payload's owner as its base, and both calls take over the references given to them.
        let array = unsafe {
            let bytes = source.start.add(span.start);
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                npyffi::get_type_object(py, NpyTypes::PyArray_Type),
                dtype.clone().into_dtype_ptr(),
                shape.len() as c_int,
                shape.as_mut_ptr(),
                ptr::null_mut(),
                if view { bytes.cast() } else { ptr::null_mut() },
                if view { NPY_ARRAY_WRITEABLE } else { 0 },
                ptr::null_mut(),
            );
            let array = Bound::from_owned_ptr_or_err(py, array)?;
            if view {
                let base = source.memory.clone().into_ptr();
                PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), base);
            } else {
                let own = data_of(array.cast_unchecked::<PyUntypedArray>());
                ptr::copy_nonoverlapping(bytes, own, span.len());
            }
            array
        };
        match &carrier.finish {
            Some(finish) => finish.bind(py).call1((array,)),
            None => Ok(array),
        }
    }
}
