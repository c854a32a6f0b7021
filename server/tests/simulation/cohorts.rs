//! The members of a cohort stay close, yet none waits for one that has stalled.

use shardfeed_server::scheduler::{Cohort, Coupling, Shard};

use crate::{
    scenario::{BOUNDLESS, ENDLESS, Fate, Job},
    world::{MILLISECOND, SECOND, World},
};

/// A member that is this many times the slack behind is not waited for.
const REACH: u64 = 16;
const SLACK: u64 = 20;

impl World {
    /// No shard goes to a leader while a member behind it waits for a worker. Only a leader that
    /// has had to wait for memory may go first.
    pub fn audit_cohort(&self, shard: &Shard) {
        let job = shard.stream.0 as usize;
        let Coupling::Cohort(cohort) = self.scenario.jobs[job].spec.coupling else { return };
        if self.trainers[job].was_told_to_wait && self.scenario.budget < BOUNDLESS {
            return;
        }
        let position = cohort.origin + shard.batches.start * cohort.stride;
        for (index, other) in self.scenario.jobs.iter().enumerate() {
            if let Coupling::Cohort(Cohort { id, origin, stride, .. }) = other.spec.coupling
                && (other.pool, id) == (self.scenario.jobs[job].pool, cohort.id)
                && self.waits_for_a_worker(index)
            {
                let behind = origin + self.deliveries[index].first_missing() * stride;
                let lead = position.saturating_sub(behind);
                let leads = (cohort.slack..REACH * cohort.slack).contains(&lead);
                assert!(!leads, "{shard:?} is {lead} ahead of trainer {index}, which waits");
            }
        }
    }
}

fn member(origin: u64, milliseconds: u32) -> Job {
    let mut job = Job::steady(ENDLESS, milliseconds * MILLISECOND, 100);
    job.spec.coupling = Coupling::Cohort(Cohort { id: 0, origin, stride: 1, slack: SLACK });
    job
}

fn stranger() -> Job {
    Job::steady(ENDLESS, 10 * MILLISECOND, 100)
}

#[test]
fn a_cheap_member_stays_close_to_a_costly_one() {
    let stragglers = [vec![], vec![member(0, 10)]];
    for (workers, mut jobs) in [1, 4].into_iter().zip(stragglers) {
        // The third, where there is one, is too far behind to be waited for.
        jobs.splice(0..0, [member(100_000, 5), member(100_000, 20)]);
        let mut world = World::calm(BOUNDLESS, &[workers], jobs);
        for second in 1..=5 {
            world.run_until(second * SECOND);
            let (cheap, costly) = (world.deliveries[0].count(), world.deliveries[1].count());
            assert!(cheap.abs_diff(costly) <= SLACK + 8, "{cheap} and {costly}");
        }
        assert!(world.deliveries[1].count() > 100);
    }
}

#[test]
fn a_stalled_member_is_not_waited_for() {
    let stalled = Job { fate: Some((1, Fate::PausesForGood)), ..member(0, 5) };
    let mut world = World::calm(3000, &[2], [member(0, 10), stalled, stranger()]);
    world.run_until(2 * SECOND);
    assert!(world.served(0) > 1.8, "{} of 4 s", world.served(0));
}

#[test]
fn a_leader_goes_on_as_soon_as_the_others_have_caught_up() {
    let jobs = [member(0, 5), member(0, 20), stranger()];
    let mut world = World::calm(BOUNDLESS, &[2], jobs);
    world.run_until(SECOND + SECOND / 5);
    let (cheap, costly) = (world.deliveries[0].count(), world.deliveries[1].count());
    assert!(cheap >= costly + SLACK - 3, "{cheap} and {costly}");
}
