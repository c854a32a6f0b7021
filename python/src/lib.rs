//! `shardfeed._native`: the client, the Python source and the command, for the Python package.

mod arrays;
mod collate;
mod dataloader;
mod decode;
mod dlpack;
mod embedded;
mod encode;
mod errors;
mod files;
mod job;
mod loader;
mod loading;
mod local;
mod service;
mod source;
mod tokenizer;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use std::{
        ffi::OsString,
        os::fd::{IntoRawFd, RawFd},
        path::{Path, PathBuf},
    };

    use pyo3::{exceptions::PyValueError, prelude::*};
    use shardfeed_cli::{
        Host,
        settings::{Source, anchor_tokenizer},
    };
    use shardfeed_sys::process::take_descriptor;

    #[pymodule_export]
    use crate::{
        dataloader::{Bookmark, DataLoaderPass, Journal, Readiness, are_indices},
        files::{FileIndex, FileReader},
        job::run,
        loader::{Loader, Pass, disagreement},
        service::Service,
    };

    #[pymodule_export]
    const VERSION: &str = shardfeed_proto::VERSION;

    /// Runs the `shardfeed` command, and returns its exit code.
    #[pyfunction]
    #[pyo3(signature = (arguments, relaunch, python, patch_folder=None))]
    fn main(
        py: Python<'_>,
        arguments: Vec<OsString>,
        relaunch: Vec<OsString>,
        python: OsString,
        patch_folder: Option<PathBuf>,
    ) -> u8 {
        let tokenizer = |name: &str| Python::attach(|py| crate::tokenizer::Tokenizer::of(py, name));
        let host = Host { relaunch, python, tokenizer: Some(tokenizer), patch_folder };
        py.detach(|| shardfeed_cli::main(arguments, &host))
    }

    /// Turns this process into a template. It never returns.
    #[pyfunction]
    fn template(py: Python<'_>, control: RawFd) -> PyResult<()> {
        let control = take_descriptor(control)?;
        py.detach(|| {
            shardfeed_worker::template::run(control, &mut crate::source::PythonFactory::default())
        })
    }

    /// A source with its path made absolute, the name that it goes by, and whether it is of files.
    #[pyfunction]
    fn locate(source: &str) -> PyResult<(String, String, bool)> {
        let located = Source::parse(source).and_then(|source| {
            Ok((
                source.anchored(Path::new("."))?,
                source.name(),
                matches!(source, Source::Files(_)),
            ))
        });
        located.map_err(|error| PyValueError::new_err(format!("{error:#}")))
    }

    #[pyfunction]
    fn locate_tokenizer(name: &str) -> PyResult<String> {
        anchor_tokenizer(name, Path::new("."))
            .map_err(|it| PyValueError::new_err(format!("{it:#}")))
    }

    /// The descriptor of an empty file in memory. Some builds of Python lack `os.memfd_create`.
    #[pyfunction]
    fn memory_file() -> PyResult<RawFd> {
        Ok(shardfeed_sys::shared::memory_file(c"shardfeed")?.into_raw_fd())
    }

    #[pyfunction]
    fn mix(state: u64, word: u64) -> u64 {
        shardfeed_proto::mix::mix(state, word)
    }
}
