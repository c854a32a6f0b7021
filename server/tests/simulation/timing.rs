//! Fairness, progress and the size of shards, in scenarios with no chance in them.

use crate::{
    scenario::{ENDLESS, Flaw, Job},
    world::{MICROSECOND, MILLISECOND, SECOND, World},
};

const ROOMY: u64 = 1 << 30;

fn shard_sizes(budget: u64, job: Job) -> Vec<u64> {
    let mut world = World::calm(budget, &[4], [job]);
    world.run();
    world.shards.iter().map(|shard| shard.batches.end - shard.batches.start).collect()
}

fn median(mut values: Vec<u64>) -> u64 {
    values.sort_unstable();
    values[values.len() / 2]
}

#[test]
fn cheap_and_costly_streams_get_equal_worker_time() {
    for (workers, outliers) in [(1, 0), (4, 0), (4, 10), (16, 10)] {
        let cheap = Job { outliers, ..Job::steady(ENDLESS, MILLISECOND, 1000) };
        let mut world =
            World::calm(ROOMY, &[workers], [cheap, Job::steady(ENDLESS, SECOND / 10, 1000)]);
        world.run_until(40 * SECOND / workers as u32);
        // The costly one has no outliers, so its time is known, and no worker is ever idle.
        let share = world.served(1) / 40.0;
        assert!((0.45..0.55).contains(&share), "{share} of {workers} workers");
    }
}

#[test]
fn a_late_stream_gets_half_and_not_what_it_has_missed() {
    let job = Job::steady(ENDLESS, 10 * MILLISECOND, 1000);
    let mut world = World::calm(ROOMY, &[2], [job.clone(), Job { arrival: 10 * SECOND, ..job }]);
    world.run_until(15 * SECOND);
    assert!((4.5..5.5).contains(&world.served(1)), "{}", world.served(1));
}

#[test]
fn time_spent_hanging_counts_against_a_stream() {
    let mut hanging = Job::steady(1000, MILLISECOND, 1000);
    hanging.bad_samples = (0..1000).map(|sample| (sample, Flaw::Hangs)).collect();
    hanging.spec.max_skipped = 1000;
    let mut world =
        World::calm(ROOMY, &[2], [hanging, Job::steady(ENDLESS, 10 * MILLISECOND, 1000)]);
    world.run_until(100 * SECOND);
    assert!(world.served(1) > 80.0, "{} of 200 s", world.served(1));
}

#[test]
fn pools_take_turns_at_a_small_buffer_whatever_their_past() {
    let old = Job::steady(ENDLESS, SECOND / 10, 1000);
    let new = Job { pool: 1, arrival: 100 * SECOND, ..Job::steady(ENDLESS, MILLISECOND, 1000) };
    let mut world = World::calm(1000, &[1, 4], [old, new.clone(), new.clone(), new]);
    world.run_until(101 * SECOND);
    let before = world.served(0);
    world.run_until(111 * SECOND);
    assert!(world.served(0) - before > 5.0, "{} of 10 s", world.served(0) - before);
}

#[test]
fn a_slow_trainer_with_many_tiny_batches_does_not_keep_a_large_one_out() {
    let slow = Job { step_time: SECOND / 2, ..Job::steady(ENDLESS, MICROSECOND, 100) };
    let large = Job { pool: 1, arrival: 5 * SECOND, ..Job::steady(10, MILLISECOND, 2 << 20) };
    let mut world = World::calm(1 << 20, &[1, 1], [slow, large]);
    world.run_until(30 * SECOND);
    assert_eq!(world.deliveries[1].count(), 10);
    assert!(world.deliveries[0].count() >= 58);
}

#[test]
fn a_flow_of_small_batches_does_not_keep_a_large_one_out() {
    let small = |time| Job::steady(ENDLESS, time * MILLISECOND, 100);
    let large = Job { pool: 1, arrival: SECOND, ..Job::steady(10, MILLISECOND, 2 << 20) };
    let mut world = World::calm(1 << 20, &[4, 1], [small(7), small(11), large]);
    world.run_until(2 * SECOND);
    assert_eq!(world.deliveries[2].count(), 10);
}

#[test]
fn trainers_on_slow_links_do_not_take_each_others_batch_for_ever() {
    let slow = Job { chunks: 3, chunk_time: 3 * SECOND, ..Job::steady(5, MILLISECOND, 1000) };
    World::calm(1000, &[2], [slow.clone(), slow]).run();
}

#[test]
fn tiny_batches_share_a_shard_of_about_five_milliseconds() {
    let sizes = shard_sizes(ROOMY, Job::steady(10_000, 50 * MICROSECOND, 100));
    assert_eq!(sizes[0], 1, "nothing is known of the first");
    assert!((80..=100).contains(&median(sizes.clone())), "{sizes:?}");
}

#[test]
fn slow_batches_go_one_by_one() {
    assert_eq!(shard_sizes(ROOMY, Job::steady(50, 20 * MILLISECOND, 100)), [1; 50]);
}

#[test]
fn large_batches_and_small_buffers_make_shards_smaller() {
    assert_eq!(median(shard_sizes(ROOMY, Job::steady(500, MICROSECOND, 1 << 20))), 4);
    assert_eq!(median(shard_sizes(16_000, Job::steady(500, MICROSECOND, 1000))), 2);
}
