//! Asks for the next epoch shortly before a pass ends, so that the workers do not run out of work.
//!
//! It is only a guess at the next pass, and moves no cursor. A pass takes the read over if it would
//! have made the very same request, and otherwise the read is dropped with all that it has brought.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use shardfeed_proto::{Pacing, v1::ReadRequest};

use crate::{
    Error, background::ProcessLocal, endpoint::Endpoint, quiet, read_kind::ReadKind,
    transport::Fetch,
};

/// With a longer pause between epochs, their starts cost little, and a read would lie idle for long.
const SHORT_PAUSE: Duration = Duration::from_secs(10);

/// What a loader's passes have in common.
#[derive(Clone, Default)]
pub struct Prefetcher(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// With its request for all steps.
    started: Option<(ReadRequest, ProcessLocal<Fetch>)>,
    /// The epoch of the last pass that has come to its end, and when that was.
    ended: Option<(u64, Instant)>,
    /// For one batch of that pass.
    longest_wait: Duration,
}

/// One pass's part in it.
pub struct Prefetch {
    shared: Prefetcher,
    /// What an earlier pass has started for this one.
    pub own: Option<ProcessLocal<Fetch>>,
    /// Until it is started.
    next: Option<(ReadRequest, ReadKind)>,
    began: Instant,
    /// For one batch, in this pass and in the one before.
    longest_wait: Duration,
    earlier_wait: Duration,
}

impl fmt::Debug for Prefetcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prefetcher").finish_non_exhaustive()
    }
}

fn whole(request: &ReadRequest, kind: &ReadKind) -> ReadRequest {
    kind.ask(request, &kind.all_steps())
}

impl Prefetcher {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Whether the epoch before this one has just ended.
    pub fn follows_closely(&self, epoch: u64) -> bool {
        let ended = self.state().ended;
        ended.is_some_and(|(last, at)| last.wrapping_add(1) == epoch && at.elapsed() < SHORT_PAUSE)
    }

    /// `next` is what to prefetch towards the end of this pass.
    pub fn begin_pass(
        &self,
        (request, kind): (&ReadRequest, &ReadKind),
        next: Option<(ReadRequest, ReadKind)>,
    ) -> Prefetch {
        let mut state = self.state();
        let (started, earlier_wait) = (state.started.take(), state.longest_wait);
        drop(state);
        let own = started.filter(|(asked, _)| *asked == whole(request, kind));
        Prefetch {
            shared: self.clone(),
            own: own.map(|it| it.1),
            next,
            began: Instant::now(),
            longest_wait: Duration::ZERO,
            earlier_wait,
        }
    }

    pub fn cancel(&self) {
        let started = self.state().started.take();
        drop(started);
    }
}

impl Prefetch {
    /// A batch has come after this wait. With it, `taken` steps are done and `left` remain.
    ///
    /// The next epoch starts when the rest of this one would take twice the longest wait. That covers
    /// a slow sample and a slow first batch. An earlier start would only share the workers for longer.
    pub fn note_batch(&mut self, endpoint: &Endpoint, wait: Duration, (taken, left): (u64, u64)) {
        self.longest_wait = self.longest_wait.max(wait);
        let lead = 2 * self.longest_wait.max(self.earlier_wait);
        let is_due = |_: &mut _| {
            left <= taken && self.began.elapsed().mul_f64(left as f64 / taken as f64) <= lead
        };
        let Some((request, kind)) = self.next.take_if(is_due) else { return };
        let (asked, missing) = (whole(&request, &kind), kind.all_steps());
        let wanted = endpoint.wanted(request, kind, missing);
        if let Ok(fetch) = endpoint.transport.fetch(wanted, Pacing::Free, &mut quiet) {
            let earlier = self.shared.state().started.replace((asked, ProcessLocal::new(fetch)));
            drop(earlier);
        }
    }

    /// Whether an error of the prefetched read may be from before this pass, which should then ask again.
    pub fn may_be_stale(&self, endpoint: &Endpoint, error: &Error, taken: u64) -> bool {
        let remote = endpoint.transport.remote();
        match error {
            // Its sample has had all its tries.
            Error::WorkerDied(_) => false,
            Error::Unavailable(_) => {
                remote.is_some_and(|it| self.began.elapsed() < it.connection().reconnect_timeout)
            }
            // Later, another read could go on with a dataset that has changed.
            _ => taken == 0,
        }
    }

    pub fn note_end(&self, epoch: u64) {
        let mut state = self.shared.state();
        state.ended = Some((epoch, Instant::now()));
        state.longest_wait = self.longest_wait;
    }
}
