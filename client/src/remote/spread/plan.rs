//! Starts spans: each replica's share, and second calls for what is overdue.

use std::time::{Duration, Instant};

use shardfeed_proto::MAX_RUNS;

use super::{Action, Candidate, Pace, ReplicaId, Span, SpanId, Spread, homes::home};
use crate::missing::Missing;

/// With two, a replica's spans tend to end together, and its workers then wait for a round trip.
const IN_FLIGHT: usize = 3;
pub(super) const SPAN_BYTES: u64 = 16 << 20;
/// No span starts further ahead than this, unless it takes more to keep every worker busy.
const REACH_BYTES: u64 = 256 << 20;
/// A step is overdue after twice another replica's usual wait, and no sooner than this.
const LEAST_PATIENCE: Duration = Duration::from_millis(50);
/// A shared step is waited for so many times as long, while its replica keeps up.
const SHARED_PATIENCE: u32 = 16;
/// A replica keeps up unless its steps take more than so many times as long as another's.
const MUCH_SLOWER: u32 = 3;
/// For a replica that has not sent anything yet.
const ASSUMED_WAIT: Duration = Duration::from_millis(500);
/// How long a window's home may keep the trainer waiting before others help, if decoding is quicker.
const LEAST_HELP_DELAY: Duration = Duration::from_millis(200);

impl Spread {
    /// Call when a span has ended or the candidates have changed, and every few milliseconds unless
    /// it is `held_up`.
    pub fn plan(&mut self, candidates: &[Candidate], now: Instant) -> Vec<Action> {
        let elapsed = now - std::mem::replace(&mut self.planned, now);
        if let (Some(head), [first, others @ ..]) = (self.head(), candidates) {
            // Another replica can do better than one that is no longer a candidate.
            self.cancel_all(|span| candidates.iter().all(|one| one.id != span.replica));
            if self.divisible && !others.is_empty() {
                self.cancel_all(|span| !span.part);
                self.note_wait(head, if self.held_up { Duration::ZERO } else { elapsed });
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
        let blocked = self.head().is_some_and(|head| self.holders(head).any(|span| span.blocked));
        self.held_up = blocked && !self.starving;
        std::mem::take(&mut self.actions)
    }

    pub(super) fn share_of(&self, workers: u64) -> u64 {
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

    pub(super) fn window_of(&self, step: u64) -> usize {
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
            span.replica == to.id && span.left.first().is_some_and(|s| Some(s) < free.first())
        };
        let on_trial = !pace.rest.is_zero();
        if self.spans.values().filter(before).count() >= if on_trial { 1 } else { IN_FLIGHT } {
            return false;
        }
        // Enough for all its workers; and towards the end, no more than leaves the others their share.
        let even = self.todo.count().div_ceil(awake.len() as u64);
        let size = pace.steps.min(SPAN_BYTES / self.batch_bytes).min(even / IN_FLIGHT as u64);
        let size = size.max(self.share_of(to.workers).min(even)).max(1);
        let end = free.nth(size).unwrap_or(u64::MAX);
        self.start(
            to.id,
            free.ranges().map(|steps| steps.start..steps.end.min(end)).collect(),
            true,
        );
        true
    }

    /// The first steps that a replica may take: of files, those of the windows whose home it is.
    fn open_to(
        &self,
        head: u64,
        replica: ReplicaId,
        awake: &[Candidate],
        all: &[Candidate],
    ) -> Option<Missing> {
        let any =
            |bounds| Some(self.todo.first_within(bounds)?).map(|it| [it].into_iter().collect());
        let homed =
            |bounds| Some(self.homed(replica, bounds, (awake, all))).filter(|it| !it.is_empty());
        if self.windows.is_empty() {
            let busy = IN_FLIGHT as u64 * self.share_of(all.iter().map(|one| one.workers).sum());
            let reach = head.saturating_add(busy.max(REACH_BYTES / self.batch_bytes));
            return match self.shared {
                true => homed(0..reach.saturating_add(busy)),
                false => any(0..u64::MAX).filter(|steps: &Missing| steps.first() <= Some(reach)),
            };
        }
        let current = self.window_of(head);
        let helps = self.waited.1 > self.pace(replica).decoding.max(LEAST_HELP_DELAY);
        (current..self.windows.len().min(current + all.len() + 1)).find_map(|window| {
            let steps =
                self.windows[window]..self.windows.get(window + 1).copied().unwrap_or(u64::MAX);
            match helps && window == current {
                true if self.shared => homed(steps),
                true => any(steps),
                false => any(steps).filter(|_| home(window as u64, awake, all) == replica),
            }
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
        if self.is_overdue(latest, replica, patience) {
            let span = self.start(replica, latest.left.clone(), latest.part);
            span.covers = true;
        }
    }

    /// A replica takes turns at the calls of all jobs, so one call is often silent for long. Where jobs
    /// share, one that went elsewhere then would have those batches made twice. So it waits longer
    /// while the replica brings other steps, unless that is much slower than the helper.
    fn is_overdue(&self, span: &Span, helper: ReplicaId, patience: Duration) -> bool {
        let pace = self.pace(span.replica);
        let keeps_up = pace.step_time <= MUCH_SLOWER * self.pace(helper).step_time
            && pace.heard.is_some_and(|heard| self.planned - heard <= patience);
        let times = if self.shared && keeps_up { SHARED_PATIENCE } else { 1 };
        self.planned - span.heard > times * patience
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
