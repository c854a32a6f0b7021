//! The order of a dataset made of files: blocks are shuffled, and then the rows within each window of
//! blocks.
//!
//! This is part of version 1 of the shuffle, a stored format, and the golden vectors below pin it.

use std::{ops::Range, sync::Arc};

use crate::{Blocks, Epoch, Permutation, blocks::running_sums};

/// A block's *turn* is its place in the epoch's sequence of blocks.
#[derive(Debug)]
pub struct Windowed {
    pub epoch: Epoch,
    pub blocks: Arc<Blocks>,
    block_at: Vec<u32>,
    turn_of: Vec<u32>,
    /// The first position of each turn, and then the dataset's length.
    starts: Vec<u64>,
    /// The first turn of each window, and then the number of blocks. Without a shuffle, each block is
    /// a window.
    bounds: Vec<u32>,
}

impl Windowed {
    pub fn new(blocks: Arc<Blocks>, epoch: Epoch) -> Self {
        let count = blocks.weights.len();
        let sequence = Permutation::new(count as u64, epoch.of_part(0));
        let block_at: Vec<_> =
            sequence.samples(0..count as u64).into_iter().map(|block| block as u32).collect();
        let mut turn_of = vec![0; count];
        for (&block, turn) in block_at.iter().zip(0..) {
            turn_of[block as usize] = turn;
        }

        // All windows weigh the same, so that the last mixes as well as the others.
        let offsets = running_sums(block_at.iter().map(|&block| blocks.weights[block as usize]));
        let total = u128::from(offsets[count].max(1));
        let windows = total.div_ceil(blocks.shuffle_window().into());
        let window = |turn: usize| u128::from(offsets[turn]) * windows / total;
        let opens = |&turn: &usize| turn == 0 || !epoch.shuffle || window(turn) > window(turn - 1);
        let bounds = (0..count).filter(opens).chain([count]).map(|turn| turn as u32).collect();
        let starts = running_sums(block_at.iter().map(|&block| blocks.rows(block)));
        Self { epoch, blocks, block_at, turn_of, starts, bounds }
    }

    pub fn length(&self) -> u64 {
        self.starts[self.block_at.len()]
    }

    /// Past the end, the order starts over.
    fn window_at(&self, position: u64) -> usize {
        let position = position % self.length();
        self.bounds.partition_point(|&turn| self.starts[turn as usize] <= position) - 1
    }

    /// Empty after the last window.
    fn turns(&self, window: usize) -> Range<u32> {
        let bound = |window: usize| self.bounds[window.min(self.bounds.len() - 1)];
        bound(window)..bound(window + 1)
    }

    fn positions(&self, window: usize) -> Range<u64> {
        let turns = self.turns(window);
        self.starts[turns.start as usize]..self.starts[turns.end as usize]
    }

    pub fn window_starts(&self) -> impl Iterator<Item = u64> {
        (0..self.bounds.len() - 1).map(|window| self.positions(window).start)
    }

    pub fn samples(&self, positions: Range<u64>) -> Vec<u64> {
        let (first, count) = (positions.start, positions.end - positions.start);
        let mut samples = Vec::with_capacity(count as usize);
        while let left @ 1.. = count - samples.len() as u64 {
            let position = (first + count - left) % self.length();
            let window = self.window_at(position);
            let (turns, span) = (self.turns(window), self.positions(window));
            let rows =
                Permutation::new(span.end - span.start, self.epoch.of_part(1 + window as u64));
            let starts = &self.starts[turns.start as usize..turns.end as usize];
            let within = position - span.start..span.end.min(position + left) - span.start;
            samples.extend(rows.samples(within).into_iter().map(|row| {
                let row = span.start + row;
                let index = starts.partition_point(|&start| start <= row) - 1;
                let block = self.block_at[turns.start as usize + index];
                self.blocks.firsts[block as usize] + row - starts[index]
            }));
        }
        samples
    }

    pub fn block(&self, turn: u32) -> u32 {
        self.block_at[turn as usize]
    }

    pub fn turn(&self, block: u32) -> Option<u32> {
        self.turn_of.get(block as usize).copied()
    }

    pub fn weight(&self, turn: u32) -> u64 {
        self.blocks.weights[self.block(turn) as usize]
    }

    /// The position from which a turn's block is needed no more.
    pub fn needed_until(&self, turn: u32) -> u64 {
        self.positions(self.bounds.partition_point(|&first| first <= turn) - 1).end
    }

    /// The turns of the window that a position is in.
    pub fn current(&self, position: u64) -> Range<u32> {
        self.turns(self.window_at(position))
    }

    /// The first turn that a read which ends with this position has no use for.
    pub fn horizon(&self, last: u64) -> u32 {
        self.current(last.min(self.length() - 1)).end
    }

    /// The turns to read ahead while these positions are made. They are the same part of the next
    /// window as the positions are of this one, so the next is ready when this one ends.
    pub fn ahead(&self, positions: Range<u64>) -> Range<u32> {
        let reach = |position: u64| {
            let window = self.window_at(position.min(self.length() - 1));
            let (span, next) = (self.positions(window), self.turns(window + 1));
            let passed = u128::from(position.min(span.end) - span.start) * next.len() as u128;
            next.start + passed.div_ceil((span.end - span.start).into()) as u32
        };
        reach(positions.start)..reach(positions.end)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    /// Each row weighs one byte.
    fn windows(rows: &[u64], shuffle_window: u64, seed: u64, shuffle: bool) -> Windowed {
        let blocks = Blocks::new(rows, rows.to_vec(), shuffle_window);
        Windowed::new(blocks.into(), Epoch { seed, number: 0, shuffle })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn each_row_comes_once_however_the_epoch_is_cut(
            rows in vec(1..20u64, 1..30), window in 1..200u64, seed: u64, shuffle: bool, size in 1..50u64,
        ) {
            let windows = windows(&rows, window, seed, shuffle);
            let length = windows.length();
            let mut whole = windows.samples(0..length);
            let cut = (0..length).step_by(size as usize).flat_map(|first| windows.samples(first..first + size));
            prop_assert!(whole.iter().copied().cycle().zip(cut).all(|(a, b)| a == b));
            if shuffle {
                whole.sort_unstable();
            }
            prop_assert!(whole.into_iter().eq(0..length));

            let steps = (0..length).step_by(size as usize);
            let ahead = steps.flat_map(|first| windows.ahead(first..first + size));
            prop_assert!(ahead.eq(windows.current(0).end..rows.len() as u32));
        }
    }

    #[test]
    fn the_last_window_is_as_large_as_the_others() {
        assert_eq!(windows(&[1; 102], 50, 0, true).bounds, [0, 34, 68, 102]);
    }

    #[test]
    fn version_1_is_unchanged() {
        let orders =
            [0, 1].map(|seed| windows(&[3, 1, 4, 1, 5, 9, 2, 6], 12, seed, true).samples(0..31));
        insta::assert_snapshot!(format!("{:?}\n{:?}", orders[0], orders[1]));
    }
}
