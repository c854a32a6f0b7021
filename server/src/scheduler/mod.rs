//! Decides which worker makes which batches, and which finished batches stay in memory.
//!
//! The scheduler takes events, each with the time, and queues [`Action`]s. It touches no socket,
//! clock or process, and never looks into a batch: `P` is whatever the caller keeps them in.
//!
//! Batches are known by their number in their stream. Any of them can be made again, and all else
//! follows from that: a lost shard goes back on the list, and so does a batch whose memory is
//! needed.
//!
//! Only [`Scheduler::tick`] looks at every stream. Any other event changes a few, and
//! `Scheduler::update` then brings the totals and the ordered sets up to date.

mod cohorts;
mod cursor;
mod demand;
mod dispatch;
mod interface;
mod ledger;
mod memory;
mod pace;
mod pool;
mod queue;
mod ranges;
mod ranking;
mod sharing;
mod stream;
mod switching;
mod tracks;
mod trouble;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use shardfeed_proto::v1::Failure;

use self::{
    cohorts::Cohorts,
    ledger::{Holding, Ledger},
    pool::Pools,
    sharing::Ride,
    stream::{Slice, Stream},
    tracks::Tracks,
};
pub use self::{
    interface::{
        Account, Action, Cohort, Coupling, Extent, Outcome, Shard, Sharing, StreamSpec, Stretch,
    },
    pace::SHARD_TIME,
    stream::{Next, Parcel},
    trouble::{Attempt, Blame, Retry, Suspect},
};
pub use crate::ids::{PoolId, ReaderId, StreamId, TrackId, WorkerId};

#[derive(Debug)]
struct Running {
    pool: PoolId,
    shard: Shard,
    since: Instant,
    /// The worker time that its stream has been charged in advance.
    charged: Duration,
    /// Its track and its first batch there, if other streams may ride on it.
    listed: Option<(tracks::Key, u64)>,
    rides: Vec<Ride>,
}

impl Running {
    /// Charges its stream the time that it has really taken, and returns that.
    fn bill<P>(&self, stream: &mut Stream<P>, pools: &mut Pools, now: Instant) -> Duration {
        let took = now.saturating_duration_since(self.since);
        stream.served = (stream.served + took).saturating_sub(self.charged);
        pools.change(self.pool, |pool| pool.queue.correct(stream.spec.account, self.charged, took));
        took
    }
}

#[derive(Debug)]
pub struct Scheduler<P> {
    budget: u64,
    pools: Pools,
    streams: BTreeMap<StreamId, Stream<P>>,
    /// How many of them are not suspended.
    sharing: u64,
    running: BTreeMap<WorkerId, Running>,
    ledger: Ledger,
    cohorts: Cohorts,
    tracks: Tracks<P>,
    /// Streams that may be able to take their next batches from others.
    borrowers: BTreeSet<StreamId>,
    /// A stream whose reader waits for a batch that there is no room for. It goes next.
    starved: Option<StreamId>,
    /// Streams that left their queues because there was no room to make batches ahead.
    refused: BTreeSet<StreamId>,
    shards: u64,
    actions: VecDeque<Action>,
}

impl<P> Scheduler<P> {
    /// `budget` bounds the bytes of finished batches, over all pools and streams.
    pub fn new(budget: u64) -> Self {
        Self {
            budget,
            pools: Pools::default(),
            streams: BTreeMap::new(),
            sharing: 0,
            running: BTreeMap::new(),
            ledger: Ledger::default(),
            cohorts: Cohorts::default(),
            tracks: Tracks::new(),
            borrowers: BTreeSet::new(),
            starved: None,
            refused: BTreeSet::new(),
            shards: 0,
            actions: VecDeque::new(),
        }
    }

    pub fn add_pool(&mut self, size: usize, retries: u32) -> PoolId {
        self.pools.add(size, retries)
    }

    /// It must have no stream or worker left.
    pub fn remove_pool(&mut self, id: PoolId) {
        self.pools.remove(id);
    }

    pub fn action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Call a few times a second: some decisions wait for time to pass.
    pub fn tick(&mut self, now: Instant) {
        self.shed_stalled(now);
        self.refused.clear();
        self.tracks.expire(now);
        self.pools.forget_ended_jobs();
        for id in self.streams.keys().copied().collect::<Vec<_>>() {
            self.update(id, now);
        }
        self.dispatch(now);
    }

    pub fn open(&mut self, id: StreamId, pool: PoolId, spec: StreamSpec, now: Instant) {
        self.open_shared(id, pool, (spec, Sharing::default()), now);
    }

