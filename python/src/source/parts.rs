//! A dict of parts, as `_worker/parts.py` has it.

use std::sync::Arc;

use pyo3::{prelude::*, types::PyList};
use shardfeed_cli::settings::parts::resolve;
use shardfeed_files::{Callable, FileSource, Picked};
use shardfeed_options::SelectionOptions;
use shardfeed_proto::channel::Setup;
use shardfeed_worker::{
    Choice, Contents, Drawn, Fault, Loaded, Output, PartPlan, PartsOf, Progress, Task,
};

use super::{PythonSource, Rows, fault};
use crate::{
    decode::Decoder,
    encode::{Object, Unfit},
    errors,
    files::rows_of,
    loading::Loading,
    tokenizer::Tokenizer,
};

/// As `Parts.describe` gives each.
#[derive(FromPyObject)]
struct Described {
    name: String,
    /// JSON.
    settings: String,
    /// `None` for files.
    length: Option<u64>,
    has_filter: bool,
    has_transform: bool,
    identity: String,
}

pub fn plans(built: &Object<'_>, setup: &Setup) -> PyResult<Vec<PartPlan>> {
    let described: Vec<Described> = built.call_method0("describe_parts")?.extract()?;
    if described.is_empty() {
        return Ok(Vec::new());
    }
    let files: FileSource =
        serde_json::from_str(&setup.part_defaults).expect("the server wrote it");
    let split = Some(setup.split.clone()).filter(|split| !split.is_empty());
    let selection = SelectionOptions { split, split_seed: setup.split_seed, filter: None };
    if let Ok(Some(name)) = selection.split().map(|split| split.name)
        && described.iter().all(|part| part.length.is_some())
    {
        let text = format!(
            "split names {name:?}, but no part is made of files; a slice is like \"[:90%]\""
        );
        return Err(errors::make(built.py(), "DatasetError", &text, &serde_json::Value::Null));
    }
    let plan = |Described { name, settings, length, has_filter, has_transform, identity }| {
        let refuse = |why: String| {
            let text = format!("part {name:?}: {why}");
            errors::make(built.py(), "DatasetError", &text, &serde_json::Value::Null)
        };
        let own = resolve(&settings, (&selection, &files));
        let (selection, files) = own.map_err(|error| refuse(format!("{error:#}")))?;
        let choice = Choice::new(&selection).map_err(refuse)?;
        let contents =
            files.map_or(Contents::Dataset(length.unwrap_or(0)), |it| Contents::Files(it.into()));
        Ok(PartPlan { name, contents, choice, has_filter, has_transform, identity })
    };
    described.into_iter().map(plan).collect()
}

/// For each sample: its part, its stored index, and its row if the part is made of files.
pub fn inputs<'py>(py: Python<'py>, drawn: Drawn, decoder: &mut Decoder) -> PyResult<Object<'py>> {
    let rows = rows_of(py, drawn.samples.len(), drawn.rows, decoder)?;
    let inputs = drawn.samples.into_iter().zip(rows).map(|((part, index), row)| (part, index, row));
    PyList::new(py, inputs).map(Bound::into_any)
}

impl PartsOf for PythonSource {
    fn plans(&self) -> &[PartPlan] {
        &self.plans
    }

    fn collates(&self) -> bool {
        self.parts.collate.is_some()
    }

    fn filter(
        &mut self,
        part: usize,
        task: &Task,
        rows: Option<Vec<Picked>>,
        progress: Progress<'_>,
    ) -> Result<Vec<bool>, Fault> {
        let samples = task.samples.iter().map(|&index| (part, index)).collect();
        let drawn = Drawn { samples, rows: rows.unwrap_or_default() };
        Python::attach(|py| {
            let inputs = inputs(py, drawn, &mut self.decoder).map_err(Unfit::from);
            let loading = Loading { py, parts: &self.parts, task, progress };
            inputs.and_then(|it| loading.kept(Some(&it))).map_err(|it| fault(py, it, &task.samples))
        })
    }

    fn tokenizer(&mut self, part: usize, name: &str) -> Arc<dyn Callable> {
        Python::attach(|py| {
            Tokenizer::made(self.built.bind(py).call_method1("tokenizer", (part, name)))
        })
    }

    fn misfit(&mut self, drawn: Drawn) -> Option<String> {
        Python::attach(|py| {
            let inputs = inputs(py, drawn, &mut self.decoder).ok()?;
            self.parts.dataset.call_method1(py, "misfit", (inputs,)).ok()?.extract(py).ok()?
        })
    }

    fn labels(&mut self, part: usize, samples: &[u64]) -> Option<Vec<Vec<u8>>> {
        self.call(|built| built.call_method1("labels", (samples, part))?.extract()).ok()?
    }

    fn load(
        &mut self,
        (task, drawn): (&Task, Drawn),
        collate: bool,
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<Loaded, Fault> {
        Python::attach(|py| {
            let made = self.make(py, (task, Rows::OfParts(drawn)), collate, progress, output);
            Ok(made.map_err(|unfit| fault(py, unfit, &task.samples))??)
        })
    }
}
