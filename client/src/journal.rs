//! The deaths, skipped samples and warnings that a loader has heard of, so that each is told once.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
};

use shardfeed_proto::v1::{DeathId, Failure, WorkerDied};

use crate::{Error, Warning, Watch, watch::tell};

/// The most entries of each kind. Beyond that, the oldest go.
const CAPACITY: usize = 10_000;

/// Clones share their entries.
#[derive(Clone, Debug, Default)]
pub struct Journal(Arc<Mutex<Entries>>);

#[derive(Debug, Default)]
struct Entries {
    /// The latest death heard of.
    last_death: Option<DeathId>,
    /// Each with whether it was survived. One that was not stays, so that it is not news again.
    deaths: VecDeque<(WorkerDied, bool)>,
    skipped: VecDeque<Failure>,
    warnings: VecDeque<String>,
}

/// Returns whether it is new.
fn push<T>(entries: &mut VecDeque<T>, entry: T, same: impl Fn(&T) -> bool) -> bool {
    if entries.iter().rev().any(same) {
        return false;
    }
    if entries.len() == CAPACITY {
        entries.pop_front();
    }
    entries.push_back(entry);
    true
}

impl Journal {
    /// One that is to hear of all deaths since its coordinator's start.
    pub fn from_the_start() -> Self {
        let journal = Self::default();
        journal.set_last_death(Some(DeathId::default()));
        journal
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap()
    }

    /// Returns whether it is news. A bad sample is listed once, however many epochs meet it.
    pub fn note(&self, warning: &Warning) -> bool {
        let entries = &mut *self.entries();
        match warning {
            Warning::Death(death) => {
                let is_news = push(&mut entries.deaths, ((**death).clone(), true), |(known, _)| {
                    known.id == death.id
                });
                if is_news {
                    entries.last_death = death.id;
                }
                is_news
            }
            Warning::Skipped(failure) => push(&mut entries.skipped, (**failure).clone(), |known| {
                known.sample() == failure.sample() && known.file() == failure.file()
            }),
            Warning::Dataset(text) => {
                push(&mut entries.warnings, text.clone(), |known| known == text)
            }
            Warning::Stall(_) | Warning::Other(_) => true,
        }
    }

    /// Notes a warning, and passes it on if it is news.
    pub(crate) fn report(&self, warning: &Warning, watch: Watch<'_>) -> Result<(), Error> {
        if self.note(warning) { tell(watch, Some(warning)) } else { Ok(()) }
    }

    pub(crate) fn note_fatal(&self, death: &WorkerDied) {
        for (known, survived) in &mut self.entries().deaths {
            *survived &= known.id != death.id;
        }
    }

    pub(crate) fn last_death(&self) -> Option<DeathId> {
        self.entries().last_death
    }

    pub(crate) fn set_last_death(&self, id: Option<DeathId>) {
        self.entries().last_death = id;
    }

    pub fn survived(&self) -> Vec<WorkerDied> {
        let entries = self.entries();
        let survived = entries.deaths.iter().filter(|(_, survived)| *survived);
        survived.map(|(death, _)| death.clone()).collect()
    }

    pub fn skipped(&self) -> Vec<Failure> {
        self.entries().skipped.iter().cloned().collect()
    }
}
