//! What the scheduler is told, and what it answers.

use std::{num::NonZero, ops::Range, time::Duration};

use shardfeed_proto::v1::Failure;

use super::{Parcel, ReaderId, Retry, StreamId, TrackId, WorkerId};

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
    pub account: Account,
}

/// Whose worker time a stream uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Account {
    pub client: u64,
    pub job: u64,
    /// The client's.
    pub weight: NonZero<u32>,
}

impl Default for Account {
    fn default() -> Self {
        Self { client: 0, job: 0, weight: NonZero::<u32>::MIN }
    }
}

/// Which of a stream's batches other streams of its pool may ask for too. By default, none.
#[derive(Clone, Debug, Default)]
pub struct Sharing {
    pub reader: ReaderId,
    /// The reader will open further streams for later batches.
    pub is_part: bool,
    pub stretches: Vec<Stretch>,
}

/// Batches of a stream that follow each other on a track.
#[derive(Clone, Debug)]
pub struct Stretch {
    pub batches: Range<u64>,
    pub track: TrackId,
    /// The number that the first of them has there.
    pub first: u64,
}

impl Stretch {
    pub(super) fn number(&self, batch: u64) -> u64 {
        self.first + (batch - self.batches.start)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extent {
    #[default]
    Fixed,
    /// More batches will be added with [`extend`](super::Scheduler::extend).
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
    /// A stream that was told to wait should ask again, or look at its
    /// [`appetite`](super::Scheduler::appetite).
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
    /// Why the batch after them failed, and the sample whose absence would fix it.
    pub failure: Option<(Failure, Option<u64>)>,
    /// The part of the shard's time that went into switching to its epoch.
    pub switch: Duration,
}
