//! Open reads. A request is checked once and becomes a [`ReadSpec`]. Its batches then come from
//!
//! - one [`stream`] of the scheduler, or
//! - the streams of several lanes in turn ([`interleave`]), or
//! - a read that is [`shared`] with other readers.
//!
//! A [`Read`] turns them into the responses of the protocol, whichever way they have come.

mod bookmark;
mod interleave;
mod planning;
mod repetition;
mod shared;
mod source;
mod spec;
mod stream;
mod tracks;

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use shardfeed_proto::{
    channel::Keys,
    v1::{Batch, DeathId, End, Failure, ReadRequest, Skipped, read_response::Kind},
};

use self::{
    bookmark::Bookmarks,
    source::{Event, Source},
    stream::Stream,
};
pub use self::{
    shared::Registry,
    spec::{Batches, Origin, ReadSpec},
};
use crate::{buffers::Data, engine::Engine, ids::DatasetId, refusal::Refusal};

/// A response of the protocol, with a batch's bytes still where the worker has put them.
#[derive(Debug)]
pub enum Response {
    Batch(Batch, Data),
    Chunk(Data),
    Other(Kind),
}

impl Response {
    fn skipped(index: u64, failures: Vec<Failure>) -> impl Iterator<Item = Self> {
        let skipped = move |failure| Box::new(Skipped { index, failure: Some(failure) });
        failures.into_iter().map(skipped).map(Kind::Skipped).map(Self::Other)
    }
}

impl From<Response> for Kind {
    fn from(response: Response) -> Self {
        match response {
            Response::Batch(header, data) => Self::Batch(Batch { data: data.into(), ..header }),
            Response::Chunk(data) => Self::Chunk(data.into()),
            Response::Other(kind) => kind,
        }
    }
}

/// The responses to one request. Dropping it ends the read.
pub struct Read {
    engine: Arc<Engine>,
    registry: Arc<Registry>,
    dataset: DatasetId,
    body: Body,
    deaths_seen: DeathId,
    /// Responses that are due, once the deaths before them have been told.
    outbox: VecDeque<Response>,
    /// A batch that is partly sent, and how many of its bytes are.
    sending: Option<(Data, usize)>,
}

enum Body {
    /// It holds no batch between polls, so a reader that stops polling pins no memory.
    Stream(Box<Stream>),
    /// Its batches come whole. It has sent so many.
    Whole { source: Box<dyn Source>, bookmarks: Option<Bookmarks>, sent: u64 },
}

impl Read {
    pub(crate) fn open(
        engine: &Arc<Engine>,
        registry: &Arc<Registry>,
        spec: ReadSpec,
        request: &ReadRequest,
    ) -> Result<Self, Refusal> {
        let dataset = spec.dataset;
        let deaths_seen = request.deaths_after.unwrap_or_else(|| engine.last_death(dataset));
        let bookmarks = request.bookmark.as_ref().and(spec.start()).map(Bookmarks::new);
        let whole = |source, bookmarks| Body::Whole { source, bookmarks, sent: 0 };
        let body = match (&request.queue, &spec.batches) {
            (Some(queue), _) => whole(Box::new(registry.claim(engine, spec, queue)?), None),
            (None, Batches::Runs(_) | Batches::Indices(_) | Batches::Supplied(None)) => {
                Body::Stream(Box::new(Stream::open(engine, &spec, spec.caller.peer.clone())?))
            }
            (None, _) => {
                let sharing = (spec.origin == Origin::Remote).then_some(registry);
                let label = spec.caller.peer.clone();
                whole(shared::source(engine, sharing, spec, label)?, bookmarks)
            }
        };
        let mut read = Self {
            engine: engine.clone(),
            registry: registry.clone(),
            dataset,
            body,
            deaths_seen,
            outbox: VecDeque::new(),
            sending: None,
        };
        // So that a lack of lane workers refuses the call, and does not break it off.
        if matches!(read.body, Body::Whole { .. }) {
            read.fill(&mut Context::from_waker(Waker::noop()), u64::MAX)?;
        }
        Ok(read)
    }

    /// Has it start with a warning.
    pub(crate) fn with_warning(mut self, warning: Option<String>) -> Self {
        if let Some(warning) = warning {
            self.outbox.push_front(Response::Other(Kind::Warning(warning)));
        }
        self
    }

