//! A batch as Python objects.
#![allow(unsafe_code)]

use std::{ffi::c_int, ops::DerefMut, ptr};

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
use shardfeed_proto::v1::{Node, Tensor, node::Kind};

use crate::arrays::data_of;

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
}

/// A batch whose memory is Python's. Decoding can be interrupted, and is then done again.
pub struct Held {
    root: Node,
    start: usize,
    memory: Py<Memory>,
}

impl Held {
    pub fn new(py: Python<'_>, batch: Batch) -> PyResult<Self> {
        let (root, payload) = batch.into_parts();
        Self::of_parts(py, root, payload)
    }

    /// The tree's spans must lie within the payload.
    pub fn of_parts(
        py: Python<'_>,
        root: Node,
        mut payload: impl DerefMut<Target = [u8]> + Send + Sync + 'static,
    ) -> PyResult<Self> {
        // The bytes stay where they are when the payload moves.
        let start = payload.as_mut_ptr().expose_provenance();
        Ok(Self { root, start, memory: Py::new(py, Memory { _payload: Box::new(payload) })? })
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
        Self { output, carriers: Vec::new(), buffers }
    }

    /// Hand out only one result for a batch: their large fields would be the same memory.
    pub fn decode<'py>(&mut self, py: Python<'py>, batch: &Held) -> PyResult<Bound<'py, PyAny>> {
        let (root, start) = (&batch.root, ptr::with_exposed_provenance_mut(batch.start));
        let source = Source { start, memory: batch.memory.bind(py).clone() };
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
        nodes.iter().map(|node| self.node(node, source)).collect()
    }

    fn node<'py>(&mut self, node: &Node, source: &Source<'py>) -> PyResult<Bound<'py, PyAny>> {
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
                let arguments =
                    (&tuple.module, &tuple.name, fields, self.nodes(&tuple.items, source)?);
                py.import("shardfeed._output")?.call_method1("named_tuple", arguments)
            }
            Kind::Mapping(mapping) => {
                let dict = PyDict::new(py);
                for (key, value) in mapping.keys.iter().zip(&mapping.values) {
                    dict.set_item(self.node(key, source)?, self.node(value, source)?)?;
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
