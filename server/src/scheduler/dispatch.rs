//! Gives idle workers their shards.
//!
//! The streams of a pool get equal worker time: the next shard goes to the one that has had least.
//! A stream that was idle starts level with the pool's clock, so it cannot save up. Streams whose
//! readers are kept waiting go before those that are only making batches ahead, or that
//! lead their cohort.

use std::time::Instant;

use super::{
    Action, Running, SHARD_TIME, Scheduler, Shard, StreamId, WorkerId, memory::Claim, queue::Tier,
};

impl<P> Scheduler<P> {
    pub(super) fn dispatch(&mut self, now: Instant) {
        self.recall_refused(now);
        while let Some((worker, id)) = self.pick_starved().or_else(|| self.pick(now)) {
            let claim = if self.streams[&id].is_urgent() { Claim::Urgent } else { Claim::Ahead };
            let shard = self.next_shard(id);
            if self.make_room(shard.bytes, claim, now) {
                self.start(worker, shard, now);
                self.recall_refused(now);
            } else if claim == Claim::Urgent {
                // Nobody goes before it now, or small batches would keep a large one out for ever.
                self.starved = Some(id);
                return;
            } else {
                self.dequeue(id, now);
                self.refused.insert(id);
            }
        }
    }

    /// Refused streams try again one at a time: the next one when this has found room.
    fn recall_refused(&mut self, now: Instant) {
        if let Some(id) = self.refused.pop_first() {
            self.update(id, now);
        }
    }

    fn pick_starved(&mut self) -> Option<(WorkerId, StreamId)> {
        let id = self.starved.take()?;
        let stream = self.streams.get(&id).filter(|stream| stream.is_urgent())?;
        let worker = self.pools.get(stream.pool)?.workers.nearest(stream.spec.epoch)?;
        Some((worker, id))
    }

    fn pick(&mut self, now: Instant) -> Option<(WorkerId, StreamId)> {
        loop {
            let pool = self.pools.next_in_turn()?;
            let first = self.pools[pool].queue.first().expect("a pool with a turn has a stream");
            if self.update(first.stream, now) {
                continue;
            }
            let Some((worker, rank)) = self.pools[pool].pair(now) else {
                self.pools.pass_over(pool);
                continue;
            };
            if rank == first || !self.update(rank.stream, now) {
                return Some((worker, rank.stream));
            }
        }
    }

    fn start(&mut self, worker: WorkerId, shard: Shard, now: Instant) {
        let id = shard.stream;
        let stream = self.streams.get_mut(&id).expect("the stream was just picked");
        let samples = (shard.batches.end - shard.batches.start) * stream.spec.batch_size;
        let mut charged = stream.pace.time(samples).max(SHARD_TIME / 10);
        self.shards += 1;
        self.pools.change(stream.pool, |pool| {
            charged += pool.workers.occupy(worker, stream.spec.epoch, now);
            // The clock waits for a stream that is passed over, which so keeps what it is owed.
            let first = pool.queue.first().filter(|first| first.tier == Tier::Short);
            pool.clock = pool.clock.max(first.map_or(stream.served, |first| first.served));
            pool.turn = self.shards;
            stream.served = stream.served.max(pool.clock) + charged;
        });
        stream.start(&shard);
        self.ledger.reserve(&shard, now);
        let running = Running { pool: stream.pool, shard: shard.clone(), since: now, charged };
        self.running.insert(worker, running);
        self.update(id, now);

        if self.appetite(id) > 0 {
            self.actions.push_back(Action::Wake(id));
        }
        self.actions.push_back(Action::Run(worker, shard));
    }
}
