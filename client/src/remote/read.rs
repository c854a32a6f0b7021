//! Fetches the steps of a pass ahead of the trainer, from as many replicas as there are.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use prost::Message;
use shardfeed_proto::v1::{Bookmark, Feature, ReadRequest, TrainerTime};
use tokio::task::{AbortHandle, JoinSet};

use super::{
    fleet::{Fleet, Health, LOOKUP_INTERVAL},
    preference::preferred,
    reorder::ReorderBuffer,
    span::{Ended, Span},
    spread::{Action, Candidate, ReplicaId, SpanId},
    view::{Replica, ReplicaView},
    windows,
};
use crate::{
    Error, Warning,
    background::Reporter,
    dial::Failed,
    intake::{Arrival, Wanted},
    read_kind::ReadKind,
};

/// How often overdue steps are looked for, and how often a lone replica's name.
const TICK: Duration = Duration::from_millis(20);
const LONE_TICK: Duration = Duration::from_millis(500);

/// Servers that come back in time would otherwise be asked for ever for a batch that ends them.
const MAX_BREAKS: u32 = 12;

/// How long after a replica has said so other jobs are taken to read the same batches.
const SHARED_FOR: Duration = Duration::from_secs(60);

/// A request may have 64 KiB. Without its bookmark, the server makes the earlier batches again.
const MAX_BOOKMARK: usize = 62 << 10;

struct Fetcher {
    buffer: Arc<ReorderBuffer>,
    wanted: Wanted,
    view: ReplicaView,
    calls: JoinSet<Ended>,
    handles: BTreeMap<SpanId, AbortHandle>,
    /// The errors of steps whose turn has not come.
    failures: BTreeMap<SpanId, Error>,
    setbacks: Setbacks,
    knows_windows: bool,
}

/// What has gone wrong since a batch last came.
#[derive(Default)]
struct Setbacks {
    breaks: u32,
    refusals: HashMap<ReplicaId, u32>,
}

impl Setbacks {
    /// Returns whether it may yet be that replica's fault alone. All its open calls may end so at once.
    fn note_refusal(&mut self, replica: ReplicaId) -> bool {
        let count = self.refusals.entry(replica).or_default();
        *count += 1;
        *count <= MAX_BREAKS
    }
}

pub async fn read(
    fleet: Arc<Fleet>,
    wanted: Wanted,
    reporter: Reporter<Arrival>,
) -> Result<(), Error> {
    let ReadRequest { dataset, fingerprint, .. } = &wanted.request;
    let view =
        ReplicaView::new(fleet.clone(), dataset, fingerprint, fleet.connection.reconnect_timeout);
    let buffer = Arc::new(ReorderBuffer::new(fleet, &wanted, reporter));
    let fetcher = Fetcher {
        buffer,
        wanted,
        view,
        calls: JoinSet::new(),
        handles: BTreeMap::new(),
        failures: BTreeMap::new(),
        setbacks: Setbacks::default(),
        knows_windows: false,
    };
    fetcher.run().await
}

impl Fetcher {
    async fn run(mut self) -> Result<(), Error> {
        let buffer = self.buffer.clone();
        loop {
            let mut usable = self.view.usable(&buffer.reporter);
            for (feature, name) in self.wanted.features() {
                let is_able = |one: &Replica| one.has(feature);
                if !usable.is_empty() && !usable.iter().any(is_able) {
                    return Err(Error::Other(format!(
                        "the server is too old for {name}; upgrade it"
                    )));
                }
                usable.retain(is_able);
            }
            let mut replicas =
                preferred(usable, &self.wanted.request.revision, &buffer.fleet, &buffer.reporter);
            replicas.sort_by_key(Replica::instance);
            let deaths = std::mem::take(&mut buffer.fleet.state().deaths);
            for death in deaths {
                buffer.fleet.warn(&buffer.reporter, Warning::Death(death.into()));
            }
            if replicas.len() > 1 && !std::mem::replace(&mut self.knows_windows, true) {
                let windows =
                    windows::first_steps(&buffer.fleet.connection, &self.wanted, &replicas).await;
                buffer.state().spread.windows = windows;
            }
            if let Some(outcome) = self.outcome() {
                return outcome;
            }
            let room_changed = buffer.room.changed.notified();
            self.plan(&replicas);
            let progress = std::mem::take(&mut buffer.state().heard);
            if progress {
                self.setbacks = Setbacks::default();
            }
            if progress || buffer.state().spread.serving().next().is_some() {
                self.view.reset();
            } else if replicas.is_empty() {
                self.view.endure(&buffer.reporter)?;
            }

            let tick = if replicas.len() == 1 && self.calls.len() == 1 { LONE_TICK } else { TICK };
            let held_up = buffer.state().spread.held_up;
            let next_tick = async {
                // So that a trainer that has paused costs no ticks.
                if held_up {
                    room_changed.await;
                }
                tokio::time::sleep(tick).await;
            };
            tokio::select! {
                Some(ended) = self.calls.join_next() => match ended {
                    Ok(ended) => self.ended(ended, replicas.len())?,
                    Err(error) if error.is_panic() => return Err(Error::Other(error.to_string())),
                    Err(_) => {}
                },
                () = self.view.pause(LOOKUP_INTERVAL) => {}
                () = next_tick => {}
            }
        }
    }

