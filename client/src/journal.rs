//! The deaths and skipped samples that a loader has heard of.

use std::collections::VecDeque;

use shardfeed_proto::v1::{DeathId, Failure, WorkerDied};

/// The most entries of either kind. Beyond that, the oldest go.
const CAPACITY: usize = 10_000;

#[derive(Debug, Default)]
pub struct Journal {
    /// The latest death heard of.
    pub last_death: Option<DeathId>,
    /// Each with whether it was survived. One that was not stays, so that it is not news again.
    deaths: VecDeque<(WorkerDied, bool)>,
    skipped: VecDeque<Failure>,
}

fn push<T>(entries: &mut VecDeque<T>, entry: T) {
    if entries.len() == CAPACITY {
        entries.pop_front();
    }
    entries.push_back(entry);
}

impl Journal {
    /// Returns whether it is news.
    pub fn note_death(&mut self, death: &WorkerDied) -> bool {
        let news = !self.deaths.iter().rev().any(|(known, _)| known.id == death.id);
        if news {
            self.last_death = death.id;
            push(&mut self.deaths, (death.clone(), true));
        }
        news
    }

    pub fn note_fatal(&mut self, death: &WorkerDied) {
        let same = self.deaths.iter_mut().filter(|(known, _)| known.id == death.id);
        same.for_each(|(_, survived)| *survived = false);
    }

    /// Returns whether it is news. A bad sample is listed once, however many epochs meet it.
    pub fn note_skipped(&mut self, failure: &Failure) -> bool {
        let news = !self
            .skipped
            .iter()
            .any(|known| known.sample() == failure.sample() && known.file() == failure.file());
        if news {
            push(&mut self.skipped, failure.clone());
        }
        news
    }

    pub fn survived(&self) -> Vec<WorkerDied> {
        self.deaths
            .iter()
            .filter(|(_, survived)| *survived)
            .map(|(death, _)| death.clone())
            .collect()
    }

    pub fn skipped(&self) -> Vec<Failure> {
        self.skipped.iter().cloned().collect()
    }
}
