//! Workers switch between epochs. Where that is costly it is rare, and time is still shared fairly.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use shardfeed_server::scheduler::{SHARD_TIME, WorkerId};

use crate::{
    scenario::{BOUNDLESS, ENDLESS, Fate, Job},
    workers::Worker,
    world::{MICROSECOND, MILLISECOND, SECOND, World},
};

/// For so many times the cost of a switch, a worker does not leave a trainer that waits for it.
const TENURE: u32 = 16;
/// And for so many, an idle one may be kept from a trainer in another epoch.
const REST: u32 = 4;

#[derive(Default)]
pub struct Switches {
    count: u32,
    /// When each pool last began one.
    latest: BTreeMap<usize, Duration>,
    /// The pools whose cost the scheduler has been told.
    pub reported: BTreeSet<usize>,
}

impl World {
    /// It is idle, and has no reason to stay in its epoch.
    pub fn is_free(&self, worker: &Worker) -> bool {
        let rest = REST * self.scenario.pools[worker.pool].switch_time;
        let last_switch = self.switches.latest.get(&worker.pool).copied().unwrap_or_default();
        let has_rested = self.time >= worker.offered.max(last_switch) + rest;
        worker.work.is_none() && has_rested && !self.is_in_tenure(worker)
    }

    fn is_in_tenure(&self, worker: &Worker) -> bool {
        let tenure = TENURE * self.scenario.pools[worker.pool].switch_time;
        let is_costly = tenure > SHARD_TIME && self.switches.reported.contains(&worker.pool);
        is_costly && worker.epoch.is_some_and(|(_, since)| self.time < since + tenure)
    }

    /// Brings a worker to a job's epoch, and returns the time that this takes.
    pub fn switch(&mut self, id: WorkerId, job: usize) -> Duration {
        let worker = self.workers.get(&id).expect("a shard for a dead worker");
        let (old, new) = (worker.epoch.map(|(epoch, _)| epoch), self.scenario.jobs[job].spec.epoch);
        if old == Some(new) {
            return Duration::ZERO;
        }
        // A trainer that has had to wait for memory takes any worker.
        if self.is_in_tenure(worker) && self.scenario.budget == BOUNDLESS {
            for (index, other) in self.scenario.jobs.iter().enumerate() {
                let is_left = other.pool == worker.pool && Some(other.spec.epoch) == old;
                assert!(!(is_left && self.waits_for_a_worker(index)), "{id:?} leaves too soon");
            }
        }
        let time = self.scenario.pools[worker.pool].switch_time;
        self.switches.latest.insert(worker.pool, self.time);
        self.workers.entry(id).and_modify(|worker| worker.epoch = Some((new, self.time)));
        self.switches.count += 1;
        time
    }

    /// Of all the time that the workers have had.
    fn share_of_switches(&self) -> f64 {
        let pool = self.scenario.pools[0];
        (self.switches.count * pool.switch_time).div_duration_f64(self.time * pool.workers as u32)
    }
}

const COST: Duration = Duration::from_millis(50);

fn reader(epoch: u64) -> Job {
    let mut job = Job::steady(ENDLESS, 10 * MILLISECOND, 1000);
    job.spec.epoch = epoch;
    job
}

fn zipped() -> [Job; 2] {
    [Job { partner: Some(1), ..reader(0) }, Job { partner: Some(0), ..reader(1) }]
}

fn world(budget: u64, workers: usize, switch_time: Duration, jobs: impl Into<Vec<Job>>) -> World {
    let mut world = World::calm(budget, &[workers], jobs);
    world.scenario.pools[0].switch_time = switch_time;
    world
}

#[test]
fn switches_take_little_time_and_each_stream_gets_its_part() {
    let epochs: [&[u64]; 4] = [&[0, 1], &[0, 1, 2], &[0, 0, 0, 1], &[0, 0, 1, 1, 2]];
    for workers in [1, 2, 3, 8] {
        for epochs in epochs {
            let jobs: Vec<_> = epochs.iter().copied().map(reader).collect();
            let mut world = world(BOUNDLESS, workers, COST / 10, jobs);
            world.run_until(20 * SECOND / workers as u32);
            let (case, share) = ((workers, epochs), world.share_of_switches());
            assert!(share < 1.0 / 16.0, "{case:?}: switches take {share}");
            for job in 0..epochs.len() {
                let part = world.served(job) / (20.0 / epochs.len() as f64);
                assert!((0.85..1.1).contains(&part), "{case:?}: {job} gets {part} of its part");
            }
        }
    }
}

