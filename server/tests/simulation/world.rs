//! The clock and the events. It drives the scheduler as the engine does.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use shardfeed_server::scheduler::{Action, PoolId, Scheduler, Shard, WorkerId};

use crate::{
    delivery::Delivery,
    memory::{Call, Memory, Payload},
    random::Random,
    scenario::{Job, Pool, Scenario},
    switches::Switches,
    trainers::{State, Trainer},
    workers::Worker,
};

pub const MICROSECOND: Duration = Duration::from_micros(1);
pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);

const TICK: Duration = Duration::from_millis(250);

/// Several times what the hangs, retries and pauses of one batch can add up to.
const STANDSTILL: Duration = Duration::from_secs(3600);

/// Jobs and pools go by their place in the scenario.
#[derive(Debug)]
pub enum Event {
    Tick,
    Arrive(usize),
    Ask(usize),
    Spawn(usize),
    /// The worker is through with its shard, one way or another.
    Report(WorkerId),
    Kill(WorkerId),
    RemoveLane(usize),
    Suspend(usize),
}

pub struct World {
    pub scenario: Scenario,
    pub random: Random,
    pub scheduler: Scheduler<Payload>,
    /// The pools that exist now.
    pub pools: BTreeMap<usize, PoolId>,
    pub workers: BTreeMap<WorkerId, Worker>,
    pub trainers: Vec<Trainer>,
    pub deliveries: Vec<Delivery>,
    pub memory: Memory,
    pub switches: Switches,
    /// Every shard so far.
    pub shards: Vec<Shard>,
    pub time: Duration,
    pub last_progress: Duration,
    pub verbose: bool,
    origin: Instant,
    events: BTreeMap<(Duration, u64), Event>,
    serials: u64,
}

impl World {
    pub fn new(scenario: Scenario) -> Self {
        let delivery = |job: &Job| Delivery::new(job.clone(), scenario.pools[job.pool].retries);
        let mut world = Self {
            random: Random::new(scenario.seed),
            scheduler: Scheduler::new(scenario.budget),
            pools: BTreeMap::new(),
            workers: BTreeMap::new(),
            trainers: scenario.jobs.iter().map(|_| Trainer::default()).collect(),
            deliveries: scenario.jobs.iter().map(delivery).collect(),
            memory: Memory::new(scenario.jobs.len()),
            switches: Switches::default(),
            shards: Vec::new(),
            time: Duration::ZERO,
            last_progress: Duration::ZERO,
            verbose: false,
            origin: Instant::now(),
            events: BTreeMap::new(),
            serials: 0,
            scenario,
        };
        for pool in 0..world.scenario.pools.len() {
            if !world.scenario.pools[pool].is_lane {
                world.add_pool(pool);
            }
        }
        for job in 0..world.trainers.len() {
            world.after(world.scenario.jobs[job].arrival, Event::Arrive(job));
        }
        world.after(TICK, Event::Tick);
        world
    }

    /// With these numbers of workers in its pools, and no faults but those of the jobs.
    pub fn calm(budget: u64, workers: &[usize], jobs: impl Into<Vec<Job>>) -> Self {
        let pool = |&workers| Pool { workers, retries: 2, ..Pool::default() };
        let pools = workers.iter().map(pool).collect();
        Self::new(Scenario { budget, pools, jobs: jobs.into(), ..Scenario::default() })
    }

    /// The worker time that has gone into a job's delivered batches, in seconds.
    pub fn served(&self, job: usize) -> f64 {
        self.scenario.jobs[job].batch_time.as_secs_f64() * self.deliveries[job].count() as f64
    }

    pub fn now(&self) -> Instant {
        self.origin + self.time
    }

    pub fn serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        let key = (self.time + delay, self.serial());
        self.events.insert(key, event);
    }

    /// Until each trainer has had its end or its failure, has vanished, or has paused for good.
    pub fn run(&mut self) {
        while !self.trainers.iter().all(|t| matches!(t.state, State::Gone | State::Paused)) {
            self.step();
        }
        for job in 0..self.trainers.len() {
            self.leave(job);
        }
        assert_eq!(self.memory.live(), 0, "batches outlive their streams");
    }

    pub fn run_until(&mut self, time: Duration) {
        while self.time < time {
            self.step();
        }
    }

    fn step(&mut self) {
        let ((time, _), event) = self.events.pop_first().expect("there is always a next tick");
        self.time = time;
        if self.verbose {
            println!("{time:?}: {event:?}, with {} bytes live", self.memory.live());
        }
        match event {
            Event::Tick => {
                self.scheduler.tick(self.now());
                self.act(Call::Tick);
                self.after(TICK, Event::Tick);
                assert!(time < self.last_progress + STANDSTILL, "no trainer gets any further");
            }
            Event::Arrive(job) => self.arrive(job),
            Event::Ask(job) => self.ask(job),
            Event::Spawn(pool) => self.spawn(pool),
            Event::Report(worker) => self.report(worker),
            Event::Kill(worker) => self.kill(worker),
            Event::RemoveLane(pool) => self.remove_lane(pool),
            Event::Suspend(job) => self.suspend(job),
        }
    }

    /// Follows each call of the scheduler.
    pub fn act(&mut self, call: Call) {
        let shards = self.shards.len();
        while let Some(action) = self.scheduler.action() {
            if self.verbose {
                println!("  {action:?}");
            }
            match action {
                Action::Run(worker, shard) => self.start(worker, shard),
                Action::Wake(stream) => self.wake(stream.0 as usize),
            }
        }
        self.audit_suspended();
        self.audit(call, self.shards.len() > shards);
    }
}
