//! One reader's batches. Each that is not delivered yet is in exactly one place: to do, running,
//! or made.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use shardfeed_proto::v1::Failure;

use super::{
    Cohort, Coupling, Extent, PoolId, ReaderId, StreamSpec, Stretch,
    cohorts::Member,
    cursor::{PATIENCE, ParcelCursor},
    pace::Pace,
    queue::Rank,
    ranges::Ranges,
    trouble::Troubles,
};

/// A reader that has had to wait this recently is short of batches, even if some are ready: they
/// come in bursts, and it has not had the time to take them.
const HUNGER: Duration = Duration::from_secs(1);

/// Consecutive batches that share their memory.
#[derive(Debug)]
pub struct Parcel<P> {
    pub batches: u64,
    /// The bytes of the batches, and the bytes of memory that they hold on to.
    pub content: u64,
    pub bytes: u64,
    pub payload: P,
}

/// Some batches of a parcel, which other streams may hold too. Each of them counts all its bytes.
#[derive(Debug)]
pub struct Slice<P> {
    parcel: Arc<Parcel<P>>,
    /// How many of the parcel's batches come before them.
    skip: u64,
    batches: u64,
    pub bytes: u64,
}

impl<P> Slice<P> {
    /// As many of these batches as consecutive parcels have.
    pub fn of(parcels: &[Arc<Parcel<P>>], batches: Range<u64>) -> impl Iterator<Item = Self> {
        let mut end = 0;
        parcels.iter().filter_map(move |parcel| {
            let first = end;
            end += parcel.batches;
            let own = batches.start.max(first)..batches.end.min(end);
            (!own.is_empty()).then(|| Self {
                parcel: parcel.clone(),
                skip: own.start - first,
                batches: own.end - own.start,
                bytes: parcel.bytes,
            })
        })
    }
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
    pub spec: StreamSpec,
    pub pace: Pace,
    pub troubles: Troubles,
    /// The worker time that it has had.
    pub served: Duration,
    /// Bytes in `made`.
    pub stored: u64,
    /// The expected bytes of its running shards.
    pub reserved: u64,
    /// Where it stands in its pool's queue and in its cohort, if it wants a shard.
    pub rank: Option<Rank>,
    pub member: Option<Member>,
    /// It has no share and gets no shard until it is read again.
    pub suspended: bool,
    /// It has lost a parcel or been suspended, and not been read since, so making more ahead would
    /// be in vain.
    pub dormant: bool,
    /// As in its [`Sharing`](super::Sharing). Each stretch has the number that it needs next.
    pub reader: ReaderId,
    pub is_part: bool,
    pub stretches: Vec<(Stretch, Option<u64>)>,
    todo: Ranges,
    /// The first batch of each running shard.
    running: BTreeSet<u64>,
    /// By their first batch.
    made: BTreeMap<u64, Slice<P>>,
    /// In the parcel that the reader is taking.
    place: Option<ParcelCursor>,
    /// The lowest batch that cannot be made.
    failure: Option<(u64, Failure)>,
    waiting: bool,
    last_woken: Instant,
    last_asked: Instant,
    patience: Duration,
}

impl<P> Stream<P> {
    pub fn new(pool: PoolId, spec: StreamSpec, pace: Pace, now: Instant) -> Self {
        let mut todo = Ranges::default();
        todo.insert(0..spec.batches);
        Self {
            pool,
            spec,
            pace,
            troubles: Troubles::default(),
            served: Duration::ZERO,
            stored: 0,
            reserved: 0,
            rank: None,
            member: None,
            suspended: false,
            dormant: false,
            reader: ReaderId::default(),
            is_part: false,
            stretches: Vec::new(),
            todo,
            running: BTreeSet::new(),
            made: BTreeMap::new(),
            place: None,
            failure: None,
            waiting: false,
            last_woken: now,
            last_asked: now,
            patience: PATIENCE,
        }
    }

    /// Batches from this one on will never be delivered.
    fn end(&self) -> u64 {
        self.failure.as_ref().map_or(self.spec.batches, |(batch, _)| *batch)
    }

    /// The lowest unbroken range of batches that wait for a worker.
    pub fn todo(&self) -> Option<Range<u64>> {
        let first = self.todo.first()?;
        Some(first.start..first.end.min(self.end())).filter(|range| !range.is_empty())
    }

