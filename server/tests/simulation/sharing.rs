//! Equal batches are made once, and no trainer is the slower for another that stalls or comes late.

use std::time::Duration;

use shardfeed_server::scheduler::{ReaderId, Sharing, Stretch, TrackId};

use crate::{
    scenario::{BOUNDLESS, ENDLESS, Fate, Flaw, Job},
    world::{MICROSECOND, MILLISECOND, SECOND, World},
};

impl World {
    pub fn shares(&self) -> bool {
        self.scenario.jobs.iter().any(|job| job.track.is_some())
    }

    /// In two stretches, as a request with two runs has it.
    pub fn sharing(&self, job: usize) -> Sharing {
        let Job { track: Some(track), first, length, .. } = self.scenario.jobs[job] else {
            return Sharing::default();
        };
        let halves = [0..length / 2, length / 2..length].into_iter().filter(|it| !it.is_empty());
        let stretches = halves.map(|batches| Stretch {
            first: first + batches.start,
            batches,
            track: TrackId([track; 32]),
        });
        Sharing { reader: ReaderId(job as u64), is_part: false, stretches: stretches.collect() }
    }

    /// The job itself, and those that may share batches with it.
    pub fn on_track_of(&self, job: usize) -> impl Iterator<Item = usize> {
        let jobs = &self.scenario.jobs;
        let is_twin =
            move |other: usize| jobs[job].track.is_some() && jobs[other].track == jobs[job].track;
        (0..jobs.len()).filter(move |&other| other == job || is_twin(other))
    }

    /// It may have lost a batch for pausing within it, and so be given longer for the next.
    pub fn has_slow_link(&self, job: usize) -> bool {
        let Job { chunks, chunk_time, pauses, .. } = self.scenario.jobs[job];
        let may_pause = pauses > 0 || chunks > 1 && chunk_time >= SECOND;
        self.shares() && may_pause
    }

    fn batches_made(&self) -> u64 {
        self.shards.iter().map(|shard| shard.batches.end - shard.batches.start).sum()
    }
}

fn twin(batches: u64, batch_time: Duration) -> Job {
    Job { track: Some(0), ..Job::steady(batches, batch_time, 1000) }
}

#[test]
fn four_jobs_cost_one_preparation_and_take_the_time_of_one() {
    for (workers, batch_time, budget) in [
        (1, 10 * MILLISECOND, BOUNDLESS),
        (8, 10 * MILLISECOND, BOUNDLESS),
        (4, 100 * MICROSECOND, BOUNDLESS),
        (2, 10 * MILLISECOND, 20_000),
    ] {
        let mut alone = World::calm(budget, &[workers], [twin(2000, batch_time)]);
        let mut four = World::calm(budget, &[workers], vec![twin(2000, batch_time); 4]);
        alone.run();
        four.run();
        assert_eq!(four.batches_made(), 2000, "{workers} workers, {budget} bytes");
        assert!(four.time < alone.time * 21 / 20, "{:?} against {:?}", four.time, alone.time);
    }
}

#[test]
fn a_slower_trainer_takes_what_was_kept_for_it_and_holds_nobody_up() {
    let slow = Job { step_time: 20 * MILLISECOND, ..twin(2000, 10 * MILLISECOND) };
    let mut world = World::calm(BOUNDLESS, &[2], [twin(2000, 10 * MILLISECOND), slow]);
    world.run_until(11 * SECOND);
    assert_eq!(world.deliveries[0].count(), 2000);
    world.run();
    assert_eq!(world.batches_made(), 2000);
}

#[test]
fn a_stalled_trainer_slows_nobody_and_is_forgotten() {
    for budget in [10_000, BOUNDLESS] {
        let job = twin(ENDLESS, 10 * MILLISECOND);
        let stalled = Job { fate: Some((3, Fate::PausesForGood)), ..job.clone() };
        let mut world = World::calm(budget, &[2], [job, stalled]);
        world.run_until(70 * SECOND);
        assert!(world.served(0) > 138.0, "{} of 140 s", world.served(0));
        assert!(world.memory.live() <= budget.min(200_000), "{} bytes", world.memory.live());
    }
}

#[test]
fn a_late_trainer_makes_only_what_it_has_missed() {
    let job = twin(2000, 10 * MILLISECOND);
    let mut world = World::calm(BOUNDLESS, &[2], [job.clone(), Job { arrival: SECOND, ..job }]);
    world.run();
    assert!((2000..=2205).contains(&world.batches_made()), "{}", world.batches_made());
}

#[test]
fn each_trainer_keeps_its_own_limit_on_skips() {
    let mut strict = twin(50, MILLISECOND);
    strict.bad_samples.insert(20, Flaw::Raises);
    let mut lenient = strict.clone();
    lenient.spec.max_skipped = 1;
    let mut world = World::calm(BOUNDLESS, &[2], [lenient, strict]);
    world.run();
    assert_eq!((world.deliveries[0].count(), world.deliveries[1].count()), (50, 20));
}
