//! Reads a worker's Python stack from the sampler's thread, under the interpreter lock.
//!
//! The worker lets go of that lock in blocking calls and in most of NumPy's, torch's and Pillow's, and
//! its stack then shows the calling line. Otherwise it does so, when asked, after a call or at the end
//! of a loop's turn. No Python code runs here, so the lock is kept until the whole stack is read.
#![allow(unsafe_code)]

use std::path::Path;

use pyo3::{ffi, intern, prelude::*, types::PyString};
use shardfeed_proto::{text::clip, v1::ProfileFrame};
use shardfeed_worker::Interpreter;

/// How long the sampler waits before it asks for the lock. After Python's usual 5 ms, a short sample
/// would be over.
const SWITCH_SECONDS: f64 = 5e-6;
/// A deeper stack loses its middle.
const MAX_FRAMES: usize = 100;
const MAX_FILE_BYTES: usize = 300;
const MAX_FUNCTION_BYTES: usize = 100;

pub struct Frames {
    /// The address of the worker's `PyThreadState`.
    thread: usize,
    /// The folders of shardfeed and of the standard library.
    ours: String,
    standard: String,
}

impl Frames {
    /// The thread has to last as long as the process.
    pub fn of_this_thread(py: Python<'_>) -> PyResult<Self> {
        let folder = |module| {
            let file = text(&py.import(module)?.getattr("__file__")?)?;
            PyResult::Ok(format!("{}/", Path::new(&file).parent().unwrap_or("".as_ref()).display()))
        };
        // SAFETY: this thread holds the interpreter lock.
        let thread = unsafe { ffi::PyThreadState_Get() } as usize;
        Ok(Self { thread, ours: folder("shardfeed")?, standard: folder("threading")? })
    }

    fn read(&self, py: Python<'_>) -> PyResult<Vec<ProfileFrame>> {
        // SAFETY: the thread lives, we hold the interpreter lock, and the call gives a new reference.
        let mut next = unsafe {
            Bound::from_owned_ptr_or_opt(py, ffi::PyThreadState_GetFrame(self.thread as _).cast())
        };
        let mut frames = Vec::new();
        while let Some(frame) = next.filter(|frame| !frame.is_none()) {
            frames.extend(self.describe(&frame)?);
            next = Some(frame.getattr(intern!(py, "f_back"))?);
        }
        frames.reverse();
        if frames.len() > MAX_FRAMES {
            frames.drain(MAX_FRAMES / 2..frames.len() - MAX_FRAMES / 2);
        }
        Ok(frames)
    }

    /// `None` for a frame of our own.
    fn describe(&self, frame: &Bound<'_, PyAny>) -> PyResult<Option<ProfileFrame>> {
        let (py, pointer) = (frame.py(), frame.as_ptr().cast());
        // SAFETY: it is a frame, and the first call gives a new reference that is never null.
        let (code, line) = unsafe {
            let code = Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(pointer).cast());
            (code, ffi::PyFrame_GetLineNumber(pointer))
        };
        let mut file = text(&code.getattr(intern!(py, "co_filename"))?)?;
        if file.starts_with(&self.ours) || file == "<frozen runpy>" || file.ends_with("/runpy.py") {
            return Ok(None);
        }
        let library = file.starts_with(&self.standard)
            || ["/site-packages/", "/dist-packages/", "<frozen "]
                .iter()
                .any(|it| file.contains(it));
        let mut function = text(&code.getattr(intern!(py, "co_name"))?)?;
        clip(&mut file, MAX_FILE_BYTES);
        clip(&mut function, MAX_FUNCTION_BYTES);
        Ok(Some(ProfileFrame { file, line: line.max(0) as u32, function, library }))
    }
}

fn text(value: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(value.cast::<PyString>()?.to_string_lossy().into_owned())
}

/// Reading a stack makes objects. A collection would run the dataset's finalizers on this thread.
fn without_collection<T>(_: Python<'_>, work: impl FnOnce() -> T) -> T {
    // SAFETY: we hold the interpreter lock.
    let was_enabled = unsafe { ffi::PyGC_Disable() } != 0;
    let result = work();
    if was_enabled {
        // SAFETY: as above.
        unsafe { ffi::PyGC_Enable() };
    }
    result
}

/// Returns the interval that it replaces.
fn set_switch_interval(py: Python<'_>, seconds: f64) -> PyResult<f64> {
    without_collection(py, || {
        let sys = py.import("sys")?;
        let before = sys.call_method0("getswitchinterval")?.extract()?;
        // Python rounds down to whole microseconds.
        sys.call_method1("setswitchinterval", (seconds + 1e-7,))?;
        Ok(before)
    })
}

impl Interpreter for Frames {
    fn while_sampled(&self, sample: &mut (dyn FnMut() + Send)) {
        // One thread state serves throughout: faulthandler walks their list without a lock.
        Python::attach(|py| {
            let before = set_switch_interval(py, SWITCH_SECONDS);
            py.detach(sample);
            let _ = before.and_then(|before| set_switch_interval(py, before));
        });
    }

    fn frames(&self, wanted: &dyn Fn() -> bool) -> Vec<ProfileFrame> {
        Python::attach(|py| match wanted() {
            true => without_collection(py, || self.read(py).unwrap_or_default()),
            false => Vec::new(),
        })
    }
}
