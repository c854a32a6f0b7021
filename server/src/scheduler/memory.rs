//! Keeps finished batches within the budget.
//!
//! Each stream has an equal share. A shard starts only if its expected size fits, and room is made
//! by dropping batches, which are made again later. So a reader that stalls holds up nobody.
//!
//! The budget is exceeded only by batches that readers are taking at that moment: one that is
//! larger than the whole budget, and those that turned out larger than expected. Each reader then
//! holds one parcel at most. If it stalls it loses that too, unless no other reader holds any.
//!
//! A sequential stream keeps to its share as well. But its batches cannot be dropped, so they are
//! not counted against anyone else's claim, or it could hold up others by stalling.

use std::time::{Duration, Instant};

use super::{Scheduler, StreamId, stream::Stream};

/// How long the room for a running shard is kept from a waiting reader. A sample may hang for
/// minutes, and must not hold up other jobs for that long.
const RESERVATION: Duration = Duration::from_secs(1);

/// Why a stream wants room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claim {
    /// Its reader is waiting. It may take room from anyone.
    Urgent,
    /// To make batches ahead, within its share. It may take room from streams beyond theirs.
    Ahead,
}

impl<P> Scheduler<P> {
    /// The bytes of finished batches.
    pub fn stored(&self) -> u64 {
        self.streams.values().map(|stream| stream.stored).sum()
    }

    pub(super) fn share(&self) -> u64 {
        self.budget / self.streams.len().max(1) as u64
    }

    pub(super) fn make_room(
        &mut self,
        id: StreamId,
        bytes: u64,
        claim: Claim,
        now: Instant,
    ) -> bool {
        let (mut reserved, mut own) = (0, self.streams[&id].stored);
        for running in self.running.values() {
            if claim == Claim::Ahead || now.saturating_duration_since(running.since) < RESERVATION {
                reserved += running.shard.bytes;
            }
            if running.shard.stream == id {
                own += running.shard.bytes;
            }
        }
        if claim == Claim::Ahead && own + bytes > self.share() {
            return false;
        }
        // A batch larger than the budget passes alone.
        let Some(limit) = self.budget.saturating_sub(bytes).checked_sub(reserved) else {
            return false;
        };
        let floor = if claim == Claim::Urgent { 0 } else { self.share() };
        let (victims, enough) = self.victims(limit, floor, now);
        if enough {
            self.evict(victims);
        }
        enough
    }

    /// Drops what a shard that was larger than expected has put over the budget.
    pub(super) fn shed(&mut self, now: Instant) {
        let (victims, _) = self.victims(self.budget, 0, now);
        self.evict(victims);
    }

    /// Drops what readers were taking beyond the budget when they stalled. A parcel that is alone
    /// stays: it would only be made again as large.
    pub(super) fn shed_stalled(&mut self, now: Instant) {
        if self.streams.values().filter(|stream| stream.contested() > 0).nth(1).is_some() {
            self.shed(now);
        }
    }

    /// The parcels to drop to bring the stored bytes down to `limit`, and whether they suffice.
    /// They come from the streams that hold most, and from none that holds `floor` or less.
    fn victims(&self, limit: u64, floor: u64, now: Instant) -> (Vec<(StreamId, u64)>, bool) {
        let mut stored = self.streams.values().map(Stream::contested).sum::<u64>();
        let mut victims = Vec::new();
        if stored <= limit {
            return (victims, true);
        }
        let mut holders: Vec<_> =
            self.streams.iter().map(|(&id, s)| (s.contested(), id, s.evictable(now))).collect();
        while stored > limit {
            let Some(largest) = (0..holders.len()).max_by_key(|&index| holders[index].0) else {
                break;
            };
            let (held, id, parcels) = &mut holders[largest];
            match parcels.next().filter(|_| *held > floor) {
                Some((first, bytes)) => {
                    (*held, stored) = (*held - bytes, stored - bytes);
                    victims.push((*id, first));
                }
                None => drop(holders.swap_remove(largest)),
            }
        }
        (victims, stored <= limit)
    }

    fn evict(&mut self, victims: Vec<(StreamId, u64)>) {
        for (id, first) in victims {
            self.stream(id).evict(first);
        }
    }
}
