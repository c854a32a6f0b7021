//! What `Files` is made of: an index, and a reader of it for each process.

use std::{
    sync::{Arc, Mutex},
    thread,
};

use pyo3::{
    exceptions::{PyRuntimeWarning, PyValueError},
    prelude::*,
    types::PyList,
};
use serde_json::{Value, json};
use shardfeed_cli::settings::DatasetSettings;
use shardfeed_files::{
    Error, FileSource, Format, Index, Misread, Picked, Picker, Progress, Supervision,
};
use shardfeed_order::Selection;
use shardfeed_worker::Choice;

use crate::{
    decode::{Decoder, Held},
    errors,
    tokenizer::Tokenizer,
};

fn parse(settings: &str) -> PyResult<(FileSource, Choice)> {
    let parsed = DatasetSettings::from_json(settings).and_then(|settings| {
        let choice = Choice::new(&settings.selection.clone().with_defaults());
        Ok((settings.into_files()?, choice))
    });
    let (source, choice) = parsed.map_err(|error| PyValueError::new_err(format!("{error:#}")))?;
    Ok((source, choice.map_err(PyValueError::new_err)?))
}

/// So many samples in the order in which they were asked for, with `None` for those that are not there.
pub fn rows_of<'py>(
    py: Python<'py>,
    count: usize,
    parts: Vec<Picked>,
    decoder: &mut Decoder,
) -> PyResult<Bound<'py, PyList>> {
    let mut rows = vec![py.None().into_bound(py); count];
    for Picked { offsets, root, payload } in parts {
        let own = decoder.decode(py, &Held::of_parts(py, root, payload)?)?;
        for (offset, row) in offsets.into_iter().zip(own.try_iter()?) {
            rows[offset] = row?;
        }
    }
    PyList::new(py, rows)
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

#[derive(Clone)]
#[pyclass(frozen, module = "shardfeed._native")]
pub struct FileIndex {
    index: Arc<Index>,
    choice: Choice,
    selection: Arc<Selection>,
}

#[pymethods]
impl FileIndex {
    /// `settings` are a dataset's, as JSON.
    #[new]
    fn new(py: Python<'_>, settings: &str) -> PyResult<Self> {
        let (source, choice) = parse(settings)?;
        Self::make(py, |processes, report| {
            let index = Index::build(&source, processes, report)?;
            index.verdict()?;
            let selection = choice.of(index.samples()).map_err(Error::Usage)?.into();
            Ok(Self { index: index.into(), choice, selection })
        })
    }

    /// If its rows are documents, the samples that they make. `tokenizer` is the option's value.
    fn packed(&self, py: Python<'_>, tokenizer: Bound<'_, PyAny>) -> PyResult<Self> {
        if !self.index.is_of_documents() {
            return Ok(self.clone());
        }
        let callable = self.index.callable().map(|name| match tokenizer.is_callable() {
            true => Tokenizer::of(py, tokenizer),
            false => Tokenizer::of(py, name),
        });
        Self::make(py, |processes, report| {
            let supervision = Supervision { callable, ..Supervision::of(processes) };
            let mut index = self.index.pack(&self.selection, &supervision, report)?;
            index.warnings.extend(self.selection_warning());
            let choice = Choice::default();
            let selection = choice.of(index.samples()).map_err(Error::Usage)?.into();
            Ok(Self { index: index.into(), choice, selection })
        })
    }

    /// What can be told without the files.
    #[staticmethod]
    fn check(settings: &str) -> PyResult<()> {
        parse(settings).map(drop)
    }

    fn __len__(&self) -> usize {
        self.selection.length() as usize
    }

    /// The same with only the samples whose byte is not 0.
    fn filtered(&self, flags: &[u8]) -> Self {
        let selection = Selection::clone(&self.selection).filtered(flags.iter().map(|&it| it != 0));
        Self { index: self.index.clone(), choice: self.choice, selection: selection.into() }
    }

    /// It is the same for the same options and files.
    #[getter]
    fn identity(&self) -> String {
        self.index.digest() + &self.index.revision()
    }

    /// `None` unless it is a folder of images.
    #[getter]
    fn classes(&self) -> Option<Vec<String>> {
        (self.index.format == Format::Images).then(|| self.index.classes.clone())
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        let Index { bad_files, warnings, order_warning, .. } = &*self.index;
        let skipped = bad_files.first().map(|bad| {
            format!(
                "left out {} bad files, such as {:?}: {}",
                bad_files.len(),
                bad.file,
                bad.message
            )
        });
        let of_files = warnings.iter().chain(order_warning).cloned();
        skipped.into_iter().chain(of_files).chain(self.selection_warning()).collect()
    }
}

type Report<'a> = &'a mut dyn FnMut(Progress) -> Result<(), Error>;

impl FileIndex {
    /// `work` runs without the interpreter lock, and is told how many processes to use.
    fn make(
        py: Python<'_>,
        work: impl FnOnce(usize, Report<'_>) -> Result<Self, Error> + Send,
    ) -> PyResult<Self> {
        let (processes, mut interruption) = (thread::available_parallelism()?.get(), None);
        let made = py.detach(|| work(processes, &mut |it| attend(&it.warnings, &mut interruption)));
        made.map_err(|error| {
            interruption.unwrap_or_else(|| {
                errors::make(py, "DatasetError", &error.to_string(), &Value::Null)
            })
        })
    }

    fn selection_warning(&self) -> Option<String> {
        let selected = (self.index.samples(), &*self.selection);
        self.choice.warning(selected, |samples| self.index.labels(samples))
    }
}

#[pyclass(frozen, module = "shardfeed._native")]
pub struct FileReader {
    index: Arc<Index>,
    selection: Arc<Selection>,
    picker: Mutex<Picker>,
    output: String,
}

#[pymethods]
impl FileReader {
    #[new]
    fn new(index: &FileIndex, output: String) -> Self {
        let (index, selection) = (index.index.clone(), index.selection.clone());
        Self { picker: Mutex::new(Picker::new(index.clone())), index, selection, output }
    }

    /// The samples, and whether reading has become wasteful. With a seed, images are decoded.
    fn read<'py>(
        &self,
        py: Python<'py>,
        samples: Vec<u64>,
        seed: Option<u64>,
    ) -> PyResult<(Bound<'py, PyList>, bool)> {
        assert!(samples.iter().all(|&sample| sample < self.selection.length()));
        let stored: Vec<_> = samples.iter().map(|&it| self.selection.stored_index(it)).collect();
        let mut interruption = None;
        let (parts, is_wasteful) = py.detach(|| {
            let mut picker = self.picker.lock().unwrap();
            (
                picker.pick((&stored, seed), &mut |it| attend(&it.warnings, &mut interruption)),
                picker.is_wasteful(),
            )
        });
        let parts = parts.map_err(|misread| {
            interruption.unwrap_or_else(|| self.explain(py, &samples, &misread))
        })?;
        Ok((
            rows_of(py, samples.len(), parts, &mut Decoder::new(self.output.clone(), false))?,
            is_wasteful,
        ))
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
        let (file, _) = self.index.origin(self.selection.stored_index(sample));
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
