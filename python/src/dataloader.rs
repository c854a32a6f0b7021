//! The client's pass and journal, for `shardfeed.DataLoader` to wrap.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use pyo3::{
    exceptions::PyException,
    prelude::*,
    types::{PyBytes, PyInt, PyList},
};
use shardfeed_client::{
    Offer, Pass, Receipt, Warning,
    local::{self, Endpoint, Pace, Polled, SLICE},
};
use shardfeed_proto::{
    Pacing,
    channel::Keys,
    v1::{self, Deal, LanePosition, ReadRequest, SampleError, Tail, failure},
};

use crate::{
    decode::{Decoder, Held, Measured},
    errors::{Watcher, deaths, failures},
    loader::{Loader, decode},
    service::{Service, Workers, workers},
};

/// What all iterators of one `DataLoader` have heard of, and the pace of its trainer.
#[pyclass(frozen, module = "shardfeed._native")]
pub struct Journal(local::Journal, Arc<Mutex<Pace>>);

#[pymethods]
impl Journal {
    #[new]
    fn new() -> Self {
        Self(local::Journal::from_the_start(), Arc::default())
    }

    fn failures(&self, py: Python<'_>) -> Vec<PyErr> {
        deaths(py, self.0.survived())
    }

    fn skipped(&self, py: Python<'_>) -> Vec<PyErr> {
        failures(py, self.0.skipped())
    }

    /// A sample that the trainer itself has left out. Returns the warning, if it is news.
    fn skip(
        &self,
        dataset: String,
        sample: u64,
        error: (String, String, String),
    ) -> Option<String> {
        let (r#type, message, traceback) = error;
        let error = SampleError {
            dataset,
            sample: Some(sample),
            r#type,
            message,
            traceback,
            ..Default::default()
        };
        let warning = Warning::Skipped(Box::new(failure::Kind::SampleError(error).into()));
        self.0.note(&warning).then(|| warning.to_string())
    }

    /// The service's workers. It also warns of its deaths that are news.
    fn refresh(&self, py: Python<'_>, service: &Service, reword: Py<PyAny>) -> PyResult<Workers> {
        let endpoint = Endpoint::local(service.0.clone(), self.0.clone());
        Watcher::new(Some(&reword))
            .blocking(py, |watch| endpoint.refresh("", "", false, watch))
            .map(workers)
    }
}

/// Whether a batch's keys are a plain list of one or more plain integers from 0 to below `end`.
#[pyfunction]
pub fn are_indices(keys: &Bound<'_, PyAny>, end: u64) -> bool {
    let is_index = |key: Bound<'_, PyAny>| {
        key.is_exact_instance_of::<PyInt>() && key.extract().is_ok_and(|index: u64| index < end)
    };
    keys.cast_exact::<PyList>().is_ok_and(|keys| !keys.is_empty() && keys.iter().all(is_index))
}

/// A lane's batches so far, whether it has ended, and its checkpoint: how many batches lie before
/// that, and its state.
type Lane<'py> = (u64, bool, Option<(u64, Bound<'py, PyBytes>)>);

/// Where the lanes are. It is cheap to make, and is unpacked only for a saved state.
#[pyclass(frozen, module = "shardfeed._native")]
pub struct Bookmark(Arc<v1::Bookmark>);

#[pymethods]
impl Bookmark {
    #[new]
    fn new(turn: u32, lanes: Vec<Lane<'_>>) -> Self {
        let position = |((batches, ended, checkpoint), lane): (Lane<'_>, u32)| {
            let (state_batches, state) = checkpoint
                .map_or((0, Vec::new()), |(batches, state)| (batches, state.as_bytes().to_vec()));
            LanePosition {
                lane,
                batches,
                ended,
                state: state.into(),
                state_batches,
                ..Default::default()
            }
        };
        Self(Arc::new(v1::Bookmark {
            turn,
            lanes: lanes.into_iter().zip(0..).map(position).collect(),
        }))
    }

    fn turn(&self) -> u32 {
        self.0.turn
    }

