//! Worker time goes to clients by weight and then to their jobs, whatever their number of ranks.

use std::num::NonZero;

use shardfeed_server::scheduler::Account;

use crate::{
    scenario::{BOUNDLESS, ENDLESS, Job},
    world::{MILLISECOND, SECOND, World},
};

/// A job's client, the client's weight, and the job's ranks.
type Team = (u64, u32, usize);

/// Each job has batches of another cost and, with `switch_ms`, an epoch of its own.
fn shares(workers: usize, switch_ms: u32, teams: &[Team]) -> Vec<f64> {
    let ranks = (0..).zip(teams).flat_map(|(job, &(client, weight, ranks))| {
        let mut rank = Job::steady(ENDLESS, (3 + 7 * job as u32) * MILLISECOND, 1000);
        rank.spec.account = Account { client, job, weight: NonZero::new(weight).unwrap() };
        rank.spec.epoch = job;
        vec![rank; ranks]
    });
    let mut world = World::calm(BOUNDLESS, &[workers], ranks.collect::<Vec<_>>());
    world.scenario.pools[0].switch_time = switch_ms * MILLISECOND;
    world.run_until(40 * SECOND / workers as u32);
    let mut served = vec![0.0; teams.len()];
    for (rank, job) in world.scenario.jobs.iter().enumerate() {
        served[job.spec.account.job as usize] += world.served(rank);
    }
    served.iter().map(|own| own / served.iter().sum::<f64>()).collect()
}

#[test]
fn time_goes_by_weight_and_then_by_job() {
    let cases: [(&[Team], &[f64]); 4] = [
        (&[(0, 1, 16), (1, 1, 1)], &[0.5, 0.5]),
        (&[(0, 1, 16), (0, 1, 1)], &[0.5, 0.5]),
        (&[(0, 1, 8), (1, 3, 1)], &[0.25, 0.75]),
        (&[(0, 2, 1), (0, 2, 9), (1, 2, 2)], &[0.25, 0.25, 0.5]),
    ];
    for (teams, fair) in cases {
        for (workers, switch_ms) in [(1, 0), (4, 0), (1, 2), (4, 2)] {
            let got = shares(workers, switch_ms, teams);
            let is_fair = got.iter().zip(fair).all(|(got, fair)| (got - fair).abs() < 0.05);
            assert!(is_fair, "{teams:?} on {workers} workers, {switch_ms} ms a switch: {got:?}");
        }
    }
}

#[test]
fn what_a_heavy_client_leaves_goes_to_the_others() {
    let mut slow = Job { step_time: SECOND, ..Job::steady(ENDLESS, 10 * MILLISECOND, 1000) };
    slow.spec.account = Account { client: 1, job: 0, weight: NonZero::new(100).unwrap() };
    let mut world =
        World::calm(BOUNDLESS, &[2], [Job::steady(ENDLESS, 10 * MILLISECOND, 1000), slow]);
    world.run_until(20 * SECOND);
    assert!(world.served(0) > 37.0, "{} of 40 s", world.served(0));
    assert_eq!(world.deliveries[1].count(), 20);
}
