//! Passes against made-up replicas, a millisecond at a time.

use std::collections::BTreeSet;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::{plan::SPAN_BYTES, *};

const FROZEN: u64 = u64::MAX;

#[derive(Default)]
struct World {
    /// The milliseconds that a step takes each replica, or `None` while it is down.
    costs: Vec<Option<u64>>,
    /// At which millisecond a replica's cost becomes which.
    changes: Vec<(u64, usize, Option<u64>)>,
    windows: Vec<u64>,
    /// The milliseconds that a replica needs for a window that is new to it.
    decoding: u64,
    /// How far beyond the first missing step there is room.
    room: u64,
    /// Set if other jobs read the same batches: the steps of the epoch before this pass.
    shared: Option<u64>,
    /// The replica that has brought each step of the epoch.
    bringers: BTreeMap<u64, usize>,
}

#[derive(Default)]
struct Replica {
    /// It takes turns at these.
    calls: Vec<(SpanId, Missing)>,
    spent: u64,
    decoded: BTreeSet<usize>,
}

impl World {
    fn of(costs: &[u64]) -> Self {
        Self { costs: costs.iter().copied().map(Some).collect(), room: 1000, ..Self::default() }
    }

    /// Returns the milliseconds that a pass took, and how many windows were decoded.
    fn run(&mut self, steps: u64) -> (u64, usize) {
        let (start, mut seen) = (Instant::now(), BTreeSet::new());
        let mut spread = Spread::new(Missing::all(steps), true, Paces::new(), start);
        spread.windows = self.windows.clone();
        (spread.shared, spread.steps_behind) = (self.shared.is_some(), self.shared.unwrap_or(0));
        let mut replicas: Vec<_> = self.costs.iter().map(|_| Replica::default()).collect();
        for tick in 0..60_000 {
            let now = start + Duration::from_millis(tick);
            for &(_, which, cost) in self.changes.iter().filter(|change| change.0 == tick) {
                self.costs[which] = cost;
                replicas[which]
                    .calls
                    .extract_if(.., |_| cost.is_none())
                    .for_each(|(id, _)| spread.ended(id, now));
            }
            let up = self.costs.iter().zip(0..).filter(|(cost, _)| cost.is_some());
            let candidates: Vec<_> =
                up.map(|(_, id)| Candidate { id: ReplicaId(id), workers: 1 }).collect();
            for action in spread.plan(&candidates, now) {
                match action {
                    Action::Start { span, replica, steps, .. } => {
                        replicas[replica.0 as usize].calls.push((span, steps))
                    }
                    Action::Cancel(span) => {
                        replicas.iter_mut().for_each(|r| r.calls.retain(|call| call.0 != span))
                    }
                }
            }
            for (index, (replica, cost)) in replicas.iter_mut().zip(&self.costs).enumerate() {
                if let Some(step) = self.work(replica, cost.unwrap_or(FROZEN), &mut spread, now) {
                    assert!(seen.insert(step), "step {step} was news twice");
                    self.bringers.insert(spread.steps_behind + step, index);
                }
            }
            if spread.head().is_none() {
                assert!(seen.into_iter().eq(0..steps));
                return (tick, replicas.iter().map(|replica| replica.decoded.len()).sum());
            }
        }
        panic!("the pass has not ended");
    }

    fn work(
        &self,
        replica: &mut Replica,
        cost: u64,
        spread: &mut Spread,
        now: Instant,
    ) -> Option<u64> {
        let limit = spread.head()? + self.room;
        for (id, steps) in &replica.calls {
            let blocked = steps.first()? > limit;
            if spread.spans.get(id).is_some_and(|span| span.blocked != blocked) {
                spread.set_blocked(*id, blocked, now);
            }
        }
        let turn = replica.calls.iter().position(|(_, steps)| steps.first() <= Some(limit))?;
        let step = replica.calls[turn].1.first()?;
        let is_new = !replica.decoded.contains(&spread.window_of(step));
        replica.spent += 1;
        if replica.spent < cost.saturating_add(if is_new { self.decoding } else { 0 }) {
            return None;
        }
        replica.spent = 0;
        replica.decoded.insert(spread.window_of(step));
        let (id, mut steps) = replica.calls.remove(turn);
        steps.remove(step);
        let news = spread.arrived(id, step, 5 * SPAN_BYTES / self.room.max(1), now);
        if steps.is_empty() {
            spread.ended(id, now)
        } else {
            replica.calls.push((id, steps))
        }
        news.then_some(step)
    }
}

#[test]
fn each_replica_gives_as_much_as_its_pace_allows() {
    assert!(World::of(&[10; 4]).run(1000).0 < 2550);
    assert!(World::of(&[5, 10, 10]).run(1000).0 < 2600);
}

