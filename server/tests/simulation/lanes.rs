//! Pools that come and go, as those of lanes do.

use std::time::Duration;

use shardfeed_server::scheduler::Coupling;

use crate::{
    scenario::{ENDLESS, Fate, Job, Pool},
    world::{Event, MILLISECOND, SECOND, World},
};

impl World {
    pub fn add_pool(&mut self, pool: usize) {
        let Pool { workers, retries, .. } = self.scenario.pools[pool];
        self.pools.insert(pool, self.scheduler.add_pool(workers, retries));
        for _ in 0..workers {
            self.after(Duration::ZERO, Event::Spawn(pool));
        }
    }

    /// A lane's worker outlives its stream by a moment, and may be in the middle of a shard.
    pub fn release_lane(&mut self, job: usize) {
        let pool = self.scenario.jobs[job].pool;
        if self.scenario.pools[pool].is_lane {
            let delay = self.random.time(SECOND);
            self.after(delay, Event::RemoveLane(pool));
        }
    }

    pub fn remove_lane(&mut self, pool: usize) {
        if let Some((&worker, _)) = self.workers.iter().find(|(_, worker)| worker.pool == pool) {
            self.scheduler.withdraw(worker);
            self.die(worker, None);
        }
        let id = self.pools.remove(&pool).expect("it was added");
        self.scheduler.remove_pool(id);
    }
}

#[test]
fn a_stalled_lane_that_has_filled_the_buffer_holds_up_nobody() {
    let mut lane = Job::steady(ENDLESS, MILLISECOND, 1000);
    lane.spec.coupling = Coupling::Sequential;
    lane.fate = Some((1, Fate::PausesForGood));
    let late = Job { pool: 1, arrival: SECOND, ..Job::steady(100, MILLISECOND, 1000) };
    let mut world = World::calm(10_000, &[1, 1], [lane, late]);
    world.run_until(SECOND + SECOND / 5);
    assert!(world.memory.held_by(0) > 8000, "{}", world.memory.held_by(0));
    assert_eq!(world.deliveries[1].count(), 100);
}
