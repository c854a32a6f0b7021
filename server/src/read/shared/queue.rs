//! One call to a queue: it claims the next batch, and ends.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use super::{Registry, SharedRead, registry::Key};
use crate::{
    read::source::{Event, Source},
    refusal::Refusal,
};

pub struct Claim {
    pub(super) registry: Arc<Registry>,
    pub(super) key: Key,
    /// `None` once there is nothing more to take.
    pub(super) queue: Option<Arc<SharedRead>>,
}

impl Source for Claim {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Refusal>> {
        let Some(queue) = &self.queue else { return Poll::Ready(Ok(Event::End(None))) };
        let mut event = ready!(queue.poll(cx, |state, cx| state.pull(cx)))?;
        match &mut event {
            Event::Notice(_) | Event::Failed(_) => {}
            Event::Batch(batch) => {
                batch.header.index = 0;
                self.queue = None;
            }
            Event::End(_) => self.registry.finish(&self.key),
        }
        Poll::Ready(Ok(event))
    }
}
