//! One reader's batches. Each that is not delivered yet is in exactly one place: to do, running,
//! or made.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::{Duration, Instant},
};

use shardfeed_proto::v1::Failure;

use super::{Demand, PoolId, pace::Pace, ranges::Ranges, trouble::Troubles};

/// How long a reader may leave a batch lying before it counts as stalled.
const PATIENCE: Duration = Duration::from_secs(1);

/// Consecutive batches that share their memory.
#[derive(Debug)]
pub struct Parcel<P> {
    pub batches: u64,
    /// The bytes of the batches, and the bytes of memory that they hold on to.
    pub content: u64,
    pub bytes: u64,
    pub payload: P,
}

#[derive(Debug)]
pub enum Next<'a, P> {
    /// Batch `number` of the stream, which is batch `offset` of its parcel.
    Batch {
        number: u64,
        offset: u64,
        payload: &'a P,
    },
    /// An [`Action::Wake`](super::Action::Wake) will follow.
    Wait,
    /// Every batch before the one that failed has been delivered.
    Failed(Box<Failure>),
    End,
}

#[derive(Debug)]
pub(super) struct Stream<P> {
    pub pool: PoolId,
    pub demand: Demand,
    pub pace: Pace,
    pub troubles: Troubles,
    /// The worker time that it has had.
    pub served: Duration,
    /// Bytes in `made`.
    pub stored: u64,
    /// It has lost a parcel and not been read since, so making more ahead would be in vain.
    pub dormant: bool,
    todo: Ranges,
    /// The first batch of each running shard.
    running: BTreeSet<u64>,
    /// By their first batch.
    made: BTreeMap<u64, Parcel<P>>,
    /// The parcel that the reader is in, and how many of its batches are delivered.
    current: Option<(u64, u64)>,
    /// The lowest batch that cannot be made.
    failure: Option<(u64, Failure)>,
    waiting: bool,
    last_asked: Instant,
    patience: Duration,
}

impl<P> Stream<P> {
    pub fn new(pool: PoolId, demand: Demand, pace: Pace, now: Instant) -> Self {
        let mut todo = Ranges::default();
        todo.insert(0..demand.batches);
        Self {
            pool,
            demand,
            pace,
            troubles: Troubles::default(),
            served: Duration::ZERO,
            stored: 0,
            dormant: false,
            todo,
            running: BTreeSet::new(),
            made: BTreeMap::new(),
            current: None,
            failure: None,
            waiting: false,
            last_asked: now,
            patience: PATIENCE,
        }
    }

    /// Batches from this one on will never be delivered.
    fn end(&self) -> u64 {
        self.failure.as_ref().map_or(self.demand.batches, |(batch, _)| *batch)
    }

    /// The lowest unbroken range of batches that wait for a worker.
    pub fn todo(&self) -> Option<Range<u64>> {
        let first = self.todo.first()?;
        Some(first.start..first.end.min(self.end())).filter(|range| !range.is_empty())
    }

    /// The lowest batch that is not made yet.
    fn gap(&self) -> u64 {
        let todo = self.todo.first().map(|range| range.start);
        todo.into_iter().chain(self.running.first().copied()).fold(self.end(), u64::min)
    }

    /// The parcels that the reader could take now without waiting.
    pub fn ready(&self) -> impl Iterator<Item = (&u64, &Parcel<P>)> {
        self.made.range(..if self.demand.in_order { self.gap() } else { self.end() })
    }

    /// Its reader is waiting, and for a batch that no worker has.
    pub fn is_urgent(&self) -> bool {
        self.waiting && self.todo().is_some_and(|todo| todo.start == self.gap())
    }

    pub fn start(&mut self, batches: Range<u64>) {
        self.todo.remove_first(batches.end - batches.start);
        self.running.insert(batches.start);
    }

    /// Ends a running shard. Returns the first of its batches that was not made.
    pub fn store(&mut self, shard: Range<u64>, parcels: Vec<Parcel<P>>) -> u64 {
        self.running.remove(&shard.start);
        let mut next = shard.start;
        for parcel in parcels {
            let first = next;
            next += parcel.batches;
            self.stored += parcel.bytes;
            self.made.insert(first, parcel);
        }
        self.todo.insert(next..shard.end);
        next
    }

