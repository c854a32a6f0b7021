//! A look at a torch tensor's shape and memory in one C call, through DLPack's exchange table.
//! Asking the tensor in Python takes longer than copying a small sample does.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    slice,
};

use pyo3::{
    ffi,
    prelude::*,
    types::{PyCapsule, PyType},
};

const MAJOR_VERSION: u32 = 1;
const CPU: i32 = 1;

/// `DLTensor`
#[repr(C)]
struct View {
    data: *const u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    dtype: u32,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Look = unsafe extern "C" fn(*mut ffi::PyObject, *mut View) -> c_int;

/// `DLPackExchangeAPI`, as far as it is needed.
#[repr(C)]
struct Table {
    version: [u32; 2],
    _others: [*const c_void; 4],
    look: Option<Look>,
}

#[derive(Clone, Copy)]
pub struct Exchange(Look);

impl Exchange {
    /// `None` for a torch that is too old to have the table.
    pub fn of(class: &Bound<'_, PyType>) -> Option<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?;
        let capsule = capsule.cast::<PyCapsule>().ok()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?.cast::<Table>();
        // SAFETY: every version of the table starts with its number, and this version is so laid out.
        unsafe {
            match table.cast::<u32>().read() {
                MAJOR_VERSION => table.as_ref().look.map(Self),
                _ => None,
            }
        }
    }

    /// The shape and start of a tensor of that very class, if it lies in main memory, row-major and
    /// with no gaps.
    pub fn dense(self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<(Vec<u64>, *const u8)>> {
        let mut view = MaybeUninit::<View>::zeroed();
        // SAFETY: the call fills in the view or sets an exception. Its arrays have an entry for each
        // dimension, and stay until Python code runs again.
        let (view, shape, strides) = unsafe {
            if (self.0)(tensor.as_ptr(), view.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(tensor.py()));
            }
            let view = view.assume_init();
            let list = |start: *const i64| match start.is_null() {
                true => &[][..],
                false => slice::from_raw_parts(start, view.dimensions as usize),
            };
            let (shape, strides) = (list(view.shape), list(view.strides));
            (view, shape, strides)
        };
        let packed = shape.iter().zip(strides).rev().try_fold(1, |step, (&size, &stride)| {
            (size == 1 || stride == step).then(|| step * size)
        });
        let dense = view.device_type == CPU && (packed.is_some() || shape.contains(&0));
        let start = view.data.wrapping_add(view.byte_offset as usize);
        Ok(dense.then(|| (shape.iter().map(|&size| size as u64).collect(), start)))
    }
}