    fn lanes<'py>(&self, py: Python<'py>) -> Vec<Lane<'py>> {
        let lane = |lane: &LanePosition| {
            let state = (!lane.state.is_empty()).then(|| PyBytes::new(py, &lane.state));
            (lane.batches, lane.ended, state.map(|state| (lane.state_batches, state)))
        };
        self.0.lanes.iter().map(lane).collect()
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Arguments {
    seed: u64,
    epoch: u64,
    uncollated: bool,
    unordered: bool,
    max_skipped: u64,
    /// `None` if any worker may take any batch.
    lanes: Option<Py<Bookmark>>,
    /// `None` if the trainer supplies keys.
    items: Option<Items>,
}

/// How an iterable dataset is read.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Items {
    batch_size: u64,
    drop_last: bool,
    /// How many batches each lane may always make ahead.
    depth: u64,
    /// Whether it may make more if the trainer is fast.
    is_paced: bool,
}

impl Arguments {
    fn request(self) -> (ReadRequest, Pacing) {
        let Self { seed, epoch, uncollated, unordered, max_skipped, lanes, items } = self;
        let bookmark = lanes.map(|lanes| (*lanes.get().0).clone());
        let first = bookmark.iter().flat_map(|mark| &mark.lanes).map(|lane| lane.batches).sum();
        let request = ReadRequest {
            seed,
            epoch,
            uncollated,
            unordered,
            max_skipped,
            bookmark,
            ..Default::default()
        };
        let Some(Items { batch_size, drop_last, depth, .. }) = items else {
            return (request, Pacing::Supplied);
        };
        let tail = if drop_last { Tail::Drop } else { Tail::Uneven };
        let deal = Some(Deal { first, rank: 0, world_size: 1, tail: tail.into() });
        (ReadRequest { batch_size, deal, ..request }, Pacing::Ahead(depth))
    }
}

#[pyclass(frozen, eq, module = "shardfeed._native")]
#[derive(PartialEq)]
pub enum Readiness {
    Ready,
    Waiting,
    /// All that was supplied has been taken, or the lanes have ended.
    Drained,
}

/// One epoch.
#[pyclass(module = "shardfeed._native")]
pub struct DataLoaderPass {
    /// Python's borrow check gives exclusive access, so this is never locked.
    pass: Mutex<Pass>,
    reword: Option<Py<PyAny>>,
    decoder: Decoder,
    /// It stays here if its decoding is interrupted.
    offered: Option<(Held, Receipt)>,
    pace: Arc<Mutex<Pace>>,
    /// Its lanes of items follow that.
    is_paced: bool,
}

impl DataLoaderPass {
    /// How many more keys the workers could use and the trainer's pace allows.
    fn appetite(pass: &mut Pass, pace: &Mutex<Pace>) -> u64 {
        let most = pace.lock().unwrap().batches();
        let room = most.saturating_sub(pass.outstanding());
        // Keys that come one by one would make shards of one batch.
        if room > most / 8 { room.min(pass.appetite()) } else { 0 }
    }
}

fn unlocked(pass: &mut Mutex<Pass>) -> &mut Pass {
    pass.get_mut().expect("it is never locked")
}

#[pymethods]
impl DataLoaderPass {
    /// Starts the service if need be, and waits for its workers. Warnings go through `reword`.
    #[new]
    fn new(
        py: Python<'_>,
        service: &Service,
        journal: &Journal,
        reword: Py<PyAny>,
        arguments: Arguments,
    ) -> PyResult<Self> {
        let endpoint = Endpoint::local(service.0.clone(), journal.0.clone());
        let is_paced = arguments.items.as_ref().is_some_and(|items| items.is_paced);
        let (request, pacing) = arguments.request();
        let pass = Watcher::new(Some(&reword))
            .blocking(py, |watch| Pass::of_dataloader(endpoint, request, pacing, watch))?;
        Ok(Self {
            pass: pass.into(),
            reword: Some(reword),
            decoder: Decoder::new("torch".into(), true),
            offered: None,
            pace: journal.1.clone(),
            is_paced,
        })
    }

