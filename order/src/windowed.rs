//! The order of a dataset made of files: blocks are shuffled, and then the rows within each window of
//! blocks.
//!
//! Where blocks come in runs, those are shuffled first and divided into groups. Blocks are then
//! shuffled within each group, so that only one group's runs have to be at hand at a time.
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
    /// In the order in which they are read. Empty if the blocks have no runs.
    groups: Vec<Group>,
}

#[derive(Debug)]
struct Group {
    turns: Range<u32>,
    /// The first block of each of its runs that has several.
    long_runs: Vec<u32>,
}

fn shuffled<T: Clone>(items: &[T], epoch: Epoch) -> Vec<T> {
    let count = items.len() as u64;
    let places = Permutation::new(count, epoch).samples(0..count);
    places.into_iter().map(|place| items[place as usize].clone()).collect()
}

/// Divides things of these weights into at most so many stretches that weigh about the same, so that
/// the last mixes as well as the others. Returns where each starts.
fn divide(weights: impl Iterator<Item = u64>, parts: impl FnOnce(u64) -> u64) -> Vec<usize> {
    let offsets = running_sums(weights);
    let total = offsets[offsets.len() - 1].max(1);
    let parts = u128::from(parts(total));
    let part = |index: usize| u128::from(offsets[index]) * parts / u128::from(total);
    (0..offsets.len() - 1).filter(|&index| index == 0 || part(index) > part(index - 1)).collect()
}

/// The blocks in their turns, and the groups.
fn in_groups(blocks: &Blocks, epoch: Epoch) -> (Vec<u32>, Vec<Group>) {
    let runs = shuffled(&blocks.runs, epoch.of_group(0));
    let mut starts = match epoch.shuffle {
        true => divide(runs.iter().map(|run| blocks.weight_of(run)), |_| blocks.groups()),
        false => (0..runs.len()).collect(),
    };
    starts.push(runs.len());
    let (mut block_at, mut groups) = (Vec::new(), Vec::new());
    for (bounds, number) in starts.windows(2).zip(1..) {
        let (runs, first) = (&runs[bounds[0]..bounds[1]], block_at.len() as u32);
        let own = blocks.with_rows(runs.iter().cloned().flatten());
        block_at.extend(shuffled(&own, epoch.of_group(number)));
        let long_runs = runs.iter().filter(|run| run.len() > 1).map(|run| run.start).collect();
        groups.push(Group { turns: first..block_at.len() as u32, long_runs });
    }
    (block_at, groups)
}

impl Windowed {
    pub fn new(blocks: Arc<Blocks>, epoch: Epoch) -> Self {
        let count = blocks.weights.len() as u32;
        let (block_at, groups) = match blocks.runs.is_empty() {
            true => (shuffled(&blocks.with_rows(0..count), epoch.of_part(0)), Vec::new()),
            false => in_groups(&blocks, epoch),
        };
        let (mut turn_of, count) = (vec![u32::MAX; count as usize], block_at.len() as u32);
        for (&block, turn) in block_at.iter().zip(0..) {
            turn_of[block as usize] = turn;
        }

        let windows_of = |turns: Range<u32>| {
            let weights =
                turns.clone().map(|turn| blocks.weights[block_at[turn as usize] as usize]);
            let starts = divide(weights, |total| total.div_ceil(blocks.shuffle_window()));
            starts.into_iter().map(move |start| turns.start + start as u32)
        };
        let mut bounds: Vec<_> = match (epoch.shuffle, groups.is_empty()) {
            (false, _) => (0..count).collect(),
            (true, true) => windows_of(0..count).collect(),
            (true, false) => groups.iter().flat_map(|it| windows_of(it.turns.clone())).collect(),
        };
        bounds.push(count);
        let starts = running_sums(block_at.iter().map(|&block| blocks.rows(block)));
        Self { epoch, blocks, block_at, turn_of, starts, bounds, groups }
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
        self.turn_of.get(block as usize).copied().filter(|&turn| turn != u32::MAX)
    }

