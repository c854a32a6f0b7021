//! The memory behind NumPy arrays and torch tensors, without linking to either library.
#![allow(unsafe_code)]

use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::{
    exceptions::PyTypeError,
    intern,
    prelude::*,
    types::{PyBytes, PyDict, PyType},
};
use shardfeed_proto::DType;

use crate::dlpack::Exchange;

/// Bytes that a Python object keeps alive.
pub struct Borrowed<'py> {
    _owner: Bound<'py, PyAny>,
    start: *const u8,
    size: usize,
}

impl<'py> Borrowed<'py> {
    pub fn of_bytes(bytes: Bound<'py, PyBytes>) -> Self {
        let (start, size) = (bytes.as_bytes().as_ptr(), bytes.as_bytes().len());
        Self { _owner: bytes.into_any(), start, size }
    }

    pub fn bytes(&self) -> &[u8] {
        if self.size == 0 {
            return &[];
        }
        // SAFETY: the owner is alive, and said that it has this many bytes there.
        unsafe { std::slice::from_raw_parts(self.start, self.size) }
    }
}

/// A little-endian, row-major array with no gaps.
pub struct Dense<'py> {
    pub dtype: DType,
    pub shape: Vec<u64>,
    pub data: Borrowed<'py>,
}

impl<'py> Dense<'py> {
    fn new(
        owner: &Bound<'py, PyAny>,
        dtype: DType,
        shape: Vec<u64>,
        start: *const u8,
    ) -> Option<Self> {
        let size = shape.iter().product::<u64>() as usize * dtype.size();
        let data = Borrowed { _owner: owner.clone(), start, size };
        (size == 0 || !start.is_null()).then_some(Self { dtype, shape, data })
    }
}

