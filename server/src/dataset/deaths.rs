//! The recent deaths in a dataset's pool, numbered so that each reader hears of each once.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::{BuildHasher, RandomState},
};

use shardfeed_proto::v1::{DeathId, WorkerDied};

const DEATHS_REMEMBERED: usize = 256;

#[derive(Debug)]
pub struct Deaths {
    last: DeathId,
    recent: VecDeque<WorkerDied>,
    /// By signal and cause.
    pub counts: BTreeMap<(String, &'static str), u64>,
}

impl Deaths {
    pub fn new() -> Self {
        let last = DeathId { instance: RandomState::new().hash_one(0), sequence: 0 };
        Self { last, recent: VecDeque::new(), counts: BTreeMap::new() }
    }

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
