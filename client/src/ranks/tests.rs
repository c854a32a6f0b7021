use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const TAILS: [Tail; 4] = [Tail::Spread, Tail::Drop, Tail::Pad, Tail::Uneven];

fn schedules(positions: Range<u64>, size: u64, world: u32, tail: Tail) -> Option<Vec<Schedule>> {
    let of = |rank| Schedule::new(positions.clone(), size, Ranks::new(rank, world).unwrap(), tail);
    (0..world).map(|rank| of(rank).ok()).collect()
}

fn batches(schedule: &Schedule, steps: Range<u64>) -> Vec<Range<u64>> {
    let expand = |run: Run| {
        (0..run.count).map(move |k| run.first + k * run.stride).map(move |p| p..p + run.size)
    };
    schedule.runs(steps).flat_map(expand).collect()
}

/// Every rank's batches, step after step and within a step rank after rank.
fn interleaved(schedules: &[Schedule], from: u64) -> Vec<Range<u64>> {
    let steps = from..schedules[0].steps();
    steps.flat_map(|step| schedules.iter().flat_map(move |s| batches(s, step..step + 1))).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(7461),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn each_tail_does_what_it_says(
        start in 0..50u64, count in 0..300u64, size in 1..12u64, world in 1..12u32, tail in 0..4usize,
    ) {
        let (tail, end, ranks) = (TAILS[tail], start + count, u64::from(world));
        let Some(schedules) = schedules(start..end, size, world, tail) else {
            // No number of steps gives each rank between 1 and `size` samples in every one.
            prop_assert_eq!(tail, Tail::Spread);
            prop_assert!(!(0..=count).any(|n| n * ranks <= count && count <= n * ranks * size));
            return Ok(());
        };
        let all = interleaved(&schedules, 0);
        let expected_end = match tail {
            Tail::Spread | Tail::Uneven => end,
            Tail::Drop => end - count % (ranks * size),
            Tail::Pad => start + count.next_multiple_of(ranks * size),
        };
        prop_assert!(all.iter().cloned().flatten().eq(start..expected_end));

        let sizes: Vec<_> = all.iter().map(|batch| batch.end - batch.start).collect();
        prop_assert!(sizes.iter().all(|n| (1..=size).contains(n)));
        let short = sizes.iter().filter(|&&n| n < size).count() as u64;
        let most_short = match tail { Tail::Spread => 2 * ranks, Tail::Uneven => 1, _ => 0 };
        prop_assert!(short <= most_short);

        for schedule in &schedules {
            let behind = schedules[0].steps() - schedule.steps();
            prop_assert!(behind <= u64::from(tail == Tail::Uneven));
            prop_assert_eq!(batches(schedule, 0..u64::MAX).len() as u64, schedule.steps());
        }
        if tail == Tail::Spread {
            for step in sizes.chunks(world as usize) {
                prop_assert!(step.is_sorted_by(|a, b| a >= b) && step[0] - step[step.len() - 1] <= 1);
            }
        }
    }

    #[test]
    fn starting_from_any_step_gives_the_steps_that_were_to_come(
        length in 0..200u64, size in 1..8u64, world in 1..8u32, tail in 0..4usize,
    ) {
        let Some(whole) = schedules(0..length, size, world, TAILS[tail]) else { return Ok(()) };
        for step in 0..=whole[0].steps() {
            let rest = schedules(whole[0].position_after(step)..length, size, world, TAILS[tail]);
            prop_assert_eq!(interleaved(&rest.unwrap(), 0), interleaved(&whole, step));
        }
    }

    #[test]
    fn the_last_steps_of_a_huge_epoch_end_at_its_end(
        length in 1 << 54..1u64 << 63, size in 2..1u64 << 22, world in 1..64u32,
    ) {
        let schedules = schedules(0..length, size, world, Tail::Spread).unwrap();
        let from = schedules[0].steps() - 3;
        let mut position = schedules[0].position_after(from);
        for batch in interleaved(&schedules, from) {
            prop_assert_eq!(batch.start, position);
            position = batch.end;
        }
        prop_assert_eq!(position, length);
    }
}

#[test]
fn the_tails_are_unchanged() {
    let mut vectors = String::new();
    for (length, size, world) in
        [(21, 4, 2), (21, 4, 4), (21, 2, 8), (17, 4, 4), (3, 2, 4), (5, 1, 2)]
    {
        for tail in TAILS {
            vectors += &format!("{length} samples, batches of {size}, {world} ranks, {tail:?}:");
            for schedule in schedules(0..length, size, world, tail).unwrap_or_default() {
                vectors += &format!(" {:?}", batches(&schedule, 0..u64::MAX));
            }
            vectors += "\n";
        }
    }
    insta::assert_snapshot!(vectors);
}
