//! A suspended stream holds no batches, unless it is sequential, and gets no shard and no share.
//! When it is read again, it goes on as if nothing had happened.

use std::time::Duration;

use shardfeed_server::scheduler::StreamId;

use crate::{
    memory::Call,
    scenario::{ENDLESS, Fate, Job},
    trainers::State,
    world::{Event, MILLISECOND, SECOND, World},
};

/// Or a trainer might lose every batch before it has the whole of it.
const MOST_SUSPENSIONS: u64 = 8;

impl World {
    pub fn plan_suspension(&mut self, job: usize) {
        if self.trainers[job].suspensions < MOST_SUSPENSIONS
            && self.random.percent(self.scenario.jobs[job].suspensions)
        {
            self.trainers[job].suspensions += 1;
            let delay = self.random.time(2 * SECOND);
            self.after(delay, Event::Suspend(job));
        }
    }

    pub fn suspend(&mut self, job: usize) {
        if self.trainers[job].state == State::Gone {
            return;
        }
        self.trainers[job].is_suspended = true;
        self.scheduler.suspend(StreamId(job as u64), self.now());
        self.act(Call::Other);
        assert_ne!(self.trainers[job].state, State::Waiting, "trainer {job} would wait for ever");
    }

    pub fn audit_suspended(&self) {
        // What it has made may be another's too.
        if self.shares() {
            return;
        }
        for (job, trainer) in self.trainers.iter().enumerate() {
            if trainer.is_suspended && !self.scenario.jobs[job].is_sequential() {
                assert_eq!(self.memory.held_by(job), 0, "suspended trainer {job} holds batches");
            }
        }
    }
}

#[test]
fn the_share_of_a_suspended_stream_goes_to_the_others_until_it_is_read_again() {
    let job = Job::steady(ENDLESS, 10 * MILLISECOND, 1000);
    let stalled = Job { fate: Some((1, Fate::PausesForGood)), ..job.clone() };
    let seldom = Job { step_time: 10 * SECOND, ..job };
    let mut world = World::calm(20_000, &[1], [stalled, seldom]);
    let held = |world: &World| [0, 1].map(|job| world.memory.held_by(job));
    world.run_until(2 * SECOND);
    assert_eq!(held(&world), [10_000, 10_000]);

    world.after(Duration::ZERO, Event::Suspend(1));
    world.run_until(4 * SECOND);
    assert_eq!(held(&world), [20_000, 0]);

    world.run_until(12 * SECOND);
    assert_eq!(held(&world), [10_000, 10_000]);
    assert_eq!(world.deliveries[1].count(), 2);
}
