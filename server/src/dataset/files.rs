//! A dataset made of files, as one template has indexed them. The coordinator never opens a file.

use std::{
    fs::File,
    sync::{Arc, Mutex, Weak},
};

use shardfeed_order::{Blocks, Epoch, Windowed};
use shardfeed_proto::channel::Catalog;

use crate::blocks::BlockCache;

const MAX_WINDOW_STARTS: u64 = 1 << 16;

#[derive(Debug)]
pub struct Files {
    /// Without the blocks' rows and weights, which are in `blocks`.
    pub catalog: Catalog,
    pub blocks: Arc<Blocks>,
    pub cache: BlockCache,
    /// An order takes memory for each block, so the ranks of a job share theirs.
    orders: Mutex<Vec<Weak<Windowed>>>,
}

impl Files {
    /// `buffer` bounds what the blocks of several jobs may take together.
    pub fn new(mut catalog: Catalog, memory: File, buffer: u64, workers: usize) -> Self {
        let rows = std::mem::take(&mut catalog.block_rows);
        let weights = std::mem::take(&mut catalog.block_weights);
        let largest = weights.iter().copied().max().unwrap_or(0);
        let window = catalog.shuffle_window.saturating_add(largest);
        Self {
            blocks: Arc::new(Blocks::new(&rows, weights, catalog.shuffle_window)),
            catalog,
            cache: BlockCache::new(memory, window, buffer, workers),
            orders: Mutex::default(),
        }
    }

    pub fn file_of_block(&self, block: u32) -> Option<&String> {
        self.catalog.files.get(*self.catalog.block_files.get(block as usize)? as usize)
    }

    pub fn file_of_sample(&self, sample: u64) -> Option<&String> {
        self.file_of_block(self.blocks.block_of(sample))
    }

    pub fn order(&self, epoch: Epoch) -> Arc<Windowed> {
        let mut orders = self.orders.lock().unwrap();
        orders.retain(|known| known.strong_count() > 0);
        let known = orders.iter().filter_map(Weak::upgrade).find(|own| own.epoch == epoch);
        known.unwrap_or_else(|| {
            let order = Arc::new(Windowed::new(self.blocks.clone(), epoch));
            orders.push(Arc::downgrade(&order));
            order
        })
    }

    pub fn window_starts(&self, epoch: Epoch) -> Vec<u64> {
        // Without a shuffle each block is a window, and several are taken together.
        let together = self.blocks.samples_in(self.blocks.shuffle_window() / 8);
        let least = if epoch.shuffle { 0 } else { together };
        let least = least.max(self.blocks.length().div_ceil(MAX_WINDOW_STARTS));
        let mut starts: Vec<_> = self.order(epoch).window_starts().collect();
        starts.dedup_by(|later, earlier| *later - *earlier < least);
        starts
    }
}
