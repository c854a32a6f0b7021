//! One read that serves several readers: a queue, or an epoch of an iterable dataset.
//!
//! Each batch of a [`queue`] goes to whoever asks first. The ranks of an [`iteration`] pick theirs
//! from a window of the latest. The [`registry`] finds both, and takes back what they hold when
//! nobody uses them.

mod iteration;
mod queue;
mod registry;
mod usage;
mod wakers;
mod window;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll},
    time::Instant,
};

pub use self::registry::Registry;
use self::{iteration::Dealt, queue::Unsettled, usage::Usage, wakers::WakerSet, window::Window};
use super::{
    interleave::Interleave,
    source::{Event, Source},
    spec::{Batches, ReadSpec},
    stream::Stream,
};
use crate::{engine::Engine, refusal::Refusal};

/// The batches of a read, whole. With a registry, an iterable dataset's are shared with other readers.
pub(super) fn source(
    engine: &Arc<Engine>,
    registry: Option<&Arc<Registry>>,
    spec: ReadSpec,
    label: String,
) -> Result<Box<dyn Source>, Refusal> {
    Ok(match &spec.batches {
        Batches::Runs(_) | Batches::Indices(_) | Batches::Supplied(None) => {
            Box::new(Stream::open(engine, &spec, label)?)
        }
        Batches::Supplied(Some(_)) => Box::new(Interleave::new(engine, spec)),
        Batches::Lanes(_) => Box::new(Dealt::new(engine, registry, spec)),
    })
}

struct SharedRead {
    spec: ReadSpec,
    wakers: Arc<WakerSet>,
    /// The engine's lock is taken under this one.
    state: Mutex<State>,
}

struct State {
    /// The error is the event that has ended it, for every reader to hear.
    source: Result<Box<dyn Source>, Event>,
    /// A queue's stays empty.
    window: Window,
    /// An iteration's stays empty.
    unsettled: Unsettled,
    usage: Usage,
}

impl SharedRead {
    fn new(spec: ReadSpec, source: Box<dyn Source>, window: Window) -> Arc<Self> {
        let (unsettled, usage) = (Unsettled::default(), Usage::new(Instant::now()));
        let state = State { source: Ok(source), window, unsettled, usage };
        Arc::new(Self { spec, wakers: Arc::default(), state: Mutex::new(state) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Runs `take` for one reader, with a context that wakes all who wait.
    fn poll<T>(
        &self,
        cx: &Context<'_>,
        take: impl FnOnce(&mut State, &mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let waker = self.wakers.join(cx.waker());
        let mut state = self.state();
        let had_ended = state.source.is_err();
        let polled = take(&mut state, &mut Context::from_waker(&waker));
        state.usage.note_poll(polled.is_pending(), Instant::now());
        if polled.is_ready() {
            self.wakers.leave(cx.waker());
        }
        if state.source.is_err() && !had_ended {
            waker.wake();
        }
        polled
    }

    /// It goes on from where it is when it is next read.
    fn suspend(&self) {
        let mut state = self.state();
        state.usage.suspended = true;
        state.window.clear();
        if let Ok(source) = &mut state.source {
            source.suspend();
        }
    }
}

impl State {
    fn is_restorable(&self) -> bool {
        self.source.as_ref().ok().is_none_or(|source| source.is_restorable())
    }

    fn pull(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Refusal>> {
        let polled = match &mut self.source {
            Ok(source) => source.poll(cx),
            Err(last) => return Poll::Ready(Ok(last.clone())),
        };
        let last = match polled {
            Poll::Ready(Ok(last @ (Event::End(_) | Event::Failed(_)))) => last,
            Poll::Ready(Err(Refusal::Failed(failure))) => Event::Failed(failure),
            polled => return polled,
        };
        self.source = Err(last.clone());
        Poll::Ready(Ok(last))
    }
}
