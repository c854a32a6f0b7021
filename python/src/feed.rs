//! One epoch of a `DataLoader`: the reads that its keys go into, and its batches come out of.

use std::{
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use pyo3::{IntoPyObjectExt, exceptions::PyException, prelude::*, types::PyBytes};
use shardfeed_client::{
    Error,
    local::{self, Assembler, ProcessLocal, SLICE, closed},
};
use shardfeed_proto::{
    channel::{Checkpoint, Task},
    v1::read_response::Kind,
};
use shardfeed_server::{Direct, LaneStart, Read, Reading, Stopping};

use crate::{
    decode::{Decoder, Held},
    embedded::Embedded,
    errors::{blocking, exception},
    local::{Local, refused, with_context},
    service::Service,
};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Arguments {
    seed: u64,
    epoch: u64,
    uncollated: bool,
    unordered: bool,
    max_skipped: u64,
    /// 0 unless the dataset is iterable.
    batch_size: u64,
    drop_last: bool,
    unmetered: bool,
    /// For each lane: its batches to pass over, and a checkpoint. None if any worker may take any batch.
    lanes: Vec<(u64, Option<SavedCheckpoint>)>,
}

/// How many batches lie before it, and its state.
type SavedCheckpoint = (u64, Vec<u8>);

/// A batch's keys: plain indices, or numbers for them and their pickle.
#[derive(FromPyObject)]
struct Keys<'py>(u64, Vec<u64>, Option<Bound<'py, PyBytes>>);

#[pyclass(module = "shardfeed._native")]
pub struct Feed {
    service: Arc<Embedded>,
    /// Python's borrow check gives exclusive access, so this is never locked.
    reads: Mutex<ProcessLocal<Vec<(Reading, Assembler)>>>,
    decoder: Decoder,
    /// A batch whose decoding was interrupted, with its lane and index.
    offered: Option<(usize, u64, Held)>,
}

type Answer<'py> = (&'static str, usize, u64, Bound<'py, PyAny>, u64);

impl Feed {
    fn hand_over<'py>(&mut self, py: Python<'py>, appetite: u64) -> PyResult<Answer<'py>> {
        let Some((lane, index, batch)) = &self.offered else {
            return Ok(("", 0, 0, py.None().into_bound(py), appetite));
        };
        let (kind, value) = match self.decoder.decode(py, batch) {
            Ok(value) => ("batch", value),
            Err(error) if error.is_instance_of::<PyException>(py) => {
                ("unreadable", error.into_bound_py_any(py)?)
            }
            Err(interrupt) => return Err(interrupt),
        };
        py.check_signals()?;
        let answer = (kind, *lane, *index, value, appetite);
        self.offered = None;
        Ok(answer)
    }
}

fn own(
    reads: &mut Mutex<ProcessLocal<Vec<(Reading, Assembler)>>>,
) -> Result<&mut Vec<(Reading, Assembler)>, Error> {
    let forked = || {
        Error::Other("a DataLoader's iterator cannot be used after a fork; make a new one".into())
    };
    reads.get_mut().expect("it is never locked").get_mut().ok_or_else(forked)
}

#[pymethods]
impl Feed {
    /// Starts the service if need be, and waits for its workers.
    #[new]
    fn new(py: Python<'_>, service: &Service, arguments: Arguments) -> PyResult<Self> {
        let Arguments {
            seed,
            epoch,
            uncollated,
            unordered,
            max_skipped,
            batch_size,
            drop_last,
            unmetered,
            lanes,
        } = arguments;
        let (service, count) = (service.0.clone(), lanes.len() as u32);
        let mut starts: Vec<_> = (lanes.into_iter().zip(0..))
            .map(|((first, checkpoint), index)| {
                let checkpoint = checkpoint.map(|(batches, state)| Checkpoint {
                    batches,
                    digest: 0,
                    state: state.into(),
                });
                Some(LaneStart { index, count, batch_size, drop_last, first, checkpoint })
            })
            .collect();
        starts.resize(starts.len().max(1), None);
        let reads = blocking(py, |watch| {
            local::ready(&Local(service.clone()), watch)?;
            let coordinator = service.tend()?;
            let open = |lane| {
                let read =
                    Direct { seed, epoch, uncollated, unordered, max_skipped, lane, unmetered };
                Ok((
                    coordinator.read_direct(&read).map_err(refused)?,
                    Assembler::new(Arc::new(local::Recycler::lending())),
                ))
            };
            starts.into_iter().map(open).collect::<Result<Vec<_>, Error>>()
        })?;
        Ok(Self {
            service,
            reads: Mutex::new(ProcessLocal::new(reads)),
            decoder: Decoder::new("torch".into(), true),
            offered: None,
        })
    }

