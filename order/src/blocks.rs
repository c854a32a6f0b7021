//! A dataset made of files, as its order sees it: runs of rows that are decoded together.

use std::ops::Range;

use crate::Selection;

/// A group weighs up to this many of the heaviest run, unless that is less than so many windows.
const RUNS_IN_GROUP: u64 = 8;
const WINDOWS_IN_GROUP: u64 = 4;

/// Blocks are numbered in the order of their samples. A block's *weight* is about the bytes that it
/// decodes to. A *run* is the blocks of one compressed file or row group, which are recoded together.
/// Any other block is a run by itself. One that a selection has left no rows of weighs nothing, and
/// is in no order.
#[derive(Debug)]
pub struct Blocks {
    /// The first sample of each block, and then the dataset's length.
    pub(crate) firsts: Vec<u64>,
    pub(crate) weights: Vec<u64>,
    weight: u64,
    shuffle_window: u64,
    /// Empty if each block is one.
    pub(crate) runs: Vec<Range<u32>>,
}

impl Blocks {
    /// Rows are shuffled among blocks that together weigh about `shuffle_window`.
    pub fn new(rows: &[u64], weights: Vec<u64>, shuffle_window: u64) -> Self {
        let weight = weights.iter().sum();
        Self {
            firsts: running_sums(rows.iter().copied()),
            weights,
            weight,
            shuffle_window,
            runs: Vec::new(),
        }
    }

    /// `follows` says of each block whether it is in one run with the block before it.
    pub fn with_runs(self, follows: &[bool]) -> Self {
        if !follows.contains(&true) {
            return self;
        }
        let lengths = follows.chunk_by(|_, &follows| follows).map(|run| run.len() as u64);
        let runs = running_sums(lengths).windows(2).map(|it| it[0] as u32..it[1] as u32).collect();
        Self { runs, ..self }.without_empty_runs()
    }

    fn without_empty_runs(mut self) -> Self {
        self.runs.retain(|run| self.firsts[run.start as usize] < self.firsts[run.end as usize]);
        self
    }

    /// The same blocks, with only the selected rows. Each still decodes to as much.
    pub fn selected(&self, selection: &Selection) -> Self {
        let firsts: Vec<_> =
            self.firsts.iter().map(|&first| selection.count_before(first)).collect();
        let weight = |(ends, weight): (&[u64], &u64)| if ends[0] < ends[1] { *weight } else { 0 };
        let weights: Vec<_> = firsts.windows(2).zip(&self.weights).map(weight).collect();
        let (weight, runs) = (weights.iter().sum(), self.runs.clone());
        Self { firsts, weights, weight, runs, ..*self }.without_empty_runs()
    }

    /// The samples and the weight of each block.
    pub fn each(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        self.firsts.windows(2).map(|ends| ends[0]..ends[1]).zip(self.weights.iter().copied())
    }

    /// Those of these that have rows.
    pub(crate) fn with_rows(&self, blocks: impl Iterator<Item = u32>) -> Vec<u32> {
        blocks.filter(|&block| self.rows(block) > 0).collect()
    }

    pub(crate) fn weight_of(&self, run: &Range<u32>) -> u64 {
        self.weights[run.start as usize..run.end as usize].iter().sum()
    }

    /// Into how many groups of runs a shuffle divides the blocks.
    pub fn groups(&self) -> u64 {
        let Some(heaviest) = self.runs.iter().map(|run| self.weight_of(run)).max() else {
            return 1;
        };
        let by_runs = self.weight.div_ceil(heaviest.saturating_mul(RUNS_IN_GROUP).max(1));
        by_runs.min(self.weight / self.shuffle_window / WINDOWS_IN_GROUP).max(1)
    }

    pub fn length(&self) -> u64 {
        self.firsts[self.weights.len()]
    }

    /// Of all blocks together.
    pub fn weight(&self) -> u64 {
        self.weight
    }

    pub fn shuffle_window(&self) -> u64 {
        self.shuffle_window
    }

    /// About how many samples weigh this much.
    pub fn samples_in(&self, weight: u64) -> u64 {
        (u128::from(self.length()) * u128::from(weight) / u128::from(self.weight.max(1))) as u64
    }

    pub fn block_of(&self, sample: u64) -> u32 {
        self.firsts.partition_point(|&first| first <= sample) as u32 - 1
    }

    pub(crate) fn rows(&self, block: u32) -> u64 {
        self.firsts[block as usize + 1] - self.firsts[block as usize]
    }
}

/// From 0 to the total.
pub(crate) fn running_sums(counts: impl Iterator<Item = u64>) -> Vec<u64> {
    let sums = counts.scan(0, |sum, count| {
        *sum += count;
        Some(*sum)
    });
    [0].into_iter().chain(sums).collect()
}
