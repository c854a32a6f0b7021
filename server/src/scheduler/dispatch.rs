//! Gives idle workers their shards.
//!
//! The streams of a pool get equal worker time: the next shard goes to the one that has had least.
//! A stream that was idle starts level with the pool's clock, so it cannot save up. Streams whose
//! readers are kept waiting go before those that are only making batches ahead, or that
//! lead their cohort.
//!
//! Pools compete only for memory. Their clocks have nothing to do with each other, so they take
//! turns.

use std::{collections::BTreeMap, time::Instant};

use super::{
    Action, Cohort, Extent, Retry, Running, Scheduler, Shard, StreamId, memory::Claim,
    stream::Stream,
};

/// A stream whose reader is the slower side stops making batches ahead at this many ready bytes or
/// parcels, but not before it has two parcels for each worker. More would only cool the caches.
const AHEAD_BYTES: u64 = 32 << 20;
const AHEAD_PARCELS: usize = 128;
/// In multiples of a cohort's slack.
const COHORT_REACH: u64 = 16;

impl<P> Scheduler<P> {
    pub(super) fn dispatch(&mut self, now: Instant) {
        let mut refused = Vec::new();
        while let Some(id) = self.pick(&refused, now) {
            let stream = &self.streams[&id];
            let urgent = stream.is_urgent();
            let shard = self.next_shard(id, stream);
            let claim = if urgent { Claim::Urgent } else { Claim::Ahead };
            if self.make_room(id, shard.bytes, claim, now) {
                self.start(shard, now);
            } else if urgent {
                // Nobody goes before it now, or small batches would keep a large one out for ever.
                self.starved = Some(id);
                return;
            } else {
                refused.push(id);
            }
        }
    }

    /// How many batches an open-ended stream should be given now, to keep its workers supplied
    /// while its reader is away. It asks seldom and for many.
    pub fn appetite(&self, id: StreamId) -> u64 {
        let stream = &self.streams[&id];
        let workers = self.pools[&stream.pool].size as u64;
        let enough = 2 * workers * stream.pace.batches_per_shard(stream.spec.batch_size);
        let waiting = stream.todo().map_or(0, |todo| stream.spec.batches - todo.start);
        if stream.spec.extent == Extent::Open && waiting < enough {
            2 * enough - waiting
        } else {
            0
        }
    }

    fn pick(&mut self, refused: &[StreamId], now: Instant) -> Option<StreamId> {
        let has_worker = |stream: &Stream<P>| !self.pools[&stream.pool].idle.is_empty();
        let starved = self.starved.take().filter(|id| {
            self.streams.get(id).is_some_and(|stream| stream.is_urgent() && has_worker(stream))
        });
        starved.or_else(|| {
            let streams = self.streams.iter().filter(|(id, stream)| {
                has_worker(stream) && !refused.contains(id) && self.wants_more(stream)
            });
            let mut last = BTreeMap::new();
            for (cohort, position) in streams.clone().filter_map(|(_, stream)| stream.in_cohort()) {
                last.entry(cohort.id)
                    .and_modify(|at: &mut u64| *at = position.min(*at))
                    .or_insert(position);
            }
            // One that is very far behind is another job, and is not waited for.
            let leads = |(cohort, position): (Cohort, u64)| {
                (1..COHORT_REACH).contains(&((position - last[&cohort.id]) / cohort.slack))
            };
            let rank = |stream: &Stream<P>| {
                let ahead = stream.is_ahead(now) || stream.in_cohort().is_some_and(leads);
                (ahead, self.pools[&stream.pool].turn, stream.served)
            };
            streams.min_by_key(|(_, stream)| rank(stream)).map(|(&id, _)| id)
        })
    }

    fn wants_more(&self, stream: &Stream<P>) -> bool {
        if stream.is_urgent() {
            return true;
        }
        // Past its limit on skips a stream is bound to fail, and each skip holds a report.
        let doomed = stream.troubles.skipped() > stream.spec.max_skipped;
        let too_large = stream.stored + stream.pace.bytes(stream.spec.batch_size) > self.share();
        if stream.dormant || doomed || too_large || stream.todo().is_none() {
            return false;
        }
        let least = 2 * self.pools[&stream.pool].size;
        let mut bytes = 0;
        !stream.ready().zip(1..).any(|((_, parcel), count)| {
            bytes += parcel.bytes;
            count >= least && (bytes >= AHEAD_BYTES || count >= AHEAD_PARCELS)
        })
    }

    fn next_shard(&self, id: StreamId, stream: &Stream<P>) -> Shard {
        let todo = stream.todo().expect("the stream was picked for having work");
        let batch_size = stream.spec.batch_size;
        let workers = self.pools[&stream.pool].size as u64;
        let batch_bytes = stream.pace.bytes(batch_size);
        let mut count = (stream.pace.batches_per_shard(batch_size))
            // Leave work and room for the other workers.
            .min((todo.end - todo.start).div_ceil(workers))
            .min(self.share() / (2 * workers) / batch_bytes.max(1))
            .max(1);
        let mut retry = Retry::default();
        match stream.troubles.next_from(todo.start) {
            Some((batch, its_retry)) if batch == todo.start => {
                (count, retry) = (1, its_retry.clone())
            }
            Some((batch, _)) => count = count.min(batch - todo.start),
            None => {}
        }
        let batches = todo.start..todo.start + count;
        Shard { serial: self.shards, stream: id, batches, bytes: count * batch_bytes, retry }
    }

    fn start(&mut self, shard: Shard, now: Instant) {
        let stream = self.streams.get_mut(&shard.stream).expect("the stream was just picked");
        let pool = self.pools.get_mut(&stream.pool).expect("it has a stream");
        let worker = pool.idle.pop().expect("the stream was picked for having a worker");

        let samples = (shard.batches.end - shard.batches.start) * stream.spec.batch_size;
        let charged = stream.pace.time(samples).max(super::SHARD_TIME / 10);
        pool.clock = pool.clock.max(stream.served);
        stream.served = pool.clock + charged;
        stream.start(shard.batches.clone());

        self.shards += 1;
        pool.turn = self.shards;
        let running = Running { pool: stream.pool, shard: shard.clone(), since: now, charged };
        self.running.insert(worker, running);
        if self.appetite(shard.stream) > 0 {
            self.actions.push_back(Action::Wake(shard.stream));
        }
        self.actions.push_back(Action::Run(worker, shard));
    }
}