pub fn data_of(array: &Bound<'_, PyUntypedArray>) -> *mut u8 {
    // SAFETY: it is an array.
    unsafe { (*numpy::npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast() }
}

/// Recognizes arrays and tensors, and remembers the element types that it has met.
pub struct Arrays {
    pub numpy_scalar: Py<PyType>,
    modules: Py<PyDict>,
    tensor: Option<Py<PyType>>,
    exchange: Option<Exchange>,
    numpy_types: Vec<(Py<PyArrayDescr>, DType)>,
    torch_types: Vec<(Py<PyAny>, DType)>,
}

impl Arrays {
    pub fn new(py: Python<'_>) -> PyResult<Self> {
        Ok(Self {
            numpy_scalar: py.import("numpy")?.getattr("generic")?.extract()?,
            modules: py.import("sys")?.getattr("modules")?.extract()?,
            tensor: None,
            exchange: None,
            numpy_types: Vec::new(),
            torch_types: Vec::new(),
        })
    }

    /// `torch.Tensor`, if torch has been imported.
    fn tensor_type<'py>(&mut self, py: Python<'py>) -> Option<&Bound<'py, PyType>> {
        if self.tensor.is_none() {
            let torch = self.modules.bind(py).get_item(intern!(py, "torch")).ok()??;
            self.tensor = torch.getattr("Tensor").ok()?.extract().ok();
            self.exchange = Exchange::of(self.tensor.as_ref()?.bind(py));
        }
        self.tensor.as_ref().map(|tensor| tensor.bind(py))
    }

    pub fn is_array(&mut self, value: &Bound<'_, PyAny>) -> bool {
        value.is_instance_of::<PyUntypedArray>()
            || self
                .tensor_type(value.py())
                .is_some_and(|tensor| value.is_instance(tensor).unwrap_or(false))
    }

    /// An array or a tensor, but of a subclass.
    pub fn is_subclass(&mut self, value: &Bound<'_, PyAny>) -> bool {
        match value.is_instance_of::<PyUntypedArray>() {
            true => !value.is_exact_instance_of::<PyUntypedArray>(),
            false => self.is_tensor_subclass(value),
        }
    }

    pub fn is_tensor_subclass(&mut self, value: &Bound<'_, PyAny>) -> bool {
        let tensor = self.tensor_type(value.py());
        tensor.is_some_and(|tensor| {
            !value.is_exact_instance(tensor) && value.is_instance(tensor).unwrap_or(false)
        })
    }

    /// Whether it is a tensor of which nothing is lost but its address when it is sent.
    pub fn is_plain_tensor(&mut self, value: &Bound<'_, PyAny>) -> bool {
        let needs_grad = || value.getattr(intern!(value.py(), "requires_grad"))?.is_truthy();
        !value.is_instance_of::<PyUntypedArray>()
            && self.as_it_is(value).is_some()
            && matches!(needs_grad(), Ok(false))
    }

    /// The contents of an array, a tensor or a NumPy scalar. They are copied only if they must be.
    pub fn dense<'py>(&mut self, value: &Bound<'py, PyAny>) -> PyResult<Dense<'py>> {
        if let Some(dense) = self.as_it_is(value) {
            return Ok(dense);
        }
        let plain =
            value.py().import("shardfeed._worker.columns")?.call_method1("plain", (value,))?;
        self.as_it_is(&plain).ok_or_else(|| match plain.getattr("dtype") {
            Ok(dtype) => PyTypeError::new_err(format!("an array of {dtype} cannot be sent")),
            Err(error) => error,
        })
    }

    fn as_it_is<'py>(&mut self, value: &Bound<'py, PyAny>) -> Option<Dense<'py>> {
        if self
            .tensor_type(value.py())
            .is_some_and(|tensor| value.get_type_ptr() == tensor.as_type_ptr())
        {
            return self.tensor(value).ok()?;
        }
        let array = value.cast::<PyUntypedArray>().ok().filter(|array| array.is_c_contiguous())?;
        let shape = array.shape().iter().map(|&n| n as u64).collect();
        Dense::new(value, self.numpy_type(array.dtype())?, shape, data_of(array))
    }

    fn numpy_type(&mut self, own: Bound<'_, PyArrayDescr>) -> Option<DType> {
        let mut known = self.numpy_types.iter();
        if let Some((_, dtype)) = known.find(|(known, _)| own.is_equiv_to(known.bind(own.py()))) {
            return Some(*dtype);
        }
        let dtype = DType::from_name(&own.getattr("name").ok()?.extract::<String>().ok()?)?;
        (own.is_native_byteorder() != Some(false) && own.itemsize() == dtype.size()).then(|| {
            self.numpy_types.push((own.unbind(), dtype));
            dtype
        })
    }

    fn tensor<'py>(&mut self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<Dense<'py>>> {
        let py = tensor.py();
        let Some(dtype) = self.torch_type(tensor.getattr(intern!(py, "dtype"))?) else {
            return Ok(None);
        };
        let is = |property| tensor.call_method0(property)?.is_truthy();
        // A negated or conjugated view has the memory of the original.
        if is(intern!(py, "is_neg"))?
            || dtype.name().starts_with("complex") && is(intern!(py, "is_conj"))?
        {
            return Ok(None);
        }
        if let Some(exchange) = self.exchange
            && let Some((shape, start)) = exchange.dense(tensor)?
        {
            return Ok(Dense::new(tensor, dtype, shape, start));
        }
        if !(tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && is(intern!(py, "is_contiguous"))?)
        {
            return Ok(None);
        }
        let shape = tensor.getattr(intern!(py, "shape"))?.extract()?;
        let start: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        Ok(Dense::new(tensor, dtype, shape, start as *const u8))
    }

    fn torch_type(&mut self, own: Bound<'_, PyAny>) -> Option<DType> {
        if let Some((_, dtype)) = self.torch_types.iter().find(|(known, _)| own.is(known)) {
            return Some(*dtype);
        }
        let dtype = DType::from_name(own.to_string().strip_prefix("torch.")?)?;
        self.torch_types.push((own.unbind(), dtype));
        Some(dtype)
    }
}
