//! Decides which replica is asked for which steps of a pass. It takes events and a time, and returns
//! actions; it touches no socket or clock.
//!
//! A *span* is one call for some steps. A lone replica gets one span for the whole pass. Otherwise each
//! has a few short ones and gets another when it finishes one, so it does as much as its pace allows.
//! Any replica makes the same bytes, so a step that is overdue is simply asked of a second.

mod homes;
mod plan;

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    time::{Duration, Instant},
};

use crate::{Ranks, missing::Missing};

/// Long enough that a call costs little, and short enough that the shares follow a change of pace.
const SPAN_TIME: Duration = Duration::from_millis(200);
const REST: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReplicaId(pub u64);

/// The replicas behind one proxy differ only in their slot.
impl ReplicaId {
    pub fn slot(self) -> u64 {
        self.0 >> 32
    }

    pub fn with_slot(self, slot: u64) -> Self {
        Self(slot << 32 | self.0 & u64::from(u32::MAX))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SpanId(u64);

/// A replica that can be asked. All ranks list these in the same order.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub id: ReplicaId,
    pub workers: u64,
}

#[derive(Debug)]
pub enum Action {
    /// With `part`, other calls bring other steps.
    Start {
        span: SpanId,
        replica: ReplicaId,
        steps: Missing,
        part: bool,
    },
    Cancel(SpanId),
}

/// What has been learnt of a replica. It outlasts a pass.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// Steps that take about [`SPAN_TIME`].
    steps: u64,
    /// The longest that it has lately been silent.
    wait: Option<Duration>,
    /// When any of its calls last brought a step.
    heard: Option<Instant>,
    /// The recent mean of its time for a step, over all its calls.
    step_time: Duration,
    /// How long it took to its first batch of a window.
    decoding: Duration,
    rest: Duration,
    rests_until: Option<Instant>,
}

pub type Paces = HashMap<ReplicaId, Pace>;

#[derive(Debug)]
struct Span {
    replica: ReplicaId,
    /// Its steps that no span has brought yet.
    left: Missing,
    part: bool,
    /// It was started for another's overdue steps.
    covers: bool,
    /// Its server has accepted the call.
    open: bool,
    opens_window: bool,
    started: Instant,
    heard: Instant,
    brought: u64,
    /// It has a batch that there is no room for, so its silence is not the replica's.
    blocked: bool,
    was_blocked: bool,
    /// It has ended with the error of this step.
    failed_at: Option<u64>,
}

pub struct Spread {
    pub paces: Paces,
    /// For files: the first step of each shuffle window.
    pub windows: Vec<u64>,
    /// Whether several replicas can serve one pass at a time.
    pub divisible: bool,
    /// Each of so many ranks needs only its share of the workers.
    pub ranks: Ranks,
    /// Whether other jobs read the same batches.
    pub shared: bool,
    /// The steps of the epoch before the pass's first.
    pub steps_behind: u64,
    /// Whether the trainer has no batch ready.
    pub starving: bool,
    /// Whether, at the last plan, the first missing step was waiting for the trainer to make room.
    /// Nothing can be overdue then.
    pub held_up: bool,
    missing: Missing,
    /// The missing steps that no span has.
    todo: Missing,
    spans: BTreeMap<SpanId, Span>,
    started: u64,
    batch_bytes: u64,
    /// The window of the first missing step, and how long the trainer has waited in it.
    waited: (usize, Duration),
    /// The latest window that each replica has been asked for.
    opened: HashMap<ReplicaId, usize>,
    planned: Instant,
    actions: Vec<Action>,
}

impl Spread {
    pub fn new(missing: Missing, divisible: bool, paces: Paces, now: Instant) -> Self {
        Self {
            paces,
            windows: Vec::new(),
            divisible,
            ranks: Ranks::ALONE,
            shared: false,
            steps_behind: 0,
            starving: true,
            held_up: false,
            todo: missing.clone(),
            missing,
            spans: BTreeMap::new(),
            started: 0,
            batch_bytes: plan::SPAN_BYTES,
            waited: (0, Duration::ZERO),
            opened: HashMap::new(),
            planned: now,
            actions: Vec::new(),
        }
    }

    /// The first step that has not come.
    pub fn head(&self) -> Option<u64> {
        self.missing.first()
    }

