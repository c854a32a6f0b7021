//! Deals the places of an endless run to parts, by their weights. Nothing is stored, so any place can
//! be had at once.
//!
//! This is version 1 of the mix, a stored format, and the golden vectors below pin it.

use shardfeed_proto::v1;

/// Twice a remainder still fits in 128 bits.
const MOST_WEIGHT: u128 = 1 << 127;

/// From its start on, the parts share the places in fixed ratios.
#[derive(Clone, Debug, PartialEq)]
pub struct Phase {
    start: u64,
    /// Of each part, at the start.
    counts: Vec<u64>,
    /// Those that have a weight.
    parts: Vec<usize>,
    /// The running sums of their weights, from 0.
    sums: Vec<u128>,
    in_turn: bool,
}

/// `count * share / total` and its remainder, where `share` is at most `total`.
fn scale(count: u128, share: u128, total: u128) -> (u128, u128) {
    if let Some(product) = count.checked_mul(share) {
        return (product / total, product % total);
    }
    let carry =
        |(whole, rest)| if rest >= total { (whole + 1, rest - total) } else { (whole, rest) };
    (0..u128::BITS - count.leading_zeros()).rev().fold((0, 0), |(whole, rest), bit| {
        let (whole, rest) = carry((2 * whole, 2 * rest));
        carry((whole, rest + if count >> bit & 1 == 1 { share } else { 0 }))
    })
}

impl Phase {
    /// With `in_turn`, each part gives as many samples in a row as its weight.
    pub fn new(
        start: u64,
        weights: &[u128],
        counts: Vec<u64>,
        in_turn: bool,
    ) -> Result<Self, String> {
        let parts: Vec<_> = (0..weights.len()).filter(|&part| weights[part] > 0).collect();
        let mut sums = vec![0_u128];
        for &part in &parts {
            let sum =
                sums[sums.len() - 1].checked_add(weights[part]).filter(|&it| it < MOST_WEIGHT);
            sums.push(
                sum.ok_or("as whole numbers, the weights add up to 2^127 or more; round them")?,
            );
        }
        match parts.is_empty() {
            true => Err("all weights are zero".into()),
            false => Ok(Self { start, counts, parts, sums, in_turn }),
        }
    }

    /// The parts that have a weight.
    pub fn parts(&self) -> &[usize] {
        &self.parts
    }

    /// Goes down the tree of divisions. Of the first `places` of a node, the left half of its parts gets
    /// its share, rounded down. `goes_left` is told where the right half begins, and whether the next
    /// place is the left's. Returns which of `parts` it ends at, and its count of the places.
    fn descend(&self, mut places: u128, goes_left: impl Fn(usize, bool) -> bool) -> (usize, u128) {
        let (mut low, mut high) = (0, self.parts.len());
        while high - low > 1 {
            let middle = (low + high) / 2;
            let [share, total] = [middle, high].map(|end| self.sums[end] - self.sums[low]);
            let (left, is_next) = match self.in_turn {
                true => {
                    (places / total * share + share.min(places % total), places % total < share)
                }
                false => {
                    let (left, rest) = scale(places, share, total);
                    (left, rest + share >= total)
                }
            };
            match goes_left(middle, is_next) {
                true => (high, places) = (middle, left),
                false => (low, places) = (middle, places - left),
            }
        }
        (low, places)
    }

    /// The part that has this place, and how many samples it has given before.
    fn at(&self, place: u128) -> (usize, u128) {
        let (index, count) = self.descend(place - u128::from(self.start), |_, is_next| is_next);
        (self.parts[index], u128::from(self.counts[self.parts[index]]) + count)
    }

    /// How many samples a part has given before this place.
    pub fn count(&self, part: usize, place: u128) -> u128 {
        let own =
            |index| self.descend(place - u128::from(self.start), |middle, _| index < middle).1;
        u128::from(self.counts[part]) + self.parts.binary_search(&part).map_or(0, own)
    }
}

/// Phases with rising starts.
#[derive(Clone, Debug, PartialEq)]
pub struct Mixture(Vec<Phase>);

impl Mixture {
    pub const VERSION: u32 = 1;