    pub fn weight(&self, turn: u32) -> u64 {
        self.blocks.weights[self.block(turn) as usize]
    }

    /// The position from which a turn's block is needed no more.
    pub fn needed_until(&self, turn: u32) -> u64 {
        self.positions_of(turn).end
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

    /// The runs to recode while these positions are made, by their first blocks. They are spread over
    /// the first half of this group, so that the next is ready when this one ends.
    pub fn runs_ahead(&self, positions: Range<u64>, horizon: u32) -> &[u32] {
        let turn = self.current(positions.start).start;
        let next = self.groups.partition_point(|group| group.turns.start <= turn);
        let Some(group) = self.groups.get(next).filter(|it| it.turns.start < horizon) else {
            return &[];
        };
        let own = &self.groups[next - 1].turns;
        let span = self.starts[own.start as usize]..self.starts[own.end as usize];
        let reach = |position: u64| {
            let passed = u128::from(position.saturating_sub(span.start)) * 2;
            let runs =
                (passed * group.long_runs.len() as u128).div_ceil((span.end - span.start).into());
            (runs as usize).min(group.long_runs.len())
        };
        &group.long_runs[reach(positions.start)..reach(positions.end)]
    }

    /// The positions that have rows of a turn's block, or may have.
    pub fn positions_of(&self, turn: u32) -> Range<u64> {
        self.positions(self.bounds.partition_point(|&first| first <= turn) - 1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    /// Each row weighs one byte.
    fn windows(rows: &[u64], shuffle_window: u64, seed: u64, shuffle: bool) -> Windowed {
        in_runs(rows, 1, shuffle_window, seed, shuffle)
    }

    fn in_runs(rows: &[u64], run: usize, window: u64, seed: u64, shuffle: bool) -> Windowed {
        let follows: Vec<_> = (0..rows.len()).map(|block| block % run > 0).collect();
        let blocks = Blocks::new(rows, rows.to_vec(), window).with_runs(&follows);
        Windowed::new(blocks.into(), Epoch { seed, number: 0, shuffle })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn each_row_comes_once_however_the_epoch_is_cut(
            rows in vec(1..20u64, 1..30), window in 1..200u64, seed: u64, shuffle: bool, size in 1..50u64,
            run in 1..4usize,
        ) {
            let windows = in_runs(&rows, run, window, seed, shuffle);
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
    fn a_group_has_eight_runs_and_is_recoded_during_the_one_before() {
        let order = in_runs(&[2; 32 * 10], 10, 20, 0, true);
        let runs = |group: u64| {
            let samples = order.samples(160 * group..160 * (group + 1));
            let mut runs: Vec<_> = samples.iter().map(|sample| (sample / 20 * 10) as u32).collect();
            runs.sort_unstable();
            runs.dedup();
            runs
        };
        for group in 0..4 {
            assert_eq!(runs(group).len(), 8);
            let shards = (160 * group..160 * (group + 1)).step_by(4);
            let mut ahead: Vec<_> =
                shards.flat_map(|first| order.runs_ahead(first..first + 4, 320)).copied().collect();
            ahead.sort_unstable();
            assert_eq!(ahead, if group < 3 { runs(group + 1) } else { Vec::new() });
        }
    }

    #[test]
    fn version_1_of_runs_is_unchanged() {
        let rows: Vec<_> = (0..50).map(|block| 1 + block % 3).collect();
        let orders = [0, 1].map(|seed| in_runs(&rows, 2, 6, seed, true).samples(0..99));
        insta::assert_snapshot!(format!("{:?}\n{:?}", orders[0], orders[1]));
    }

    #[test]
    fn version_1_is_unchanged() {
        let orders =
            [0, 1].map(|seed| windows(&[3, 1, 4, 1, 5, 9, 2, 6], 12, seed, true).samples(0..31));
        insta::assert_snapshot!(format!("{:?}\n{:?}", orders[0], orders[1]));
    }
}
