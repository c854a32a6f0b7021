//! A loader's endless run through the parts of a dataset: its phases so far, and those to come.
//!
//! [`Mix`] is part of version 2 of the saved state, and so a stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardfeed_order::Mixture;
use shardfeed_proto::v1;

use crate::Error;

/// Whole numbers by the parts' names. Only their ratios count.
pub type Weights = BTreeMap<String, u128>;

#[derive(Clone, Debug, Default)]
pub struct Mixing {
    /// By the place in the run from which they count. If there are none, each sample counts the same.
    pub weights: BTreeMap<u64, Weights>,
    /// By default, the length of the parts that are named.
    pub epoch_size: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mix {
    version: u32,
    /// All that the run has had, also those that the dataset no longer has. A dataset without parts is
    /// one, whose name is empty.
    parts: BTreeMap<String, Part>,
    /// With rising starts, from 0.
    phases: Vec<Phase>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Part {
    samples: u64,
    fingerprint: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Phase {
    start: u64,
    /// None is 0. They are in decimal, since many readers of JSON would round them.
    weights: BTreeMap<String, String>,
    in_turn: bool,
    /// How many samples each part has given before, unless that is none.
    counts: BTreeMap<String, u64>,
}

fn gcd(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Phase {
    fn new(start: u64, weights: &Weights, in_turn: bool) -> Self {
        let divisor = if in_turn { 1 } else { weights.values().fold(0, |all, &one| gcd(all, one)) };
        let weights = weights.iter().filter(|(_, weight)| **weight > 0);
        let weights = weights.map(|(name, weight)| (name.clone(), (weight / divisor).to_string()));
        Self { start, weights: weights.collect(), in_turn, counts: BTreeMap::new() }
    }

    fn weight(&self, name: &str) -> u128 {
        self.weights.get(name).and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    /// Over the parts that it has a weight for.
    fn dealing(&self) -> Result<shardfeed_order::Phase, String> {
        let weights: Vec<_> = self.weights.keys().map(|name| self.weight(name)).collect();
        let counts = self.weights.keys().map(|name| self.count(name)).collect();
        shardfeed_order::Phase::new(self.start, &weights, counts, self.in_turn)
    }

    fn count(&self, name: &str) -> u64 {
        self.counts.get(name).copied().unwrap_or(0)
    }

    /// `next`, as it goes on from this one.
    fn followed_by(&self, next: Self) -> Result<Self, String> {
        let (dealing, mut counts) = (self.dealing()?, self.counts.clone());
        for (part, name) in self.weights.keys().enumerate() {
            let count = dealing.count(part, next.start.into());
            counts.insert(name.clone(), count.try_into().map_err(|_| "a count is too large")?);
        }
        counts.retain(|_, count| *count > 0);
        Ok(Self { counts, ..next })
    }
}

/// Of this position of an epoch, in the run.
fn place(epoch: u64, epoch_size: u64, position: u64) -> Result<u64, Error> {
    let place = epoch.checked_mul(epoch_size).and_then(|first| first.checked_add(position));
    place.ok_or_else(|| Error::Invalid(format!("epoch {epoch} lies beyond 2^64 samples")))
}

impl Mix {
    /// With its epoch's size. `parts` are sorted by name.
    pub(crate) fn new(
        parts: &[v1::Part],
        mixing: &Mixing,
        shuffle: bool,
    ) -> Result<(Self, u64), String> {
        let own = |it: &v1::Part| Part { samples: it.samples, fingerprint: it.fingerprint.clone() };
        let parts: BTreeMap<_, _> = parts.iter().map(|it| (it.name.clone(), own(it))).collect();
        let named = mixing.weights.values().flatten();
        if !mixing.weights.is_empty() && parts.contains_key("") {
            return Err("weights are for a dataset of parts, and this one has none".into());
        }
        for (name, &weight) in named {
            match parts.get(name) {
                None => {
                    let all: Vec<_> = parts.keys().take(64).collect();
                    return Err(format!(
                        "weights name the part {name:?}, but the parts are {all:?}"
                    ));
                }
                Some(part) if part.samples == 0 && weight > 0 => {
                    return Err(format!("the part {name:?} has a weight, but no samples"));
                }
                Some(_) => {}
            }
        }
        let lengths =
            parts.iter().map(|(name, part)| (name.clone(), part.samples.into())).collect();
        let mut phases: Vec<_> =
            mixing.weights.iter().map(|(&start, it)| Phase::new(start, it, false)).collect();
        if phases.is_empty() {
            phases.push(Phase::new(0, &lengths, !shuffle));
        }
        if phases[0].start > 0 {
            return Err("a schedule of weights has to start at 0".into());
        }
        let is_named = |name: &String| {
            mixing.weights.is_empty() || mixing.weights.values().any(|it| it.contains_key(name))
        };
        let length =
            parts.iter().filter(|(name, _)| is_named(name)).map(|(_, it)| it.samples).sum();
        let mut mix = Self { version: Mixture::VERSION, parts, phases: Vec::new() };
        phases.into_iter().try_for_each(|phase| mix.push(phase))?;
        Ok((mix, mixing.epoch_size.unwrap_or(length)))
    }

    /// Adds a phase, unless it only goes on with the last. It takes the place of one with its start.
    fn push(&mut self, phase: Phase) -> Result<(), String> {
        phase.dealing()?;
        self.phases.pop_if(|last| last.start == phase.start);
        match self.phases.last() {
            Some(last) if (&last.weights, last.in_turn) == (&phase.weights, phase.in_turn) => {}
            Some(last) => self.phases.push(last.followed_by(phase)?),
            None => self.phases.push(phase),
        }
        Ok(())
    }

    /// How many times over each part of `own` has been read at this position of an epoch.
    pub(crate) fn passes(
        &self,
        own: &Self,
        (epoch, epoch_size, position): (u64, u64, u64),
    ) -> Result<BTreeMap<String, f64>, Error> {
        let now = place(epoch, epoch_size, position)?;
        let phase = &self.phases[self.phases.partition_point(|phase| phase.start <= now) - 1];
        let reached =
            phase.followed_by(Phase::new(now, &Weights::new(), false)).map_err(Error::Other)?;
        let parts = own.parts.iter().filter(|(name, _)| !name.is_empty());
        let passes = |name, part: &Part| reached.count(name) as f64 / part.samples.max(1) as f64;
        Ok(parts.map(|(name, part)| (name.clone(), passes(name, part))).collect())
    }

    /// Whether it has had no phases but those of `own`.
    pub(crate) fn goes_on_as(&self, own: &Self) -> bool {
        self.phases == own.phases
    }

    /// This saved run up to a position, and from there on the phases of `own`, which has just begun.
    pub(crate) fn continued(
        &self,
        own: &Self,
        (epoch, epoch_size, position): (u64, u64, u64),
    ) -> Result<Self, Error> {
        let mismatch = |text: String| Error::StateMismatch(text);
        if self.version > Mixture::VERSION {
            return Err(mismatch(format!(
                "the state has version {} of the mix; upgrade shardfeed",
                self.version
            )));
        }
        let starts: Vec<_> = self.phases.iter().map(|phase| phase.start).collect();
        if starts.first() != Some(&0) || !starts.is_sorted_by(|a, b| a < b) {
            return Err(mismatch("the state's phases are damaged".into()));
        }
        if self.parts.contains_key("") != own.parts.contains_key("") {
            return Err(mismatch(
                "only one of the state and this loader has a dataset of parts".into(),
            ));
        }
        for (name, now) in &own.parts {
            let Some(saved) = self.parts.get(name).filter(|saved| *saved != now) else { continue };
            let what =
                if name.is_empty() { "the dataset".into() } else { format!("the part {name:?}") };
            let or = if name.is_empty() {
                ""
            } else {
                ", or give the part a new name to read it from its start"
            };
            let how = match saved.samples == now.samples {
                true => "another version, or other files, args, options, split or filter".into(),
                false => format!("{} samples, and now has {}", saved.samples, now.samples),
            };
            return Err(mismatch(format!(
                "when the state was saved, {what} had {how}; restore that{or}"
            )));
        }
        let now = place(epoch, epoch_size, position)?;
        let mut mix = self.clone();
        mix.parts.extend(own.parts.clone());
        mix.phases.retain(|phase| phase.start <= now);
        let current = own.phases.partition_point(|phase| phase.start <= now) - 1;
        for phase in &own.phases[current..] {
            let phase =
                Phase { start: phase.start.max(now), counts: BTreeMap::new(), ..phase.clone() };
            mix.push(phase)
                .map_err(|why| mismatch(format!("the state's phases are damaged: {why}")))?;
        }
        Ok(mix)
    }

    /// For the positions of an epoch from `first` on, of a dataset that has the parts of `own`.
    pub(crate) fn request(
        &self,
        own: &Self,
        (epoch, epoch_size, first): (u64, u64, u64),
    ) -> Result<v1::Mix, Error> {
        let [start, first, end] = [0, first, epoch_size].map(|it| place(epoch, epoch_size, it));
        let (start, first, end) = (start?, first?, end?);
        let from = self.phases.partition_point(|phase| phase.start <= start) - 1;
        let phases: Vec<_> =
            self.phases[from..].iter().take_while(|phase| phase.start < end).collect();
        let (mut asked, mut after_dropped) = (Vec::new(), false);
        for (number, phase) in phases.iter().enumerate() {
            let is_past = phases.get(number + 1).is_some_and(|next| next.start <= first);
            let dropped = phase.weights.keys().find(|name| !own.parts.contains_key(*name));
            let phase = match (dropped, is_past) {
                (None, _) => phase,
                // Only padding goes back to it, and that may as well come from the next.
                (Some(_), true) => {
                    let kept = phases[number..]
                        .iter()
                        .find(|it| it.weights.keys().all(|name| own.parts.contains_key(name)));
                    &&Phase { start: phase.start, ..(*kept.unwrap_or(phase)).clone() }
                }
                (Some(name), false) => {
                    return Err(Error::Invalid(format!(
                        "at that step of epoch {epoch} the run had the part {name:?}, which the dataset lacks"
                    )));
                }
            };
            let weights = || own.parts.keys().map(|name| phase.weight(name));
            // The server works out the others.
            let has_counts = (number == 0 && phase.start > 0) || dropped.is_some() || after_dropped;
            after_dropped = dropped.is_some();
            let has_high = weights().any(|weight| weight > u64::MAX.into());
            asked.push(v1::Phase {
                start: phase.start,
                weights: weights().map(|weight| weight as u64).collect(),
                weights_high: weights().filter(|_| has_high).map(|it| (it >> 64) as u64).collect(),
                counts: own.parts.keys().filter(|_| has_counts).map(|it| phase.count(it)).collect(),
                in_turn: phase.in_turn,
            });
        }
        Ok(v1::Mix { version: self.version, epoch_size, phases: asked })
    }
}
