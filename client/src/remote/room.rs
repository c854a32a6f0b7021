//! Bounds the bytes of the batches that have come and are not taken yet.

use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

/// The bytes of batches that wait for the trainer. Two may wait whatever their size.
const PREFETCH: u64 = 16 << 20;
/// And of those that have come before their turn.
const EARLY: u64 = 64 << 20;
/// What a batch counts for at least, for its tree.
const LEAST_COST: u64 = 16 << 10;

pub struct Room {
    state: Mutex<State>,
    /// Fires when there may be room for a batch that had none.
    pub changed: Notify,
}

struct State {
    early: u64,
    ready: u64,
}

/// One batch's part of the room. It is free again when this is dropped.
pub struct Reservation {
    room: Arc<Room>,
    bytes: u64,
    ready: bool,
}

impl Room {
    pub fn new() -> Arc<Self> {
        let state = State { early: 0, ready: 0 };
        Arc::new(Self { state: state.into(), changed: Notify::new() })
    }

    /// The batch that is `due` next is never kept out by early ones.
    pub fn take(self: &Arc<Self>, size: u64, due: bool) -> Option<Reservation> {
        let (mut state, bytes) = (self.state.lock().unwrap(), size.max(LEAST_COST));
        let fits = match due {
            true => state.ready + bytes.min(PREFETCH / 2) <= PREFETCH,
            false => state.ready + state.early + bytes <= PREFETCH + EARLY,
        };
        fits.then(|| {
            state.early += bytes;
            Reservation { room: self.clone(), bytes, ready: false }
        })
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().unwrap().ready == 0
    }
}

impl Reservation {
    /// Its batch goes to the trainer now.
    pub fn ready(mut self) -> Self {
        let mut state = self.room.state.lock().unwrap();
        state.early -= self.bytes;
        (self.bytes, self.ready) = (self.bytes.min(PREFETCH / 2), true);
        state.ready += self.bytes;
        drop(state);
        self
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = self.room.state.lock().unwrap();
        *if self.ready { &mut state.ready } else { &mut state.early } -= self.bytes;
        drop(state);
        self.room.changed.notify_waiters();
    }
}
