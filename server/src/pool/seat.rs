//! One place in a pool. It is filled again whenever its worker is gone.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use shardfeed_proto::channel::Description;
use shardfeed_sys::lines::printable;
use tokio::sync::{RwLock, mpsc, watch};

use super::{
    FAILED_STARTS, Pool, back_off,
    report::{Cause, Death, Doing},
    tree::Request,
    worker::{Fate, Worker},
};
use crate::{
    Start,
    dataset::{Files, Kind, Pools},
    ids::PoolId,
};

/// A worker that dies by itself this soon after its start, with no work done, has failed to start.
pub const INFANCY: Duration = Duration::from_secs(2);

/// What the seats of one tree share.
#[derive(Clone)]
pub struct Seating {
    pub template: mpsc::UnboundedSender<Request>,
    pub start: Start,
    /// Each worker holds it for reading until it has been seen off.
    pub occupied: Arc<RwLock<()>>,
    /// Set when the tree ends, to the death that ended it if there was one.
    pub end: watch::Sender<Option<Option<Arc<Death>>>>,
    /// Some worker has finished a shard.
    pub worked: Arc<AtomicBool>,
    /// The dataset as the first worker to be ready described it.
    pub first: Arc<OnceLock<Description>>,
    /// For a source made of files or of parts. It is set before any worker is forked.
    pub indexed: Arc<OnceLock<Kind>>,
}

impl Seating {
    pub fn new(template: mpsc::UnboundedSender<Request>, start: Start) -> Self {
        Self {
            template,
            start,
            occupied: Arc::default(),
            end: watch::Sender::new(None),
            worked: Arc::default(),
            first: Arc::default(),
            indexed: Arc::default(),
        }
    }

    /// Whether workers inherit a dataset that is built already.
    pub fn forks(&self) -> bool {
        self.start != Start::Spawn
    }

    /// Whether they could each build their own instead.
    pub fn could_spawn(&self) -> bool {
        self.start == Start::Auto && !matches!(self.indexed.get(), Some(Kind::Parts(_)))
    }
}

pub struct Seat {
    pub pool: Pool,
    pub seating: Seating,
    pub index: u32,
    /// The scheduler's pool that its worker joins.
    pub joins: PoolId,
    pub serves: Serves,
}

pub enum Serves {
    /// Any shard of the dataset.
    Any,
    /// The lane of its index, in every read.
    PinnedLane,
    /// One reading of a lane. The channel closes when that is over.
    Lane(watch::Receiver<()>),
}

impl Seat {
    /// One of the dataset's standing seats.
    pub fn new(pool: Pool, seating: Seating, index: u32) -> Self {
        let (joins, serves) =
            pool.engine.with(|state, _| match &state.datasets[pool.dataset.0].pools {
                Pools::Shared(shared) => (*shared, Serves::Any),
                Pools::Pinned(each) => (each[index as usize], Serves::PinnedLane),
            });
        Self { pool, seating, index, joins, serves }
    }

    /// Whether its worker takes the batches of one lane.
    pub fn has_lane(&self) -> bool {
        !matches!(self.serves, Serves::Any)
    }

    fn until(&self) -> Option<&watch::Receiver<()>> {
        if let Serves::Lane(until) = &self.serves { Some(until) } else { None }
    }

    /// Whether its worker is to find out if an iterable dataset splits itself.
    pub fn tries_splitting(&self) -> bool {
        let lanes = self.pool.config().options.lanes;
        !self.has_lane() && self.index == 0 && lanes.is_none_or(|lanes| lanes.get() > 1)
    }

    pub fn is_unwanted(&self) -> bool {
        self.until().is_some_and(|until| until.has_changed().is_err())
    }

    /// Waits until the seat is no more. Gives the death that ended its tree, if one did.
    pub async fn ended(&self) -> Option<Arc<Death>> {
        let unwanted = async { self.until()?.clone().changed().await.err() };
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
                Fate::Revised => return self.end_tree(Request::Revised).await,
                Fate::Died(death, _) if death.cause == Cause::StuckAfterFork => {
                    return self.end_tree(Request::StuckAfterFork).await;
                }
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

    async fn end_tree(&self, request: Request) -> Option<String> {
        let _ = self.seating.template.send(request);
        self.ended().await;
        None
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
            state
                .workers
                .values()
                .any(|worker| worker.dataset == pool.dataset && settled(worker.since))
        })
    }

    /// For a source made of files or of parts.
    pub fn indexed(&self) -> Option<&Kind> {
        self.seating.indexed.get()
    }

    pub fn files(&self, part: usize) -> Option<&Arc<Files>> {
        self.indexed()?.files(part)
    }

    pub fn note_work(&self) {
        self.seating.worked.store(true, Relaxed);
    }
}