    pub fn first_to_do(&self, within: &Range<u64>) -> Option<u64> {
        self.todo.first_within(within).filter(|&batch| batch < self.end())
    }

    pub fn is_unread_for(&self, time: Duration, now: Instant) -> bool {
        !self.waiting && now.saturating_duration_since(self.last_asked) >= time
    }

    /// With the position of its next shard.
    pub fn in_cohort(&self) -> Option<(Cohort, u64)> {
        let Coupling::Cohort(cohort) = self.spec.coupling else { return None };
        let next = self.todo()?.start;
        Some((cohort, cohort.origin.saturating_add(next.saturating_mul(cohort.stride))))
    }

    /// The lowest batch that is not made yet.
    fn gap(&self) -> u64 {
        let todo = self.todo.first().map(|range| range.start);
        todo.into_iter().chain(self.running.first().copied()).fold(self.end(), u64::min)
    }

    /// The parcels that the reader could take now without waiting.
    pub fn ready(&self) -> impl Iterator<Item = (&u64, &Slice<P>)> {
        self.made.range(..if self.spec.in_order { self.gap() } else { self.end() })
    }

    /// At least as many as are [`ready`](Self::ready).
    pub fn parcels(&self) -> usize {
        self.made.len()
    }

    /// Its reader is waiting, and for a batch that no worker has.
    pub fn is_urgent(&self) -> bool {
        self.waiting && self.todo().is_some_and(|todo| todo.start == self.gap())
    }

