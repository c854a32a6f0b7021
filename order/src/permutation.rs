//! The order of a dataset with indices: version 1 of the shuffle.

use std::ops::Range;

use shardfeed_proto::mix::{mix, scramble};

use crate::Epoch;

const ROUNDS: usize = 8;

/// A Feistel network on very few bits reaches some permutations far more often than others.
const MIN_BITS: u32 = 8;

/// It takes constant time and memory, whatever the length.
#[derive(Clone, Debug)]
pub struct Permutation {
    length: u64,
    round_keys: Option<[u64; ROUNDS]>,
}

impl Permutation {
    pub fn new(length: u64, epoch: Epoch) -> Self {
        let round_keys = |key| std::array::from_fn(|round| mix(mix(key, length), round as u64));
        Self { length, round_keys: epoch.shuffle_key().map(round_keys) }
    }

    /// The samples at these positions. Past the end, the order starts over. The length must not be 0.
    pub fn samples(&self, positions: Range<u64>) -> Vec<u64> {
        let mut values: Vec<_> = positions.map(|position| position % self.length).collect();
        let Some(round_keys) = &self.round_keys else {
            return values;
        };
        // The network permutes all numbers of this many bits. Following a number's cycle until it
        // is in range again permutes those in range, in under two steps on average. All numbers take
        // each step together, which lets the processor work on several at a time.
        let bits = (u64::BITS - (self.length - 1).leading_zeros()).max(MIN_BITS);
        let mut walking: Vec<_> = (0..values.len()).collect();
        while !walking.is_empty() {
            let mut left = 0;
            for turn in 0..walking.len() {
                let index = walking[turn];
                values[index] = feistel(values[index], bits, round_keys);
                walking[left] = index;
                left += usize::from(values[index] >= self.length);
            }
            walking.truncate(left);
        }
        values
    }
}

fn feistel(value: u64, bits: u32, round_keys: &[u64; ROUNDS]) -> u64 {
    let low_bits = bits / 2;
    let (low_mask, high_mask) = ((1 << low_bits) - 1, (1 << (bits - low_bits)) - 1);
    let (mut high, mut low) = (value >> low_bits, value & low_mask);
    for keys in round_keys.chunks_exact(2) {
        high = high.wrapping_add(scramble(keys[0] ^ low)) & high_mask;
        low = low.wrapping_add(scramble(keys[1] ^ high)) & low_mask;
    }
    high << low_bits | low
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn order(length: u64, seed: u64, number: u64) -> Permutation {
        Permutation::new(length, Epoch { seed, number, shuffle: true })
    }

    fn shuffled(length: u64, seed: u64, epoch: u64) -> Vec<u64> {
        order(length, seed, epoch).samples(0..length)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7461),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_shuffle_is_a_permutation(length in 1..3000u64, seed: u64, epoch: u64) {
            let mut samples = shuffled(length, seed, epoch);
            samples.sort_unstable();
            prop_assert!(samples.into_iter().eq(0..length));
        }

        #[test]
        fn a_huge_shuffle_repeats_nothing_and_stays_in_range(
            bits in 12..=64u32, length: u64, first: u64, seed: u64,
        ) {
            let length = (length | 1 << 63) >> (64 - bits);
            let first = first % (length - 1000);
            let order = order(length, seed, 0);
            let samples: HashSet<_> = order.samples(first..first + 1000).into_iter().collect();
            prop_assert_eq!(samples.len(), 1000);
            prop_assert!(samples.iter().all(|&sample| sample < length));
        }
    }

    #[test]
    fn every_order_of_four_samples_is_about_equally_likely() {
        let mut counts: HashMap<Vec<u64>, f64> = HashMap::new();
        (0..4800).for_each(|epoch| *counts.entry(shuffled(4, 0, epoch)).or_default() += 1.0);
        let chi_square: f64 = counts.values().map(|count| (count - 200.0).powi(2) / 200.0).sum();
        assert_eq!(counts.len(), 24);
        // The 99.9th percentile for 23 degrees of freedom.
        assert!(chi_square < 49.7, "{chi_square}");
    }

    #[test]
    fn neighbours_in_a_shuffle_are_as_far_apart_as_random_ones() {
        let samples = shuffled(65_537, 0, 0);
        let total: u64 = samples.windows(2).map(|pair| pair[0].abs_diff(pair[1])).sum();
        let mean = total as f64 / 65_536.0 / 65_537.0;
        assert!((mean - 1.0 / 3.0).abs() < 0.005, "{mean}");
    }

    #[test]
    fn seed_and_epoch_cannot_be_traded_for_each_other() {
        assert_ne!(shuffled(50, 1, 0), shuffled(50, 0, 1));
    }

    #[test]
    fn version_1_is_unchanged() {
        let lengths = [1, 2, 10, 257, 65_537, 10_000_000_000, u64::MAX];
        let mut vectors = String::new();
        for (seed, epoch) in [(0, 0), (0, 1), (1, 0), (u64::MAX, 77)] {
            let of = Epoch { seed, number: epoch, shuffle: false };
            let seeds = (of.set_epoch_seed(), of.batch_seed(0), of.batch_seed(256));
            vectors += &format!("seed {seed}, epoch {epoch}: seeds {seeds:?}\n");
            for length in lengths {
                let order = order(length, seed, epoch);
                let samples = order.samples(0..length.min(10));
                vectors += &format!("  {length}: {samples:?}\n");
            }
        }
        insta::assert_snapshot!(vectors);
    }
}
