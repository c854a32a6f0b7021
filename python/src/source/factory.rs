//! Builds a Python dataset, and does what the interpreter needs at a process's start and end.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsRawFd, BorrowedFd},
    sync::Arc,
};

use nix::unistd::ForkResult;
use pyo3::{call::PyCallArgs, ffi, prelude::*};
use shardfeed_files::Callable;
use shardfeed_proto::channel::Setup;
use shardfeed_sys::slot::stack_signal;
use shardfeed_worker::{Factory, Files, Interpreter, Source};

use super::{PythonSource, frames::Frames, parts};
use crate::{arrays::Arrays, decode::Decoder, tokenizer::Tokenizer};

fn dataset_module(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("shardfeed._worker.dataset")
}

/// Calls a function whose failure is only worth printing.
fn call<'py>(py: Python<'py>, name: &str, arguments: impl PyCallArgs<'py>) {
    if let Err(error) = dataset_module(py).and_then(|it| it.call_method1(name, arguments)) {
        error.display(py);
    }
}

/// An exception's type, message and traceback.
pub fn describe(py: Python<'_>, error: PyErr) -> (String, String, String) {
    let described =
        dataset_module(py).and_then(|module| module.call_method1("describe", (&error,))?.extract());
    described.unwrap_or_else(|_| ("Exception".into(), error.to_string(), error.to_string()))
}

pub fn around_fork(fork: &mut dyn FnMut() -> nix::Result<ForkResult>) -> nix::Result<ForkResult> {
    // SAFETY: this is what `os.fork` does, with the interpreter lock held as it requires.
    Python::attach(|py| unsafe {
        ffi::PyOS_BeforeFork();
        let result = fork();
        match result {
            Ok(ForkResult::Child) => {
                ffi::PyOS_AfterFork_Child();
                // The parent's garbage is the parent's to finalize. The collector would also
                // write to every object that it looks at, and so copy them all.
                let _ = py.import("gc").and_then(|gc| gc.call_method0("freeze"));
                call(py, "after_fork", ());
            }
            _ => ffi::PyOS_AfterFork_Parent(),
        }
        result
    })
}

#[derive(Default)]
pub struct PythonFactory {
    /// What to build, if the template is a fork of the trainer. Otherwise the setup names it.
    pub recipe: Option<Py<PyAny>>,
}

impl Factory for PythonFactory {
    fn build(&mut self, setup: &Setup, files: Option<Files>) -> Result<Box<dyn Source>, String> {
        Python::attach(|py| {
            let build = || {
                let Setup { source, args, collate, transform, filter, pickles, .. } = setup;
                let rows = files.as_ref().map(Files::samples);
                let arguments =
                    (source, args, (collate, transform, filter), &self.recipe, rows, pickles);
                let built = dataset_module(py)?.call_method1("build", arguments)?;
                let plans = parts::plans(&built, setup)?;
                let has_rows = files.is_some() || !plans.is_empty();
                let output = if has_rows {
                    built.getattr("dataset")?.getattr("output")?.extract()?
                } else {
                    String::new()
                };
                PyResult::Ok(PythonSource {
                    files,
                    decoder: Decoder::new(output, false),
                    plans,
                    parts: built.extract()?,
                    like_torch: built.getattr("like_torch")?.extract()?,
                    built: built.unbind(),
                    arrays: Arrays::new(py)?,
                    lane: None,
                })
            };
            match build() {
                Ok(source) => Ok(Box::new(source) as _),
                Err(error) => Err(match describe(py, error) {
                    (class, message, _) if class == "shardfeed.DatasetError" => message,
                    (class, _, traceback) => format!("building it raised {class}\n{traceback}"),
                }),
            }
        })
    }

    fn tokenizer(&mut self, setup: &Setup, name: &str) -> Option<Arc<dyn Callable>> {
        Python::attach(|py| {
            let arguments = (name, &setup.source, &self.recipe);
            Some(Tokenizer::made(
                dataset_module(py).and_then(|it| it.call_method1("tokenizer", arguments)),
            ))
        })
    }

    fn write_stacks_to(&mut self, file: BorrowedFd<'_>) {
        Python::attach(|py| call(py, "write_stacks_to", (file.as_raw_fd(), stack_signal())));
    }

    fn fork_hazard(&mut self) -> Option<String> {
        Python::attach(|py| {
            dataset_module(py).ok()?.call_method0("fork_hazard").ok()?.extract().ok()?
        })
    }

    fn start_worker(&mut self, index: u32, owner_pid: u32) {
        Python::attach(|py| call(py, "start_worker", (index, owner_pid)));
    }

    fn interpreter(&mut self) -> Option<Box<dyn Interpreter>> {
        Some(Box::new(Python::attach(Frames::of_this_thread).ok()?))
    }

    fn run_exit_steps(&mut self) {
        Python::attach(|py| call(py, "run_exit_steps", ()));
    }

    fn around_fork(
        &mut self,
        fork: &mut dyn FnMut() -> nix::Result<ForkResult>,
    ) -> nix::Result<ForkResult> {
        around_fork(fork)
    }
}
