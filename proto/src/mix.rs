//! The hash behind every shuffle and generator seed.
//!
//! Saved states refer to the orders that it yields, so its output must never change.

/// Hashes `word` into `state`. For a fixed state this is a bijection, and it is not symmetric:
/// seed 1 with epoch 0 has nothing to do with seed 0 with epoch 1.
#[inline]
pub const fn mix(state: u64, word: u64) -> u64 {
    scramble(scramble(state.wrapping_add(GOLDEN_GAMMA)) ^ word)
}

/// The finalizer of SplitMix64, a bijection in which each input bit affects each output bit.
#[inline]
pub const fn scramble(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
