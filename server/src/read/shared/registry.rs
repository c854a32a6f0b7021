//! Finds the shared reads of a server, and takes back what the idle ones hold.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use shardfeed_proto::v1::Queue;

use super::{
    SharedRead,
    queue::{Claim, Confirmation},
    source,
    usage::LINGER,
    window::Window,
};
use crate::{
    client::Caller, dataset::Kind, engine::Engine, ids::DatasetId, read::spec::ReadSpec,
    refusal::Refusal,
};

const MAX_NAME: usize = 256;
/// Of each client.
const MAX_UNFINISHED: usize = 1024;

/// How many finished queues are remembered, so that a late consumer does not start one over.
const MAX_FINISHED: usize = 1 << 16;

/// How many iterations are kept that have no reader.
const MAX_LINGERING: usize = 2;

/// For a consumer that is still connected. A replay takes long, and fails if the dataset does not
/// repeat itself.
const PATIENCE_BEFORE_REPLAY: Duration = Duration::from_secs(600);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Queue {
        client: u64,
        dataset: DatasetId,
        name: String,
        epoch: u64,
    },
    /// Several may be of the same batches, so they are numbered.
    Iteration(u64),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue { name, .. } => write!(f, "the queue {name:?}"),
            Self::Iteration(number) => write!(f, "iteration {number}"),
        }
    }
}

/// A shared read's lock may be taken under this one.
#[derive(Default)]
pub struct Registry(Mutex<State>);

#[derive(Default)]
struct State {
    reads: BTreeMap<Key, Arc<SharedRead>>,
    iterations_started: u64,
    finished: BTreeSet<Key>,
    /// The same, oldest first.
    finished_in_turn: VecDeque<Key>,
    /// The claims that hold a batch, by their client and number.
    claims: BTreeMap<(u64, u64), Arc<Confirmation>>,
}

fn is_held(read: &Arc<SharedRead>) -> bool {
    Arc::strong_count(read) > 1
}

impl Registry {
    /// A read of the queue's next batch. It starts the queue if that is new.
    pub(crate) fn claim(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        spec: ReadSpec,
        queue: &Queue,
    ) -> Result<Claim, Refusal> {
        if queue.name.len() > MAX_NAME {
            return Err(Refusal::bad_request(format!(
                "a queue's name has at most {MAX_NAME} bytes"
            )));
        }
        if queue.instance != 0 && queue.instance != engine.last_death(spec.dataset).instance {
            return Err(Refusal::QueueGone);
        }
        if queue.ack && queue.claim == 0 {
            return Err(Refusal::bad_request("ack needs a claim"));
        }
        let (spec, claim, ack) = (spec.without_bookmark(), queue.claim, queue.ack);
        let client = spec.caller.client.id();
        let key = Key::Queue {
            client,
            dataset: spec.dataset,
            name: queue.name.clone(),
            epoch: spec.epoch.number,
        };

        let mut state = self.0.lock().unwrap();
        if !state.reads.contains_key(&key) && !state.finished.contains(&key) {
            let is_own =
                |key: &&Key| matches!(key, Key::Queue { client: own, .. } if *own == client);
            if state.reads.keys().filter(is_own).count() >= MAX_UNFINISHED {
                return Err(Refusal::TooManyQueues);
            }
            let source = source(engine, None, spec.clone(), format!("queue {:?}", queue.name))?;
            let read = SharedRead::new(spec.clone(), source, Window::default());
            read.state().unsettled.ack = ack;
            state.reads.insert(key.clone(), read);
        }
        let queue = state.reads.get(&key).cloned();
        drop(state);
        if let Some(queue) = &queue {
            // If the dataset has changed, the queue has a failure to tell.
            let is_same = queue.spec.asks_the_same(&spec) && queue.state().unsettled.ack == ack;
            if !is_same && spec.build.continues(&queue.spec.build).is_ok() {
                return Err(Refusal::bad_request(
                    "this queue's other consumers have another batch_size, shuffle, seed, tail, on_error or ack",
                ));
            }
            if let Some(connection) = spec.caller.connection.clone() {
                queue.state().usage.note_connection(connection);
            }
        }
        Ok(Claim::new((engine, self), (key, queue), spec.caller, claim))
    }

