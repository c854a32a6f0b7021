//! A dataset made of files, as its order sees it: runs of rows that are decoded together.

/// Blocks are numbered in the order of their samples. A block's *weight* is about the bytes that it
/// decodes to.
#[derive(Debug)]
pub struct Blocks {
    /// The first sample of each block, and then the dataset's length.
    pub(crate) firsts: Vec<u64>,
    pub(crate) weights: Vec<u64>,
    weight: u64,
    shuffle_window: u64,
}

impl Blocks {
    /// Rows are shuffled among blocks that together weigh about `shuffle_window`.
    pub fn new(rows: &[u64], weights: Vec<u64>, shuffle_window: u64) -> Self {
        let weight = weights.iter().sum();
        Self { firsts: running_sums(rows.iter().copied()), weights, weight, shuffle_window }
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
