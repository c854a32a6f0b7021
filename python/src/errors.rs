//! The client's errors and warnings as Python's.

use std::{ffi::CString, ops::ControlFlow};

use pyo3::{
    exceptions::{PyRuntimeWarning, PyValueError},
    prelude::*,
};
use serde_json::{Value, json};
use shardfeed_client::{Error, Warning, Watch};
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
    let arguments = (class, printable(&error.to_string()), attributes.to_string());
    let made =
        py.import("shardfeed._errors").and_then(|errors| errors.call_method1("make", arguments));
    made.map_or_else(|error| error, PyErr::from_value)
}

/// Makes a blocking call without the interpreter lock. Its warnings become Python's, and Ctrl-C
/// interrupts it.
pub fn blocking<T: Send>(
    py: Python<'_>,
    call: impl FnOnce(Watch<'_>) -> Result<T, Error> + Send,
) -> PyResult<T> {
    let mut raised = None;
    let result = py.detach(|| {
        call(&mut |warning| {
            raised = Python::attach(|py| warn(py, warning).and_then(|()| py.check_signals())).err();
            if raised.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })
    });
    result.map_err(|error| raised.unwrap_or_else(|| exception(py, &error)))
}

fn warn(py: Python<'_>, warning: Option<&Warning>) -> PyResult<()> {
    let Some(warning) = warning else { return Ok(()) };
    let text = CString::new(printable(&warning.to_string()))?;
    // Level 2 is the caller of the package's function that called us.
    PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &text, 2)
}