    /// The span whose error is due, since every step before it has come.
    pub fn failure(&self) -> Option<SpanId> {
        let head = self.head()?;
        self.spans.iter().find(|(_, span)| span.failed_at == Some(head)).map(|(&id, _)| id)
    }

    pub fn accepted(&mut self, id: SpanId) {
        self.spans.entry(id).and_modify(|span| span.open = true);
    }

    /// The accepted calls that are to bring the first missing step. Only these show that a server is
    /// there: one that waits for room would not notice its end.
    pub fn serving(&self) -> impl Iterator<Item = SpanId> {
        let serves = |span: &Span| span.open && span.left.first() == self.head();
        self.spans.iter().filter(move |(_, span)| serves(span)).map(|(&id, _)| id)
    }

    pub fn set_blocked(&mut self, id: SpanId, blocked: bool, now: Instant) {
        if let Some(span) = self.spans.get_mut(&id) {
            (span.blocked, span.was_blocked, span.heard) = (blocked, true, now);
        }
    }

    /// Returns whether the step is news.
    pub fn arrived(&mut self, id: SpanId, step: u64, bytes: u64, now: Instant) -> bool {
        let Some(span) = self.spans.get_mut(&id) else { return false };
        let (pace, silence) = (self.paces.entry(span.replica).or_default(), now - span.heard);
        match std::mem::take(&mut span.opens_window) {
            true => pace.decoding = silence,
            false => pace.wait = Some(silence.max(pace.wait.unwrap_or_default() * 9 / 10)),
        }
        let took = pace.heard.replace(now).map_or(silence, |heard| silence.min(now - heard));
        pace.step_time = (15 * pace.step_time + took) / 16;
        (span.heard, span.brought, self.batch_bytes) = (now, span.brought + 1, bytes.max(1));
        span.left.remove(step);
        let (covers, started) = (span.covers, span.started);

        let (mut overtaken, mut disproved) = (Vec::new(), Vec::new());
        for (&other, span) in &mut self.spans {
            if span.left.remove(step) {
                overtaken.extend((covers && span.heard <= started).then_some(span.replica));
                disproved
                    .extend((span.failed_at.is_some() || span.left.is_empty()).then_some(other));
            }
        }
        for span in disproved {
            self.cancel(span);
        }
        for replica in overtaken {
            self.rest(replica, now);
        }
        self.missing.remove(step)
    }

    fn rest(&mut self, replica: ReplicaId, now: Instant) {
        let pace = self.paces.entry(replica).or_default();
        pace.rest = (2 * pace.rest).clamp(REST.start, REST.end);
        (pace.rests_until, pace.steps) = (Some(now + pace.rest), 0);
        self.cancel_all(|span| span.replica == replica);
    }

    /// A span's call has ended. The steps that it has not brought are asked for again.
    pub fn ended(&mut self, id: SpanId, now: Instant) {
        let Some(span) = self.spans.remove(&id) else { return };
        if span.left.is_empty() && span.part && !span.was_blocked {
            let pace = self.paces.entry(span.replica).or_default();
            let fitting = SPAN_TIME.div_duration_f64(now - span.started) * span.brought as f64;
            (pace.steps, pace.rest) =
                ((fitting as u64).min(4 * span.brought.max(pace.steps)), Duration::ZERO);
        }
        span.left.ranges().for_each(|steps| self.todo.insert(steps));
        for steps in self.spans.values().flat_map(|other| other.left.ranges()) {
            self.todo.remove_all(steps);
        }
    }

    /// A span's call has ended at this step, with an error that any replica would give. Returns false if
    /// another has brought the step all the same.
    pub fn failed(&mut self, id: SpanId, step: Option<u64>) -> bool {
        let span =
            self.spans.get_mut(&id).filter(|span| step.is_some() && span.left.first() == step);
        span.map(|span| span.failed_at = step).is_some()
    }

    fn cancel(&mut self, id: SpanId) {
        // It says nothing of the replica's pace.
        self.spans.entry(id).and_modify(|span| span.was_blocked = true);
        self.ended(id, self.planned);
        self.actions.push(Action::Cancel(id));
    }

    fn cancel_all(&mut self, doomed: impl Fn(&Span) -> bool) {
        let live = self.spans.iter().filter(|(_, span)| span.failed_at.is_none() && doomed(span));
        let ids: Vec<_> = live.map(|(&id, _)| id).collect();
        for id in ids {
            self.cancel(id);
        }
    }
}

#[cfg(test)]
mod tests;
