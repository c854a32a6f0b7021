//! Keeps connections from using up the descriptors, and strangers from crowding out trainers.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use shardfeed_sys::lines::printable;
use tokio::sync::Notify;

/// From `accept` to the first call, the TLS handshake included.
const FIRST_CALL: Duration = Duration::from_secs(10);
/// Places that trainers never get, so that a server that is full of them still answers its probes.
const FOR_PROBES: usize = 4;
/// Each kind of refusal is logged at most this often, so that a flood cannot fill the log.
const LOG_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refused {
    Unauthenticated,
    Handshake,
    Calls,
    Connections,
    /// The client has no dataset of that name.
    Dataset,
}

impl Refused {
    pub const ALL: [Self; 5] =
        [Self::Unauthenticated, Self::Handshake, Self::Calls, Self::Connections, Self::Dataset];
}

/// Those of all listeners.
pub struct Connections {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: usize,
    /// For each client.
    trusted: BTreeMap<u64, usize>,
    admitted: u64,
    /// Those that have made no authorized call, oldest first.
    strangers: BTreeMap<u64, Arc<Notify>>,
    /// How many there have been, and when one was last logged.
    refusals: BTreeMap<Refused, (u64, Option<Instant>)>,
}

/// The other end of one connection.
pub struct Peer {
    /// For status reports and the log.
    pub label: String,
    connections: Arc<Connections>,
    id: u64,
    evicted: Arc<Notify>,
    called: AtomicBool,
    /// The client that it counts for.
    trusted: OnceLock<u64>,
    lacks_certificate: AtomicBool,
}

impl Connections {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, state: Mutex::default() })
    }

    /// When it is full, a stranger makes room: trainers never have all the places.
    pub(crate) fn admit(self: &Arc<Self>, label: String) -> Arc<Peer> {
        if self.open() >= self.limit {
            self.evict();
        }
        let (mut state, evicted) = (self.state.lock().unwrap(), Arc::new(Notify::new()));
        (state.open, state.admitted) = (state.open + 1, state.admitted + 1);
        let (connections, id) = (self.clone(), state.admitted);
        state.strangers.insert(id, evicted.clone());
        Arc::new(Peer {
            label,
            connections,
            id,
            evicted,
            called: false.into(),
            trusted: OnceLock::new(),
            lacks_certificate: false.into(),
        })
    }

    /// Has the oldest stranger's connection closed, if there is one.
    pub(crate) fn evict(&self) -> bool {
        let Some((_, oldest)) = self.state.lock().unwrap().strangers.pop_first() else {
            return false;
        };
        oldest.notify_one();
        self.refuse(Refused::Connections, "an idle stranger", "descriptors are short");
        true
    }

    fn refuse(&self, kind: Refused, who: &str, why: &str) {
        let mut state = self.state.lock().unwrap();
        let (count, logged) = state.refusals.entry(kind).or_default();
        *count += 1;
        if logged.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            *logged = Some(Instant::now());
            let count = *count;
            drop(state);
            tracing::warn!("refused {who}: {} ({count} such so far)", printable(why));
        }
    }

    pub(crate) fn open(&self) -> usize {
        self.state.lock().unwrap().open
    }

    pub(crate) fn refusals(&self, kind: Refused) -> u64 {
        self.state.lock().unwrap().refusals.get(&kind).map_or(0, |(count, _)| *count)
    }
}

impl Peer {
    pub fn note_call(&self) {
        self.called.store(true, Relaxed);
    }

    /// It has made an authorized call, so its connection stays, if there is room. Each of the
    /// `clients` has an equal part.
    pub fn trust(&self, client: u64, clients: usize) -> Result<(), String> {
        let mut state = self.connections.state.lock().unwrap();
        let limit = self.connections.limit.saturating_sub(FOR_PROBES) / clients;
        let limit = limit.max(1);
        if self.trusted.get().is_none() {
            let trusted = state.trusted.entry(client).or_default();
            if *trusted >= limit {
                return Err(format!(
                    "it is at its limit of {limit} connections; raise `ulimit -n`"
                ));
            }
            self.trusted.get_or_init(|| client);
            *trusted += 1;
            state.strangers.remove(&self.id);
        }
        Ok(())
    }

    pub fn note_lack_of_certificate(&self) {
        self.lacks_certificate.store(true, Relaxed);
    }

    pub fn lacks_certificate(&self) -> bool {
        self.lacks_certificate.load(Relaxed)
    }

    pub fn refuse(&self, kind: Refused, why: &str) {
        self.connections.refuse(kind, &self.label, why);
    }

    /// Waits until its connection is to be closed.
    pub async fn unwelcome(&self) {
        let silent = async {
            tokio::time::sleep(FIRST_CALL).await;
            if self.called.load(Relaxed) {
                std::future::pending::<()>().await;
            }
            self.refuse(Refused::Handshake, &format!("it made no call within {FIRST_CALL:?}"));
        };
        tokio::select! {
            () = self.evicted.notified() => {}
            () = silent => {}
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let mut state = self.connections.state.lock().unwrap();
        state.strangers.remove(&self.id);
        state.open -= 1;
        if let Some(&client) = self.trusted.get() {
            state.trusted.entry(client).and_modify(|trusted| *trusted -= 1);
        }
    }
}
