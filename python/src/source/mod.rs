//! A Python dataset as a source. The interpreter lock is held only inside these calls, so the
//! dataset's own threads run while a worker waits.

mod factory;
mod frames;
mod parts;

use std::sync::Arc;

use pyo3::{
    exceptions::PyException,
    prelude::*,
    types::{PyBytes, PyIterator},
};
use shardfeed_order::Blocks;
use shardfeed_proto::{
    channel::{Checkpoint, Description, Lane, Shard},
    v1::{Node, SampleError},
};
use shardfeed_sys::slot::Activity;
use shardfeed_worker::{
    Drawn, Entered, Fault, Files, Loaded, Location, Output, PartPlan, PartsOf, Progress, Snapshot,
    Source, Task,
};

pub use self::factory::{PythonFactory, around_fork, describe};
use crate::{
    arrays::Arrays,
    decode::{Decoder, Held},
    encode::{Encoder, Object, Unfit},
    files::rows_of,
    loading::{Loading, Parts},
};

struct PythonSource {
    /// A `Built` of `_worker/built.py`.
    built: Py<PyAny>,
    parts: Parts,
    arrays: Arrays,
    /// If the samples are rows of files, and Python only transforms or collates them.
    files: Option<Files>,
    /// For those rows, or for those of parts.
    decoder: Decoder,
    /// If it is a dict of parts.
    plans: Vec<PartPlan>,
    /// It serves a `DataLoader`, so types and exceptions are to arrive as they would from torch's.
    like_torch: bool,
    /// In a lane of an iterable dataset: its items, and whether a short batch is left out.
    lane: Option<(Py<PyIterator>, bool)>,
}

/// What native code has read of a batch.
enum Rows {
    None,
    OfFiles((Node, Vec<u8>)),
    OfParts(Drawn),
}

