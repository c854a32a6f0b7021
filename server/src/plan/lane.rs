//! A lane: batches that one worker makes one after the other, each following from the last.
//!
//! These are no function of their position, so the coordinator remembers how far the lane has got,
//! for whichever worker has to take it over.

use std::{ops::Range, sync::Mutex};

use shardfeed_proto::{
    channel::{self, Checkpoint, Made},
    v1::{DatasetError, Failure, WorkerDied, failure::Kind},
};

use crate::ids::StreamId;

/// A point in a lane, and all that it takes to go on from there.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LanePosition {
    /// How many batches lie before it.
    pub batches: u64,
    pub ended: bool,
    pub digest: Digest,
    /// The latest, which is not beyond this point.
    pub pickled: Option<Checkpoint>,
    /// The latest that has a batch after it, by which it can be checked. A dataset's `state_dict` may
    /// leave something out.
    pub portable: Option<Checkpoint>,
    /// The one at this very point.
    pub next_portable: Option<Checkpoint>,
}

/// What a lane's batches must come to, if they are made again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Digest {
    #[default]
    Unknown,
    /// By a client.
    Claimed(u64),
    Seen(u64),
}

impl Digest {
    pub fn get(self) -> Option<u64> {
        match self {
            Self::Unknown => None,
            Self::Claimed(digest) | Self::Seen(digest) => Some(digest),
        }
    }
}

impl LanePosition {
    pub fn pass(&mut self, made: &Made) {
        self.batches += 1;
        self.digest = Digest::Seen(made.digest);
        self.pickled = made.checkpoint.clone().or(self.pickled.take());
        let passed = std::mem::replace(&mut self.next_portable, made.portable.clone());
        self.portable = passed.or(self.portable.take());
    }

    /// Whether a new worker can go on from here without making any batch again.
    pub fn is_restorable(&self) -> bool {
        self.ended || self.pickled.as_ref().map_or(0, |point| point.batches) == self.batches
    }
}

#[derive(Debug)]
pub struct Lane {
    /// What does not change, and in `first` the number of the stream's first batch.
    fixed: channel::Lane,
    progress: Mutex<Progress>,
}

#[derive(Debug)]
struct Progress {
    /// After the batches that have been made.
    position: LanePosition,
    last_death: Option<WorkerDied>,
}

impl Lane {
    /// `shape` gives the lane's index, the number of lanes and how items are batched.
    pub fn new(shape: channel::Lane, start: LanePosition) -> Self {
        Self {
            fixed: channel::Lane { first: start.batches, ..shape },
            progress: Mutex::new(Progress { position: start, last_death: None }),
        }
    }

    pub fn index(&self) -> u32 {
        self.fixed.index
    }

    /// After the batches that have been made, which may be more than were delivered.
    pub fn position(&self) -> LanePosition {
        self.progress.lock().unwrap().position.clone()
    }

    /// For a shard that starts with this batch of the stream.
    pub fn at(&self, stream: StreamId, batch: u64) -> channel::Lane {
        let LanePosition { digest, pickled, portable, .. } = self.position();
        channel::Lane {
            id: stream.0,
            first: self.fixed.first + batch,
            checkpoint: pickled.or(portable),
            digest: digest.get(),
            claimed: matches!(digest, Digest::Claimed(_)),
            ..self.fixed
        }
    }

    /// An item has no index, so it goes by its number in the lane.
    pub fn items(&self, batch: u64) -> Range<u64> {
        let first = (self.fixed.first + batch) * self.fixed.batch_size;
        first..first + self.fixed.batch_size
    }

    pub fn note_batch(&self, made: &Made) {
        self.progress.lock().unwrap().position.pass(made);
    }

    /// The lane is to be replayed, as if it had come with no bookmark.
    pub fn reject_portable(&self) {
        let position = &mut self.progress.lock().unwrap().position;
        position.portable = None;
        position.digest = Digest::Unknown;
    }

    pub fn note_end(&self, last: Option<Checkpoint>) {
        let position = &mut self.progress.lock().unwrap().position;
        position.ended = true;
        position.pickled = last.or(position.pickled.take());
    }

    pub fn note_death(&self, death: &WorkerDied) {
        self.progress.lock().unwrap().last_death = Some(death.clone());
    }

    /// The failure of a lane whose batches came out differently when they were made again.
    pub fn divergence(&self, dataset: &str) -> Failure {
        let hint = "the dataset gave other items when it was iterated again, so shardfeed cannot \
                    tell which are still to come; make it give the same items each time, or give it \
                    state_dict and load_state_dict";
        match self.progress.lock().unwrap().last_death.clone() {
            Some(death) => Failure::from(Kind::WorkerDied(death)).with_hint(hint),
            None => {
                Kind::DatasetError(DatasetError { dataset: dataset.into(), message: hint.into() })
                    .into()
            }
        }
    }
}
