//! What the coordinator knows of one dataset.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Instant,
};

use shardfeed_proto::{
    channel::Indexing,
    v1::{DeathId, WorkerDied},
};
use tokio::sync::mpsc::UnboundedSender;

use crate::{files::Files, ids::PoolId, meter::Rate, pool::LaneSeat};

const DEATHS_REMEMBERED: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// Being built for the first time.
    Starting,
    /// It stays so while its pool is restarted.
    Ready {
        /// Only a claim if there are lanes.
        length: Option<u64>,
        /// For an iterable dataset.
        lanes: Option<u32>,
        fingerprint: String,
    },
    Failed(String),
}

#[derive(Debug)]
pub struct Dataset {
    pub condition: Condition,
    pub deaths: Deaths,
    pub samples: Rate,
    pub bytes: Rate,
    /// If workers are pinned: for each, the scheduler's pool that it alone is in.
    pub crews: Vec<PoolId>,
    /// Asks the dataset's pool for a worker for a lane.
    pub lanes: Option<UnboundedSender<LaneSeat>>,
    /// For a source made of files.
    pub indexing: Indexing,
    pub files: Option<Arc<Files>>,
}

impl Dataset {
    pub fn new(crews: Vec<PoolId>, now: Instant) -> Self {
        let last = DeathId { instance: RandomState::new().hash_one(now), sequence: 0 };
        Self {
            condition: Condition::Starting,
            deaths: Deaths { last, recent: VecDeque::new() },
            samples: Rate::new(now),
            bytes: Rate::new(now),
            crews,
            lanes: None,
            indexing: Indexing::default(),
            files: None,
        }
    }
}

#[derive(Debug)]
pub struct Deaths {
    last: DeathId,
    recent: VecDeque<WorkerDied>,
}

impl Deaths {
    pub fn last(&self) -> DeathId {
        self.last
    }

    /// The id that the next death must carry.
    pub fn next_id(&self) -> DeathId {
        DeathId { sequence: self.last.sequence + 1, ..self.last }
    }

    pub fn record(&mut self, death: WorkerDied) {
        self.last = self.next_id();
        if self.recent.len() == DEATHS_REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back(death);
    }

    pub fn after(&self, point: DeathId) -> impl Iterator<Item = &WorkerDied> {
        let seen = if point.instance == self.last.instance { point.sequence } else { 0 };
        self.latest(self.last.sequence.saturating_sub(seen) as usize)
    }

    pub fn latest(&self, count: usize) -> impl Iterator<Item = &WorkerDied> {
        self.recent.range(self.recent.len().saturating_sub(count)..)
    }
}
