//! A lane: batches that one worker makes one after the other, each following from the last.
//!
//! These are no function of their position, so the coordinator remembers how far the lane has got,
//! for whichever worker has to take it over.

use std::sync::Mutex;

use shardfeed_proto::{
    channel::{self, Checkpoint, Made, Task},
    v1::{DatasetError, Failure, WorkerDied, failure::Kind},
};

use crate::ids::StreamId;

#[derive(Clone, Debug, Default)]
pub struct LaneStart {
    pub index: u32,
    pub count: u32,
    /// The items in a batch of an iterable dataset, or 0 if the reader supplies keys.
    pub batch_size: u64,
    pub drop_last: bool,
    /// How many of the lane's batches to pass over, and a checkpoint that is not beyond them.
    pub first: u64,
    pub checkpoint: Option<Checkpoint>,
}

#[derive(Debug)]
pub struct Lane {
    /// What does not change, and in `first` the number of the read's first batch.
    fixed: channel::Lane,
    progress: Mutex<Progress>,
}

#[derive(Debug, Default)]
struct Progress {
    checkpoint: Option<Checkpoint>,
    digest: Option<u64>,
    last_death: Option<WorkerDied>,
}

impl Lane {
    pub fn new(start: LaneStart) -> Self {
        let LaneStart { index, count, batch_size, drop_last, first, checkpoint } = start;
        Self {
            fixed: channel::Lane {
                index,
                count,
                batch_size,
                drop_last,
                first,
                ..Default::default()
            },
            progress: Mutex::new(Progress { checkpoint, ..Progress::default() }),
        }
    }

    pub fn index(&self) -> u32 {
        self.fixed.index
    }

    pub fn batch_size(&self) -> u64 {
        self.fixed.batch_size
    }

    /// For a shard that starts with this batch of the read.
    pub fn at(&self, read: StreamId, batch: u64) -> channel::Lane {
        let progress = self.progress.lock().unwrap();
        let (checkpoint, digest) = (progress.checkpoint.clone(), progress.digest);
        channel::Lane {
            id: read.0,
            first: self.fixed.first + batch,
            checkpoint,
            digest,
            ..self.fixed
        }
    }

    /// An item has no index, so it goes by its number in the lane.
    pub fn task(&self, batch: u64) -> Task {
        let first = (self.fixed.first + batch) * self.fixed.batch_size;
        Task { samples: (first..first + self.fixed.batch_size).collect(), ..Task::default() }
    }

    pub fn note_batch(&self, made: &Made) {
        let mut progress = self.progress.lock().unwrap();
        progress.digest = Some(made.digest);
        progress.checkpoint = made.checkpoint.clone().or(progress.checkpoint.take());
    }

    pub fn note_death(&self, death: &WorkerDied) {
        self.progress.lock().unwrap().last_death = Some(death.clone());
    }

    /// The failure of a lane whose batches came out differently when they were made again.
    pub fn divergence(&self, dataset: &str) -> Failure {
        let hint = "the dataset gave other items when it was iterated again, so there is no telling \
                    which are still to come; make it repeat itself, or give it state_dict and \
                    load_state_dict";
        match self.progress.lock().unwrap().last_death.clone() {
            Some(death) => Failure::from(Kind::WorkerDied(death)).with_hint(hint),
            None => {
                Kind::DatasetError(DatasetError { dataset: dataset.into(), message: hint.into() })
                    .into()
            }
        }
    }
}
