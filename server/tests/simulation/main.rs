//! Runs the scheduler in simulated time, among faults that a seed picks.
//!
//! `SIMULATION_SEEDS=100000` runs that many seeds, and `SIMULATION_SEED=17` one, with its events.

mod by_hand;
mod cohorts;
mod delivery;
mod lanes;
mod memory;
mod random;
mod scenario;
mod sharing;
mod supply;
mod suspension;
mod switches;
mod timing;
mod trainers;
mod weights;
mod workers;
mod world;

use std::{env, panic};

use self::{scenario::Scenario, world::World};

fn variable(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}

#[test]
fn every_seed_delivers_each_sample_once_within_the_budget() {
    if let Some(seed) = variable("SIMULATION_SEED") {
        let scenario = Scenario::of(seed);
        println!("{scenario:#?}");
        let mut world = World::new(scenario);
        world.verbose = true;
        return world.run();
    }
    for seed in 0..variable("SIMULATION_SEEDS").unwrap_or(1000) {
        assert!(
            panic::catch_unwind(|| World::new(Scenario::of(seed)).run()).is_ok(),
            "seed {seed} failed; to see its events, run\n  \
             SIMULATION_SEED={seed} cargo test -p shardfeed-server --test simulation every_seed"
        );
    }
}
