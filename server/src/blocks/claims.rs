//! Which epochs still have a use for which blocks.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Instant,
};

use shardfeed_order::{Epoch, Windowed};

/// Where the open reads of a dataset are.
#[derive(Clone, Debug, Default)]
pub struct ReadPositions {
    pub(super) reads: u64,
    /// For each epoch, the lowest position that is not delivered yet.
    least: HashMap<Epoch, u64>,
}

impl ReadPositions {
    pub fn add(&mut self, epoch: Epoch, position: u64) {
        self.reads += 1;
        let least = self.least.entry(epoch).or_insert(position);
        *least = position.min(*least);
    }

    /// How many shuffles are being read, each of which has a window of its own.
    pub(super) fn jobs(&self) -> u64 {
        let seeds = self.least.keys().filter(|epoch| epoch.shuffle).map(|epoch| epoch.seed);
        seeds.collect::<HashSet<_>>().len() as u64
    }
}

#[derive(Debug, Default)]
pub struct Claims {
    epochs: HashMap<Epoch, OfEpoch>,
    /// For each block, how many epochs claim it.
    counts: HashMap<u32, u32>,
}

#[derive(Debug)]
struct OfEpoch {
    by_turn: BTreeMap<u32, Claim>,
    used: Instant,
}

#[derive(Clone, Copy, Debug)]
pub struct Claim {
    epoch: Epoch,
    turn: u32,
    pub block: u32,
    /// The position from which its epoch needs the block no more.
    until: u64,
}

impl Claims {
    pub fn add(&mut self, order: &Windowed, turn: u32, now: Instant) {
        let (epoch, block) = (order.epoch, order.block(turn));
        let own =
            self.epochs.entry(epoch).or_insert(OfEpoch { by_turn: BTreeMap::new(), used: now });
        own.used = now;
        own.by_turn.entry(turn).or_insert_with(|| {
            *self.counts.entry(block).or_default() += 1;
            Claim { epoch, turn, block, until: order.needed_until(turn) }
        });
    }

    /// How many epochs claim the block.
    pub fn count(&self, block: u32) -> u32 {
        self.counts.get(&block).copied().unwrap_or(0)
    }

    pub fn remove(&mut self, Claim { epoch, turn, block, .. }: Claim) {
        let own = self.epochs.get_mut(&epoch).expect("it was just seen");
        own.by_turn.remove(&turn);
        if own.by_turn.is_empty() {
            self.epochs.remove(&epoch);
        }
        match self.count(block) {
            1 => self.counts.remove(&block),
            count => self.counts.insert(block, count - 1),
        };
    }

    /// Those that no read needs: first of the epochs that nobody reads, then those that all have passed.
    pub fn lapsed<'a>(&'a self, reads: &'a ReadPositions) -> impl Iterator<Item = Claim> + 'a {
        let mut epochs: Vec<_> =
            self.epochs.iter().map(|(epoch, own)| (reads.least.get(epoch), own)).collect();
        epochs.sort_by_key(|(least, own)| (least.is_some(), own.used));
        epochs.into_iter().flat_map(|(least, own)| {
            let is_passed = move |claim: &Claim| least.is_none_or(|&at| claim.until <= at);
            own.by_turn.values().copied().take_while(is_passed)
        })
    }

    /// Those of the epochs that nobody reads, and that were last used before this time.
    pub fn abandoned(&self, reads: &ReadPositions, before: Instant) -> Vec<Claim> {
        let unread = self.epochs.iter().filter(|(epoch, _)| !reads.least.contains_key(epoch));
        let old = unread.filter(|(_, own)| own.used < before);
        old.flat_map(|(_, own)| own.by_turn.values().copied()).collect()
    }
}
