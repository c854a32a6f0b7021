//! One open read, as the responses of the protocol.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use shardfeed_proto::v1::{Batch, DeathId, End, Skipped, read_response::Kind};

use crate::{
    engine::{Engine, State},
    ids::StreamId,
    scheduler::Next,
};

/// The coordinator is shutting down. Another, or its successor, can serve the rest.
#[derive(Debug, thiserror::Error)]
#[error("the server is shutting down")]
pub struct Stopping;

/// It holds no batch between polls, so a reader that stops polling pins no memory. Dropping it
/// ends the read.
pub struct Reading {
    pub(crate) engine: Arc<Engine>,
    pub(crate) id: StreamId,
    pub(crate) deaths_seen: DeathId,
    /// The parcel and batch that are partly sent, and how many bytes of it are.
    pub(crate) partial: Option<((u64, u64), u64)>,
}

impl Reading {
    /// The next response, with at most `chunk` bytes of payload. `End` and `Failure` are the last.
    pub fn poll(&mut self, cx: &mut Context<'_>, chunk: u64) -> Poll<Result<Kind, Stopping>> {
        let engine = self.engine.clone();
        engine.with(|state, now| {
            if engine.is_stopping() {
                return Poll::Ready(Err(Stopping));
            }
            let response = self.notice(state).or_else(|| self.data(state, chunk, now));
            let reader = state.readers.get_mut(&self.id).expect("it is open");
            reader.waiting.set(response.is_none(), now);
            if response.is_none() {
                reader.waker = Some(cx.waker().clone());
            }
            response.map_or(Poll::Pending, |response| Poll::Ready(Ok(response)))
        })
    }

    fn notice(&mut self, state: &mut State) -> Option<Kind> {
        let reader = state.readers.get_mut(&self.id)?;
        let Some(death) = state.datasets[reader.pool.0].deaths.after(self.deaths_seen).next()
        else {
            return reader.notices.pop_front();
        };
        self.deaths_seen = death.id?;
        Some(Kind::Death(Box::new(death.clone())))
    }

    fn data(&mut self, state: &mut State, chunk: u64, now: Instant) -> Option<Kind> {
        let reader = state.readers.get_mut(&self.id)?;
        let (index, made, identity, data) = match state.scheduler.next(self.id, now) {
            Next::Wait => return None,
            Next::End => return Some(Kind::End(End { batches: reader.plan.batches })),
            Next::Failed(failure) => return Some(Kind::Failure(failure)),
            Next::Batch { number, offset, payload } => (
                number,
                payload.index[offset as usize],
                (payload.serial, number),
                payload.data.clone(),
            ),
        };
        for failure in state.scheduler.take_skipped(self.id, index) {
            reader
                .notices
                .push_back(Kind::Skipped(Box::new(Skipped { index, failure: Some(failure) })));
        }
        if let Some(skipped) = reader.notices.pop_front() {
            return Some(skipped);
        }

        // A batch that was dropped and made again starts over. Its bytes should be the same, but
        // if the dataset hides randomness from us, half of each would be silently wrong.
        let start =
            self.partial.take().filter(|(of, _)| *of == identity).map_or(0, |(_, sent)| sent);
        let end = made.size.min(start.saturating_add(chunk));
        let data = data.slice((made.offset + start) as usize..(made.offset + end) as usize);
        if end < made.size {
            self.partial = Some((identity, end));
        } else {
            state.scheduler.advance(self.id, now);
            let dataset = &mut state.datasets[reader.pool.0];
            dataset.samples.add(made.samples as f64, now);
            dataset.bytes.add(made.size as f64, now);
            reader.samples.add(made.samples as f64, now);
            reader.sent += 1;
        }
        Some(if start > 0 {
            Kind::Chunk(data)
        } else {
            let (samples, size, layout_offset) = (made.samples, made.size, made.layout_offset);
            Kind::Batch(Batch { index, samples, size, layout_offset, data })
        })
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.engine.with(|state, now| {
            state.scheduler.close(self.id, now);
            state.readers.remove(&self.id);
        });
    }
}
