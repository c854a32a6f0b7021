//! The samples that a split and a filter leave of a dataset. They keep their stored order.
//!
//! Which samples a seeded slice has is a stored format, and the golden vectors below pin version 1.

use std::ops::Range;

use sha2::{Digest, Sha256};
use shardfeed_proto::mix::mix;

const VERSION: u32 = 1;
/// Sets the draws of a split apart from those of a shuffle with the same seed.
const SPLIT: u64 = 6;

#[derive(Clone, Debug)]
pub struct Selection {
    stored: u64,
    slice: Range<u64>,
    seed: Option<u64>,
    /// Of the slice's samples.
    kept: Option<Bitmap>,
}

/// A stretch of the stored indices, and the places in its own random order that the slice has.
///
/// The places of a stretch are dealt to its two halves in proportion, from a random start. So any
/// slice has an even share of every stretch, slices that meet are disjoint and complete, and nothing
/// has to be stored.
struct Stretch {
    indices: Range<u64>,
    places: Range<u64>,
}

impl Stretch {
    fn halves(&self, seed: u64) -> [Self; 2] {
        let Range { start, end } = self.indices;
        let (all, left) = (end - start, (end - start) / 2);
        // No other stretch is halved at the same index.
        let draw = (u128::from(mix(mix(seed, SPLIT), start + left)) * u128::from(all)) >> 64;
        let dealt =
            |place: u64| ((u128::from(place) * u128::from(left) + draw) / u128::from(all)) as u64;
        let (first, last) = (dealt(self.places.start), dealt(self.places.end));
        [
            Self { indices: start..start + left, places: first..last },
            Self {
                indices: start + left..end,
                places: self.places.start - first..self.places.end - last,
            },
        ]
    }

    fn count(&self) -> u64 {
        self.places.end - self.places.start
    }

    fn is_whole(&self) -> bool {
        self.count() == self.indices.end - self.indices.start
    }
}

impl Selection {
    /// `slice` is within `0..stored`. With a seed it is a slice of a random order.
    pub fn new(stored: u64, slice: Range<u64>, seed: Option<u64>) -> Self {
        assert!(slice.start <= slice.end && slice.end <= stored);
        Self { stored, slice, seed, kept: None }
    }

    /// `flags` says of each of the slice's samples whether it stays.
    pub fn filtered(self, flags: impl IntoIterator<Item = bool>) -> Self {
        let kept = Bitmap::new(flags);
        assert_eq!(kept.length, self.slice.end - self.slice.start);
        Self { kept: Some(kept).filter(|kept| kept.count() < kept.length), ..self }
    }

    pub fn length(&self) -> u64 {
        self.kept.as_ref().map_or(self.slice.end - self.slice.start, Bitmap::count)
    }

    pub fn is_everything(&self) -> bool {
        self.length() == self.stored
    }

    fn root(&self) -> Stretch {
        Stretch { indices: 0..self.stored, places: self.slice.clone() }
    }

    /// The stored index of a sample.
    pub fn stored_index(&self, sample: u64) -> u64 {
        let mut sample = self.kept.as_ref().map_or(sample, |kept| kept.place_of(sample));
        let Some(seed) = self.seed else { return self.slice.start + sample };
        let mut stretch = self.root();
        while !stretch.is_whole() {
            let [left, right] = stretch.halves(seed);
            (stretch, sample) = match sample.checked_sub(left.count()) {
                None => (left, sample),
                Some(rest) => (right, rest),
            };
        }
        stretch.indices.start + sample
    }

    /// How many samples have a stored index below this one.
    pub fn count_before(&self, index: u64) -> u64 {
        let count = self.sliced_before(index);
        self.kept.as_ref().map_or(count, |kept| kept.count_before(count))
    }

    pub fn contains(&self, index: u64) -> bool {
        self.count_before(index + 1) > self.count_before(index)
    }

    /// As [`count_before`](Self::count_before), without the filter.
    fn sliced_before(&self, index: u64) -> u64 {
        let mut count = 0;
        if let Some(seed) = self.seed {
            let mut stretch = self.root();
            while !stretch.is_whole() && stretch.count() > 0 {
                let [left, right] = stretch.halves(seed);
                (count, stretch) = if index < left.indices.end {
                    (count, left)
                } else {
                    (count + left.count(), right)
                };
            }
            count += (index - stretch.indices.start).min(stretch.count());
        } else {
            count = index.clamp(self.slice.start, self.slice.end) - self.slice.start;
        }
        count
    }

    /// Whether it has each of these stored indices.
    pub fn flags(&self, indices: Range<u64>) -> Vec<bool> {
        let mut flags = vec![false; (indices.end - indices.start) as usize];
        let mut set = |all: Range<u64>| {
            let place = |index: u64| index.clamp(indices.start, indices.end) - indices.start;
            flags[place(all.start) as usize..place(all.end) as usize].fill(true);
        };
        if let Some(seed) = self.seed {
            let mut stretches = vec![self.root()];
            while let Some(stretch) = stretches.pop() {
                let Range { start, end } = stretch.indices;
                if stretch.is_whole() {
                    set(start..end);
                } else if stretch.count() > 0 && start < indices.end && indices.start < end {
                    stretches.extend(stretch.halves(seed));
                }
            }
        } else {
            set(self.slice.clone());
        }
        if let Some(kept) = &self.kept {
            let places = self.sliced_before(indices.start)..;
            for (flag, place) in flags.iter_mut().filter(|flag| **flag).zip(places) {
                *flag = kept.words[place as usize / 64] >> (place % 64) & 1 == 1;
            }
        }
        flags
    }