    /// The stream must be neither sequential nor open-ended, unless it shares nothing.
    pub fn open_shared(
        &mut self,
        id: StreamId,
        pool: PoolId,
        (spec, sharing): (StreamSpec, Sharing),
        now: Instant,
    ) {
        self.streams.insert(id, Stream::new(pool, spec, self.pools[pool].pace, now));
        self.pools.change(pool, |pool| pool.queue.open(spec.account));
        self.join_tracks(id, sharing);
        self.join(id);
        self.update(id, now);
        self.dispatch(now);
    }

    pub fn close(&mut self, id: StreamId, now: Instant) {
        if self.streams.contains_key(&id) {
            self.leave(id, now);
            let stream = self.streams.remove(&id).expect("it was just seen");
            self.pools.change(stream.pool, |pool| pool.queue.close(stream.spec.account));
            self.leave_tracks(id, stream, now);
            self.refused.remove(&id);
            self.ledger.record(id, Holding::default());
        }
        self.dispatch(now);
    }

    /// A stream's reader is away. Until it next calls [`next`](Self::next), the stream gets no
    /// shards and no share of the buffer. It gives up its finished batches, unless it is
    /// sequential. A reader that was told to wait is woken.
    pub fn suspend(&mut self, id: StreamId, now: Instant) {
        self.leave(id, now);
        if self.stream(id).suspend() {
            self.actions.push_back(Action::Wake(id));
        }
        self.update(id, now);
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
            stream.truncate(batches);
        }
    }

    /// What a stream's reader can have now. A batch stays until [`advance`](Self::advance), unless
    /// the reader stops asking for it and its memory is needed.
    pub fn next(&mut self, id: StreamId, now: Instant) -> Next<'_, P> {
        if std::mem::take(&mut self.stream(id).suspended) {
            self.join(id);
        }
        if self.stream(id).ask(now) {
            self.update(id, now);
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
        let has_freed = self.stream(id).advance();
        if has_freed {
            self.update(id, now);
        }
        if has_freed || self.starved.is_some() {
            self.dispatch(now);
        }
    }

    /// A worker is new, or has had its outcome taken, and can take a shard.
    pub fn offer(&mut self, worker: WorkerId, pool: PoolId, now: Instant) {
        self.pools.offer(worker, pool, now);
        self.dispatch(now);
    }

    /// A worker is to get no further shard.
    pub fn withdraw(&mut self, worker: WorkerId) {
        self.pools.withdraw(worker);
    }

    pub fn finished(&mut self, worker: WorkerId, outcome: Outcome<P>, now: Instant) {
        let Some(running) = self.end_shard(worker) else { return };
        if !outcome.switch.is_zero() {
            self.pools.change(running.pool, |pool| pool.workers.switch_time = outcome.switch);
        }
        let (Shard { stream: id, batches, bytes, .. }, switch) = (&running.shard, outcome.switch);
        if let Some(stream) = self.streams.get_mut(id) {
            let took = running.bill(stream, &mut self.pools, now).saturating_sub(switch);
            stream.pace.observe(&outcome.parcels, stream.spec.batch_size, took);
            self.pools.change(running.pool, |pool| pool.pace = stream.pace);
        }
        let made: Vec<_> = outcome.parcels.into_iter().map(Arc::new).collect();
        self.pass_on(&running, &made, now);
        if let Some(stream) = self.streams.get_mut(id) {
            let failed = stream.store(batches, *bytes, Slice::of(&made, 0..u64::MAX));
            if let Some((failure, sample)) = outcome.failure {
                stream.give_up(failed, sample, failure);
            }
            self.wake(*id, now);
        }
        drop(made);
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
        let running = self.end_shard(worker);
        if let Some(running) = &running {
            self.pass_on(running, &[], now);
        }
        if let Some(running) = running
            && let Some(stream) = self.streams.get_mut(&running.shard.stream)
        {
            running.bill(stream, &mut self.pools, now);
            stream.store(&running.shard.batches, running.shard.bytes, []);
            let retries = self.pools[running.pool].retries;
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

    /// Counts a stream among those that share the buffer and its pool's workers.
    fn join(&mut self, id: StreamId) {
        let stream = &self.streams[&id];
        self.sharing += 1;
        self.pools.change(stream.pool, |pool| pool.workers.add_reader(stream.spec.epoch));
    }

    fn leave(&mut self, id: StreamId, now: Instant) {
        let stream = &self.streams[&id];
        if !stream.suspended {
            self.sharing -= 1;
            self.pools.change(stream.pool, |pool| pool.workers.remove_reader(stream.spec.epoch));
            self.dequeue(id, now);
        }
    }

    fn end_shard(&mut self, worker: WorkerId) -> Option<Running> {
        let running = self.running.remove(&worker)?;
        self.ledger.release(&running.shard);
        Some(running)
    }

    /// Follows a change in what a stream has for its reader.
    fn wake(&mut self, id: StreamId, now: Instant) {
        if self.stream(id).wake(now) {
            self.actions.push_back(Action::Wake(id));
        }
        self.update(id, now);
    }
}
