use std::sync::Arc;

use super::*;
use shardfeed_order::{Blocks, Epoch, Windowed};

/// Each row weighs one byte.
fn windows(rows: &[u64], window: u64, seed: u64, shuffle: bool) -> Windowed {
    Windowed::new(
        Blocks::new(rows, rows.to_vec(), window).into(),
        Epoch { seed, number: 0, shuffle },
    )
}

const BLOCK: u64 = 8 << 20;
const WINDOW: u64 = 4 * BLOCK;

fn reads(windows: &Windowed, positions: &[u64]) -> ReadPositions {
    let mut reads = ReadPositions::default();
    positions.iter().for_each(|&position| reads.add(windows.epoch, position));
    reads
}

/// A lease for a quarter of a window, whose worker needs all of that window's blocks.
fn lease(cache: &mut Cache, windows: &Arc<Windowed>, position: u64) -> Lease {
    let all = Box::new(|span: Range<u64>| Some(span).filter(|span| !span.is_empty()));
    let mut lease = Lease::new(
        crate::blocks::Demand::new(windows.clone(), all),
        position..position + BLOCK,
        windows.length() - 1,
    );
    let blocks: Vec<_> = windows.current(position).map(|turn| windows.block(turn)).collect();
    cache.need(&mut lease, &blocks, Instant::now()).unwrap();
    lease
}

/// Returns how many blocks the worker has decoded.
fn work(cache: &mut Cache, mut lease: Lease, reads: &ReadPositions) -> u64 {
    for decoded in 0.. {
        match cache.step(&mut lease, &|| reads.clone(), Instant::now()) {
            Step::Decode(..) => {
                cache.room(&mut lease, BLOCK).unwrap();
                cache.settle(&mut lease, true, true);
            }
            Step::Places(_) => {
                cache.release(lease, true);
                return decoded;
            }
            Step::Wait => break,
        }
    }
    panic!("it waits for nobody")
}

#[test]
fn ranks_in_step_decode_each_block_once_ahead_of_time_and_in_bounded_memory() {
    let (windows, mut cache) =
        (Arc::new(windows(&[BLOCK; 200], WINDOW, 1, true)), Cache::new(WINDOW, u64::MAX, 2));
    for position in (0..200).map(|step| step * BLOCK) {
        let reads = reads(&windows, &[position; 4]);
        let decoded = [(); 4].map(|()| {
            let lease = lease(&mut cache, &windows, position);
            work(&mut cache, lease, &reads)
        });
        let expected = if position == 0 { 5 } else { u64::from(position < 196 * BLOCK) };
        assert_eq!(decoded, [expected, 0, 0, 0]);
        assert!(cache.weight <= 2 * WINDOW + DRIFT);
    }
}

#[test]
fn a_reader_far_behind_neither_fills_memory_nor_loses_its_window() {
    let (windows, mut cache) =
        (Arc::new(windows(&[BLOCK; 200], WINDOW, 1, true)), Cache::new(WINDOW, u64::MAX, 2));
    for position in (0..200).map(|step| step * BLOCK) {
        let reads = reads(&windows, &[0, position]);
        let [_, behind] = [position, 0].map(|position| {
            let lease = lease(&mut cache, &windows, position);
            work(&mut cache, lease, &reads)
        });
        assert!(behind <= 1);
        assert!(cache.weight <= 2 * (2 * WINDOW + DRIFT));
    }
}

#[test]
fn a_dead_workers_block_goes_to_one_that_waits_and_its_room_is_not_used_while_it_lingers() {
    let (windows, mut cache) =
        (Arc::new(windows(&[BLOCK], WINDOW, 1, true)), Cache::new(WINDOW, u64::MAX, 2));
    let (reads, now) = (reads(&windows, &[0]), Instant::now());
    let [mut dying, mut waiting] = [0, 0].map(|position| lease(&mut cache, &windows, position));
    assert!(matches!(cache.step(&mut dying, &|| reads.clone(), now), Step::Decode(0, _)));
    assert_eq!(cache.room(&mut dying, BLOCK), Some(0));
    assert!(matches!(cache.step(&mut waiting, &|| reads.clone(), now), Step::Wait));

    cache.release(dying, false);
    assert!(matches!(cache.step(&mut waiting, &|| reads.clone(), now), Step::Decode(0, _)));
    assert_eq!(cache.room(&mut waiting, BLOCK), Some(BLOCK));
}

#[test]
fn an_epoch_that_nobody_reads_is_freed_after_a_while() {
    let (windows, mut cache) =
        (Arc::new(windows(&[BLOCK; 2], WINDOW, 1, true)), Cache::new(WINDOW, u64::MAX, 2));
    let (reading, lease) = (reads(&windows, &[0]), lease(&mut cache, &windows, 0));
    work(&mut cache, lease, &reading);
    let later = Instant::now() + 2 * LIFETIME;
    assert!(!cache.expire(&reading, later));
    assert!(!cache.expire(&ReadPositions::default(), Instant::now()));
    assert!(cache.expire(&ReadPositions::default(), later));
    assert_eq!(cache.space.lock().unwrap().free().last(), Some(0..2 * BLOCK));
    assert_eq!(cache.weight, 0);
}

/// Reads a whole epoch, and returns how many blocks were decoded for it.
fn read_all(cache: &mut Cache, blocks: usize, seed: u64) -> u64 {
    let windows = Arc::new(windows(&vec![BLOCK; blocks], WINDOW, seed, true));
    let step = |position| {
        let lease = lease(cache, &windows, position);
        let decoded = work(cache, lease, &reads(&windows, &[position]));
        assert!(cache.weight <= 2 * WINDOW + DRIFT);
        decoded
    };
    (0..blocks as u64).map(|block| block * BLOCK).map(step).sum()
}

#[test]
fn blocks_that_fit_are_decoded_once_for_all_seeds() {
    let mut cache = Cache::new(WINDOW, u64::MAX, 2);
    assert_eq!([1, 2, 3].map(|seed| read_all(&mut cache, 12, seed)), [12, 0, 0]);
}

#[test]
fn blocks_that_do_not_fit_are_decoded_at_most_once_for_each_seed() {
    let mut cache = Cache::new(WINDOW, u64::MAX, 2);
    assert!((1..20).all(|seed| read_all(&mut cache, 40, seed) <= 40));
}
