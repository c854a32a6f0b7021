//! Shared queues: one read, each of whose batches goes to whoever asks first.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use shardfeed_proto::v1::{End, Failure, ReadRequest, read_response::Kind};

use crate::{
    Read, Refusal, Stopping,
    engine::Engine,
    ids::PoolId,
    plan::BadRequest,
    sharing::{Crowd, Outbox},
};

const MAX_NAME: usize = 256;
const MAX_UNFINISHED: usize = 1024;

/// How many finished queues are remembered, so that a late consumer does not start one over.
const MAX_FINISHED: usize = 1 << 16;

type Key = (PoolId, String, u64);

#[derive(Default)]
pub struct Queues(Mutex<Registry>);

#[derive(Default)]
struct Registry {
    /// `None` once it is finished.
    queues: BTreeMap<Key, Option<Arc<Queue>>>,
    finished: VecDeque<Key>,
}

struct Queue {
    request: ReadRequest,
    /// The error is the failure that has ended it, for every consumer to hear.
    read: Mutex<Result<Box<dyn Read>, Box<Failure>>>,
    crowd: Arc<Crowd>,
}

impl Queues {
    /// A read of the queue's next batch. `open` starts the queue if it is new.
    pub fn take(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        pool: PoolId,
        request: &ReadRequest,
        open: impl FnOnce() -> Result<Box<dyn Read>, Refusal>,
    ) -> Result<Box<dyn Read>, Refusal> {
        let wanted = request.queue.clone().unwrap_or_default();
        if wanted.name.len() > MAX_NAME {
            return Err(BadRequest(format!("a queue's name has at most {MAX_NAME} bytes")).into());
        }
        if wanted.instance != 0 && wanted.instance != engine.last_death(pool).instance {
            return Err(Refusal::QueueGone);
        }
        let outbox = Outbox::new(engine, pool, request.deaths_after);
        let (dataset, fingerprint, deaths_after, queue) = Default::default();
        let request = ReadRequest { dataset, fingerprint, deaths_after, queue, ..request.clone() };
        let key = (pool, wanted.name, request.epoch);

        let mut registry = self.0.lock().unwrap();
        if !registry.queues.contains_key(&key) {
            if registry.queues.len() - registry.finished.len() >= MAX_UNFINISHED {
                return Err(Refusal::TooManyQueues);
            }
            let queue = Queue {
                request: request.clone(),
                read: Mutex::new(Ok(open()?)),
                crowd: Arc::default(),
            };
            registry.queues.insert(key.clone(), Some(Arc::new(queue)));
        }
        let queue = registry.queues[&key].clone();
        if queue.as_ref().is_some_and(|queue| queue.request != request) {
            let message = "this queue's other consumers have another batch_size, shuffle, seed, tail or on_error";
            return Err(BadRequest(message.into()).into());
        }
        Ok(Box::new(Taking { queues: self.clone(), key, queue, claimed: 0, outbox }))
    }

    fn finish(&self, key: &Key) {
        let mut registry = self.0.lock().unwrap();
        if registry.queues.get_mut(key).and_then(Option::take).is_some() {
            registry.finished.push_back(key.clone());
        }
        if registry.finished.len() > MAX_FINISHED
            && let Some(oldest) = registry.finished.pop_front()
        {
            registry.queues.remove(&oldest);
        }
    }
}

struct Taking {
    queues: Arc<Queues>,
    key: Key,
    /// `None` once there is nothing more to take.
    queue: Option<Arc<Queue>>,
    claimed: u64,
    outbox: Outbox,
}

impl Read for Taking {
    fn poll(&mut self, cx: &mut Context<'_>, chunk: u64) -> Poll<Result<Kind, Stopping>> {
        let mut waiting = false;
        loop {
            if let Some(response) = self.outbox.pop(chunk) {
                return Poll::Ready(Ok(response));
            }
            match self.queue.clone() {
                None => return Poll::Ready(Ok(Kind::End(End { batches: self.claimed }))),
                Some(_) if waiting => return Poll::Pending,
                Some(queue) => {
                    waiting = self.claim(&queue, &queue.crowd.join(cx.waker()))?.is_pending();
                    if !waiting {
                        queue.crowd.leave(cx.waker());
                    }
                }
            }
        }
    }
}

impl Taking {
    /// Under one lock, so that a batch's skipped samples go to whoever gets the batch.
    fn claim(&mut self, queue: &Queue, waker: &Waker) -> Result<Poll<()>, Stopping> {
        let mut state = queue.read.lock().unwrap();
        while self.queue.is_some() {
            let polled = match &mut *state {
                Ok(read) => read.poll(&mut Context::from_waker(waker), u64::MAX)?,
                Err(failure) => Poll::Ready(Kind::Failure(failure.clone())),
            };
            let Poll::Ready(mut response) = polled else { return Ok(Poll::Pending) };
            match &mut response {
                Kind::Death(_) => continue,
                Kind::Stall(_) | Kind::Chunk(_) => {}
                Kind::Skipped(skipped) => skipped.index = 0,
                Kind::Batch(batch) => (batch.index, self.claimed, self.queue) = (0, 1, None),
                Kind::Failure(failure) => {
                    (*state, self.queue) = (Err(failure.clone()), None);
                    waker.wake_by_ref();
                }
                Kind::End(_) => {
                    self.queues.finish(&self.key);
                    self.queue = None;
                    break;
                }
            }
            self.outbox.push(response);
        }
        Ok(Poll::Ready(()))
    }
}