#[test]
fn a_slow_frozen_or_dead_replica_costs_little_even_with_little_room() {
    for cost in [Some(100), Some(FROZEN), None] {
        let mut world = World { changes: vec![(300, 1, cost)], room: 30, ..World::of(&[10; 3]) };
        let (time, _) = world.run(2000);
        assert!(time < 11_000, "{time} ms with {cost:?}");
    }
}

#[test]
fn a_replica_that_joins_a_lone_one_is_used() {
    let changes = vec![(0, 1, None), (1000, 1, Some(10))];
    assert!(World { changes, ..World::of(&[10; 2]) }.run(1000).0 < 5600);
}

#[test]
fn a_window_is_decoded_only_at_its_home_unless_making_batches_costs_more() {
    let windows: Vec<_> = (0..12).map(|window| window * 50).collect();
    let world =
        |cost| World { windows: windows.clone(), decoding: 400, room: 60, ..World::of(&[cost; 3]) };
    assert_eq!(world(1).run(600).1, 12);
    let (time, alone) = (world(100).run(600).0, 600 * 100);
    assert!(time < alone / 2, "{time} ms");
}

#[test]
fn jobs_that_share_ask_the_same_replica_whatever_their_pace_and_start() {
    let mut one = World { shared: Some(0), ..World::of(&[10, 10, 10]) };
    let mut other = World { shared: Some(101), ..World::of(&[12, 9, 10]) };
    assert!(one.run(900).0 < 3100);
    other.run(799);
    assert_eq!(one.bringers.split_off(&101), other.bringers);

    let changes = vec![(300, 1, Some(FROZEN))];
    let (time, _) = World { changes, shared: Some(0), room: 30, ..World::of(&[10; 3]) }.run(2000);
    assert!(time < 11_500, "{time} ms");
}

/// The milliseconds until step 0 is asked of a second replica. Its own call stays silent, while its
/// replica brings other steps at this cost, and the second replica brings one every 2 ms.
fn time_to_cover(shared: bool, cost: u64) -> u64 {
    let start = Instant::now();
    let candidates = [0, 1].map(|id| Candidate { id: ReplicaId(id), workers: 1 });
    let mut spread = Spread::new(Missing::all(10_000), true, Paces::new(), start);
    (spread.shared, spread.batch_bytes) = (shared, 1);
    let is_covered = |tick: &u64| {
        let now = start + Duration::from_millis(*tick);
        for (candidate, cost) in candidates.iter().zip([cost, 2]) {
            let calls = spread.spans.iter().filter(|(_, span)| span.replica == candidate.id);
            let call = calls.map(|(&id, span)| (id, span.left.clone())).nth(1);
            if let Some((id, steps)) = call.filter(|_| tick.is_multiple_of(cost)) {
                spread.arrived(id, steps.first().unwrap(), 1, now);
                if steps.count() == 1 {
                    spread.ended(id, now);
                }
            }
        }
        spread.plan(&candidates, now);
        spread.spans.values().any(|span| span.covers)
    };
    (0..10_000).find(is_covered).expect("it is covered in the end")
}

#[test]
fn jobs_that_share_wait_longer_only_for_a_replica_that_keeps_up() {
    assert!(time_to_cover(false, 2) < 100);
    assert!((800..900).contains(&time_to_cover(true, 2)));
    assert!(time_to_cover(true, FROZEN) < 100);
    assert!(time_to_cover(true, 20) < 200);
}

#[test]
fn a_trainer_that_pauses_holds_the_pass_up_and_is_not_counted_as_waiting() {
    let start = Instant::now();
    let at = |millis| start + Duration::from_millis(millis);
    let candidates = [0, 1].map(|id| Candidate { id: ReplicaId(id), workers: 2 });
    let mut spread = Spread::new(Missing::all(100), true, Paces::new(), start);
    spread.windows = vec![0, 50];
    let Action::Start { span, .. } = spread.plan(&candidates, start)[0] else { panic!() };
    spread.arrived(span, 0, 1, start);
    spread.starving = false;
    spread.plan(&candidates, at(10));
    assert!(!spread.held_up);

    spread.set_blocked(span, true, at(10));
    spread.plan(&candidates, at(20));
    assert!(spread.held_up);

    spread.set_blocked(span, false, at(5000));
    spread.starving = true;
    spread.plan(&candidates, at(5020));
    assert_eq!((spread.held_up, spread.waited.1), (false, Duration::ZERO));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), max_shrink_iters: 10, ..Default::default() })]
    #[test]
    fn every_step_comes_once_while_one_replica_lasts(
        changes in vec((0..600u64, 0..3usize, prop_oneof![Just(None), Just(Some(FROZEN)), (1..40u64).prop_map(Some)]), 0..12),
        window in prop_oneof![Just(0), 1..40u64],
        room in 0..50u64,
        shared in proptest::option::of(0..9u64),
    ) {
        let windows = (0..150).filter(|step| window > 0 && step % window == 0).collect();
        World { changes, windows, room, shared, decoding: window, ..World::of(&[3, 1, 9, 5]) }.run(150);
    }
}