    /// Adds `count` batches to a lane, each with its place in the epoch and its keys if it has any.
    fn supply(
        &mut self,
        py: Python<'_>,
        lane: usize,
        keys: Vec<Keys<'_>>,
        count: u64,
    ) -> PyResult<()> {
        let task = |Keys(seed, samples, pickled): Keys<'_>| Task {
            seed,
            samples,
            keys: pickled.map_or(Vec::new(), |keys| keys.as_bytes().to_vec()),
            probe: false,
        };
        let reads = own(&mut self.reads).map_err(|error| exception(py, &error))?;
        reads[lane].0.supply(keys.into_iter().map(task).collect(), count);
        Ok(())
    }

    /// What any of `lanes` has next, as its kind, lane, index in the lane and value, and then how
    /// many batches should be supplied. Waits a little if nothing is there.
    fn next<'py>(
        &mut self,
        py: Python<'py>,
        lanes: Vec<usize>,
        hungry: bool,
    ) -> PyResult<Answer<'py>> {
        let raise = |error: Error| exception(py, &error);
        let reads = own(&mut self.reads).map_err(raise)?;
        let ask = |reads: &mut Vec<_>| match with_context(|cx| poll(reads, &lanes, cx)) {
            Poll::Ready(response) => Some(response),
            Poll::Pending => None,
        };
        let mut response = None;
        if self.offered.is_none() {
            response = ask(reads);
            if response.is_none() && !(hungry && appetite(reads) > 0) {
                py.detach(|| self.service.park(SLICE)).map_err(raise)?;
                py.check_signals()?;
                response = ask(reads);
            }
        }
        let appetite = if hungry { appetite(reads) } else { 0 };
        let nothing = py.None().into_bound(py);
        let Some((lane, response)) = response else { return self.hand_over(py, appetite) };
        let (kind, index, value) = match response.map_err(|_| raise(closed()))? {
            Kind::Batch(header) => {
                let index = header.index;
                let whole = reads[lane].1.begin(header).map_err(raise)?;
                if let Some(batch) = whole.and_then(|(_, delivery)| delivery.batch) {
                    self.offered = Some((lane, index, Held::new(py, batch)?));
                    return self.hand_over(py, appetite);
                }
                ("empty", index, nothing)
            }
            Kind::End(_) => ("end", 0, nothing),
            Kind::Failure(failure) => {
                ("failure", 0, raise((*failure).into()).into_bound_py_any(py)?)
            }
            Kind::Skipped(skipped) => {
                let error = raise(skipped.failure.unwrap_or_default().into());
                ("skipped", skipped.index, error.into_bound_py_any(py)?)
            }
            Kind::Stall(stall) => ("stall", 0, stall.to_string().into_bound_py_any(py)?),
            Kind::Death(_) | Kind::Chunk(_) => ("death", 0, nothing),
        };
        Ok((kind, lane, index, value, appetite))
    }

    /// The lane's latest checkpoint: how many batches lie before it, and its state.
    fn checkpoint<'py>(
        &mut self,
        py: Python<'py>,
        lane: usize,
    ) -> PyResult<Option<(u64, Bound<'py, PyBytes>)>> {
        let reads = own(&mut self.reads).map_err(|error| exception(py, &error))?;
        Ok(reads[lane].0.checkpoint().map(|point| (point.batches, PyBytes::new(py, &point.state))))
    }
}

fn poll(
    reads: &mut [(Reading, Assembler)],
    lanes: &[usize],
    cx: &mut Context<'_>,
) -> Poll<(usize, Result<Kind, Stopping>)> {
    let mut polled =
        lanes.iter().map(|&lane| reads[lane].0.poll(cx, u64::MAX).map(|response| (lane, response)));
    polled.find(Poll::is_ready).unwrap_or(Poll::Pending)
}

/// Keys are dealt to the lanes in turn, so the hungriest decides for all.
fn appetite(reads: &[(Reading, Assembler)]) -> u64 {
    reads.iter().map(|(read, _)| read.appetite()).max().unwrap_or(0) * reads.len() as u64
}
