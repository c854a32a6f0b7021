//! What `Files` is made of: an index, and a reader of it for each process.

use std::{
    sync::{Arc, Mutex},
    thread,
};

use pyo3::{
    exceptions::{PyRuntimeWarning, PyValueError},
    prelude::*,
};
use serde_json::{Value, json};
use shardfeed_cli::settings::DatasetSettings;
use shardfeed_files::{Error, FileSource, Index, Misread, Picked, Picker};

use crate::{
    decode::{Decoder, Held},
    errors,
};

fn parse(settings: &str) -> PyResult<FileSource> {
    let source = DatasetSettings::from_json(settings).and_then(DatasetSettings::into_files);
    source.map_err(|error| PyValueError::new_err(format!("{error:#}")))
}

/// Gives warnings and signals their turn during a long call, and keeps what they raise.
fn attend(warnings: &[String], raised: &mut Option<PyErr>) -> Result<(), Error> {
    let attend = |py: Python<'_>| {
        let (warn, category) =
            (py.import("warnings")?.getattr("warn")?, py.get_type::<PyRuntimeWarning>());
        warnings.iter().try_for_each(|text| warn.call1((text, &category)).map(drop))?;
        py.check_signals()
    };
    Python::attach(attend).map_err(|error| {
        *raised = Some(error);
        Error::Usage("interrupted".into())
    })
}

#[pyclass(frozen, module = "shardfeed._native")]
pub struct FileIndex(Arc<Index>);

#[pymethods]
impl FileIndex {
    /// `settings` are a dataset's, as JSON.
    #[new]
    fn new(py: Python<'_>, settings: &str) -> PyResult<Self> {
        let source = parse(settings)?;
        let (processes, mut interruption) = (thread::available_parallelism()?.get(), None);
        let index = py.detach(|| {
            let index = Index::build(&source, processes, &mut |it| {
                attend(&it.warnings, &mut interruption)
            })?;
            index.verdict().map(|()| Self(Arc::new(index)))
        });
        index.map_err(|error| {
            interruption.unwrap_or_else(|| {
                errors::make(py, "DatasetError", &error.to_string(), &Value::Null)
            })
        })
    }

    /// What can be told without the files.
    #[staticmethod]
    fn check(settings: &str) -> PyResult<()> {
        parse(settings).map(drop)
    }

    fn __len__(&self) -> usize {
        self.0.samples() as usize
    }

    /// It is the same for the same options and files.
    #[getter]
    fn identity(&self) -> String {
        self.0.digest() + &self.0.revision()
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        let Index { bad_files, warnings, order_warning, .. } = &*self.0;
        let skipped = bad_files.first().map(|bad| {
            format!(
                "left out {} bad files, such as {:?}: {}",
                bad_files.len(),
                bad.file,
                bad.message
            )
        });
        skipped.into_iter().chain(warnings.iter().chain(order_warning).cloned()).collect()
    }
}

#[pyclass(frozen, module = "shardfeed._native")]
pub struct FileReader {
    index: Arc<Index>,
    picker: Mutex<Picker>,
    output: String,
}

#[pymethods]
impl FileReader {
    #[new]
    fn new(index: &FileIndex, output: String) -> Self {
        Self { index: index.0.clone(), picker: Mutex::new(Picker::new(index.0.clone())), output }
    }

    /// The samples, and whether reading has become wasteful.
    fn read<'py>(
        &self,
        py: Python<'py>,
        samples: Vec<u64>,
    ) -> PyResult<(Vec<Bound<'py, PyAny>>, bool)> {
        assert!(samples.iter().all(|&sample| sample < self.index.samples()));
        let mut interruption = None;
        let (parts, is_wasteful) = py.detach(|| {
            let mut picker = self.picker.lock().unwrap();
            (
                picker.pick(&samples, &mut |it| attend(&it.warnings, &mut interruption)),
                picker.is_wasteful(),
            )
        });
        let parts = parts.map_err(|misread| {
            interruption.unwrap_or_else(|| self.explain(py, &samples, &misread))
        })?;
        let mut decoder = Decoder::new(self.output.clone(), false);
        let mut rows = vec![py.None().into_bound(py); samples.len()];
        for Picked { offsets, root, payload } in parts {
            let own = decoder.decode(py, &Held::of_parts(py, root, payload)?)?;
            for (offset, row) in offsets.into_iter().zip(own.try_iter()?) {
                rows[offset] = row?;
            }
        }
        Ok((rows, is_wasteful))
    }
}

impl FileReader {
    fn explain(
        &self,
        py: Python<'_>,
        samples: &[u64],
        Misread { offset, error }: &Misread,
    ) -> PyErr {
        let sample = samples[*offset];
        let file = self.index.name(self.index.blocks[self.index.locate(sample).0].file);
        let text = format!("sample {sample} of {file:?} cannot be read: {error}");
        let attributes = json!({
            "sample": sample,
            "file": file,
            "type": error.type_name(),
            "message": error.to_string(),
            "traceback": "",
        });
        errors::make(py, "SampleError", &text, &attributes)
    }
}
