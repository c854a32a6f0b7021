//! Keeps each stream's entries in the ledger, its pool's queue and its cohort up to date.
//!
//! A rank also depends on the time, on the share and on other streams. One that has become too good
//! is corrected when the stream is picked. One that has become too poor is corrected when the
//! stream is next read, or by a tick. A cohort's leaders are looked at one at a time, the hindmost
//! first, as the members behind them move on.

use std::time::Instant;

use super::{
    Scheduler, StreamId,
    cohorts::Member,
    ledger::Holding,
    queue::{Rank, Tier},
    stream::Stream,
};

impl<P> Scheduler<P> {
    /// Follows each change of a stream. Returns whether its rank has changed.
    pub(super) fn update(&mut self, id: StreamId, now: Instant) -> bool {
        let stream = &self.streams[&id];
        let old = stream.rank;
        self.ledger.record(id, Holding { stored: stream.stored, contested: stream.contested() });
        let vacated = self.enqueue(id, self.tier(stream, now));
        self.release_leader(vacated, now);
        self.update_needs(id, now);
        self.streams[&id].rank != old
    }

    /// Takes a stream out of its queue until its next update.
    pub(super) fn dequeue(&mut self, id: StreamId, now: Instant) {
        let vacated = self.enqueue(id, None);
        self.release_leader(vacated, now);
    }

    /// Leaving its cohort aside. `None` if it wants no shard.
    fn tier(&self, stream: &Stream<P>, now: Instant) -> Option<Tier> {
        let pool = self.pools.get(stream.pool)?;
        if stream.is_urgent() {
            Some(Tier::Short)
        } else if !self.wants_more(stream, pool) {
            None
        } else if pool.workers.are_contended() && stream.stored > self.share() / 2 {
            Some(Tier::Stocked)
        } else if stream.is_ahead(now) {
            Some(Tier::Ahead)
        } else {
            Some(Tier::Short)
        }
    }

    /// Returns the position in its cohort that it has left, if any.
    fn enqueue(&mut self, id: StreamId, mut tier: Option<Tier>) -> Option<Member> {
        let stream = self.streams.get_mut(&id).expect("only an open stream is ranked");
        let old_member = stream.member.take();
        if let Some(member) = old_member {
            self.cohorts.remove(member);
        }
        if tier == Some(Tier::Short)
            && let Some((cohort, position)) = stream.in_cohort()
        {
            let member = Member { cohort: (stream.pool, cohort.id), position, stream: id };
            stream.member = Some(member);
            if self.cohorts.add(member, cohort.slack) {
                tier = Some(Tier::Ahead);
            }
        }
        let (served, epoch, account) = (stream.served, stream.spec.epoch, stream.spec.account);
        let rank = tier.map(|tier| Rank { tier, served, stream: id, epoch, account });
        let old_rank = std::mem::replace(&mut stream.rank, rank);
        if old_rank.is_some() || rank.is_some() {
            self.pools.change(stream.pool, |pool| pool.queue.replace(old_rank, rank));
        }
        old_member.filter(|&old| stream.member != Some(old))
    }

    fn release_leader(&mut self, mut vacated: Option<Member>, now: Instant) {
        while let Some(leader) = vacated.and_then(|member| self.cohorts.leader_after(member)) {
            vacated = self.enqueue(leader, self.tier(&self.streams[&leader], now));
        }
    }
}