    /// What it adds to a fingerprint. That is nothing if it leaves every sample.
    pub fn digest(&self) -> Option<String> {
        let Self { stored, slice, seed, kept } = self;
        // A slice of everything is the same with any seed.
        let seed = seed.filter(|_| slice.end - slice.start < *stored);
        let seed = seed.map_or(String::new(), |seed| seed.to_string());
        let mut digest = Sha256::new_with_prefix(format!(
            "{VERSION} {stored} {} {} {seed} ",
            slice.start, slice.end
        ));
        kept.iter().flat_map(|kept| &kept.words).for_each(|word| digest.update(word.to_le_bytes()));
        let digest = digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        Some(digest).filter(|_| !self.is_everything())
    }
}

/// Two bits for each sample.
#[derive(Clone, Debug)]
struct Bitmap {
    length: u64,
    words: Vec<u64>,
    /// The bits that are set before each word, and then in all.
    counts: Vec<u64>,
}

impl Bitmap {
    fn new(flags: impl IntoIterator<Item = bool>) -> Self {
        let (mut words, mut length) = (Vec::new(), 0);
        for flag in flags {
            words.resize(length as usize / 64 + 1, 0);
            words[length as usize / 64] |= u64::from(flag) << (length % 64);
            length += 1;
        }
        let counts = crate::blocks::running_sums(words.iter().map(|word| word.count_ones().into()));
        Self { length, words, counts }
    }

    fn count(&self) -> u64 {
        self.counts[self.words.len()]
    }

    fn count_before(&self, place: u64) -> u64 {
        let word = self.words.get(place as usize / 64).unwrap_or(&0) & ((1 << (place % 64)) - 1);
        self.counts[place as usize / 64] + u64::from(word.count_ones())
    }

    /// Where the set bit of this number is.
    fn place_of(&self, number: u64) -> u64 {
        let index = self.counts.partition_point(|&count| count <= number) - 1;
        let word =
            (self.counts[index]..number).fold(self.words[index], |word, _| word & (word - 1));
        64 * index as u64 + u64::from(word.trailing_zeros())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn indices(selection: &Selection) -> Vec<u64> {
        (0..selection.length()).map(|sample| selection.stored_index(sample)).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn slices_that_meet_are_disjoint_complete_and_even(
            stored in 0..400u64, cuts in vec(0..400u64, 0..4), seed: Option<u64>,
        ) {
            let mut cuts: Vec<_> = cuts.iter().map(|cut| cut % (stored + 1)).chain([0, stored]).collect();
            cuts.sort_unstable();
            let mut all = Vec::new();
            for cut in cuts.windows(2) {
                let slice = Selection::new(stored, cut[0]..cut[1], seed);
                let own = indices(&slice);
                prop_assert!(own.is_sorted());
                for index in 0..=stored {
                    let count = own.partition_point(|&it| it < index) as u64;
                    prop_assert_eq!(slice.count_before(index), count);
                    let share = (index * slice.length()) as f64 / stored.max(1) as f64;
                    prop_assert!(seed.is_none() || (count as f64 - share).abs() < 5.0);
                }
                all.extend(own);
            }
            all.sort_unstable();
            prop_assert!(all.into_iter().eq(0..stored));
        }

        #[test]
        fn a_filter_leaves_what_it_keeps(flags in vec(any::<bool>(), 0..300), seed: Option<u64>) {
            let slice = Selection::new(400, 7..7 + flags.len() as u64, seed);
            let kept = indices(&slice).into_iter().zip(&flags).filter(|(_, flag)| **flag);
            let kept: Vec<_> = kept.map(|(index, _)| index).collect();
            let filtered = slice.filtered(flags);
            prop_assert_eq!(&indices(&filtered), &kept);
            for index in 0..=400 {
                let count = kept.partition_point(|&it| it < index) as u64;
                prop_assert_eq!(filtered.count_before(index), count);
            }
            for first in (0..400).step_by(50) {
                let expected = (first..first + 50).map(|index| kept.contains(&index));
                prop_assert!(filtered.flags(first..first + 50).into_iter().eq(expected));
            }
        }
    }

    #[test]
    fn each_sample_is_as_likely_to_be_held_out() {
        let mut counts = [0; 23];
        for seed in 0..23_000 {
            indices(&Selection::new(23, 20..23, Some(seed)))
                .iter()
                .for_each(|&it| counts[it as usize] += 1);
        }
        assert!(counts.iter().all(|count| (2800..3200).contains(count)), "{counts:?}");
    }

    #[test]
    fn version_1_is_unchanged() {
        let selections = [
            Selection::new(100, 90..100, Some(0)),
            Selection::new(100, 0..12, Some(1)).filtered((0..12).map(|it| it % 3 > 0)),
            Selection::new(10_u64.pow(15), 5..10, Some(u64::MAX)),
            Selection::new(9, 2..5, None),
        ];
        let lines = selections.map(|it| format!("{:?} {}", indices(&it), it.digest().unwrap()));
        insta::assert_snapshot!(lines.join("\n"));
    }
}
