//! What the coordinator does for a source made of files: the two-level order, and the sharing of
//! decoded blocks among workers. It never opens a file itself.

mod cache;
mod space;

use std::{
    fs::File,
    sync::{Arc, Mutex, Weak},
    time::Instant,
};

use nix::fcntl::{FallocateFlags, fallocate};
use shardfeed_proto::{
    channel::Catalog,
    v1::{Epoch, epoch},
};
use tokio::sync::watch;

pub use self::cache::{Cache, Demand, Lease, Step};
use shardfeed_order::{Blocks, Windowed};

const MAX_WINDOW_STARTS: u64 = 1 << 16;

/// The files as one template has indexed them.
#[derive(Debug)]
pub struct Files {
    pub catalog: Catalog,
    pub blocks: Arc<Blocks>,
    pub cache: Mutex<Cache>,
    /// Fires when a block is stored or given up, for the workers that wait.
    pub changed: watch::Sender<()>,
    memory: File,
    /// An order takes memory for each block, so the ranks of a job share theirs.
    orders: Mutex<Vec<Weak<Windowed>>>,
}

impl Files {
    /// `buffer` bounds what the blocks of several jobs may take together.
    pub fn new(catalog: Catalog, memory: File, buffer: u64, workers: usize) -> Self {
        let largest = catalog.block_weights.iter().copied().max().unwrap_or(0);
        let cache = Cache::new(catalog.shuffle_window.saturating_add(largest), buffer, workers);
        Self {
            blocks: Arc::new(Blocks::new(
                &catalog.block_rows,
                catalog.block_weights.clone(),
                catalog.shuffle_window,
            )),
            catalog,
            cache: cache.into(),
            changed: watch::Sender::new(()),
            memory,
            orders: Mutex::default(),
        }
    }

    pub fn file_of_block(&self, block: u32) -> Option<&String> {
        self.catalog.files.get(*self.catalog.block_files.get(block as usize)? as usize)
    }

    pub fn file_of_sample(&self, sample: u64) -> Option<&String> {
        self.file_of_block(self.blocks.block_of(sample))
    }

    pub fn order(&self, epoch: shardfeed_order::Epoch) -> Arc<Windowed> {
        let mut orders = self.orders.lock().unwrap();
        orders.retain(|known| known.strong_count() > 0);
        let known = orders.iter().filter_map(Weak::upgrade).find(|own| own.epoch == epoch);
        known.unwrap_or_else(|| {
            let windows = Arc::new(Windowed::new(self.blocks.clone(), epoch));
            orders.push(Arc::downgrade(&windows));
            windows
        })
    }

    pub fn window_starts(&self, Epoch { seed, epoch, order }: Epoch) -> Vec<u64> {
        let shuffled = matches!(order, Some(epoch::Order::Shuffled(_)));
        let windows = self.order(shardfeed_order::Epoch { seed, number: epoch, shuffle: shuffled });
        // Without a shuffle each block is a window, and several are taken together.
        let least =
            if shuffled { 0 } else { self.blocks.samples_in(self.catalog.shuffle_window / 8) };
        let least = least.max(windows.length().div_ceil(MAX_WINDOW_STARTS));
        let mut starts: Vec<_> = windows.window_starts().collect();
        starts.dedup_by(|later, earlier| *later - *earlier < least);
        starts
    }

    pub fn decoded(&self) -> u64 {
        self.cache.lock().unwrap().decoded
    }

    /// Gives the memory back once nobody has read for a while.
    pub fn expire(&self, demand: &Demand, now: Instant) {
        let mut cache = self.cache.lock().unwrap();
        for range in cache.expire(demand, now) {
            let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ =
                fallocate(&self.memory, mode, range.start as i64, (range.end - range.start) as i64);
        }
    }
}
