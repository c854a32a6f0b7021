//! A Python dataset as a source. The interpreter lock is held only inside these calls, so the
//! dataset's own threads run while a worker waits.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::unistd::ForkResult;
use pyo3::{exceptions::PyValueError, ffi, prelude::*, types::PyList};
use shardfeed_proto::{
    channel::{Setup, Task},
    v1::SampleError,
};
use shardfeed_sys::slot::{Activity, stack_signal};
use shardfeed_worker::{Factory, Fault, Output, Progress, Source};

use crate::{
    arrays::Arrays,
    encode::{Encoder, Object, Unfit},
};

fn dataset_module(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("shardfeed._dataset")
}

/// An exception's type, message and traceback.
fn describe(py: Python<'_>, error: PyErr) -> (String, String, String) {
    let described =
        dataset_module(py).and_then(|module| module.call_method1("describe", (&error,))?.extract());
    described.unwrap_or_else(|_| ("Exception".into(), error.to_string(), String::new()))
}

pub struct PythonFactory;

impl Factory for PythonFactory {
    fn build(&mut self, setup: &Setup) -> Result<Box<dyn Source>, String> {
        Python::attach(|py| {
            let build = || {
                let arguments = (&setup.source, &setup.args, &setup.collate, &setup.transform);
                let dataset = dataset_module(py)?.call_method1("build", arguments)?.extract()?;
                PyResult::Ok(PythonSource { dataset, arrays: Arrays::new(py)? })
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

    fn write_stacks_to(&mut self, file: BorrowedFd<'_>) {
        Python::attach(|py| {
            let arguments = (file.as_raw_fd(), stack_signal());
            if let Err(error) = dataset_module(py)
                .and_then(|module| module.call_method1("write_stacks_to", arguments))
            {
                error.display(py);
            }
        });
    }

    fn fork_hazard(&mut self) -> Option<String> {
        Python::attach(|py| {
            dataset_module(py).ok()?.call_method0("fork_hazard").ok()?.extract().ok()?
        })
    }

    fn fork(&mut self) -> nix::Result<ForkResult> {
        // SAFETY: this is what `os.fork` does, with the interpreter lock held as it requires. Any
        // other thread is a library's idle pool, or one that the user has said may be left behind.
        Python::attach(|_| unsafe {
            ffi::PyOS_BeforeFork();
            let result = nix::unistd::fork();
            match result {
                Ok(ForkResult::Child) => ffi::PyOS_AfterFork_Child(),
                _ => ffi::PyOS_AfterFork_Parent(),
            }
            result
        })
    }
}

/// What `_dataset.build` returns.
#[derive(FromPyObject)]
struct Dataset {
    length: u64,
    dataset: Py<PyAny>,
    getitems: Option<Py<PyAny>>,
    transform: Option<Py<PyAny>>,
    collate: Option<Py<PyAny>>,
    seed: Py<PyAny>,
    set_epoch: Py<PyAny>,
}

struct PythonSource {
    dataset: Dataset,
    arrays: Arrays,
}

fn fault(py: Python<'_>, error: PyErr, sample: Option<u64>) -> Fault {
    let (r#type, message, traceback) = describe(py, error);
    let error = SampleError { sample, r#type, message, traceback, ..SampleError::default() };
    Fault::Sample { error: Box::new(error), skippable: sample.is_some() }
}

impl Source for PythonSource {
    fn length(&self) -> u64 {
        self.dataset.length
    }

    fn set_epoch(&mut self, epoch: u64, seed: u64) -> Result<(), Fault> {
        Python::attach(|py| {
            self.dataset
                .set_epoch
                .call1(py, (epoch, seed))
                .map(drop)
                .map_err(|e| fault(py, e, None))
        })
    }

    fn load(
        &mut self,
        task: &Task,
        collate: bool,
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<(), Fault> {
        Python::attach(|py| {
            let loading = Loading { py, dataset: &self.dataset, task, progress };
            let samples = match self.dataset.getitems.as_ref().filter(|_| collate) {
                Some(getitems) => loading.together(getitems.bind(py))?,
                None => loading.one_by_one()?,
            };

            progress.about_to(Activity::Collate);
            let mut encoder = Encoder::new(&mut self.arrays);
            let whole = |error| fault(py, error, None);
            let root = match &self.dataset.collate {
                _ if !collate => encoder.value(&samples.get_item(0).map_err(whole)?),
                Some(own) => encoder.value(&own.bind(py).call1((samples,)).map_err(whole)?),
                None => encoder.collate(&loading.listed(&samples).map_err(whole)?),
            };
            let root = root.map_err(|unfit| loading.blame(unfit))?;
            Ok(encoder.write(&root, task.samples.len(), output)?)
        })
    }
}

/// The loading of one batch's samples.
struct Loading<'a, 'py> {
    py: Python<'py>,
    dataset: &'a Dataset,
    task: &'a Task,
    progress: Progress<'a>,
}

impl<'py> Loading<'_, 'py> {
    fn seed(&self) -> Result<(), Fault> {
        let seeded = self.dataset.seed.call1(self.py, (self.task.seed,));
        seeded.map(drop).map_err(|error| fault(self.py, error, None))
    }

    /// A list of what `load` makes of each sample's offset and index. A failure names that sample.
    fn each(
        &self,
        load: impl Fn(usize, u64) -> PyResult<Object<'py>>,
    ) -> Result<Object<'py>, Fault> {
        let mut samples = Vec::with_capacity(self.task.samples.len());
        for (offset, &index) in self.task.samples.iter().enumerate() {
            self.progress.about_to(Activity::Sample(offset as u32));
            samples.push(load(offset, index).map_err(|error| fault(self.py, error, Some(index)))?);
        }
        Ok(PyList::new(self.py, samples).map_err(|error| fault(self.py, error, None))?.into_any())
    }

    fn transformed(&self, sample: Object<'py>) -> PyResult<Object<'py>> {
        match &self.dataset.transform {
            Some(transform) => transform.bind(self.py).call1((sample,)),
            None => Ok(sample),
        }
    }

    fn one_by_one(&self) -> Result<Object<'py>, Fault> {
        self.progress.about_to(Activity::Sample(0));
        self.seed()?;
        self.each(|_, index| self.transformed(self.dataset.dataset.bind(self.py).get_item(index)?))
    }

    /// Single calls only ever find the sample to blame. The batch itself always comes from one
    /// call, since that may draw other random numbers or pad differently.
    fn together(&self, getitems: &Object<'py>) -> Result<Object<'py>, Fault> {
        let probe =
            || self.seed().and_then(|()| self.each(|_, index| getitems.call1((vec![index],))));
        let single = self.task.samples.len() == 1;
        if self.task.probe && !single {
            probe()?;
        }
        self.progress.about_to(if single { Activity::Sample(0) } else { Activity::Samples });
        self.seed()?;
        let samples = match getitems.call1((&self.task.samples,)) {
            Ok(samples) => samples,
            Err(error) if single => return Err(fault(self.py, error, Some(self.task.samples[0]))),
            Err(error) => return Err(probe().err().unwrap_or_else(|| fault(self.py, error, None))),
        };
        if self.dataset.transform.is_none() {
            return Ok(samples);
        }
        let samples = self.listed(&samples).map_err(|error| fault(self.py, error, None))?;
        self.each(|offset, _| self.transformed(samples[offset].clone()))
    }

    fn listed(&self, samples: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
        let expected = self.task.samples.len();
        let is_mapping = samples.cast::<pyo3::types::PyMapping>().is_ok();
        let listed: Vec<_> = samples.try_iter()?.take(expected + 1).collect::<PyResult<_>>()?;
        if listed.len() != expected || is_mapping {
            return Err(PyValueError::new_err(format!(
                "__getitems__ did not return a list of {expected} samples; if it returns a finished \
                 batch, give a collate that returns its argument"
            )));
        }
        Ok(listed)
    }

    fn blame(&self, Unfit { error, path, culprit }: Unfit) -> Fault {
        let single = (self.task.samples.len() == 1).then_some((0, true));
        let culprit =
            culprit.or(single).map(|(offset, skippable)| (self.task.samples[offset], skippable));
        let (r#type, mut message, traceback) = describe(self.py, error);
        if !path.is_empty() {
            message = format!("in field {}: {message}", path.into_iter().rev().collect::<String>());
        }
        let sample = culprit.map(|(sample, _)| sample);
        let error = SampleError { sample, r#type, message, traceback, ..SampleError::default() };
        Fault::Sample {
            error: Box::new(error),
            skippable: culprit.is_some_and(|(_, skippable)| skippable),
        }
    }
}
