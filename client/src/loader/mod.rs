//! A dataset on a server, with a cursor into it.

mod open;
mod passes;
mod state;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use shardfeed_proto::v1::{Failure, Worker, WorkerDied};

use crate::{
    Error, Mix, State, Tail, Watch, cursor::Cursor, endpoint::Endpoint, journal::Journal,
    prefetch::Prefetcher, transport::Transport,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// Per rank. `None` gives single samples, not collated.
    pub batch_size: Option<u64>,
    pub shuffle: bool,
    pub seed: u64,
    pub tail: Tail,
    /// If false, batches come as they finish.
    pub in_order: bool,
    /// How many bad samples one pass may leave out. With 0, the first is an error.
    pub max_skipped: u64,
    /// Loaders that give the same name share one stream, first come first served. Ranks do not count.
    pub queue: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            batch_size: Some(1),
            shuffle: false,
            seed: 0,
            tail: Tail::default(),
            in_order: true,
            max_skipped: 0,
            queue: None,
        }
    }
}

/// Clones share one cursor. No call holds a lock while it waits, so any thread may make any call.
#[derive(Clone, Debug)]
pub struct Loader(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    endpoint: Endpoint,
    facts: Facts,
    cursor: Arc<Mutex<Cursor>>,
    prefetcher: Prefetcher,
}

/// What is settled when a loader connects.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Facts {
    dataset: String,
    options: Options,
    /// The state at the start of epoch 0, which says what the order depends on.
    origin: State,
    /// The length that the dataset gives, if it is iterable perhaps wrongly.
    length: Option<u64>,
    /// Of the server that a queue lives in.
    instance: u64,
    /// As a server has given it. An embedded coordinator keeps to its first by itself.
    revision: String,
    /// The mix as it would be without any loaded state.
    mix: Option<Mix>,
    /// If the user has given one.
    epoch_size: Option<u64>,
    /// The user has given neither that nor weights.
    is_plain: bool,
    /// No code of the user's makes its batches.
    is_native: bool,
}

impl Loader {
    pub fn dataset(&self) -> &str {
        &self.0.facts.dataset
    }

    #[doc(hidden)]
    pub fn fingerprint(&self) -> &str {
        &self.0.facts.origin.fingerprint
    }

    /// The trainer has waited for a thread that was looking ahead.
    #[doc(hidden)]
    pub fn note_wait(&self, time: Duration) {
        if let Some(remote) = self.transport().remote() {
            remote.note_wait(time);
        }
    }

    /// For the calls that it makes from now on.
    #[doc(hidden)]
    pub fn set_job(&self, name: String) {
        if let Some(remote) = self.transport().remote() {
            remote.set_job(name);
        }
    }

    #[doc(hidden)]
    pub fn is_embedded(&self) -> bool {
        matches!(self.transport(), Transport::Local(_))
    }

    pub fn options(&self) -> &Options {
        &self.0.facts.options
    }

    /// The samples in an epoch. For an iterable dataset it is only what that claims.
    pub fn samples(&self) -> Option<u64> {
        self.epoch_size().or(self.0.facts.length)
    }

    /// For an iterable dataset.
    #[doc(hidden)]
    pub fn lanes(&self) -> Option<u32> {
        self.0.facts.origin.batching.map(|batching| batching.lanes)
    }

    /// The positions in an epoch, unless the dataset is iterable.
    fn epoch_size(&self) -> Option<u64> {
        self.cursor().mix.as_ref().map(|(_, size)| *size).or(self.0.facts.origin.samples)
    }

    pub fn workers(&self, watch: Watch<'_>) -> Result<Vec<Worker>, Error> {
        self.refresh(true, watch)
    }

    /// The deaths in the dataset's pool since this loader connected, but for those it has failed on.
    pub fn failures(&self, watch: Watch<'_>) -> Result<Vec<WorkerDied>, Error> {
        match self.refresh(false, watch) {
            Err(Error::Interrupted) => Err(Error::Interrupted),
            // With the server away, there are still those that it has told of.
            _ => Ok(self.journal().survived()),
        }
    }

    pub fn skipped(&self) -> Vec<Failure> {
        self.journal().skipped()
    }

    /// Ends its thread and connections. Its state can still be saved. A queue's last batch counts as
    /// finished.
    pub fn close(&self) {
        if let Some(remote) = self.transport().remote().filter(|_| self.options().queue.is_some()) {
            remote.confirm_all(self.dataset());
        }
        self.abandon();
    }

    /// As [`close`](Self::close), but a queue's last batch does not count as finished.
    pub fn abandon(&self) {
        self.0.prefetcher.cancel();
        self.transport().close();
    }

    fn refresh(&self, patient: bool, watch: Watch<'_>) -> Result<Vec<Worker>, Error> {
        let Facts { dataset, origin, .. } = &self.0.facts;
        self.0.endpoint.refresh(dataset, &origin.fingerprint, patient, watch)
    }

    fn transport(&self) -> &Transport {
        &self.0.endpoint.transport
    }

    fn cursor(&self) -> MutexGuard<'_, Cursor> {
        self.0.cursor.lock().unwrap()
    }

    fn journal(&self) -> &Journal {
        &self.0.endpoint.journal
    }
}
