//! The client's errors and warnings as Python's.

use std::{ffi::CString, ops::ControlFlow};

use pyo3::{
    exceptions::{PyRuntimeWarning, PyValueError},
    prelude::*,
};
use serde_json::{Value, json};
use shardfeed_client::{Error, Warning, Watch};
use shardfeed_proto::v1::{Failure, WorkerDied};
use shardfeed_sys::lines::printable;

/// The exception for an error. It is not raised yet.
pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let (class, attributes) = match error {
        Error::Invalid(message) => return PyValueError::new_err(message.clone()),
        Error::WorkerDied(death) => ("WorkerDied", shardfeed_cli::death_json(death)),
        Error::Sample(e) => (
            "SampleError",
            json!({
                "sample": e.sample,
                "file": e.file,
                "type": e.r#type,
                "message": e.message,
                "traceback": e.traceback,
            }),
        ),
        Error::Dataset(_) => ("DatasetError", Value::Null),
        Error::StateMismatch(_) => ("StateMismatch", Value::Null),
        Error::Unavailable(_) => ("Unavailable", Value::Null),
        Error::Unauthenticated(_) => ("Unauthenticated", Value::Null),
        _ => ("Error", Value::Null),
    };
    make(py, class, &error.to_string(), &attributes)
}

/// One of the classes in `shardfeed._errors`.
pub fn make(py: Python<'_>, class: &str, text: &str, attributes: &Value) -> PyErr {
    let arguments = (class, printable(text), attributes.to_string());
    let made =
        py.import("shardfeed._errors").and_then(|errors| errors.call_method1("make", arguments));
    made.map_or_else(|error| error, PyErr::from_value)
}

pub fn deaths(py: Python<'_>, deaths: Vec<WorkerDied>) -> Vec<PyErr> {
    deaths.into_iter().map(|death| exception(py, &Error::WorkerDied(death.into()))).collect()
}

pub fn failures(py: Python<'_>, failures: Vec<Failure>) -> Vec<PyErr> {
    failures.into_iter().map(|failure| exception(py, &failure.into())).collect()
}

/// Makes a blocking call without the interpreter lock. Its warnings become Python's, and Ctrl-C
/// interrupts it.
pub fn blocking<T: Send>(
    py: Python<'_>,
    call: impl FnOnce(Watch<'_>) -> Result<T, Error> + Send,
) -> PyResult<T> {
    Watcher::new(None).blocking(py, call)
}

/// Turns the warnings of one call into Python's.
pub struct Watcher<'a> {
    /// For a `DataLoader`: a function through which each warning's text goes.
    reword: Option<&'a Py<PyAny>>,
    /// The exception of a signal's handler, or of a warning that is an error.
    raised: Option<PyErr>,
}

impl<'a> Watcher<'a> {
    pub fn new(reword: Option<&'a Py<PyAny>>) -> Self {
        Self { reword, raised: None }
    }

    pub fn blocking<T: Send>(
        mut self,
        py: Python<'_>,
        call: impl FnOnce(Watch<'_>) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let result = py.detach(|| call(&mut |warning| self.watch(warning)));
        result.map_err(|error| self.raised.unwrap_or_else(|| exception(py, &error)))
    }

    /// For a call that does not wait. It keeps the lock, which a busy thread would be slow to give back.
    pub fn at_once<T>(
        mut self,
        py: Python<'_>,
        call: impl FnOnce(Watch<'_>) -> Result<T, Error>,
    ) -> PyResult<T> {
        let result = call(&mut |warning| self.watch(warning));
        result.map_err(|error| self.raised.unwrap_or_else(|| exception(py, &error)))
    }

    fn watch(&mut self, warning: Option<&Warning>) -> ControlFlow<()> {
        let heard = |py: Python<'_>| {
            if let Some(warning) = warning {
                self.warn(py, warning)?;
            }
            py.check_signals()
        };
        self.raised = Python::attach(heard).err();
        if self.raised.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn warn(&self, py: Python<'_>, warning: &Warning) -> PyResult<()> {
        let mut text = warning.to_string();
        if let Some(reword) = self.reword {
            text = reword.call1(py, (text,))?.extract(py)?;
        }
        // Level 2 is the caller of the package's function that called us. A DataLoader has one more.
        let level = if self.reword.is_some() { 3 } else { 2 };
        PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &CString::new(printable(&text))?, level)
    }
}