    /// The next response, with at most `chunk` bytes of payload. `End` and `Failure` are the last.
    pub fn poll(&mut self, cx: &mut Context<'_>, chunk: u64) -> Poll<Result<Response, Refusal>> {
        if let Some(data) = self.next_chunk(chunk) {
            return Poll::Ready(Ok(Response::Chunk(data)));
        }
        if self.outbox.is_empty() {
            self.fill(cx, chunk)?;
        }
        // Only now, so that a death is told before what follows from it, and no wake is missed.
        if let Some(death) = self.next_death() {
            return Poll::Ready(Ok(Response::Other(death)));
        }
        Poll::Ready(Ok(match self.outbox.pop_front() {
            None => return Poll::Pending,
            Some(Response::Batch(header, data)) if data.size() as u64 > chunk => {
                self.sending = Some((data, 0));
                Response::Batch(header, self.next_chunk(chunk).expect("it was just set"))
            }
            Some(response) => response,
        }))
    }

    /// Adds batches to a read with [`Pacing::Supplied`](shardfeed_proto::Pacing).
    pub fn supply(&mut self, keys: Vec<Keys>) {
        match &mut self.body {
            Body::Stream(stream) => stream.supply(keys),
            Body::Whole { source, .. } => source.supply(keys),
        }
    }

    /// How many batches it should be supplied with now. A waiting reader is woken when there are some.
    pub fn appetite(&self) -> u64 {
        match &self.body {
            Body::Stream(stream) => stream.appetite(),
            Body::Whole { source, .. } => source.appetite(),
        }
    }

    /// Has a read of an iterable dataset end after so many more batches of each lane.
    pub fn wind_down(&mut self, batches: u64) {
        if let Body::Whole { source, .. } = &mut self.body {
            source.wind_down(batches);
        }
    }

    /// Changes how far a read with [`Pacing::Ahead`](shardfeed_proto::Pacing) runs ahead, over all
    /// its lanes. Each lane keeps what it started with.
    pub fn run_ahead(&mut self, batches: u64) {
        if let Body::Whole { source, .. } = &mut self.body {
            source.run_ahead(batches);
        }
    }

    fn next_chunk(&mut self, most: u64) -> Option<Data> {
        let (data, start) = self.sending.take()?;
        let end = start + most.min((data.size() - start) as u64) as usize;
        let chunk = data.slice(start..end);
        self.sending = (end < data.size()).then_some((data, end));
        Some(chunk)
    }

    fn next_death(&mut self) -> Option<Kind> {
        self.engine.with(|state, _| {
            let death = state.datasets[self.dataset.0].deaths.after(self.deaths_seen).next()?;
            self.deaths_seen = death.id?;
            Some(Kind::Death(Box::new(death.clone())))
        })
    }

    /// Puts what there is into the outbox.
    fn fill(&mut self, cx: &mut Context<'_>, chunk: u64) -> Result<(), Refusal> {
        let (source, bookmarks, sent) = match &mut self.body {
            Body::Whole { source, bookmarks, sent } => (source, bookmarks, sent),
            Body::Stream(stream) => return stream.fill(cx, chunk, &mut self.outbox),
        };
        let event = loop {
            match source.poll(cx) {
                Poll::Pending => return Ok(()),
                Poll::Ready(Err(Refusal::TooManyLanes(_))) if self.registry.evict(self.dataset) => {
                }
                Poll::Ready(event) => break event?,
            }
        };
        let mut bookmark = |lanes| Some(bookmarks.as_mut()?.since_last(lanes?));
        let response = match event {
            Event::Batch(batch) => {
                self.outbox.extend(Response::skipped(batch.header.index, batch.skipped));
                *sent += 1;
                let bookmark = bookmark(batch.lanes).map(Box::new);
                Response::Batch(Batch { bookmark, ..batch.header }, batch.data)
            }
            Event::Notice(notice) => Response::Other(notice),
            Event::End(lanes) => {
                Response::Other(Kind::End(End { batches: *sent, bookmark: bookmark(lanes) }))
            }
            Event::Failed(failure) => Response::Other(Kind::Failure(failure)),
        };
        self.outbox.push_back(response);
        Ok(())
    }
}