    pub(super) fn await_claim(&self, caller: &Caller, number: u64) -> Arc<Confirmation> {
        self.0.lock().unwrap().claims.entry((caller.client.id(), number)).or_default().clone()
    }

    pub(super) fn forget_claim(&self, caller: &Caller, number: u64) {
        self.0.lock().unwrap().claims.remove(&(caller.client.id(), number));
    }

    /// A claim that is not known has broken off, or has been confirmed before.
    pub(crate) fn confirm(&self, caller: &Caller, claims: &[u64]) {
        let (state, client) = (self.0.lock().unwrap(), caller.client.id());
        for confirmation in claims.iter().filter_map(|&claim| state.claims.get(&(client, claim))) {
            confirmation.give();
        }
    }

    pub(super) fn finish(&self, key: &Key) {
        let mut state = self.0.lock().unwrap();
        if state.reads.remove(key).is_some() {
            state.finished.insert(key.clone());
            state.finished_in_turn.push_back(key.clone());
        }
        if state.finished.len() > MAX_FINISHED
            && let Some(oldest) = state.finished_in_turn.pop_front()
        {
            state.finished.remove(&oldest);
        }
    }

    /// The latest iteration of the dataset that `serves`, or else a new one.
    pub(super) fn iteration(
        &self,
        dataset: DatasetId,
        serves: impl Fn(&SharedRead) -> bool,
        start: impl FnOnce() -> Arc<SharedRead>,
    ) -> Arc<SharedRead> {
        let mut state = self.0.lock().unwrap();
        let mut known = state.reads.range(Key::Iteration(0)..).rev().map(|(_, read)| read);
        if let Some(read) = known.find(|read| read.spec.dataset == dataset && serves(read)) {
            return read.clone();
        }
        state.iterations_started += 1;
        let key = Key::Iteration(state.iterations_started);
        state.reads.entry(key).or_insert(start()).clone()
    }

    /// Call a few times a second.
    pub fn expire(&self, retired: &[DatasetId], now: Instant) {
        let mut state = self.0.lock().unwrap();
        state.reads.retain(|_, read| !retired.contains(&read.spec.dataset));
        let mut lingering = Vec::new();
        for (key, read) in &state.reads {
            let usage = &mut read.state().usage;
            usage.tick(is_held(read), now);
            if matches!(key, Key::Iteration(_)) && !is_held(read) {
                lingering.push((usage.unheld(now), key.clone()));
            }
        }
        lingering.sort();
        for (rank, (time, key)) in lingering.into_iter().enumerate() {
            if rank >= MAX_LINGERING || time >= LINGER {
                state.reads.remove(&key);
            }
        }
        for (_, queue) in state.reads.range(..Key::Iteration(0)) {
            if is_abandoned(queue, now) {
                queue.suspend();
            }
        }
    }

    /// Takes the lane workers of the dataset's longest idle read, for another. Returns whether there
    /// was one.
    pub(crate) fn evict(&self, dataset: DatasetId) -> bool {
        let (state, now) = (self.0.lock().unwrap(), Instant::now());
        let own = state.reads.iter().filter(|(_, read)| read.spec.dataset == dataset);
        let idle = own.filter_map(|(key, read)| {
            let usage = &read.state().usage;
            let is_lingering = matches!(key, Key::Iteration(_)) && !is_held(read);
            let is_idle = is_lingering || usage.idle(now) >= LINGER;
            (is_idle && !usage.suspended).then(|| (usage.idle(now), read))
        });
        idle.max_by_key(|(time, _)| *time).map(|(_, read)| read.suspend()).is_some()
    }
}

fn is_abandoned(queue: &SharedRead, now: Instant) -> bool {
    let state = queue.state();
    let patience = match (state.usage.patience(), state.is_restorable()) {
        (patience, true) => patience.unwrap_or(LINGER),
        // It may be a message queue, whose messages a replay would use up.
        _ if matches!(queue.spec.build.kind, Kind::Iterable { read_once: true, .. }) => {
            return false;
        }
        (Some(patience), false) => patience.max(PATIENCE_BEFORE_REPLAY),
        (None, false) => LINGER,
    };
    !state.usage.suspended && state.usage.idle(now) >= patience
}
