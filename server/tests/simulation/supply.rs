//! Trainers of open-ended streams add the batches that the scheduler has an appetite for.
//!
//! It must ask for enough to keep the workers busy, and not for more than they will soon start.

use shardfeed_server::scheduler::{Extent, StreamId};

use crate::{
    memory::Call,
    scenario::{BOUNDLESS, ENDLESS, Flaw, Job},
    world::{MICROSECOND, MILLISECOND, SECOND, World},
};

/// Four of the largest shards.
const MOST_FOR_EACH_WORKER: u64 = 4 * 1024;

impl World {
    /// Nothing tells it of the end, unless the dataset is shorter than it thinks.
    pub fn has_all_that_it_wants(&self, job: usize) -> bool {
        let wanted = self.scenario.jobs[job].wanted;
        self.scenario.jobs[job].is_open() && self.deliveries[job].count() == wanted
    }

    pub fn supply(&mut self, job: usize) {
        let id = StreamId(job as u64);
        let (spec, delivery) = (&self.scenario.jobs[job], &self.deliveries[job]);
        let appetite = self.scheduler.appetite(id);
        let is_over = delivery.is_truncated || delivery.has_lost_a_batch();
        if !spec.is_open() || is_over || self.trainers[job].is_suspended {
            assert_eq!(appetite, 0, "trainer {job} is asked for batches that cannot be made");
            if delivery.is_truncated {
                // It may have drawn one before it heard of the end.
                self.scheduler.extend(id, 1, self.now());
                self.act(Call::Other);
            }
            return;
        }
        let most = MOST_FOR_EACH_WORKER * self.scenario.pools[spec.pool].workers as u64;
        let unstarted = delivery.limit - delivery.reached;
        assert!(unstarted + appetite <= most, "trainer {job} is asked for too many");

        let mut count = appetite.min(spec.wanted - delivery.limit);
        if count == 0 {
            return;
        }
        if self.random.percent(self.scenario.whims) {
            count = self.random.scale(count);
        }
        let first = self.scheduler.extend(id, count, self.now());
        assert_eq!(first, self.deliveries[job].limit, "new batches get the wrong numbers");
        self.deliveries[job].limit += count;
        self.act(Call::Other);
    }
}

fn open_ended(mut job: Job) -> Job {
    job.spec.batches = 0;
    job.spec.extent = Extent::Open;
    job
}

#[test]
fn an_open_ended_stream_keeps_its_workers_as_busy_as_a_fixed_one() {
    for batch_time in [200 * MICROSECOND, 20 * MILLISECOND] {
        let job = open_ended(Job::steady(ENDLESS, batch_time, 100));
        let mut world = World::calm(BOUNDLESS, &[4], [job]);
        world.run_until(SECOND);
        assert!(world.served(0) > 3.8, "{} of 4 s", world.served(0));
    }
}

#[test]
fn a_waiting_trainer_is_woken_to_supply_the_workers_behind_a_slow_batch() {
    let mut job = open_ended(Job::steady(ENDLESS, 10 * MILLISECOND, 100));
    job.bad_samples.insert(0, Flaw::Hangs);
    let mut world = World::calm(BOUNDLESS, &[2], [job]);
    world.run_until(SECOND);
    assert_eq!(world.deliveries[0].count(), 0);
    assert!(world.deliveries[0].reached > 90, "{}", world.deliveries[0].reached);
}
