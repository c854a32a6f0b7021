//! Running totals of the bytes that streams hold and that running shards are expected to add.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::{Shard, StreamId};

/// How long the room for a running shard is kept from a waiting reader. A sample may hang for
/// minutes, and must not hold up other jobs for that long.
const RESERVATION: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    pub stored: u64,
    /// The part of that which could be dropped.
    pub contested: u64,
}

#[derive(Debug, Default)]
pub struct Ledger {
    total: Holding,
    holdings: BTreeMap<StreamId, Holding>,
    /// The streams that have contested bytes, by how many.
    holders: BTreeSet<(u64, StreamId)>,
    reserved: u64,
    /// The start and the bytes of each shard that was young when last looked at, by its serial.
    young: BTreeMap<u64, (Instant, u64)>,
    young_bytes: u64,
}

impl Ledger {
    pub fn total(&self) -> Holding {
        self.total
    }

    /// Their contested bytes, the most first.
    pub fn holders(&self) -> impl ExactSizeIterator<Item = (u64, StreamId)> {
        self.holders.iter().rev().copied()
    }

    pub fn record(&mut self, id: StreamId, new: Holding) {
        let old = match new.stored {
            0 => self.holdings.remove(&id),
            _ => self.holdings.insert(id, new),
        };
        let old = old.unwrap_or_default();
        if old == new {
            return;
        }
        self.total.stored = self.total.stored - old.stored + new.stored;
        self.total.contested = self.total.contested - old.contested + new.contested;
        self.holders.remove(&(old.contested, id));
        if new.contested > 0 {
            self.holders.insert((new.contested, id));
        }
    }

    pub fn reserve(&mut self, shard: &Shard, now: Instant) {
        self.reserved += shard.bytes;
        self.young.insert(shard.serial, (now, shard.bytes));
        self.young_bytes += shard.bytes;
    }

    pub fn release(&mut self, shard: &Shard) {
        self.reserved -= shard.bytes;
        if self.young.remove(&shard.serial).is_some() {
            self.young_bytes -= shard.bytes;
        }
    }

    /// For all running shards.
    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    /// For the shards whose room is still kept from a waiting reader.
    pub fn reserved_lately(&mut self, now: Instant) -> u64 {
        while let Some(oldest) = self.young.first_entry()
            && now.saturating_duration_since(oldest.get().0) >= RESERVATION
        {
            self.young_bytes -= oldest.remove().1;
        }
        self.young_bytes
    }
}
