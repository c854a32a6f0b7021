//! Gives idle workers their shards.
//!
//! The [queue](super::queue) of a pool says whose turn it is. Streams whose readers are kept waiting
//! go before those that are only making batches ahead, or that lead their cohort.

use std::time::Instant;

use super::{Action, Running, SHARD_TIME, Scheduler, Shard, StreamId, WorkerId, memory::Claim};

impl<P> Scheduler<P> {
    pub(super) fn dispatch(&mut self, now: Instant) {
        self.recall_refused(now);
        loop {
            self.serve_borrowers(now);
            let Some((worker, id)) = self.pick_starved().or_else(|| self.pick(now)) else { break };
            if self.borrow(id, now) {
                continue;
            }
            let claim = if self.streams[&id].is_urgent() { Claim::Urgent } else { Claim::Ahead };
            let shard = self.next_shard(id);
            if self.make_room(shard.bytes, claim, now) {
                self.start(worker, shard, now);
                self.recall_refused(now);
            } else if claim == Claim::Urgent {
                // Nobody goes before it now, or small batches would keep a large one out for ever.
                self.starved = Some(id);
                break;
            } else {
                self.dequeue(id, now);
                self.refused.insert(id);
            }
        }
        self.serve_borrowers(now);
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
        let (id, listed) = (shard.stream, self.list(&shard, worker));
        let stream = self.streams.get_mut(&id).expect("the stream was just picked");
        let samples = (shard.batches.end - shard.batches.start) * stream.spec.batch_size;
        let mut charged = stream.pace.time(samples).max(SHARD_TIME / 10);
        self.shards += 1;
        self.pools.change(stream.pool, |pool| {
            charged += pool.workers.occupy(worker, stream.spec.epoch, now);
            pool.turn = self.shards;
            stream.served = pool.queue.charge(stream.spec.account, stream.served, charged);
        });
        stream.start(&shard.batches, shard.bytes);
        self.ledger.reserve(&shard, now);
        let running = Running {
            pool: stream.pool,
            shard: shard.clone(),
            since: now,
            charged,
            listed,
            rides: Vec::new(),
        };
        self.running.insert(worker, running);
        self.update(id, now);

        if self.appetite(id) > 0 {
            self.actions.push_back(Action::Wake(id));
        }
        self.actions.push_back(Action::Run(worker, shard));
    }
}
