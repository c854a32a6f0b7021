//! Decides which replica is asked for which steps of a pass. It takes events and a time, and returns
//! actions; it touches no socket or clock.
//!
//! A *span* is one call for some steps. A lone replica gets one span for the whole pass. Otherwise each
//! has a few short ones and gets another when it finishes one, so it does as much as its pace allows.
//! Any replica makes the same bytes, so a step that is overdue is simply asked of a second.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    time::{Duration, Instant},
};

use shardfeed_proto::MAX_RUNS;

use crate::{Ranks, missing::Missing};

/// With two, a replica's spans tend to end together, and its workers then wait for a round trip.
const IN_FLIGHT: usize = 3;
/// Long enough that a call costs little, and short enough that the shares follow a change of pace.
const SPAN_TIME: Duration = Duration::from_millis(200);
const SPAN_BYTES: u64 = 16 << 20;
/// No span starts further ahead than this, unless it takes more to keep every worker busy.
const REACH_BYTES: u64 = 256 << 20;
/// A step is overdue after twice another replica's usual wait, and no sooner than this.
const LEAST_PATIENCE: Duration = Duration::from_millis(50);
/// For a replica that has not sent anything yet.
const ASSUMED_WAIT: Duration = Duration::from_millis(500);
/// How long a window's home may keep the trainer waiting before others help, if decoding is quicker.
const LEAST_HELP_DELAY: Duration = Duration::from_millis(200);
const REST: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReplicaId(pub u64);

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
    divisible: bool,
    /// Each of so many ranks needs only its share of the workers.
    pub ranks: Ranks,
    /// Whether the trainer has no batch ready.
    pub starving: bool,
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
            starving: true,
            todo: missing.clone(),
            missing,
            spans: BTreeMap::new(),
            started: 0,
            batch_bytes: SPAN_BYTES,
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
        disproved.into_iter().for_each(|span| self.cancel(span));
        overtaken.into_iter().for_each(|replica| self.rest(replica, now));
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
        live.map(|(&id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.cancel(id));
    }

    /// Call when a span has ended or the candidates have changed, and every few milliseconds.
    pub fn plan(&mut self, candidates: &[Candidate], now: Instant) -> Vec<Action> {
        let elapsed = now - std::mem::replace(&mut self.planned, now);
        if let (Some(head), [first, others @ ..]) = (self.head(), candidates) {
            if self.divisible && !others.is_empty() {
                self.cancel_all(|span| !span.part);
                self.note_wait(head, elapsed);
                self.share(head, &self.awake(candidates), candidates);
            } else if !self.todo.is_empty() {
                // A range takes up to three runs.
                let steps = self.todo.ranges().take(MAX_RUNS / 4).collect();
                self.start(first.id, steps, false);
            }
            if self.divisible {
                self.cover(head, candidates);
            }
        }
        std::mem::take(&mut self.actions)
    }

    fn share_of(&self, workers: u64) -> u64 {
        workers.div_ceil(self.ranks.get().1.into())
    }

    fn pace(&self, replica: ReplicaId) -> Pace {
        self.paces.get(&replica).copied().unwrap_or_default()
    }

    /// Those that are not resting, or else all.
    fn awake(&self, candidates: &[Candidate]) -> Vec<Candidate> {
        let is_awake =
            |one: &&Candidate| self.pace(one.id).rests_until.is_none_or(|end| end <= self.planned);
        let awake: Vec<_> = candidates.iter().filter(is_awake).copied().collect();
        if awake.is_empty() { candidates.to_vec() } else { awake }
    }

    fn holders(&self, step: u64) -> impl Iterator<Item = &Span> {
        self.spans.values().filter(move |span| span.left.first() == Some(step))
    }

    fn window_of(&self, step: u64) -> usize {
        self.windows.partition_point(|&first| first <= step).saturating_sub(1)
    }

    /// The wait for a window's first batch does not count: a helper would have it too.
    fn note_wait(&mut self, head: u64, elapsed: Duration) {
        let window = self.window_of(head);
        let begun = self.windows.get(window).is_some_and(|&first| first < head);
        if window != self.waited.0 {
            self.waited = (window, Duration::ZERO);
        } else if begun && self.starving {
            self.waited.1 += elapsed;
        }
    }

    /// Gives each replica in turn another span, for as long as any has room for one.
    fn share(&mut self, head: u64, awake: &[Candidate], all: &[Candidate]) {
        // Where there are not enough steps for all, ranks and rounds start with different ones.
        let first = (self.started as usize + self.ranks.get().0 as usize) % awake.len();
        let in_turn = awake[first..].iter().chain(&awake[..first]);
        while in_turn.clone().filter(|one| self.give(head, one, awake, all)).count() > 0 {}
    }

    fn give(&mut self, head: u64, to: &Candidate, awake: &[Candidate], all: &[Candidate]) -> bool {
        let pace = self.pace(to.id);
        let Some(free) = self.open_to(head, to.id, awake, all) else { return false };
        // Those further ahead may be waiting for room, which only these steps can make.
        let before = |span: &&Span| {
            span.replica == to.id && span.left.first().is_some_and(|s| s < free.start)
        };
        let on_trial = !pace.rest.is_zero();
        if self.spans.values().filter(before).count() >= if on_trial { 1 } else { IN_FLIGHT } {
            return false;
        }
        // Enough for all its workers; and towards the end, no more than leaves the others their share.
        let even = self.todo.count().div_ceil(awake.len() as u64);
        let size = pace.steps.min(SPAN_BYTES / self.batch_bytes).min(even / IN_FLIGHT as u64);
        let size = size.max(self.share_of(to.workers).min(even)).max(1);
        let steps = free.start..free.end.min(free.start.saturating_add(size));
        self.start(to.id, std::iter::once(steps).collect(), true);
        true
    }

    /// The first steps that a replica may take: of files, those of the windows whose home it is.
    fn open_to(
        &self,
        head: u64,
        replica: ReplicaId,
        awake: &[Candidate],
        all: &[Candidate],
    ) -> Option<Range<u64>> {
        if self.windows.is_empty() {
            let busy = IN_FLIGHT as u64 * self.share_of(all.iter().map(|one| one.workers).sum());
            let reach = head.saturating_add(busy.max(REACH_BYTES / self.batch_bytes));
            return self.todo.first_within(0..u64::MAX).filter(|steps| steps.start <= reach);
        }
        let home = |window: usize| {
            let in_turn = all.iter().cycle().skip(window % all.len());
            in_turn.map(|one| one.id).find(|&id| awake.iter().any(|one| one.id == id))
        };
        let current = self.window_of(head);
        let helps = self.waited.1 > self.pace(replica).decoding.max(LEAST_HELP_DELAY);
        let near = current..self.windows.len().min(current + all.len() + 1);
        near.filter(|&window| home(window) == Some(replica) || (helps && window == current))
            .find_map(|window| {
                let end = self.windows.get(window + 1).copied().unwrap_or(u64::MAX);
                self.todo.first_within(self.windows[window]..end)
            })
    }

    /// Asks the quickest other replica for the steps of an overdue span.
    fn cover(&mut self, head: u64, all: &[Candidate]) {
        let holders: Vec<_> = self.holders(head).collect();
        let Some(latest) = holders.iter().max_by_key(|span| span.heard) else { return };
        if holders.iter().any(|span| span.blocked || span.failed_at.is_some()) {
            return;
        }
        let is_other = |one: &Candidate| holders.iter().all(|span| span.replica != one.id);
        let others = self.awake(&all.iter().copied().filter(is_other).collect::<Vec<_>>());
        let usual = |pace: Pace| pace.wait.unwrap_or(ASSUMED_WAIT) + pace.decoding;
        let Some((wait, replica)) =
            others.iter().map(|one| (usual(self.pace(one.id)), one.id)).min_by_key(|o| o.0)
        else {
            return;
        };
        // If two are late, it is more likely the sample than the replicas.
        let patience =
            (2 * wait).max(LEAST_PATIENCE) * 4_u32.pow((holders.len() as u32 - 1).min(8));
        if self.planned - latest.heard > patience {
            let span = self.start(replica, latest.left.clone(), latest.part);
            span.covers = true;
        }
    }

    fn start(&mut self, replica: ReplicaId, steps: Missing, part: bool) -> &mut Span {
        steps.ranges().for_each(|range| _ = self.todo.remove_all(range));
        let window =
            steps.first().filter(|_| !self.windows.is_empty()).map(|step| self.window_of(step));
        let opens_window =
            window.is_some_and(|window| self.opened.insert(replica, window) != Some(window));
        self.started += 1;
        let (id, now) = (SpanId(self.started), self.planned);
        self.actions.push(Action::Start { span: id, replica, steps: steps.clone(), part });
        self.spans.entry(id).or_insert(Span {
            replica,
            left: steps,
            part,
            covers: false,
            open: false,
            opens_window,
            started: now,
            heard: now,
            brought: 0,
            blocked: false,
            was_blocked: false,
            failed_at: None,
        })
    }
}

#[cfg(test)]
mod tests;