    pub fn new(mix: &v1::Mix, parts: usize) -> Result<Self, String> {
        if mix.version > Self::VERSION {
            return Err(format!(
                "this server knows mixes up to version {}, not {}; upgrade it",
                Self::VERSION,
                mix.version
            ));
        }
        let mut phases: Vec<Phase> = Vec::new();
        for v1::Phase { start, weights, weights_high, counts, in_turn } in &mix.phases {
            let fits = |list: &[u64]| list.is_empty() || list.len() == parts;
            if weights.len() != parts || !fits(weights_high) || !fits(counts) {
                return Err(format!(
                    "a phase has a weight, and perhaps a count, for each of {parts} parts"
                ));
            }
            if phases.last().is_some_and(|last| last.start >= *start) {
                return Err("the starts of phases have to rise".into());
            }
            let count = |part: usize| match (counts.get(part), phases.last()) {
                (Some(&count), _) => Some(count),
                (None, Some(last)) => last.count(part, (*start).into()).try_into().ok(),
                (None, None) => Some(0),
            };
            let counts =
                (0..parts).map(count).collect::<Option<_>>().ok_or("a count is too large")?;
            let high = |part: usize| u128::from(weights_high.get(part).copied().unwrap_or(0)) << 64;
            let weights: Vec<_> = (0..parts).map(|it| high(it) | u128::from(weights[it])).collect();
            phases.push(Phase::new(*start, &weights, counts, *in_turn)?);
        }
        if phases.is_empty() { Err("a mix needs a phase".into()) } else { Ok(Self(phases)) }
    }

    pub fn phases(&self) -> &[Phase] {
        &self.0
    }

    pub fn start(&self) -> u64 {
        self.0[0].start
    }

    fn phase(&self, place: u128) -> &Phase {
        &self.0[self.0.partition_point(|phase| u128::from(phase.start) <= place) - 1]
    }

    /// The part that has this place, and how many samples it has given before.
    pub fn at(&self, place: u128) -> (usize, u128) {
        self.phase(place).at(place)
    }

    /// How many samples a part has given before this place.
    pub fn count(&self, part: usize, place: u128) -> u128 {
        self.phase(place).count(part, place)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn phase(weights: &[u128], in_turn: bool) -> Phase {
        Phase::new(0, weights, vec![0; weights.len()], in_turn).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn each_part_keeps_to_its_share_in_every_prefix(mut weights in vec(0..50u128, 0..20)) {
            weights.push(1);
            let (phase, total) = (phase(&weights, false), weights.iter().sum::<u128>());
            let (mut counts, bound) = (vec![0; weights.len()], (weights.len() as f64).log2() + 1.0);
            for place in 0..2 * total {
                for (part, &count) in counts.iter().enumerate() {
                    prop_assert_eq!(phase.count(part, place), count);
                    prop_assert!((count as f64 - (place * weights[part]) as f64 / total as f64).abs() < bound);
                }
                let (part, count) = phase.at(place);
                prop_assert_eq!(count, counts[part]);
                counts[part] += 1;
            }
            prop_assert!(counts.iter().zip(&weights).all(|(count, weight)| *count == 2 * weight));
        }

        #[test]
        fn only_the_ratios_count(weights in vec(1..50u128, 1..9), place: u64) {
            let large: Vec<_> = weights.iter().map(|weight| weight * 3_u128.pow(70)).collect();
            prop_assert_eq!(phase(&weights, false).at(place.into()), phase(&large, false).at(place.into()));
        }
    }

    #[test]
    fn in_turn_the_parts_follow_each_other() {
        let phase = phase(&[2, 0, 1, 3], true);
        assert_eq!(
            (0..9).map(|place| phase.at(place).0).collect::<Vec<_>>(),
            [0, 0, 2, 3, 3, 3, 0, 0, 2]
        );
    }

    #[test]
    fn version_1_is_unchanged() {
        let phase = phase(&[7, 0, 3, 11, 1, 5], false);
        let from =
            |first: u128| (first..first + 30).map(|place| phase.at(place)).collect::<Vec<_>>();
        insta::assert_snapshot!(format!("{:?}\n{:?}", from(0), &from(10_u128.pow(12))[..5]));
    }
}