fn fault(py: Python<'_>, Unfit { error, path, culprit }: Unfit, samples: &[u64]) -> Fault {
    let (r#type, mut message, traceback) = describe(py, error);
    if !path.is_empty() {
        message = format!("in field {}: {message}", path.into_iter().rev().collect::<String>());
    }
    let sample = culprit.and_then(|(offset, _)| samples.get(offset).copied());
    let error = SampleError { sample, r#type, message, traceback, ..SampleError::default() };
    Fault::Sample {
        error: Box::new(error),
        skippable: culprit.is_some_and(|(_, skippable)| skippable),
    }
}

impl PythonSource {
    fn call<T>(&self, call: impl for<'py> FnOnce(&Object<'py>) -> PyResult<T>) -> Result<T, Fault> {
        Python::attach(|py| call(self.built.bind(py)).map_err(|error| fault(py, error.into(), &[])))
    }

    fn make(
        &mut self,
        py: Python<'_>,
        (task, rows): (&Task, Rows),
        collate: bool,
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<std::io::Result<Loaded>, Unfit> {
        let loading = Loading { py, parts: &self.parts, task, progress };
        let (mut count, mut loaded) = (task.samples.len(), Loaded::Batch);
        let samples = match &self.lane {
            None => match rows {
                Rows::None => loading.by_key(collate)?,
                Rows::OfFiles((root, bytes)) => {
                    loading.of_rows(&self.decoder.decode(py, &Held::of_parts(py, root, bytes)?)?)?
                }
                Rows::OfParts(drawn) => {
                    let inputs = parts::inputs(py, drawn, &mut self.decoder)?;
                    let samples = loading.of_rows(&inputs)?;
                    if collate && self.parts.collate.is_none() {
                        self.parts.dataset.call_method1(py, "check_fields", (inputs, &samples))?;
                    }
                    samples
                }
            },
            Some((items, drop_last)) => {
                let items = loading.next_items(items.bind(py).clone())?;
                if items.is_empty() || (*drop_last && items.len() < count) {
                    return Ok(Ok(Loaded::Nothing));
                }
                if items.len() < count {
                    (count, loaded) = (items.len(), Loaded::Last);
                }
                items.into_any()
            }
        };

        progress.about_to(Activity::Collate);
        let alone = |unfit: Unfit| Unfit {
            culprit: unfit.culprit.or((count == 1).then_some((0, true))),
            ..unfit
        };
        let value = match &self.parts.collate {
            Some(own) if collate => own.bind(py).call1((samples,))?,
            Some(own) if self.like_torch => {
                own.bind(py).call1((samples.get_item(0)?,)).map_err(|e| alone(e.into()))?
            }
            _ if !collate && task.listed => samples,
            _ if !collate => samples.get_item(0)?,
            _ => {
                let mut encoder = Encoder::new(&mut self.arrays, self.like_torch, output);
                let root = loading
                    .listed(&samples)
                    .map_err(Unfit::from)
                    .and_then(|listed| encoder.collate(&listed));
                match root.map(|root| output.envelop(root)) {
                    Ok(root) => return Ok(encoder.write(&root, count, output).map(|()| loaded)),
                    Err(unfit) if !self.like_torch => return Err(alone(unfit)),
                    // torch's own has the last word, on types and on errors.
                    Err(Unfit { path, culprit, .. }) => {
                        let collated =
                            self.built.bind(py).call_method1("default_collate", (samples,));
                        collated.map_err(|error| Unfit { error, path, culprit })?
                    }
                }
            }
        };
        Ok(self.send(&value, count, output).map_err(alone)?.map(|()| loaded))
    }

    /// As a tree if it can be one, and else, where that is allowed, as a pickle.
    fn send(
        &mut self,
        value: &Object<'_>,
        samples: usize,
        output: &mut Output<'_>,
    ) -> Result<std::io::Result<()>, Unfit> {
        let mut encoder = Encoder::new(&mut self.arrays, self.like_torch, output);
        let unfit = match encoder.value(value).map(|root| output.envelop(root)) {
            Ok(root) => return Ok(encoder.write(&root, samples, output)),
            Err(unfit) if !output.may_pickle() => return Err(unfit),
            Err(unfit) => unfit,
        };
        let packed = value.py().import("shardfeed._pickling")?.call_method1("pack", (value,));
        let mut encoder = Encoder::new(&mut self.arrays, false, output);
        let root = encoder.value(&packed.map_err(|error| Unfit { error, ..unfit })?)?;
        Ok(encoder.write(&root, samples, output))
    }
}

impl Source for PythonSource {
    fn describe(&mut self, try_splitting: bool) -> Description {
        let described =
            self.call(|built| built.call_method1("describe", (try_splitting,))?.extract());
        let (length, iterable, splits, revision, details) = described.unwrap_or_default();
        let mut description =
            Description { length, iterable, splits, revision, details, ..Description::default() };
        if let Some(files) = &mut self.files {
            let own = files.describe(false);
            description.revision += &own.revision;
            description.details += &own.details;
            description.native = self.parts.are_plain();
        }
        description
    }

    fn blocks(&self) -> Option<Arc<Blocks>> {
        self.files.as_ref()?.blocks()
    }

    fn as_parts(&mut self) -> Option<&mut dyn PartsOf> {
        if self.plans.is_empty() { None } else { Some(self) }
    }

    fn locate(&self, sample: u64) -> Location {
        let plain = || Location { index: sample, ..Location::default() };
        self.files.as_ref().map_or_else(plain, |files| files.locate(sample))
    }

    fn start_shard(&mut self, shard: &Shard, progress: Progress<'_>) {
        if let Some(files) = &mut self.files {
            files.start_shard(shard, progress);
        }
    }

    fn set_epoch(&mut self, epoch: u64, seed: u64) -> Result<Option<String>, Fault> {
        if let Some(files) = &mut self.files {
            files.set_epoch(epoch, seed)?;
        }
        self.call(|built| built.call_method1("set_epoch", (epoch, seed))?.extract())
    }

    fn filter(&mut self, task: &Task, progress: Progress<'_>) -> Result<Vec<bool>, Fault> {
        let picked =
            self.files.as_mut().map(|files| files.picked(task, false, progress)).transpose()?;
        let kept = Python::attach(|py| {
            let rows =
                picked.map(|it| rows_of(py, task.samples.len(), it, &mut self.decoder)).transpose();
            let loading = Loading { py, parts: &self.parts, task, progress };
            let kept = rows
                .map_err(Unfit::from)
                .and_then(|rows| loading.kept(rows.as_ref().map(Bound::as_any)));
            kept.map_err(|unfit| fault(py, unfit, &task.samples))
        });
        kept.map_err(|fault| match &self.files {
            Some(files) => files.with_file(fault),
            None => fault,
        })
    }

    fn labels(&mut self, samples: &[u64]) -> Option<Vec<Vec<u8>>> {
        match &mut self.files {
            Some(files) => files.labels(samples),
            None => self.call(|built| built.call_method1("labels", (samples,))?.extract()).ok()?,
        }
    }

    fn enter_lane(&mut self, lane: &Lane, from: Option<&Checkpoint>) -> Result<Entered, Fault> {
        let (items, resumed, warning): (Option<Py<PyIterator>>, _, _) = self.call(|built| {
            let from = from.map(|point| (PyBytes::new(built.py(), &point.state), point.portable));
            built.call_method1("enter_lane", (lane.index, lane.count, from))?.extract()
        })?;
        self.lane = items.map(|items| (items, lane.drop_last));
        Ok(Entered { resumed, warning })
    }

    fn snapshot(&mut self, batches: u64) -> Result<Option<Snapshot>, Fault> {
        self.call(|built| {
            let snapshot: Option<(bool, Vec<u8>, Option<Vec<u8>>)> =
                built.call_method1("snapshot", (batches,))?.extract()?;
            Ok(snapshot.map(|(is_current, pickled, portable)| match is_current {
                true => Snapshot::Now { pickled, portable },
                false => Snapshot::Start(pickled),
            }))
        })
    }

    fn leave_lane(&mut self) -> Result<Option<Vec<u8>>, Fault> {
        self.call(|built| built.call_method0("leave_lane")?.extract())
    }

    fn load(
        &mut self,
        task: &Task,
        collate: bool,
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<Loaded, Fault> {
        if let Some(files) = self.files.as_mut().filter(|_| self.parts.are_plain()) {
            return files.load(task, collate, progress, output);
        }
        let rows = self.files.as_mut().map(|files| files.listed(task, progress)).transpose()?;
        Python::attach(|py| {
            let unfit = match self.make(
                py,
                (task, rows.map_or(Rows::None, Rows::OfFiles)),
                collate,
                progress,
                output,
            ) {
                Ok(loaded) => return Ok(loaded?),
                Err(unfit) => unfit,
            };
            if !self.like_torch || !unfit.error.is_instance_of::<PyException>(py) {
                return Err(fault(py, unfit, &task.samples));
            }
            // After an exception torch's loader goes on to the next batch, so it is sent as one.
            let sample = unfit
                .culprit
                .and_then(|(offset, skippable)| Some((*task.samples.get(offset)?, skippable)));
            let raised = self.built.bind(py).call_method1("raised", (&unfit.error, sample));
            match raised.ok().filter(|raised| !raised.is_none()) {
                Some(raised) => {
                    self.send(&raised, 1, output).map_err(|unfit| fault(py, unfit, &[]))??;
                    Ok(Loaded::Batch)
                }
                None => Err(fault(py, unfit, &task.samples)),
            }
        })
    }
}
