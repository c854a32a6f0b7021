//! The streams of one pool that want a shard, in the order in which they are to get one.

use std::{collections::BTreeSet, time::Duration};

use super::StreamId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Its reader is short of batches.
    Short,
    /// Its reader is the slower side, or it leads its cohort.
    Ahead,
    /// It has so many batches that a switch of epoch for its sake would not pay.
    Stocked,
}

/// The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub tier: Tier,
    pub served: Duration,
    pub stream: StreamId,
    pub epoch: u64,
}

#[derive(Debug, Default)]
pub struct Queue {
    all: BTreeSet<Rank>,
    by_epoch: BTreeSet<(u64, Rank)>,
}

impl Queue {
    pub fn replace(&mut self, old: Option<Rank>, new: Option<Rank>) {
        if old == new {
            return;
        }
        if let Some(old) = old {
            self.all.remove(&old);
            self.by_epoch.remove(&(old.epoch, old));
        }
        if let Some(new) = new {
            self.all.insert(new);
            self.by_epoch.insert((new.epoch, new));
        }
    }

    pub fn first(&self) -> Option<Rank> {
        self.all.first().copied()
    }

    pub fn first_in(&self, epoch: u64) -> Option<Rank> {
        let least = Rank { tier: Tier::Short, served: Duration::ZERO, stream: StreamId(0), epoch };
        let (_, first) = self.by_epoch.range((epoch, least)..).next()?;
        Some(*first).filter(|first| first.epoch == epoch)
    }
}
