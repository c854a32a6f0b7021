//! The coordinator's side of the workers' shared buffers: it hands their contents out, and offers
//! each back to its worker afterwards. Writing into fresh memory costs more in page faults than the
//! copy itself, so reuse is what makes large batches fast.

use std::{
    collections::HashMap,
    io,
    ops::Range,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use shardfeed_proto::channel::{Filled, Made};
use shardfeed_sys::{
    channel::Channel,
    pages::{Excerpt, Pages},
    shared::SharedMemory,
};

use crate::{
    ids::{StreamId, WorkerId},
    scheduler::Parcel,
};

/// Less than this is copied out, and its buffer reused at once.
const COPY_BELOW: usize = 256 << 10;

/// So is everything while a worker has too many buffers, since the kernel limits a process's mappings.
/// Each may have the first number, or its share of the second.
const BUFFERS_EACH: usize = 256;
const BUFFERS_IN_ALL: usize = 16 << 10;

/// What the coordinator holds for a parcel and for each batch, besides their bytes.
const PARCEL_OVERHEAD: u64 = 256;

const SPARE_LIFETIME: Duration = Duration::from_secs(10);

/// Bytes of a batch on their way to a reader.
#[derive(Debug)]
pub enum Data {
    Copied(Bytes),
    InBuffer(Excerpt),
}

impl Data {
    pub fn size(&self) -> usize {
        match self {
            Self::Copied(bytes) => bytes.len(),
            Self::InBuffer(excerpt) => excerpt.as_ref().len(),
        }
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        match self {
            Self::Copied(bytes) => Self::Copied(bytes.slice(range)),
            Self::InBuffer(excerpt) => Self::InBuffer(excerpt.slice(range)),
        }
    }
}

impl Clone for Data {
    fn clone(&self) -> Self {
        self.slice(0..self.size())
    }
}

impl From<Data> for Bytes {
    fn from(data: Data) -> Self {
        match data {
            Data::Copied(bytes) => bytes,
            Data::InBuffer(excerpt) => Self::from_owner(excerpt),
        }
    }
}

/// The contents of a [`Parcel`].
#[derive(Debug)]
pub struct Contents {
    /// Tells this from an earlier making of the same batches.
    pub serial: u64,
    pub index: Vec<Made>,
    pub origin: Origin,
    storage: Storage,
}

/// The stream that a shard was for, and the warnings that it gave, for any other that shares it.
#[derive(Clone, Debug)]
pub struct Origin {
    pub stream: StreamId,
    pub warnings: Vec<String>,
}

#[derive(Debug)]
enum Storage {
    Copied(Bytes),
    InBuffer(InUse),
}

impl Contents {
    pub fn data(&self, range: Range<usize>) -> Data {
        match &self.storage {
            Storage::Copied(bytes) => Data::Copied(bytes.slice(range)),
            Storage::InBuffer(used) => Data::InBuffer(used.buffer.pages.excerpt(range)),
        }
    }
}

#[derive(Debug)]
struct Buffer {
    worker: WorkerId,
    id: u64,
    pages: Pages,
    /// How much of it has ever been written, and so takes up memory.
    resident: AtomicU64,
}

/// The buffers that hold no parcel, oldest first. Readers may still have some of their bytes.
#[derive(Debug, Default)]
pub struct Spares(Mutex<Vec<(Arc<Buffer>, Instant)>>);

impl Spares {
    fn put(&self, buffer: Arc<Buffer>) {
        self.0.lock().unwrap().push((buffer, Instant::now()));
    }

    /// Frees those that have lain unused, and the oldest of those beyond `room` bytes.
    pub fn trim(&self, mut room: u64, now: Instant) {
        let mut spares = self.0.lock().unwrap();
        let excess = spares.iter().rposition(|(buffer, since)| {
            let left = room.checked_sub(buffer.resident.load(Relaxed));
            room = left.unwrap_or(0);
            left.is_none() || now.saturating_duration_since(*since) > SPARE_LIFETIME
        });
        let freed: Vec<_> = spares.drain(..excess.map_or(0, |last| last + 1)).collect();
        drop(spares);
        drop(freed);
    }
}

/// A buffer that holds a parcel. It becomes a spare afterwards.
#[derive(Debug)]
struct InUse {
    buffer: Arc<Buffer>,
    spares: Weak<Spares>,
}

impl Drop for InUse {
    fn drop(&mut self) {
        if let Some(spares) = self.spares.upgrade() {
            spares.put(self.buffer.clone());
        }
    }
}

/// The buffers of one worker.
pub struct Buffers {
    worker: WorkerId,
    spares: Arc<Spares>,
    known: HashMap<u64, Weak<Buffer>>,
    /// The one that the worker may be writing into.
    offered: Option<Arc<Buffer>>,
    most: usize,
}

impl Buffers {
    /// The server has so many `workers` in all.
    pub fn new(worker: WorkerId, spares: Arc<Spares>, workers: usize) -> Self {
        let most = (BUFFERS_IN_ALL / workers.max(1)).max(BUFFERS_EACH);
        Self { worker, spares, known: HashMap::new(), offered: None, most }
    }

    /// Picks the most recently used spare that suits a shard of this size.
    pub fn offer(&mut self, bytes: u64) -> Option<u64> {
        let mut spares = self.spares.0.lock().unwrap();
        let suits = |buffer: &Buffer| {
            buffer.worker == self.worker
                && buffer.pages.size() as u64 >= bytes
                && buffer.resident.load(Relaxed) <= (2 * bytes).max(COPY_BELOW as u64)
                && buffer.pages.reclaim()
        };
        let index = spares.iter().rposition(|(buffer, _)| suits(buffer))?;
        Some(self.offered.insert(spares.remove(index).0).id)
    }

    /// Those that have been freed since the last call, for the worker to unmap.
    pub fn take_dropped(&mut self) -> Vec<u64> {
        self.known.extract_if(|_, buffer| buffer.strong_count() == 0).map(|(id, _)| id).collect()
    }

    /// Takes over what the worker has filled. New buffers' descriptors are waiting in `channel`.
    pub fn collect(
        &mut self,
        filled: Vec<Filled>,
        origin: &Origin,
        channel: &mut Channel,
    ) -> io::Result<Vec<Parcel<Contents>>> {
        let parcels =
            filled.into_iter().map(|filled| self.parcel(filled, origin.clone(), channel)).collect();
        if let Some(unused) = self.offered.take() {
            self.spares.put(unused);
        }
        parcels
    }

    fn parcel(
        &mut self,
        filled: Filled,
        origin: Origin,
        channel: &mut Channel,
    ) -> io::Result<Parcel<Contents>> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let Filled { buffer: id, new, batches: index } = filled;
        let buffer = if new {
            let memory = SharedMemory::open(channel.descriptor()?)?;
            let buffer = Arc::new(Buffer {
                worker: self.worker,
                id,
                pages: Pages::new(memory),
                resident: 0.into(),
            });
            self.known.insert(id, Arc::downgrade(&buffer));
            buffer
        } else {
            let offered = self.offered.take_if(|offered| offered.id == id);
            offered.ok_or_else(|| io::Error::other("it wrote into a buffer that is in use"))?
        };
        let end = index.iter().map(|made| made.offset.saturating_add(made.size)).max();
        let Some(content) = end.filter(|&end| end <= buffer.pages.size() as u64) else {
            return Err(io::Error::other("its batches are not within their buffer"));
        };
        let resident = buffer.resident.fetch_max(content, Relaxed).max(content);
        let used = InUse { buffer, spares: Arc::downgrade(&self.spares) };
        let (storage, bytes) = if content < COPY_BELOW as u64 || self.known.len() > self.most {
            let all = used.buffer.pages.excerpt(0..content as usize);
            (Storage::Copied(Bytes::copy_from_slice(all.as_ref())), content)
        } else {
            (Storage::InBuffer(used), resident)
        };
        let states = index
            .iter()
            .flat_map(|made| made.checkpoint.iter().chain(&made.portable))
            .map(|point| point.state.len());
        let overhead = PARCEL_OVERHEAD + (size_of_val(&index[..]) + states.sum::<usize>()) as u64;
        Ok(Parcel {
            batches: index.len() as u64,
            content: content + overhead,
            bytes: bytes + overhead,
            payload: Contents { serial: SERIALS.fetch_add(1, Relaxed), index, origin, storage },
        })
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        self.spares.0.lock().unwrap().retain(|(buffer, _)| buffer.worker != self.worker);
    }
}
