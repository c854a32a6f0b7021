//! Loads the samples of one batch, saying before each which it is.

use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    types::{PyBool, PyBytes, PyIterator, PyList, PyMapping},
};
use shardfeed_sys::slot::Activity;
use shardfeed_worker::{Progress, Task};

use crate::encode::{Object, Unfit};

/// The parts of `Built` in `_worker/built.py` that are used for every batch.
#[derive(FromPyObject)]
pub struct Parts {
    pub dataset: Py<PyAny>,
    pub getitems: Option<Py<PyAny>>,
    pub transform: Option<Py<PyAny>>,
    pub collate: Option<Py<PyAny>>,
    pub filter: Option<Py<PyAny>>,
    /// `None` in a lane, which is seeded once.
    pub seed: Option<Py<PyAny>>,
}

impl Parts {
    /// Whether there is neither a `transform` nor a `collate`.
    pub fn are_plain(&self) -> bool {
        self.transform.is_none() && self.collate.is_none()
    }
}

pub struct Loading<'a, 'py> {
    pub py: Python<'py>,
    pub parts: &'a Parts,
    pub task: &'a Task,
    pub progress: Progress<'a>,
}

fn of_sample(offset: usize, skippable: bool) -> impl Fn(PyErr) -> Unfit {
    move |error| Unfit { culprit: Some((offset, skippable)), ..error.into() }
}

impl<'py> Loading<'_, 'py> {
    /// The samples of a map-style dataset: a list, or whatever `__getitems__` returns.
    pub fn by_key(&self, collate: bool) -> Result<Object<'py>, Unfit> {
        let keys = self.keys()?;
        if let Some(getitems) = self.parts.getitems.as_ref().filter(|_| collate) {
            return self.together(getitems.bind(self.py), &keys);
        }
        self.progress.about_to(Activity::Sample(0));
        self.seed()?;
        self.each(&keys, |key| self.transformed(self.parts.dataset.bind(self.py).get_item(key)?))
    }

    /// The rows of files, which have been read already.
    pub fn of_rows(&self, rows: &Object<'py>) -> Result<Object<'py>, Unfit> {
        self.seed()?;
        self.each(rows, |row| self.transformed(row))
    }

    /// Whether the filter keeps each sample, as it is before any transform. `rows` are those of files.
    pub fn kept(&self, rows: Option<&Object<'py>>) -> Result<Vec<bool>, Unfit> {
        let filter = self.parts.filter.as_ref().expect("the setup names one").bind(self.py);
        let keeps = |sample| {
            let answer = filter.call1((sample,))?;
            if answer.is_none() {
                return Err(PyValueError::new_err(
                    "the filter returned None, and not True or False",
                ));
            }
            Ok(PyBool::new(self.py, answer.is_truthy()?).to_owned().into_any())
        };
        self.seed()?;
        let flags = match rows {
            Some(rows) => self.each(rows, keeps),
            None => self
                .each(&self.keys()?, |key| keeps(self.parts.dataset.bind(self.py).get_item(key)?)),
        };
        Ok(flags?.extract()?)
    }

    /// The next items of a lane, fewer than asked for if it ends.
    pub fn next_items(
        &self,
        mut items: Bound<'py, PyIterator>,
    ) -> Result<Bound<'py, PyList>, Unfit> {
        let samples = PyList::empty(self.py);
        for offset in 0..self.task.samples.len() {
            let next = || items.next().map(|item| self.transformed(item?));
            let Some(sample) = self.progress.load_sample(offset, next) else { break };
            // An iterator cannot be made to pass over an item.
            samples.append(sample.map_err(of_sample(offset, false))?)?;
        }
        Ok(samples)
    }

    fn keys(&self) -> PyResult<Object<'py>> {
        if self.task.keys.is_empty() {
            return PyList::new(self.py, &self.task.samples).map(Bound::into_any);
        }
        let arguments = (PyBytes::new(self.py, &self.task.keys), &self.task.samples);
        self.py.import("shardfeed._pickling")?.call_method1("unpack_keys", arguments)
    }

    fn seed(&self) -> PyResult<()> {
        self.parts
            .seed
            .as_ref()
            .map_or(Ok(()), |seed| seed.call1(self.py, (self.task.seed,)).map(drop))
    }

    /// A list of what `load` makes of each of `inputs`, which stand for the samples.
    fn each(
        &self,
        inputs: &Object<'py>,
        load: impl Fn(Object<'py>) -> PyResult<Object<'py>>,
    ) -> Result<Object<'py>, Unfit> {
        let mut samples = Vec::with_capacity(self.task.samples.len());
        for (offset, input) in inputs.try_iter()?.enumerate() {
            let input = input?;
            let sample = self.progress.load_sample(offset, || load(input));
            samples.push(sample.map_err(of_sample(offset, true))?);
        }
        Ok(PyList::new(self.py, samples)?.into_any())
    }

    fn transformed(&self, sample: Object<'py>) -> PyResult<Object<'py>> {
        match &self.parts.transform {
            Some(transform) => transform.bind(self.py).call1((sample,)),
            None => Ok(sample),
        }
    }

    /// Single calls only ever find the sample to blame. The batch itself always comes from one
    /// call, since that may draw other random numbers or pad differently.
    fn together(&self, getitems: &Object<'py>, keys: &Object<'py>) -> Result<Object<'py>, Unfit> {
        let probe = || {
            self.seed()
                .map_err(Unfit::from)
                .and_then(|()| self.each(keys, |key| getitems.call1((vec![key],))))
        };
        let single = self.task.samples.len() == 1;
        if self.task.probe && !single {
            probe()?;
        }
        self.progress.about_to(if single { Activity::Sample(0) } else { Activity::Samples });
        self.seed()?;
        let samples = match getitems.call1((keys,)) {
            Ok(samples) => samples,
            Err(error) if single => return Err(of_sample(0, true)(error)),
            Err(error) => {
                // Alone, a sample may fail for merely being alone.
                let same =
                    |alone: &Unfit| alone.error.get_type(self.py).is(error.get_type(self.py));
                return Err(probe().err().filter(same).unwrap_or_else(|| error.into()));
            }
        };
        if self.parts.transform.is_none() {
            return Ok(samples);
        }
        self.listed(&samples)?;
        self.each(&samples, |sample| self.transformed(sample))
    }

    /// The samples one by one, for the default collation.
    pub fn listed(&self, samples: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
        let most = self.task.samples.len();
        let listed: Vec<_> = samples.try_iter()?.take(most + 1).collect::<PyResult<_>>()?;
        let miscounted = self.parts.getitems.is_some() && listed.len() != most;
        if listed.is_empty() || miscounted || samples.cast::<PyMapping>().is_ok() {
            return Err(PyValueError::new_err(format!(
                "__getitems__ did not return a list of {most} samples; if it returns a finished \
                 batch, give a collate that returns its argument"
            )));
        }
        Ok(listed)
    }
}