    /// A batch cannot be made as it is. Leaves `sample` out, or else ends the stream there.
    pub fn give_up(&mut self, batch: u64, sample: Option<u64>, failure: Failure) {
        let limit = self.demand.max_skipped;
        let failure = match sample.filter(|_| limit > 0) {
            None => failure,
            Some(sample) => {
                self.troubles.skip(batch, sample, failure);
                let Some(failure) = self.troubles.past_limit(batch, limit) else { return };
                too_many(failure)
            }
        };
        if batch < self.end() {
            self.failure = Some((batch, failure));
        }
    }

    /// The reader is asking. Returns whether that is news for the dispatcher.
    pub fn ask(&mut self, now: Instant) -> bool {
        let before = (self.waiting, self.dormant);
        (self.last_asked, self.dormant) = (now, false);
        self.waiting = !self.settle();
        before.1 || (self.waiting && !before.0)
    }

    /// Returns whether a waiting reader now has something to take.
    pub fn wake(&mut self, now: Instant) -> bool {
        let woken = self.waiting && self.settle();
        if woken {
            (self.waiting, self.last_asked) = (false, now);
        }
        woken
    }

    /// Moves the reader into a parcel if one is ready. Returns whether it need not wait.
    fn settle(&mut self) -> bool {
        if self.current.is_none() {
            let first = self.ready().next().map(|(&first, _)| first);
            self.current = first.map(|first| (first, 0));
        }
        self.current.is_some() || self.gap() == self.end()
    }

    pub fn next(&self) -> Next<'_, P> {
        let limit = self.demand.max_skipped;
        match (self.current, &self.failure) {
            (Some((first, offset)), _) => match self.troubles.past_limit(first + offset, limit) {
                Some(failure) => Next::Failed(Box::new(too_many(failure))),
                None => Next::Batch {
                    number: first + offset,
                    offset,
                    payload: &self.made[&first].payload,
                },
            },
            (None, _) if self.waiting => Next::Wait,
            (None, Some((_, failure))) => Next::Failed(Box::new(failure.clone())),
            (None, None) => Next::End,
        }
    }

    /// Returns whether that has freed memory.
    pub fn advance(&mut self) -> bool {
        let Some((first, delivered)) = self.current else { return false };
        self.troubles.forget(first + delivered);
        self.patience = PATIENCE;
        self.current = Some((first, delivered + 1));
        let finished = delivered + 1 == self.made[&first].batches;
        if finished {
            self.remove(first);
        }
        finished
    }

    /// The parcels that may be taken away, the least needed first. The one that the reader is in
    /// counts only if the reader has stalled.
    pub fn evictable(&self, now: Instant) -> impl Iterator<Item = (u64, u64)> {
        let stalled = now.saturating_duration_since(self.last_asked) >= self.patience;
        let protected = self.current.map(|(first, _)| first).filter(|_| !stalled);
        let parcels = self.made.iter().rev().filter(move |(first, _)| Some(**first) != protected);
        parcels.map(|(&first, parcel)| (first, parcel.bytes))
    }

    pub fn evict(&mut self, first: u64) {
        if self.current.is_some_and(|(current, _)| current == first) {
            // Or a reader on a slow link would start the same batch over for ever.
            self.patience = self.patience.saturating_mul(2);
        }
        let undelivered = self.remove(first);
        self.todo.insert(undelivered);
        self.dormant = true;
    }

    /// Drops a parcel, and returns those of its batches that were not delivered.
    fn remove(&mut self, first: u64) -> Range<u64> {
        let parcel = self.made.remove(&first).expect("the parcel was just seen");
        self.stored -= parcel.bytes;
        let delivered = self.current.take_if(|(current, _)| *current == first);
        first + delivered.map_or(0, |(_, count)| count)..first + parcel.batches
    }
}

fn too_many(failure: &Failure) -> Failure {
    failure.clone().with_hint("this is one more than max_skipped allows to be left out")
}
