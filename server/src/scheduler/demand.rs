//! How far ahead of its reader a stream's batches are made, and which go into its next shard.

use std::ops::Range;

use super::{Retry, Scheduler, Shard, StreamId, pool::Pool, stream::Stream};

/// A stream whose reader is the slower side stops making batches ahead at this many ready bytes or
/// parcels, but not before it has two parcels for each worker. More would only cool the caches.
const AHEAD_BYTES: u64 = 32 << 20;
const AHEAD_PARCELS: usize = 128;

impl<P> Scheduler<P> {
    /// How many batches an open-ended stream should be given now, to keep its workers supplied
    /// while its reader is away. It asks seldom and for many.
    pub fn appetite(&self, id: StreamId) -> u64 {
        let stream = &self.streams[&id];
        if !stream.can_grow() || stream.suspended {
            return 0;
        }
        let workers = self.pools.get(stream.pool).map_or(0, |pool| pool.size as u64);
        let enough = 2 * workers * stream.pace.batches_per_shard(stream.spec.batch_size);
        let waiting = stream.todo().map_or(0, |todo| stream.spec.batches - todo.start);
        if waiting < enough { 2 * enough - waiting } else { 0 }
    }

    /// Whether it is to have a shard that its reader is not waiting for.
    pub(super) fn wants_more(&self, stream: &Stream<P>, pool: &Pool) -> bool {
        // Past its limit on skips a stream is bound to fail, and each skip holds a report.
        let doomed = stream.troubles.skipped() > stream.spec.max_skipped;
        if stream.dormant || doomed {
            return false;
        }
        let Some(batches) = self.next_batches(stream, pool) else { return false };
        let fits = stream.stored + stream.reserved + bytes_of(stream, &batches) <= self.share();
        // Its batches must last while the workers are in another epoch.
        fits && (pool.workers.are_contended() || !has_enough(stream, pool))
    }

    pub(super) fn next_shard(&self, id: StreamId) -> Shard {
        let stream = &self.streams[&id];
        let batches = self.next_batches(stream, &self.pools[stream.pool]);
        let batches = batches.expect("the stream was picked for having work");
        let retry = match stream.troubles.next_from(batches.start) {
            Some((batch, retry)) if batch == batches.start => retry.clone(),
            _ => Retry::default(),
        };
        Shard { serial: self.shards, stream: id, bytes: bytes_of(stream, &batches), batches, retry }
    }

    fn next_batches(&self, stream: &Stream<P>, pool: &Pool) -> Option<Range<u64>> {
        let todo = stream.todo()?;
        let batch_size = stream.spec.batch_size;
        let workers = pool.size as u64;
        // A batch that has failed before is alone in its shard.
        let troubled = stream.troubles.next_from(todo.start).map_or(u64::MAX, |(batch, _)| batch);
        let count = (stream.pace.batches_per_shard(batch_size))
            // Leave work and room for the other workers.
            .min((todo.end - todo.start).div_ceil(workers))
            .min(self.share() / (2 * workers) / stream.pace.bytes(batch_size).max(1))
            .min(troubled - todo.start)
            .min(self.unshared(stream, todo.start))
            .max(1);
        Some(todo.start..todo.start + count)
    }
}

fn bytes_of<P>(stream: &Stream<P>, batches: &Range<u64>) -> u64 {
    (batches.end - batches.start) * stream.pace.bytes(stream.spec.batch_size)
}

fn has_enough<P>(stream: &Stream<P>, pool: &Pool) -> bool {
    let is_enough = |parcels, bytes| {
        parcels >= 2 * pool.size && (bytes >= AHEAD_BYTES || parcels >= AHEAD_PARCELS)
    };
    if !is_enough(stream.parcels(), stream.stored) {
        return false;
    }
    let mut bytes = 0;
    stream.ready().zip(1..).any(|((_, parcel), parcels)| {
        bytes += parcel.bytes;
        is_enough(parcels, bytes)
    })
}
