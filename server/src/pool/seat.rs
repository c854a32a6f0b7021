//! One place in a pool. It is filled again whenever its worker is gone.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use shardfeed_sys::lines::printable;
use tokio::sync::{mpsc, watch};

use super::{
    FAILED_STARTS, Pool, back_off,
    report::{Death, Doing},
    tree::Request,
    worker::{Fate, Worker},
};
use crate::Condition;

/// A worker that dies by itself this soon after its start, with no work done, has failed to start.
const INFANCY: Duration = Duration::from_secs(2);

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
}

impl Seating {
    pub fn new(template: mpsc::UnboundedSender<Request>, forked: bool) -> Self {
        let (worked, length) = Default::default();
        Self { template, forked, end: watch::Sender::new(None), worked, length }
    }

    pub async fn ended(&self) -> Option<Arc<Death>> {
        self.end.subscribe().wait_for(Option::is_some).await.ok()?.clone()?
    }
}

pub struct Seat {
    pub pool: Pool,
    pub seating: Seating,
    pub index: u32,
}

impl Seat {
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
                Fate::Orphaned => return None,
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
            if failures >= FAILED_STARTS && !self.another_worker_does_well() {
                return failure;
            }
            if failures > 1 {
                let wait = tokio::time::timeout(back_off(failures), self.seating.ended());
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

    /// A worker is ready. A new pool counts as ready once it is `complete`, so that the first list
    /// of workers is whole, or after a while with the workers that it has.
    pub fn announce(&self, length: u64, complete: bool) {
        let (pool, end) = (self.pool.clone(), self.seating.end.subscribe());
        let publish = move || {
            let config = pool.config();
            let ready =
                Condition::Ready { length, fingerprint: config.options.fingerprint(length) };
            if end.borrow().is_none() && pool.engine.set_condition(pool.id, ready) {
                tracing::info!("{:?} is ready, with {length} samples", config.name);
            }
        };
        // Open reads must learn of a changed dataset before they get any of its batches.
        if complete || self.pool.is_ready() {
            return publish();
        }
        tokio::spawn(async move {
            tokio::time::sleep(INFANCY).await;
            publish();
        });
    }

    pub fn note_work(&self) {
        self.seating.worked.store(true, Relaxed);
    }
}
