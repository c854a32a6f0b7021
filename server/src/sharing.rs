//! What it takes for several readers to be served from one read.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    task::{Wake, Waker},
};

use bytes::Bytes;
use shardfeed_proto::v1::{DeathId, read_response::Kind};

use crate::{engine::Engine, ids::PoolId};

/// A read remembers one waker. This one wakes everybody who has waited.
#[derive(Default)]
pub struct Crowd(Mutex<Vec<Waker>>);

impl Crowd {
    pub fn join(self: &Arc<Self>, waker: &Waker) -> Waker {
        let mut waiting = self.0.lock().unwrap();
        if !waiting.iter().any(|known| known.will_wake(waker)) {
            waiting.push(waker.clone());
        }
        self.clone().into()
    }

    /// For one that did not have to wait. No wake need ever come to take it off the list.
    pub fn leave(&self, waker: &Waker) {
        self.0.lock().unwrap().retain(|known| !known.will_wake(waker));
    }
}

impl Wake for Crowd {
    fn wake(self: Arc<Self>) {
        let waiting = std::mem::take(&mut *self.0.lock().unwrap());
        waiting.into_iter().for_each(Waker::wake);
    }
}

/// One reader's own responses: the deaths that it has not heard of, and whole batches in chunks.
pub struct Outbox {
    pub engine: Arc<Engine>,
    pool: PoolId,
    deaths_seen: DeathId,
    responses: VecDeque<Kind>,
    /// Of the batch that is being sent.
    rest: Bytes,
}

impl Outbox {
    pub fn new(engine: &Arc<Engine>, pool: PoolId, deaths_after: Option<DeathId>) -> Self {
        let deaths_seen = deaths_after.unwrap_or(engine.last_death(pool));
        Self {
            engine: engine.clone(),
            pool,
            deaths_seen,
            responses: VecDeque::new(),
            rest: Bytes::new(),
        }
    }

    pub fn push(&mut self, response: Kind) {
        self.responses.push_back(response);
    }

    pub fn pop(&mut self, chunk: u64) -> Option<Kind> {
        let piece = |bytes: &mut Bytes| bytes.split_to(chunk.min(bytes.len() as u64) as usize);
        if !self.rest.is_empty() {
            let piece = piece(&mut self.rest);
            return Some(Kind::Chunk(self.release(piece)));
        }
        let death = self.engine.with(|state, _| state.next_death(self.pool, &mut self.deaths_seen));
        let mut response = death.or_else(|| self.responses.pop_front())?;
        if let Kind::Batch(batch) = &mut response {
            self.rest = std::mem::take(&mut batch.data);
            let piece = piece(&mut self.rest);
            batch.data = self.release(piece);
        }
        Some(response)
    }

    /// An empty remainder would still hold on to the buffer.
    fn release(&mut self, piece: Bytes) -> Bytes {
        if self.rest.is_empty() {
            self.rest = Bytes::new();
        }
        piece
    }
}
