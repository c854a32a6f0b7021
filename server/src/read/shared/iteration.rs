//! One rank's batches of an iterable dataset.
//!
//! Which batch is whose depends on when each lane ends, so no rank can make its own alone. The
//! readers of one epoch therefore share an *iteration* of the lanes. It is only a cache: a reader that
//! wants a batch which it no longer holds gets another, which starts over.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use shardfeed_proto::v1::{Deal, Tail};

use super::{Registry, SharedRead, State, window::Window};
use crate::{
    engine::Engine,
    read::{
        bookmark::Positions,
        interleave::Interleave,
        source::{Event, Source},
        spec::{Batches, Lanes, ReadSpec},
    },
    refusal::Refusal,
};

/// For each rank: about what its client and connection fetch ahead, and so how far apart ranks that
/// train in step can be here.
const WINDOW: u64 = 48 << 20;

pub struct Dealt {
    engine: Arc<Engine>,
    /// `None` if it has its iterations to itself.
    registry: Option<Arc<Registry>>,
    spec: ReadSpec,
    deal: Deal,
    sent: u64,
    /// The batch that stands in for this rank's last, and the count of those sent before it.
    padding: Option<(u64, u64)>,
    iteration: Option<Arc<SharedRead>>,
}

/// What a rank asks an iteration for.
#[derive(Clone, Copy)]
struct Wish {
    batch: u64,
    /// The first of its round. It gives the bookmark, so that all ranks have the same.
    round: u64,
    /// It gets its batch only once this one is known to exist.
    needed: u64,
    /// The most bytes that the window may hold, and how many earlier batches stay in any case.
    limit: u64,
    kept: u64,
}

fn lanes(spec: &ReadSpec) -> &Lanes {
    let Batches::Lanes(lanes) = &spec.batches else { unreachable!("only lanes are dealt") };
    lanes
}

impl Dealt {
    pub fn new(engine: &Arc<Engine>, registry: Option<&Arc<Registry>>, spec: ReadSpec) -> Self {
        Self {
            engine: engine.clone(),
            registry: registry.cloned(),
            deal: lanes(&spec).deal,
            spec,
            sent: 0,
            padding: None,
            iteration: None,
        }
    }

    /// An iteration that has, or will have, this batch.
    fn find(&self, batch: u64) -> Arc<SharedRead> {
        let spec = match lanes(&self.spec).start.batches() <= batch {
            true => self.spec.clone(),
            false => self.spec.clone().without_bookmark(),
        };
        let start = || {
            let window = Window::starting_at(lanes(&spec).start.batches());
            SharedRead::new(
                spec.clone(),
                Box::new(Interleave::new(&self.engine, spec.clone())),
                window,
            )
        };
        match &self.registry {
            Some(registry) => {
                registry.iteration(spec.dataset, |known| known.serves(&spec, batch), start)
            }
            None => start(),
        }
    }

    fn wish(&self, batch: u64, round: u64) -> Wish {
        let ranks = u64::from(self.deal.world_size);
        let needed = if self.deal.tail() == Tail::Drop { round + ranks - 1 } else { batch };
        // The other ranks' batches of this round stay, however large they are.
        let (limit, kept) = match self.registry {
            Some(_) => ((self.engine.config.buffer / 4).min(WINDOW * ranks), 2 * (ranks - 1)),
            None => (0, 0),
        };
        Wish { batch, round: round.min(batch), needed, limit, kept }
    }
}

impl Source for Dealt {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Refusal>> {
        let round = self.deal.first + self.sent * u64::from(self.deal.world_size);
        let own = round + u64::from(self.deal.rank);
        loop {
            let wish = match self.padding {
                None => self.wish(own, round),
                Some((batch, sent)) if sent == self.sent => self.wish(batch, batch),
                Some(_) => return Poll::Ready(Ok(Event::End(None))),
            };
            let iteration = self.iteration.take().unwrap_or_else(|| self.find(wish.round));
            let polled =
                self.iteration.insert(iteration).poll(cx, |state, cx| state.take(wish, cx));
            match ready!(polled)? {
                None => self.iteration = None,
                Some(Event::Batch(mut batch)) => {
                    batch.header.index = self.sent;
                    batch.lanes = batch.lanes.filter(|_| self.padding.is_none());
                    self.sent += 1;
                    return Poll::Ready(Ok(Event::Batch(batch)));
                }
                Some(Event::End(lanes)) => {
                    let batches = lanes.as_deref().map_or(0, Positions::batches);
                    if self.deal.tail() != Tail::Pad || round >= batches || self.padding.is_some() {
                        return Poll::Ready(Ok(Event::End(lanes)));
                    }
                    self.padding = Some((own % batches, self.sent));
                }
                Some(event) => return Poll::Ready(Ok(event)),
            }
        }
    }

    fn suspend(&mut self) {
        if let Some(iteration) = &self.iteration {
            iteration.suspend();
        }
    }

    fn is_restorable(&self) -> bool {
        self.iteration.as_ref().is_none_or(|iteration| iteration.state().is_restorable())
    }

    fn wind_down(&mut self, batches: u64) {
        if let Some(iteration) = &self.iteration
            && let Ok(source) = &mut iteration.state().source
        {
            source.wind_down(batches);
        }
    }

    fn run_ahead(&mut self, batches: u64) {
        if let Some(iteration) = &self.iteration
            && let Ok(source) = &mut iteration.state().source
        {
            source.run_ahead(batches);
        }
    }
}

impl SharedRead {
    /// Whether this iteration has, or will have, that batch of a read.
    fn serves(&self, spec: &ReadSpec, batch: u64) -> bool {
        let shape = |spec: &ReadSpec| {
            (spec.epoch, spec.uncollated, lanes(spec).batch_size, lanes(spec).drops_last())
        };
        // Only a reader that relies on a bookmark itself is made to rely on another's.
        let is_trusted =
            || lanes(&self.spec).start.is_at_start() || !lanes(spec).start.is_at_start();
        if shape(&self.spec) != shape(spec) || spec.build.continues(&self.spec.build).is_err() {
            return false;
        }
        let state = self.state();
        state.window.start() <= batch
            && !matches!(state.source, Err(Event::Failed(_)))
            && is_trusted()
    }
}

impl State {
    /// `None` if the batch has left the window.
    fn take(&mut self, wish: Wish, cx: &mut Context<'_>) -> Poll<Result<Option<Event>, Refusal>> {
        while wish.needed >= self.window.end() && wish.batch >= self.window.start() {
            match ready!(self.pull(cx))? {
                Event::Batch(batch) => self.window.push(batch),
                event => return Poll::Ready(Ok(Some(event))),
            }
            self.window.trim(wish.limit, wish.round.min(wish.batch.saturating_sub(wish.kept)));
        }
        let Some(mut batch) = self.window.get(wish.batch).cloned() else {
            return Poll::Ready(Ok(None));
        };
        batch.lanes = self.window.get(wish.round).and_then(|first| first.lanes.clone());
        if wish.limit == 0 {
            self.window.trim(0, wish.batch + 1);
        }
        Poll::Ready(Ok(Some(Event::Batch(batch))))
    }
}
