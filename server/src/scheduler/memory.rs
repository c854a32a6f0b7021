//! Keeps finished batches within the budget.
//!
//! Each stream has an equal share. A shard starts only if its expected size fits, and room is made
//! by dropping batches, which are made again later. So a reader that stalls holds up nobody.
//!
//! The budget is exceeded only by batches that readers are taking at that moment: one that is
//! larger than the whole budget, and those that turned out larger than expected. Each reader then
//! holds one parcel at most. If it stalls it loses that too, unless no other reader holds any.
//!
//! Parcels that are [kept](super::tracks) for other readers have only the room that is left over.
//!
//! A sequential stream keeps to its share as well. But its batches cannot be dropped, so they are
//! not counted against anyone else's claim, or it could hold up others by stalling.

use std::{collections::BinaryHeap, time::Instant};

use super::{Scheduler, StreamId};

/// Why a stream wants room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claim {
    /// Its reader is waiting. It may take room from anyone.
    Urgent,
    /// To make batches ahead, within its share. It may take room from streams beyond theirs.
    Ahead,
}

impl<P> Scheduler<P> {
    /// The bytes of finished batches. One that is shared counts once for each that holds it.
    pub fn stored(&self) -> u64 {
        self.ledger.total().stored + self.tracks.bytes()
    }

    /// The bytes that running shards are expected to take.
    pub fn reserved(&self) -> u64 {
        self.ledger.reserved()
    }

    pub(super) fn share(&self) -> u64 {
        self.budget / self.sharing.max(1)
    }

    pub(super) fn make_room(&mut self, bytes: u64, claim: Claim, now: Instant) -> bool {
        let (reserved, floor) = match claim {
            Claim::Urgent => (self.ledger.reserved_lately(now), 0),
            Claim::Ahead => (self.ledger.reserved(), self.share()),
        };
        // A batch larger than the budget passes alone.
        let Some(limit) = self.budget.saturating_sub(bytes).checked_sub(reserved) else {
            return false;
        };
        let (victims, enough) = self.victims(limit, floor, now);
        if enough {
            self.evict(victims, limit, now);
        }
        enough
    }

    /// Drops what a shard that was larger than expected has put over the budget.
    pub(super) fn shed(&mut self, now: Instant) {
        let (victims, _) = self.victims(self.budget, 0, now);
        self.evict(victims, self.budget, now);
    }

    /// Drops what readers were taking beyond the budget when they stalled. A parcel that is alone
    /// stays: it would only be made again as large.
    pub(super) fn shed_stalled(&mut self, now: Instant) {
        if self.ledger.holders().len() > 1 {
            self.shed(now);
        }
    }

    /// The parcels to drop to bring the stored bytes down to `limit`, and whether they suffice.
    /// They come from the streams that hold most, and from none that holds `floor` or less.
    fn victims(&self, limit: u64, floor: u64, now: Instant) -> (Vec<(StreamId, u64)>, bool) {
        let mut stored = self.ledger.total().contested;
        let mut victims = Vec::new();
        let mut holders = self.ledger.holders();
        // What each would still hold, and the batch from which on it has nothing more to give. One
        // holder joins in each round, so the largest is always among them.
        let mut largest = BinaryHeap::new();
        while stored > limit {
            largest.extend(holders.next().map(|(held, id)| (held, id, u64::MAX)));
            let Some((held, id, end)) = largest.pop().filter(|(held, ..)| *held > floor) else {
                break;
            };
            if let Some((first, bytes)) = self.streams[&id].evictable_before(end, now) {
                stored -= bytes;
                victims.push((id, first));
                largest.push((held - bytes, id, first));
            }
        }
        (victims, stored <= limit)
    }

    fn evict(&mut self, victims: Vec<(StreamId, u64)>, limit: u64, now: Instant) {
        for (id, first) in victims {
            self.stream(id).evict(first);
            self.update(id, now);
        }
        self.tracks.trim(limit.saturating_sub(self.ledger.total().contested));
    }
}
