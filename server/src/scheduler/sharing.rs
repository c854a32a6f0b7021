//! Has a batch made once for all streams that want it at about the same time.
//!
//! A stream that is due for a shard first looks whether another has its next batches. It then takes
//! them if they are kept, or *rides* on the shard that is making them. Either way they count as its
//! own from then on, so no stream depends on how fast another is read.
//!
//! A batch that has failed is never shared, since each stream has its own limit on skips.

use std::{ops::Range, sync::Arc, time::Instant};

use super::{
    Parcel, Running, Scheduler, Shard, Sharing, StreamId, WorkerId,
    stream::{Slice, Stream},
    tracks::{Entry, Key, LINGER},
};

/// A stream's part in a shard of another's.
#[derive(Debug)]
pub struct Ride {
    stream: StreamId,
    /// By the rider's numbers.
    batches: Range<u64>,
    /// How many of the shard's batches come before them.
    skip: u64,
    bytes: u64,
}

impl<P> Stream<P> {
    /// The track of a batch, its number there, and how many batches from it on may be shared.
    fn on_track(&self, batch: u64) -> Option<(Key, u64, u64)> {
        let (stretch, _) = self.stretches.iter().find(|(it, _)| it.batches.contains(&batch))?;
        let troubled = self.troubles.next_from(batch).map_or(u64::MAX, |(batch, _)| batch);
        let count = stretch.batches.end.min(troubled) - batch;
        (count > 0).then(|| ((self.pool, stretch.track), stretch.number(batch), count))
    }
}

impl<P> Scheduler<P> {
    /// Whether another reader is, or has lately been, at the same batches.
    pub fn has_company(&self, id: StreamId) -> bool {
        let stream = &self.streams[&id];
        let first = stream.stretches.first();
        first.is_some_and(|(stretch, _)| self.tracks.readers((stream.pool, stretch.track)) > 1)
    }

    /// The streams that wait for a worker's shard.
    pub fn waiting_for(&self, worker: WorkerId) -> Vec<StreamId> {
        let Some(running) = self.running.get(&worker) else { return Vec::new() };
        running.rides.iter().map(|ride| ride.stream).chain([running.shard.stream]).collect()
    }

    pub(super) fn join_tracks(&mut self, id: StreamId, sharing: Sharing) {
        let stream = self.streams.get_mut(&id).expect("it was just opened");
        for stretch in sharing.stretches {
            self.tracks.join((stream.pool, stretch.track), sharing.reader);
            stream.stretches.push((stretch, None));
        }
        (stream.reader, stream.is_part) = (sharing.reader, sharing.is_part);
    }

    pub(super) fn leave_tracks(&mut self, id: StreamId, stream: Stream<P>, now: Instant) {
        for (stretch, need) in &stream.stretches {
            let key = (stream.pool, stretch.track);
            let resumes = stream.is_part.then(|| stretch.number(stretch.batches.end));
            self.tracks.leave(key, (stream.reader, id), *need, resumes, now);
        }
    }

    /// Follows each change of a stream, once it has been ranked.
    pub(super) fn update_needs(&mut self, id: StreamId, now: Instant) {
        let stream = self.streams.get_mut(&id).expect("only an open stream is updated");
        let is_away = stream.suspended || stream.is_unread_for(LINGER, now);
        for index in 0..stream.stretches.len() {
            let (stretch, old) = &stream.stretches[index];
            // Until it closes, a part holds the place from which its reader will go on.
            let end = Some(stretch.batches.end).filter(|_| stream.is_part);
            let next = stream.first_to_do(&stretch.batches).or(end).filter(|_| !is_away);
            let new = next.map(|batch| stretch.number(batch));
            if new != *old {
                self.tracks.move_need((stream.pool, stretch.track), id, *old, new);
                stream.stretches[index].1 = new;
            }
        }
        let next = stream.todo().filter(|_| stream.rank.is_some());
        if let Some((key, number, _)) = next.and_then(|todo| stream.on_track(todo.start))
            && self.tracks.find(key, number).is_some()
        {
            self.borrowers.insert(id);
        }
    }

    /// The most batches from this one on that a shard may have, so that it repeats no other's.
    pub(super) fn unshared(&self, stream: &Stream<P>, batch: u64) -> u64 {
        let on_track = stream.on_track(batch);
        on_track.map_or(u64::MAX, |(key, number, count)| count.min(self.tracks.gap(key, number)))
    }

    pub(super) fn serve_borrowers(&mut self, now: Instant) {
        while let Some(id) = self.borrowers.pop_first() {
            if self.streams.get(&id).is_some_and(|stream| stream.rank.is_some()) {
                self.borrow(id, now);
            }
        }
    }

    /// Gives a stream its next batches from another's, and returns whether there were any.
    pub(super) fn borrow(&mut self, id: StreamId, now: Instant) -> bool {
        let stream = self.streams.get_mut(&id).expect("only an open stream borrows");
        let Some(todo) = stream.todo() else { return false };
        let Some((key, number, most)) = stream.on_track(todo.start) else { return false };
        let Some((found, entry)) = self.tracks.find(key, number) else { return false };
        let count = most.min(todo.end - todo.start).min(found.end - number);
        let (batches, skip) = (todo.start..todo.start + count, number - found.start);
        match entry {
            Entry::Running { worker, .. } => {
                let running = self.running.get_mut(worker).expect("its entry ends with it");
                let bytes = running.shard.bytes;
                stream.start(&batches, bytes);
                running.rides.push(Ride { stream: id, batches, skip, bytes });
                self.update(id, now);
            }
            Entry::Kept { parcel, .. } => {
                stream.start(&batches, 0);
                let slices = Slice::of(std::slice::from_ref(parcel), skip..skip + count);
                stream.store(&batches, 0, slices);
                self.wake(id, now);
                self.shed(now);
            }
        }
        true
    }

    /// Lets others ride on a shard that is about to start. Returns its track and its first number there.
    pub(super) fn list(&mut self, shard: &Shard, worker: WorkerId) -> Option<(Key, u64)> {
        let (key, first, _) = self.streams[&shard.stream].on_track(shard.batches.start)?;
        let numbers = first..first + (shard.batches.end - shard.batches.start);
        self.borrowers.extend(self.tracks.start(key, numbers, worker));
        Some((key, first))
    }

    /// Passes on what a shard has made. A rider has to make the rest itself.
    pub(super) fn pass_on(&mut self, running: &Running, made: &[Arc<Parcel<P>>], now: Instant) {
        let Some((key, first)) = running.listed else { return };
        self.tracks.finish(key, first, made, now);
        for Ride { stream: id, batches, skip, bytes } in &running.rides {
            let Some(stream) = self.streams.get_mut(id) else { continue };
            let own = *skip..skip + (batches.end - batches.start);
            stream.store(batches, *bytes, Slice::of(made, own));
            if let Some(pool) = self.pools.get(stream.pool).filter(|_| !made.is_empty()) {
                stream.pace = pool.pace;
            }
            self.wake(*id, now);
        }
    }
}
