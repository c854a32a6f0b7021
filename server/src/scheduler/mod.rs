//! Decides which worker makes which batches, and which finished batches stay in memory.
//!
//! The scheduler takes events, each with the time, and queues [`Action`]s. It touches no socket,
//! clock or process, and never looks into a batch: `P` is whatever the caller keeps them in.
//!
//! Batches are known by their number in their stream. Any of them can be made again, and all else
//! follows from that: a lost shard goes back on the list, and so does a batch whose memory is
//! needed.

mod cursor;
mod dispatch;
mod memory;
mod pace;
mod ranges;
mod stream;
mod trouble;

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    time::{Duration, Instant},
};

use shardfeed_proto::v1::Failure;

use self::{pace::Pace, stream::Stream};
pub use self::{
    pace::SHARD_TIME,
    stream::{Next, Parcel},
    trouble::{Attempt, Blame, Retry, Suspect},
};
pub use crate::ids::{PoolId, StreamId, WorkerId};

/// What a reader asks for.
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamSpec {
    pub batches: u64,
    pub batch_size: u64,
    pub in_order: bool,
    pub max_skipped: u64,
    pub extent: Extent,
    pub coupling: Coupling,
    /// Stands for the seed and epoch. A worker whose last shard had another must first switch.
    pub epoch: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extent {
    #[default]
    Fixed,
    /// More batches will be added with [`Scheduler::extend`].
    Open,
}

/// What ties a stream's batches to other batches.
#[derive(Clone, Copy, Debug, Default)]
pub enum Coupling {
    #[default]
    Independent,
    Cohort(Cohort),
    /// Each batch follows from the one before, so none is dropped to be made again. Such a stream
    /// must have a pool of one worker.
    Sequential,
}

/// Streams with one `id` go through the same decoded blocks, and are kept close to each other.
#[derive(Clone, Copy, Debug)]
pub struct Cohort {
    pub id: u64,
    /// Batch `k` is at about `origin + k * stride`.
    pub origin: u64,
    pub stride: u64,
    /// How far one may be ahead of another.
    pub slack: u64,
}

#[derive(Debug)]
pub enum Action {
    Run(WorkerId, Shard),
    /// A stream that was told to wait should ask again, or look at its [`Scheduler::appetite`].
    Wake(StreamId),
}

/// The work handed to one worker at a time.
#[derive(Clone, Debug)]
pub struct Shard {
    pub serial: u64,
    pub stream: StreamId,
    pub batches: Range<u64>,
    /// The size that they are expected to have, or 0 if that is not known yet.
    pub bytes: u64,
    /// For a batch that has failed before. It is then alone in its shard.
    pub retry: Retry,
}

/// How a worker ended a shard. It may stop early for any reason.
#[derive(Debug)]
pub struct Outcome<P> {
    /// The shard's first batches, in order.
    pub parcels: Vec<Parcel<P>>,
    /// Why the batch after them failed, and the sample whose absence would mend it.
    pub failure: Option<(Failure, Option<u64>)>,
    /// The part of the shard's time that went into switching to its epoch.
    pub switch: Duration,
}

#[derive(Debug)]
struct Pool {
    size: usize,
    retries: u32,
    idle: Vec<WorkerId>,
    /// The worker time that the stream served last had had. See [`dispatch`].
    clock: Duration,
    /// The count of all shards when it last started one.
    turn: u64,
    /// From earlier streams, for a new one to start with.
    pace: Pace,
}

#[derive(Debug)]
struct Running {
    pool: PoolId,
    shard: Shard,
    since: Instant,
    /// The worker time that its stream has been charged in advance.
    charged: Duration,
}

impl Running {
    /// Charges its stream the time that it has really taken, and returns that.
    fn bill<P>(&self, stream: &mut Stream<P>, now: Instant) -> Duration {
        let took = now.saturating_duration_since(self.since);
        stream.served = (stream.served + took).saturating_sub(self.charged);
        took
    }
}

#[derive(Debug)]
pub struct Scheduler<P> {
    budget: u64,
    pools: BTreeMap<PoolId, Pool>,
    pools_added: usize,
    streams: BTreeMap<StreamId, Stream<P>>,
    running: BTreeMap<WorkerId, Running>,
    /// A stream whose reader waits for a batch that there is no room for. It goes next.
    starved: Option<StreamId>,
    shards: u64,
    actions: VecDeque<Action>,
}

impl<P> Scheduler<P> {
    /// `budget` bounds the bytes of finished batches, over all pools and streams.
    pub fn new(budget: u64) -> Self {
        Self {
            budget,
            pools: BTreeMap::new(),
            pools_added: 0,
            streams: BTreeMap::new(),
            running: BTreeMap::new(),
            starved: None,
            shards: 0,
            actions: VecDeque::new(),
        }
    }

    pub fn add_pool(&mut self, size: usize, retries: u32) -> PoolId {
        let (idle, clock, turn, pace) = Default::default();
        let id = PoolId(self.pools_added);
        self.pools_added += 1;
        self.pools.insert(id, Pool { size, retries, idle, clock, turn, pace });
        id
    }

    /// It must have no stream or worker left.
    pub fn remove_pool(&mut self, id: PoolId) {
        self.pools.remove(&id);
    }

    pub fn action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Call a few times a second: some decisions wait for time to pass.
    pub fn tick(&mut self, now: Instant) {
        self.shed_stalled(now);
        self.dispatch(now);
    }

    pub fn open(&mut self, id: StreamId, pool: PoolId, spec: StreamSpec, now: Instant) {
        let stream = Stream::new(pool, spec, self.pools[&pool].pace, now);
        self.streams.insert(id, stream);
        self.dispatch(now);
    }

    pub fn close(&mut self, id: StreamId, now: Instant) {
        self.streams.remove(&id);
        self.dispatch(now);
    }

    /// Adds batches to an open-ended stream, and returns the number of the first.
    pub fn extend(&mut self, id: StreamId, batches: u64, now: Instant) -> u64 {
        let first = self.stream(id).extend(batches);
        self.wake(id, now);
        self.dispatch(now);
        first
    }

    /// A stream has turned out to have only this many batches. Call before the `finished` of the
    /// shard that found that out.
    pub fn truncate(&mut self, id: StreamId, batches: u64) {
        if let Some(stream) = self.streams.get_mut(&id) {
            (stream.spec.batches, stream.spec.extent) = (batches, Extent::Fixed);
        }
    }

    /// What a stream's reader can have now. A batch stays until [`advance`](Self::advance), unless
    /// the reader stops asking for it and its memory is needed.
    pub fn next(&mut self, id: StreamId, now: Instant) -> Next<'_, P> {
        if self.stream(id).ask(now) {
            self.dispatch(now);
        }
        self.stream(id).next()
    }

    /// The failures of the samples left out of a batch. Each is returned once.
    pub fn take_skipped(&mut self, id: StreamId, batch: u64) -> Vec<Failure> {
        self.stream(id).troubles.take_skipped(batch)
    }

    /// The reader has all of the batch that [`next`](Self::next) gave.
    pub fn advance(&mut self, id: StreamId, now: Instant) {
        if self.stream(id).advance() || self.starved.is_some() {
            self.dispatch(now);
        }
    }

    /// A worker is new, or has had its outcome taken, and can take a shard.
    pub fn offer(&mut self, worker: WorkerId, pool: PoolId, now: Instant) {
        self.pools.entry(pool).and_modify(|pool| pool.idle.push(worker));
        self.dispatch(now);
    }

    /// A worker is to get no further shard.
    pub fn withdraw(&mut self, worker: WorkerId) {
        self.pools.values_mut().for_each(|pool| pool.idle.retain(|&idle| idle != worker));
    }

    pub fn finished(&mut self, worker: WorkerId, outcome: Outcome<P>, now: Instant) {
        let Some(running) = self.running.remove(&worker) else { return };
        let id = running.shard.stream;
        if let Some(stream) = self.streams.get_mut(&id) {
            let took = running.bill(stream, now);
            stream.pace.observe(&outcome.parcels, stream.spec.batch_size, took);
            self.pools.entry(running.pool).and_modify(|pool| pool.pace = stream.pace);

            let failed = stream.store(running.shard.batches, outcome.parcels);
            if let Some((failure, sample)) = outcome.failure {
                stream.give_up(failed, sample, failure);
            }
            self.wake(id, now);
        }
        self.shed(now);
        self.dispatch(now);
    }

    /// A worker is gone, and its shard is to be made again. If its death is held against a batch,
    /// `report` is called, and its result ends the stream once the retries are used up.
    pub fn lost(
        &mut self,
        worker: WorkerId,
        blame: Option<Blame>,
        report: impl FnOnce(Attempt) -> Failure,
        now: Instant,
    ) {
        self.withdraw(worker);
        if let Some(running) = self.running.remove(&worker)
            && let Some(stream) = self.streams.get_mut(&running.shard.stream)
        {
            running.bill(stream, now);
            stream.store(running.shard.batches, Vec::new());
            let retries = self.pools[&running.pool].retries;
            if let Some(blame) = blame
                && let Some(attempt) = stream.troubles.charge(blame, retries)
            {
                let failure = report(attempt);
                if attempt.is_last() {
                    stream.give_up(blame.batch, blame.suspect.sample(), failure);
                }
            }
            self.wake(running.shard.stream, now);
        }
        self.dispatch(now);
    }

    fn stream(&mut self, id: StreamId) -> &mut Stream<P> {
        self.streams.get_mut(&id).expect("a stream is not used after it is closed")
    }

    fn wake(&mut self, id: StreamId, now: Instant) {
        if self.stream(id).wake(now) {
            self.actions.push_back(Action::Wake(id));
        }
    }
}
