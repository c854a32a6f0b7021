//! One place in a pool. It is filled again whenever its worker is gone.

use std::{
    num::NonZero,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use shardfeed_proto::{channel::Description, v1::read_response};
use shardfeed_sys::lines::printable;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

use super::{
    FAILED_STARTS, Pool, back_off,
    report::{Death, Doing},
    tree::Request,
    worker::{Fate, Worker},
};
use crate::{
    Condition,
    files::Files,
    ids::{PoolId, StreamId},
};

/// A worker that dies by itself this soon after its start, with no work done, has failed to start.
const INFANCY: Duration = Duration::from_secs(2);

/// For an iterable dataset that splits itself. It is part of the order, so it is not the CPU count.
const DEFAULT_LANES: u32 = 8;

/// What the seats of one tree share.
#[derive(Clone)]
pub struct Seating {
    pub template: mpsc::UnboundedSender<Request>,
    /// Whether workers inherit a dataset that is built already.
    pub forked: bool,
    /// Set when the tree ends, to the death that ended it if there was one.
    pub end: watch::Sender<Option<Option<Arc<Death>>>>,
    /// Some worker has finished a shard.
    pub worked: Arc<AtomicBool>,
    /// The dataset's length, as the first worker to be ready gave it.
    pub length: Arc<OnceLock<u64>>,
    /// For a source made of files. It is set before any worker is forked.
    pub files: Arc<OnceLock<Arc<Files>>>,
}

impl Seating {
    pub fn new(template: mpsc::UnboundedSender<Request>, forked: bool) -> Self {
        let (worked, length, files) = Default::default();
        Self { template, forked, end: watch::Sender::new(None), worked, length, files }
    }
}

pub struct Seat {
    pub pool: Pool,
    pub seating: Seating,
    pub index: u32,
    /// The scheduler's pool that its worker joins.
    pub crew: PoolId,
    /// For a lane's seat: closes when the lane is no longer read.
    until: Option<watch::Receiver<()>>,
}

/// A lane's wish for a worker. Each reading of a lane gets a fresh copy of the dataset that way.
#[derive(Debug)]
pub struct LaneSeat {
    pub stream: StreamId,
    pub crew: PoolId,
    pub index: u32,
    pub until: watch::Receiver<()>,
}

pub(super) async fn fill_lanes(pool: Pool, mut wanted: mpsc::UnboundedReceiver<LaneSeat>) {
    let mut lanes = JoinSet::new();
    loop {
        tokio::select! {
            Some(lane) = wanted.recv() => drop(lanes.spawn(fill_lane(pool.clone(), lane))),
            Some(_) = lanes.join_next() => {}
            () = pool.engine.stopped() => return,
        }
    }
}

/// Keeps a worker in the lane, in whichever tree there is.
async fn fill_lane(pool: Pool, LaneSeat { stream, crew, index, mut until }: LaneSeat) {
    let mut trees = pool.seating.subscribe();
    loop {
        let seating = tokio::select! {
            biased;
            _ = until.changed() => break,
            tree = trees.wait_for(Option::is_some) => tree.ok().and_then(|tree| tree.clone()),
        };
        let Some(seating) = seating else { break };
        let seat = Seat { pool: pool.clone(), seating, index, crew, until: Some(until.clone()) };
        if let Some(reason) = seat.fill().await {
            let failure = pool.engine.dataset_failure(pool.id, &reason);
            let notice = read_response::Kind::Failure(Box::new(failure));
            pool.engine.with(|state, _| {
                state.readers.get_mut(&stream).map(|reader| reader.notify(notice))
            });
            let _ = until.changed().await;
        }
    }
    pool.engine.with(|state, _| state.scheduler.remove_pool(crew));
}

impl Seat {
    pub fn new(pool: Pool, seating: Seating, index: u32) -> Self {
        let own = pool
            .engine
            .with(|state, _| state.datasets[pool.id.0].crews.get(index as usize).copied());
        Self { crew: own.unwrap_or(pool.id), pool, seating, index, until: None }
    }

    /// Whether its worker takes the batches of one lane.
    pub fn has_lane(&self) -> bool {
        self.crew != self.pool.id
    }

    /// Whether its worker is to find out if an iterable dataset splits itself.
    pub fn tries_splitting(&self) -> bool {
        let lanes = self.pool.config().options.lanes;
        !self.has_lane() && self.index == 0 && lanes.is_none_or(|lanes| lanes.get() > 1)
    }

    pub fn is_unwanted(&self) -> bool {
        self.until.as_ref().is_some_and(|until| until.has_changed().is_err())
    }

    /// Waits until the seat is no more. Gives the death that ended its tree, if one did.
    pub async fn ended(&self) -> Option<Arc<Death>> {
        let unwanted = async { self.until.clone()?.changed().await.err() };
        let mut end = self.seating.end.subscribe();
        tokio::select! {
            Some(_) = unwanted => None,
            end = end.wait_for(Option::is_some) => end.ok()?.clone()?,
        }
    }

    /// Runs until the tree ends, or returns why the pool cannot have workers.
    pub async fn fill(self) -> Option<String> {
        let mut failures = 0;
        loop {
            let born = Instant::now();
            let (fate, shards) = match Worker::fork(&self).await {
                Ok(Some(worker)) => worker.live().await,
                Ok(None) => return None,
                Err(error) => (Fate::NotStarted(format!("cannot start a worker: {error}")), 0),
            };
            let failure = match fate {
                Fate::Orphaned | Fate::Spent => return None,
                Fate::Dismissed => None,
                Fate::NotStarted(reason) => {
                    tracing::warn!("worker {} did not start: {}", self.index, printable(&reason));
                    Some(reason)
                }
                Fate::Died(death, report) => {
                    let infant =
                        shards == 0 && born.elapsed() < INFANCY && !death.is_from_outside();
                    match death.doing {
                        Doing::Starting | Doing::Building => Some(report.to_string()),
                        Doing::Nothing if infant => Some(report.to_string()),
                        _ => None,
                    }
                }
                Fate::Outgrown { bytes, limit } => self.outgrown(bytes, limit, shards),
            };
            failures = if failure.is_some() { failures + 1 } else { 0 };
            // No other worker could take over a lane.
            if failures >= FAILED_STARTS && (self.has_lane() || !self.another_worker_does_well()) {
                return failure;
            }
            if failures > 1 {
                let wait = tokio::time::timeout(back_off(failures), self.ended());
                if wait.await.is_ok() {
                    return None;
                }
            }
        }
    }

    /// Recycling is routine, unless a worker is over the limit before it has done anything much.
    fn outgrown(&self, bytes: u64, limit: u64, shards: u64) -> Option<String> {
        let (name, bytes, limit) = (&self.pool.config().name, ByteSize(bytes), ByteSize(limit));
        let when = match shards {
            0 => "when it starts",
            1 => "after its first shard",
            _ => {
                tracing::info!("recycling worker {} of {name:?} at {bytes}", self.index);
                return None;
            }
        };
        Some(format!("worker_memory is {limit}, but a fresh worker takes {bytes} {when}; raise it"))
    }

    fn another_worker_does_well(&self) -> bool {
        let pool = &self.pool;
        let settled = |since: Instant| since.elapsed() > INFANCY;
        pool.engine.with(|state, _| {
            state.workers.values().any(|worker| worker.pool == pool.id && settled(worker.since))
        })
    }

    /// Makes known what a worker that is ready says of the dataset, or tells what is wrong with it.
    ///
    /// A new pool counts as ready once it is `complete`, so that the first list of workers is whole,
    /// or after a while with the workers that it has.
    pub fn announce(&self, dataset: Description, complete: bool) -> Result<(), String> {
        let Description { length, iterable, splits } = dataset;
        let options = &self.pool.config().options;
        let lanes = match options.lanes.map(NonZero::get) {
            _ if self.until.is_some() => return Ok(()),
            _ if !iterable => None,
            _ if self.has_lane() => Some(options.workers.get() as u32),
            _ if self.index > 0 => return Ok(()),
            Some(lanes @ 2..) if !splits => {
                return Err(format!(
                    "lanes is {lanes}, but the dataset does not ask get_worker_info which worker it \
                     is in, so each lane would give the same items"
                ));
            }
            Some(lanes) => Some(lanes),
            None => Some(if splits { DEFAULT_LANES } else { 1 }),
        };
        if let (false, Some(length)) = (iterable, length) {
            let agreed = *self.seating.length.get_or_init(|| length);
            if agreed != length {
                return Err(format!(
                    "it has {agreed} samples in one worker and {length} in another"
                ));
            }
        }
        let files = self.seating.files.get().cloned();
        let digest = files.as_ref().map(|files| files.catalog.listed.digest.as_str());
        let ready = Condition::Ready {
            length,
            lanes,
            fingerprint: options.fingerprint(length, lanes, digest),
        };
        let (pool, end) = (self.pool.clone(), self.seating.end.subscribe());
        let publish = move || {
            if end.borrow().is_some() {
                return;
            }
            pool.engine.with(|state, _| state.datasets[pool.id.0].files = files);
            if pool.engine.set_condition(pool.id, ready) {
                let (count, what) =
                    lanes.map_or((length.unwrap_or(0), "samples"), |n| (n.into(), "lanes"));
                tracing::info!("{:?} is ready, with {count} {what}", pool.config().name);
            }
        };
        // Open reads must learn of a changed dataset before they get any of its batches.
        if complete || self.pool.is_ready() {
            publish();
        } else {
            let mut end = self.seating.end.subscribe();
            tokio::spawn(async move {
                let _ = tokio::time::timeout(INFANCY, end.changed()).await;
                publish();
            });
        }
        Ok(())
    }

    pub fn note_work(&self) {
        self.seating.worked.store(true, Relaxed);
    }
}
