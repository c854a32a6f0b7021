//! One epoch of a mix: which sample of which part stands at each position.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, Mutex},
};

use shardfeed_proto::v1;

use crate::{Blocks, Epoch, Mixture, Order, Permutation, Windowed};

/// The order of files takes time and memory for each block, so those of a few jobs are kept.
const ORDERS_KEPT: usize = 4;

/// A stretch of a dataset's samples with an order of its own. A dataset without parts is one, whose
/// name is empty.
#[derive(Debug)]
pub struct Part {
    pub name: String,
    pub samples: Range<u64>,
    blocks: Option<Arc<Blocks>>,
    /// The latest first.
    recent: Mutex<VecDeque<Arc<Windowed>>>,
}

impl Part {
    /// From each one's name, its length, and its blocks if it is made of files.
    pub fn list(
        parts: impl IntoIterator<Item = (String, u64, Option<Arc<Blocks>>)>,
    ) -> Arc<[Self]> {
        let mut end = 0;
        let part = |(name, length, blocks)| {
            end += length;
            Self { name, samples: end - length..end, blocks, recent: Mutex::default() }
        };
        parts.into_iter().map(part).collect()
    }

    /// Which of them has this sample.
    pub fn of_sample(parts: &[Self], sample: u64) -> usize {
        parts.partition_point(|part| part.samples.end <= sample)
    }

    pub fn length(&self) -> u64 {
        self.samples.end - self.samples.start
    }

    /// Its samples are numbered from 0 in this.
    pub fn order(&self, epoch: Epoch) -> Order {
        let Some(blocks) = self.blocks.as_ref().filter(|blocks| blocks.length() > 0) else {
            return Order::Permutation(Permutation::new(self.length(), epoch));
        };
        let mut recent = self.recent.lock().unwrap();
        let known = recent.iter().position(|order| order.epoch == epoch);
        let known = known.and_then(|index| recent.remove(index));
        recent.truncate(ORDERS_KEPT - 1);
        let order = known.unwrap_or_else(|| Arc::new(Windowed::new(blocks.clone(), epoch)));
        recent.push_front(order.clone());
        Order::Windowed(order)
    }
}

#[derive(Debug)]
pub struct Mixed {
    pub parts: Arc<[Part]>,
    pub mixture: Mixture,
    /// The positions in the epoch.
    pub length: u64,
    epoch: Epoch,
}

impl Mixed {
    /// The mix in which an epoch has each sample once.
    pub fn plain(parts: &[Part], shuffle: bool) -> v1::Mix {
        let weights = parts.iter().map(Part::length).collect();
        let phase = v1::Phase { weights, in_turn: !shuffle, ..v1::Phase::default() };
        v1::Mix { phases: vec![phase], ..v1::Mix::default() }
    }

    pub fn new(parts: Arc<[Part]>, mix: &v1::Mix, epoch: Epoch) -> Result<Self, String> {
        let mixture = Mixture::new(mix, parts.len())?;
        let mut this = Self { parts, mixture, length: mix.epoch_size, epoch };
        if let Some(empty) = this.weighted().map(|it| &this.parts[it]).find(|it| it.length() == 0) {
            return Err(format!("the part {:?} has a weight, but no samples", empty.name));
        }
        if this.length == 0 {
            this.length = this.weighted().map(|part| this.parts[part].length()).sum();
        }
        match this.place(0) >= this.mixture.start().into() {
            true => Ok(this),
            false => Err("the first phase starts after the epoch does".into()),
        }
    }

    /// The parts that have a weight in any phase.
    pub fn weighted(&self) -> impl Iterator<Item = usize> {
        let has = |part: &usize| {
            self.mixture.phases().iter().any(|it| it.parts().binary_search(part).is_ok())
        };
        (0..self.parts.len()).filter(has)
    }

    fn place(&self, position: u64) -> u128 {
        u128::from(self.epoch.number) * u128::from(self.length) + u128::from(position)
    }

    /// The pass of a part that has given so many samples, and the position in it.
    fn pass(&self, part: usize, count: u128) -> (Epoch, u64) {
        let (part, length) = (&self.parts[part], u128::from(self.parts[part].length().max(1)));
        (self.epoch.of_pass(&part.name, (count / length) as u64), (count % length) as u64)
    }

    /// The pass that a part is in at the first of these positions, and its own positions among them.
    /// Those end with the pass.
    pub fn within(&self, part: usize, positions: Range<u64>) -> (Epoch, Range<u64>) {
        let count = |position: u64| self.mixture.count(part, self.place(position.min(self.length)));
        let (first, end) = (count(positions.start), count(positions.end));
        let (pass, start) = self.pass(part, first);
        let end =
            (u128::from(start) + end.saturating_sub(first)).min(self.parts[part].length().into());
        (pass, start..end as u64)
    }

    /// Past the end, the epoch starts over.
    pub fn samples(&self, positions: Range<u64>) -> Vec<u64> {
        let draw = |(position, offset)| {
            let (part, count) = self.mixture.at(self.place(position % self.length));
            let (pass, position) = self.pass(part, count);
            (part, pass, position, offset)
        };
        let mut draws: Vec<(_, _, _, usize)> = positions.zip(0..).map(draw).collect();
        draws.sort_unstable();
        let mut samples = vec![0; draws.len()];
        for row in draws.chunk_by(|a, b| (a.0, a.1, a.2 + 1) == (b.0, b.1, b.2)) {
            let (part, pass, first, _) = row[0];
            let own = self.parts[part].order(pass).samples(first..first + row.len() as u64);
            for (&(.., offset), sample) in row.iter().zip(own) {
                samples[offset] = self.parts[part].samples.start + sample;
            }
        }
        samples
    }
}
