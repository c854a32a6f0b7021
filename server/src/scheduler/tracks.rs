//! The batches that one stream may take from another: those being made, and those kept for a reader
//! that is behind.
//!
//! A *track* is a numbered series of batches that are the same for whoever reads them. Nothing is kept
//! for a track with one reader, and what is kept is the first to go when memory is needed.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Parcel, PoolId, ReaderId, StreamId, TrackId, WorkerId};

/// How long batches are kept for a reader, and how long one that does not read is kept in mind.
pub const LINGER: Duration = Duration::from_secs(60);

pub type Key = (PoolId, TrackId);

#[derive(Debug)]
pub enum Entry<P> {
    Running { end: u64, worker: WorkerId },
    Kept { parcel: Arc<Parcel<P>>, serial: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Needer {
    Stream(StreamId),
    /// Its next stream will go on from there.
    Reader(ReaderId),
}

#[derive(Debug, Default)]
struct Reader {
    streams: u64,
    /// Where and when its last stream has ended, if another is to follow.
    left: Option<(u64, Instant)>,
}

#[derive(Debug)]
struct Track<P> {
    readers: BTreeMap<ReaderId, Reader>,
    /// The lowest batch that each still lacks.
    needs: BTreeSet<(u64, Needer)>,
    /// By their first batch. They never overlap.
    entries: BTreeMap<u64, Entry<P>>,
}

#[derive(Debug)]
pub struct Tracks<P> {
    all: BTreeMap<Key, Track<P>>,
    /// Where each kept parcel is and since when, by its serial.
    kept: BTreeMap<u64, (Key, u64, Instant)>,
    serials: u64,
    bytes: u64,
}

impl<P> Entry<P> {
    fn end(&self, first: u64) -> u64 {
        match self {
            Self::Running { end, .. } => *end,
            Self::Kept { parcel, .. } => first + parcel.batches,
        }
    }
}

impl<P> Track<P> {
    /// No batch before this one is needed.
    fn first_needed(&self) -> u64 {
        self.needs.first().map_or(u64::MAX, |&(batch, _)| batch)
    }
}

impl<P> Tracks<P> {
    pub fn new() -> Self {
        Self { all: BTreeMap::new(), kept: BTreeMap::new(), serials: 0, bytes: 0 }
    }

    /// Of the kept parcels.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn readers(&self, key: Key) -> usize {
        self.all[&key].readers.len()
    }

    pub fn join(&mut self, key: Key, reader: ReaderId) {
        let track = self.all.entry(key).or_insert_with(|| Track {
            readers: BTreeMap::new(),
            needs: BTreeSet::new(),
            entries: BTreeMap::new(),
        });
        track.readers.entry(reader).or_default().streams += 1;
    }

    /// One of a reader's streams has closed. Another may follow, from the batch `resumes` on.
    pub fn leave(
        &mut self,
        key: Key,
        (id, stream): (ReaderId, StreamId),
        need: Option<u64>,
        resumes: Option<u64>,
        now: Instant,
    ) {
        let track = self.track(key);
        if let Some(batch) = need {
            track.needs.remove(&(batch, Needer::Stream(stream)));
        }
        let reader = track.readers.get_mut(&id).expect("it has joined");
        reader.streams -= 1;
        if let Some((batch, _)) = reader.left {
            track.needs.remove(&(batch, Needer::Reader(id)));
        }
        reader.left = resumes.map(|batch| (batch, now));
        track.needs.extend(resumes.map(|batch| (batch, Needer::Reader(id))));
        if reader.streams == 0 && resumes.is_none() {
            track.readers.remove(&id);
        }
        self.drop_unneeded(key);
    }

    pub fn move_need(&mut self, key: Key, id: StreamId, old: Option<u64>, new: Option<u64>) {
        let needs = &mut self.track(key).needs;
        if let Some(old) = old {
            needs.remove(&(old, Needer::Stream(id)));
        }
        needs.extend(new.map(|batch| (batch, Needer::Stream(id))));
        self.drop_unneeded(key);
    }

    /// The entry that has this batch, with its batches.
    pub fn find(&self, key: Key, batch: u64) -> Option<(Range<u64>, &Entry<P>)> {
        let (&first, entry) = self.all[&key].entries.range(..=batch).next_back()?;
        Some((first..entry.end(first), entry)).filter(|(batches, _)| batch < batches.end)
    }

    /// How many batches from this one on have no entry, if this one has none.
    pub fn gap(&self, key: Key, batch: u64) -> u64 {
        let next = self.all[&key].entries.range(batch + 1..).next();
        next.map_or(u64::MAX, |(first, _)| first - batch)
    }

    /// Returns the streams that need one of these batches next.
    pub fn start(&mut self, key: Key, batches: Range<u64>, worker: WorkerId) -> Vec<StreamId> {
        let track = self.track(key);
        track.entries.insert(batches.start, Entry::Running { end: batches.end, worker });
        let at = |batch| (batch, Needer::Stream(StreamId(0)));
        let stream = |&(_, needer): &(u64, Needer)| match needer {
            Needer::Stream(id) => Some(id),
            Needer::Reader(_) => None,
        };
        track.needs.range(at(batches.start)..at(batches.end)).filter_map(stream).collect()
    }

    /// Ends the shard that starts with the batch `first`, and keeps what is needed of it.
    pub fn finish(&mut self, key: Key, mut first: u64, parcels: &[Arc<Parcel<P>>], now: Instant) {
        let track = self.all.get_mut(&key).expect("it has a shard");
        track.entries.remove(&first);
        for parcel in parcels {
            if track.readers.len() > 1 && track.first_needed() < first + parcel.batches {
                self.serials += 1;
                self.bytes += parcel.bytes;
                self.kept.insert(self.serials, (key, first, now));
                let entry = Entry::Kept { parcel: parcel.clone(), serial: self.serials };
                track.entries.insert(first, entry);
            }
            first += parcel.batches;
        }
        self.drop_unneeded(key);
    }

    /// Drops the newest first, since a reader that is behind comes to those last.
    pub fn trim(&mut self, bytes: u64) {
        while self.bytes > bytes {
            let (_, &(key, first, _)) = self.kept.last_key_value().expect("some bytes are kept");
            self.drop_entry(key, first);
        }
    }

    pub fn expire(&mut self, now: Instant) {
        let is_old = |since: Instant| now.saturating_duration_since(since) >= LINGER;
        while let Some((_, &(key, first, since))) = self.kept.first_key_value()
            && is_old(since)
        {
            self.drop_entry(key, first);
        }
        for key in self.all.keys().copied().collect::<Vec<_>>() {
            let Track { readers, needs, .. } = self.track(key);
            readers.retain(|&id, reader| {
                if let Some((batch, _)) = reader.left.take_if(|(_, since)| is_old(*since)) {
                    needs.remove(&(batch, Needer::Reader(id)));
                }
                reader.streams > 0 || reader.left.is_some()
            });
            self.drop_unneeded(key);
        }
    }

    fn track(&mut self, key: Key) -> &mut Track<P> {
        self.all.get_mut(&key).expect("a track stays while it has a reader or a shard")
    }

    fn drop_entry(&mut self, key: Key, first: u64) {
        if let Some(Entry::Kept { parcel, serial }) = self.track(key).entries.remove(&first) {
            self.kept.remove(&serial);
            self.bytes -= parcel.bytes;
        }
    }

    fn drop_unneeded(&mut self, key: Key) {
        if !self.kept.is_empty() {
            let track = &self.all[&key];
            let needed = track.first_needed();
            let passed = track.entries.range(..needed).filter(|&(&first, entry)| {
                matches!(entry, Entry::Kept { .. }) && entry.end(first) <= needed
            });
            for first in passed.map(|(&first, _)| first).collect::<Vec<_>>() {
                self.drop_entry(key, first);
            }
        }
        let track = &self.all[&key];
        if track.readers.is_empty() && track.entries.is_empty() {
            self.all.remove(&key);
        }
    }
}
