//! What the coordinator knows of one dataset.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Instant,
};

use shardfeed_proto::{
    channel::Indexing,
    v1::{DeathId, TrainerTime, WorkerDied},
};
use tokio::sync::mpsc::UnboundedSender;

pub use crate::files::Files;
use crate::{ids::PoolId, meter::Rate, pool::LaneSeat};

const DEATHS_REMEMBERED: usize = 256;
const LONGEST_REPORT: f64 = 86_400.0;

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
    pub batches: u64,
    /// Of the reads that have closed or that report their own, and of the workers that are gone.
    pub trainers: Waiting,
    pub busy_seconds: f64,
    /// The seconds that trainers have lately reported, and the part of them in which they waited.
    pub reported: [Rate; 2],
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
            deaths: Deaths { last, recent: VecDeque::new(), counts: BTreeMap::new() },
            samples: Rate::new(now),
            bytes: Rate::new(now),
            batches: 0,
            trainers: Waiting::default(),
            busy_seconds: 0.0,
            reported: [Rate::new(now); 2],
            crews,
            lanes: None,
            indexing: Indexing::default(),
            files: None,
        }
    }

    /// The numbers are a client's, and may be anything.
    pub fn note_trainer(&mut self, time: TrainerTime, now: Instant) {
        let TrainerTime { seconds, waited_seconds: waited } = time;
        if (0.0..=LONGEST_REPORT).contains(&seconds) && waited >= 0.0 {
            let waited = waited.min(seconds);
            self.trainers = self.trainers + Waiting { seconds, waited };
            self.reported
                .iter_mut()
                .zip([seconds, waited])
                .for_each(|(rate, more)| rate.add(more, now));
        }
    }
}

/// Trainers' time in a pass, and the part of it in which no batch was ready.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waiting {
    pub seconds: f64,
    pub waited: f64,
}

impl std::ops::Add for Waiting {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { seconds: self.seconds + other.seconds, waited: self.waited + other.waited }
    }
}

#[derive(Debug)]
pub struct Deaths {
    last: DeathId,
    recent: VecDeque<WorkerDied>,
    /// By signal and cause.
    pub counts: BTreeMap<(String, &'static str), u64>,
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
        let cause = match (death.out_of_memory, death.timed_out) {
            (true, _) => "out_of_memory",
            (_, true) => "timed_out",
            _ => "other",
        };
        *self
            .counts
            .entry((death.signal_name.clone().unwrap_or("none".into()), cause))
            .or_default() += 1;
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
