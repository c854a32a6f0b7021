//! The decoded blocks of a dataset made of files, which its workers share in one memory file.

mod cache;
mod claims;
mod demand;
mod lease;
mod space;

use std::{
    fs::File,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use nix::fcntl::{FallocateFlags, fallocate};
use tokio::sync::watch;

use self::{cache::Cache, space::Space};
pub use self::{cache::Step, claims::ReadPositions, demand::Demand, lease::Lease};

/// Where a dataset's blocks lie, and what it may take.
#[derive(Clone, Debug)]
pub struct Memory {
    file: Arc<File>,
    space: Arc<Mutex<Space>>,
    /// Bounds what the blocks of several jobs may take together.
    pub buffer: u64,
    workers: usize,
    /// So many have a cache in it.
    parts: u64,
}

impl Memory {
    pub fn new(file: File, buffer: u64, workers: usize, parts: usize) -> Self {
        Self {
            file: file.into(),
            space: Arc::default(),
            buffer,
            workers,
            parts: parts.max(1) as u64,
        }
    }
}

#[derive(Debug)]
pub struct BlockCache {
    cache: Mutex<Cache>,
    /// Fires when a block is stored or given up, for the workers that wait.
    pub changed: watch::Sender<()>,
    memory: Memory,
    decoded: AtomicU64,
}

impl BlockCache {
    pub fn new(memory: Memory, window: u64, is_remote: bool) -> Self {
        let cache = Cache::new(window, memory.buffer, memory.workers).with_batches(is_remote);
        Self {
            cache: cache.among(memory.parts, memory.space.clone()).into(),
            changed: watch::Sender::new(()),
            memory,
            decoded: AtomicU64::new(0),
        }
    }

    /// The engine's lock may be taken under this one, and never the other way round.
    pub fn lock(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap()
    }

    /// A worker has ended the decoding of a block, which is in its room now or cannot be decoded.
    pub fn settle(&self, lease: &mut Lease, stored: bool) {
        let weight = self.lock().settle(lease, stored, true);
        self.decoded.fetch_add(weight, Relaxed);
        self.changed.send_replace(());
    }

    /// The weight of all blocks that have ever been decoded.
    pub fn decoded(&self) -> u64 {
        self.decoded.load(Relaxed)
    }

    /// Gives the memory back once nobody has read for a while.
    pub fn expire(&self, reads: &ReadPositions, now: Instant) {
        if !self.lock().expire(reads, now) {
            return;
        }
        // Nobody takes a range while it is being emptied.
        let space = self.memory.space.lock().unwrap();
        for range in space.free() {
            let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ = fallocate(
                &*self.memory.file,
                mode,
                range.start as i64,
                (range.end - range.start) as i64,
            );
        }
    }
}