    /// Over the dataset of a loader that is connected to servers.
    #[staticmethod]
    fn remote(
        py: Python<'_>,
        loader: &Loader,
        journal: Option<&Journal>,
        output: String,
        uncollated: bool,
        max_skipped: u64,
    ) -> PyResult<Self> {
        let pass = Watcher::new(None).blocking(py, |watch| {
            loader.0.supplied_pass(journal.map(|it| it.0.clone()), (uncollated, max_skipped), watch)
        })?;
        let decoder = Decoder::new(output, false);
        let pace = journal.map(|it| it.1.clone()).unwrap_or_default();
        Ok(Self { pass: pass.into(), reword: None, decoder, offered: None, pace, is_paced: false })
    }

    /// Adds batches, each with its step in the epoch, its keys' numbers, and the keys' pickle unless
    /// they are those numbers.
    fn supply(&mut self, batches: Vec<(u64, Vec<u64>, Option<Bound<'_, PyBytes>>)>) {
        let keys = batches.into_iter().map(|(step, samples, pickled)| {
            let pickled = pickled.map_or(Vec::new(), |keys| keys.as_bytes().to_vec());
            Keys { step, samples, pickled: pickled.into() }
        });
        unlocked(&mut self.pass).supply(keys.collect());
    }

    fn wind_down(&mut self, batches: u64) {
        unlocked(&mut self.pass).wind_down(batches);
    }

    /// How many batches to supply now: enough to have `depth` outstanding, or more if the workers can
    /// use them, but then at most `free`.
    fn keys_wanted(&mut self, depth: u64, free: u64) -> u64 {
        let pass = unlocked(&mut self.pass);
        let more = if free > 0 { Self::appetite(pass, &self.pace).min(free) } else { 0 };
        depth.saturating_sub(pass.outstanding()).max(more)
    }

    /// Waits a little if no batch is ready, unless the caller would supply more and more is wanted.
    fn poll(&mut self, py: Python<'_>, would_supply: bool) -> PyResult<Readiness> {
        if self.offered.is_some() {
            return Ok(Readiness::Ready);
        }
        let (pass, watcher) = (unlocked(&mut self.pass), || Watcher::new(self.reword.as_ref()));
        let mut polled = watcher().at_once(py, |watch| pass.poll(Duration::ZERO, watch))?;
        if matches!(polled, Polled::Pending)
            && !(would_supply && Self::appetite(pass, &self.pace) > 0)
        {
            polled = watcher().blocking(py, |watch| pass.poll(SLICE, watch))?;
        }
        Ok(match polled {
            Polled::Offer(Offer { batch, receipt }) => {
                self.offered = Some((Held::new(py, batch)?, receipt));
                Readiness::Ready
            }
            Polled::Pending => Readiness::Waiting,
            Polled::End => Readiness::Drained,
        })
    }

    /// Of the batch that is ready.
    fn measure(&self, floor: f64) -> Measured {
        self.offered.as_ref().map(|(batch, _)| batch.measure(floor)).unwrap_or_default()
    }

    /// The batch that is ready, which stays so.
    fn peek<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (batch, _) = self.offered.as_ref().expect("a poll has found it ready");
        decode(py, &mut self.decoder, batch, unlocked(&mut self.pass))
    }

    /// The batch that is ready, with its number in the pass. One that cannot be decoded counts as
    /// taken, as in torch. `known` is what the caller has made of a peek.
    #[pyo3(signature = (known=None))]
    fn take<'py>(
        &mut self,
        py: Python<'py>,
        known: Option<Bound<'py, PyAny>>,
    ) -> PyResult<(u64, Bound<'py, PyAny>)> {
        let decoded = match known.map_or_else(|| self.peek(py), Ok) {
            Err(interrupt) if !interrupt.is_instance_of::<PyException>(py) => {
                return Err(interrupt);
            }
            decoded => decoded,
        };
        py.check_signals()?;
        let (_, receipt) = self.offered.take().expect("it was just seen");
        let (step, pass) = (receipt.step(), unlocked(&mut self.pass));
        pass.accept(receipt);
        let mut pace = self.pace.lock().unwrap();
        pace.note_batch(Instant::now());
        if self.is_paced {
            pass.run_ahead(pace.batches());
        }
        Ok((step, decoded?))
    }

    /// How many steps have been taken or left out whole, and where the lanes are after them.
    fn position(&mut self) -> (u64, Option<Bookmark>) {
        let pass = unlocked(&mut self.pass);
        (pass.taken(), pass.bookmark().cloned().map(Bookmark))
    }
}