#[test]
fn workers_that_divide_evenly_between_epochs_stay_in_them() {
    for workers in [2, 4, 16] {
        let late = Job { arrival: SECOND, outliers: 10, ..reader(1) };
        let mut world = world(BOUNDLESS, workers, COST / 5, [reader(0), late]);
        world.run_until(3 * SECOND);
        assert_eq!(world.switches.count as usize, workers + workers / 2);
    }
}

#[test]
fn a_new_reader_waits_for_one_tenure_at_most_however_many_ranks_there_are() {
    let mut jobs = vec![reader(0); 32];
    jobs.push(Job { arrival: 2 * COST, ..reader(1) });
    let mut world = world(BOUNDLESS, 1, COST, jobs);
    world.run_until((TENURE + 2) * COST);
    assert!(world.deliveries[32].count() > 0);
}

#[test]
fn a_trainer_that_zips_two_loaders_loses_little_time() {
    // With the small buffer, a stream can make only 0.2 s of batches ahead.
    for (workers, budget, least) in [
        (1, BOUNDLESS, 0.9),
        (1, 40_000, 0.75),
        (2, 8000, 0.95),
        (3, BOUNDLESS, 0.9),
        (4, 20_000, 0.9),
    ] {
        let mut world = world(budget, workers, COST, zipped());
        world.run_until(60 * SECOND / workers as u32);
        let useful = (world.served(0) + world.served(1)) / 60.0;
        assert!(useful > least, "{workers} workers and {budget} bytes: {useful}");
    }
}

#[test]
fn workers_do_not_swing_between_two_zipped_loaders() {
    let mut world = world(100_000, 4, 10 * COST, zipped());
    world.run_until(30 * SECOND);
    assert_eq!(world.switches.count, 4 + 2);
}

#[test]
fn slow_trainers_are_served_a_part_of_their_share_at_a_time() {
    let slow = |epoch| Job { step_time: 100 * MILLISECOND, ..reader(epoch) };
    let mut world = world(800_000, 1, COST, [slow(0), slow(1)]);
    world.run_until(200 * SECOND);
    // Each takes 2,000 batches, and is served at least 200 at a time once its share is full.
    assert!(world.switches.count <= 40, "{}", world.switches.count);
    assert!(world.deliveries.iter().all(|delivery| delivery.count() > 1970));
}

#[test]
fn ranks_that_share_an_epoch_switch_each_worker_once() {
    let rank = |epoch, arrival| Job { arrival, fate: Some((100, Fate::Vanishes)), ..reader(epoch) };
    let epoch = |epoch| vec![rank(epoch, epoch as u32 * 3 * SECOND); 8];
    let mut world = world(BOUNDLESS, 4, 10 * COST, [epoch(0), epoch(1), epoch(2)].concat());
    world.run();
    assert_eq!(world.switches.count, 3 * 4);
    assert!(world.time < 8 * SECOND, "workers wait for their tenure: {:?}", world.time);
}

#[test]
fn a_paused_trainer_gives_up_all_its_workers_at_once() {
    let paused = Job { fate: Some((1, Fate::PausesForGood)), ..reader(0) };
    let jobs = [paused, Job { arrival: 2 * SECOND, ..reader(1) }];
    let mut world = world(100_000, 8, COST, jobs);
    world.run_until(2 * SECOND + COST);
    assert_eq!(world.switches.count, 2 * 8);
}

#[test]
fn cheap_switches_change_nothing() {
    let cheap = 100 * MICROSECOND;
    let mut busy = world(BOUNDLESS, 1, cheap, [reader(0), reader(1)]);
    busy.run_until(SECOND);
    let longest = busy.shards.chunk_by(|a, b| a.stream == b.stream).map(<[_]>::len).max();
    assert!(longest <= Some(2), "the streams do not take turns: {longest:?}");

    let stalled = |epoch| Job { fate: Some((1, Fate::PausesForGood)), ..reader(epoch) };
    let mut idle = world(BOUNDLESS, 1, cheap, [stalled(0), stalled(1)]);
    idle.run_until(10 * SECOND);
    assert_eq!(idle.memory.held_by(0), 128 * 1000, "it makes more ahead than usual");
}

#[test]
fn a_switch_does_not_make_the_next_shards_smaller() {
    let mut world = world(BOUNDLESS, 1, SECOND, [Job::steady(1000, 100 * MICROSECOND, 100)]);
    world.run();
    assert!(world.shards[1].batches.end > 30, "{:?}", world.shards[1]);
}