    fn outcome(&mut self) -> Option<Result<(), Error>> {
        let state = self.buffer.state();
        let mut failure =
            || state.spread.failure().and_then(|span| self.failures.remove(&span)).map(Err);
        if state.finished || state.spread.head().is_none() { Some(Ok(())) } else { failure() }
    }

    fn plan(&mut self, replicas: &[Replica]) {
        let candidate =
            |one: &Replica| Candidate { id: one.id, workers: one.dataset().workers.len() as u64 };
        let candidates: Vec<_> = replicas.iter().map(candidate).collect();
        let shared =
            self.buffer.fleet.state().shared.is_some_and(|seen| seen.elapsed() < SHARED_FOR);
        let mut state = self.buffer.state();
        state.spread.shared = shared && matches!(self.wanted.kind, ReadKind::Positions(_));
        state.spread.starving = self.buffer.room.is_empty();
        for action in state.spread.plan(&candidates, Instant::now()) {
            match action {
                Action::Cancel(span) => self.handles.remove(&span).map_or((), |call| call.abort()),
                Action::Start { span: id, replica, steps, part } => {
                    let mut wanted = Wanted { missing: steps, ..self.wanted.clone() };
                    if let Some(asked) = &mut wanted.request.bookmark {
                        let latest = state.bookmark.as_deref().unwrap_or(asked);
                        let fits = latest.encoded_len() <= MAX_BOOKMARK;
                        *asked = if fits { latest.clone() } else { Bookmark::default() };
                    }
                    let asked =
                        replicas.iter().find(|one| one.id == replica).expect("it was a candidate");
                    wanted.request.trainer = part.then(|| match asked.has(Feature::Report) {
                        true => TrainerTime::default(),
                        false => self.buffer.fleet.activity.take_time(),
                    });
                    let span =
                        Span { id, replica: asked.clone(), wanted, buffer: self.buffer.clone() };
                    self.handles.insert(id, self.calls.spawn(span.run()));
                }
            }
        }
    }

    fn ended(
        &mut self,
        Ended { span, replica, step, result }: Ended,
        replicas: usize,
    ) -> Result<(), Error> {
        self.handles.remove(&span);
        let spread = &mut self.buffer.state().spread;
        let health = match result {
            Ok(()) => None,
            Err(Failed::ForNow(cause)) => {
                self.setbacks.breaks += u32::from(spread.serving().any(|serving| serving == span));
                if self.setbacks.breaks > MAX_BREAKS {
                    return Err(Error::Unavailable(format!(
                        "{MAX_BREAKS} calls in a row broke off at step {}, the last with: {cause}; \
                         if that batch brings servers down, their logs tell why",
                        step.unwrap_or(0)
                    )));
                }
                Some(Health::Away(cause))
            }
            // Another replica may not have this fault. But it could not tell whether an iterable
            // dataset has repeated itself.
            Err(Failed::ForGood(
                error @ (Error::Dataset(_) | Error::StateMismatch(_) | Error::Unauthenticated(_)),
            )) if replicas > 1 && spread.divisible && self.setbacks.note_refusal(replica) => {
                Some(Health::Refusing(error))
            }
            Err(Failed::ForGood(error)) if spread.failed(span, step) => {
                self.failures.insert(span, error);
                return Ok(());
            }
            Err(Failed::ForGood(_)) => None,
        };
        spread.ended(span, Instant::now());
        if let Some(health) = health {
            self.buffer.fleet.with(replica, |member| member.set(health));
        }
        Ok(())
    }
}