    /// Its reader is the slower side, and has more than one parcel ready.
    pub fn is_ahead(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.last_woken) >= HUNGER && self.ready().nth(1).is_some()
    }

    /// Whether batches that are added now could be delivered.
    pub fn can_grow(&self) -> bool {
        self.spec.extent == Extent::Open && self.failure.is_none()
    }

    pub fn extend(&mut self, batches: u64) -> u64 {
        let first = self.spec.batches;
        if self.spec.extent == Extent::Open {
            self.spec.batches += batches;
            self.todo.insert(first..self.spec.batches);
        }
        first
    }

    /// Workers that look past the end may report it in any order, or die there.
    pub fn truncate(&mut self, batches: u64) {
        self.spec.batches = self.spec.batches.min(batches);
        self.spec.extent = Extent::Fixed;
        self.failure.take_if(|(batch, _)| *batch >= batches);
    }

    /// The bytes that it could be made to give up.
    pub fn contested(&self) -> u64 {
        if self.is_sequential() { 0 } else { self.stored }
    }

    fn is_sequential(&self) -> bool {
        matches!(self.spec.coupling, Coupling::Sequential)
    }

    /// Returns whether its reader was waiting, and so must be told to ask again.
    pub fn suspend(&mut self) -> bool {
        self.suspended = true;
        self.dormant = true;
        self.drop_all();
        std::mem::take(&mut self.waiting)
    }

    fn drop_all(&mut self) {
        while !self.is_sequential()
            && let Some((&first, _)) = self.made.first_key_value()
        {
            self.take_back(first);
        }
    }

    /// A shard, its own or another's, is to make the first batches that are to do.
    pub fn start(&mut self, batches: &Range<u64>, expected_bytes: u64) {
        self.todo.remove_first(batches.end - batches.start);
        self.running.insert(batches.start);
        self.reserved += expected_bytes;
    }

    /// Ends what `start` has begun. Returns the first of the batches that was not made.
    pub fn store(
        &mut self,
        batches: &Range<u64>,
        expected_bytes: u64,
        made: impl IntoIterator<Item = Slice<P>>,
    ) -> u64 {
        self.running.remove(&batches.start);
        self.reserved -= expected_bytes;
        let mut next = batches.start;
        for slice in made {
            let first = next;
            next += slice.batches;
            self.stored += slice.bytes;
            self.made.insert(first, slice);
        }
        self.todo.insert(next..batches.end);
        if self.suspended {
            self.drop_all();
        }
        next
    }

    /// A batch cannot be made as it is. Leaves `sample` out, or else ends the stream there.
    pub fn give_up(&mut self, batch: u64, sample: Option<u64>, failure: Failure) {
        let limit = self.spec.max_skipped;
        let failure = match sample.filter(|_| limit > 0) {
            None => failure,
            Some(sample) => {
                self.troubles.skip(batch, sample, failure);
                let Some(failure) = self.troubles.past_limit(batch, limit) else { return };
                failure.clone().one_too_many()
            }
        };
        self.fail(batch, failure);
    }

    fn fail(&mut self, batch: u64, failure: Failure) {
        if batch < self.end() {
            self.failure = Some((batch, failure));
        }
    }

    /// The reader is asking. Returns whether that is news for the dispatcher.
    pub fn ask(&mut self, now: Instant) -> bool {
        self.last_asked = now;
        let was_dormant = std::mem::take(&mut self.dormant);
        let before = (self.waiting, self.stored);
        self.waiting = !self.settle(now);
        was_dormant || (self.waiting, self.stored) != before
    }

    /// Returns whether a waiting reader now has something to take.
    pub fn wake(&mut self, now: Instant) -> bool {
        let woken = self.waiting && self.settle(now);
        if woken {
            (self.waiting, self.last_woken) = (false, now);
        }
        woken
    }

    /// Moves the reader to a batch that it may have, if one is ready. Returns whether it need not
    /// wait.
    fn settle(&mut self, now: Instant) -> bool {
        let entry =
            |stream: &Self| stream.ready().next().map(|(&first, _)| ParcelCursor::new(first, now));
        while let Some(mut place) = self.place.or_else(|| entry(self)) {
            place.ask(now);
            self.place = Some(place);
            let Some(failure) = self.past_limit(place.batch()) else { return true };
            // Out of order, there may be earlier batches that are still due.
            self.fail(place.batch(), failure);
            self.take_back(place.first);
        }
        self.gap() == self.end() && (self.failure.is_some() || self.spec.extent == Extent::Fixed)
    }

    fn past_limit(&self, batch: u64) -> Option<Failure> {
        self.troubles.past_limit(batch, self.spec.max_skipped).cloned().map(Failure::one_too_many)
    }

    pub fn next(&self) -> Next<'_, P> {
        match (self.place, &self.failure) {
            (Some(place), _) => Next::Batch {
                number: place.batch(),
                offset: self.made[&place.first].skip + place.delivered,
                payload: &self.made[&place.first].parcel.payload,
            },
            (None, _) if self.waiting => Next::Wait,
            // Skips delivered since it failed may have made an earlier sample the one too many.
            (None, Some((batch, failure))) => {
                Next::Failed(Box::new(self.past_limit(*batch).unwrap_or_else(|| failure.clone())))
            }
            (None, None) => Next::End,
        }
    }

    /// Returns whether that has freed memory.
    pub fn advance(&mut self) -> bool {
        let Some(place) = &mut self.place else { return false };
        self.troubles.forget(place.batch());
        self.patience = PATIENCE;
        place.advance();
        let (first, finished) = (place.first, place.delivered == self.made[&place.first].batches);
        if finished {
            self.take_back(first);
        }
        finished
    }

    /// The first batch and the bytes of the least needed parcel before `batch` that may be dropped.
    pub fn evictable_before(&self, batch: u64, now: Instant) -> Option<(u64, u64)> {
        let held = self.place.filter(|place| place.is_held(self.patience, now)).map(|p| p.first);
        let (&first, parcel) =
            self.made.range(..batch).rfind(|(first, _)| Some(**first) != held)?;
        Some((first, parcel.bytes))
    }

    pub fn evict(&mut self, first: u64) {
        if self.place.is_some_and(|place| place.first == first && place.is_in_a_batch()) {
            // Or a reader on a slow link would start the same batch over for ever.
            self.patience = self.patience.saturating_mul(2);
        }
        self.take_back(first);
        self.dormant = true;
    }

    /// Drops a parcel. Those of its batches that were not delivered are to do again.
    fn take_back(&mut self, first: u64) {
        let parcel = self.made.remove(&first).expect("the parcel was just seen");
        self.stored -= parcel.bytes;
        let place = self.place.take_if(|place| place.first == first);
        self.todo.insert(place.map_or(first, ParcelCursor::batch)..first + parcel.batches);
    }
}
