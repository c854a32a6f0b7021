//! The decoded blocks of a dataset made of files, which its workers share in one memory file.

mod cache;
mod claims;
mod demand;
mod lease;
mod space;

use std::{
    fs::File,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use nix::fcntl::{FallocateFlags, fallocate};
use tokio::sync::watch;

use self::cache::Cache;
pub use self::{cache::Step, claims::ReadPositions, demand::Demand, lease::Lease};

#[derive(Debug)]
pub struct BlockCache {
    cache: Mutex<Cache>,
    /// Fires when a block is stored or given up, for the workers that wait.
    pub changed: watch::Sender<()>,
    memory: File,
    decoded: AtomicU64,
}

impl BlockCache {
    pub fn new(memory: File, window: u64, buffer: u64, workers: usize, is_remote: bool) -> Self {
        Self {
            cache: Cache::new(window, buffer, workers).with_batches(is_remote).into(),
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
        let mut cache = self.lock();
        for range in cache.expire(reads, now) {
            let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ =
                fallocate(&self.memory, mode, range.start as i64, (range.end - range.start) as i64);
        }
    }
}
