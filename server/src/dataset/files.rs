//! A dataset made of files, as one template has indexed them. The coordinator never opens a file.

use std::sync::{Arc, Mutex, Weak};

use bytesize::ByteSize;
use shardfeed_order::{Blocks, Epoch, Windowed};
use shardfeed_proto::{channel::Catalog, v1::Run};

use crate::blocks::{BlockCache, Memory, ReadPositions};

const MAX_WINDOW_STARTS: u64 = 1 << 16;
/// Less repeated work among ranks, or fewer ranks, are not worth a word.
const REPEATED_BYTES: u64 = 1 << 30;
const MANY_RANKS: u64 = 4;

#[derive(Debug)]
pub struct Files {
    /// Without the blocks' rows, weights and runs, which are in `blocks`.
    pub catalog: Catalog,
    pub blocks: Arc<Blocks>,
    pub cache: BlockCache,
    /// An order takes memory for each block, so the ranks of a job share theirs.
    orders: Mutex<Vec<Weak<Windowed>>>,
}

impl Files {
    pub fn new(mut catalog: Catalog, memory: Memory) -> Self {
        let rows = std::mem::take(&mut catalog.block_rows);
        let weights = std::mem::take(&mut catalog.block_weights);
        let largest = weights.iter().copied().max().unwrap_or(0);
        let window = catalog.shuffle_window.saturating_add(largest);
        let follows = std::mem::take(&mut catalog.block_follows);
        Self {
            blocks: Blocks::new(&rows, weights, catalog.shuffle_window).with_runs(&follows).into(),
            cache: BlockCache::new(memory, window, catalog.remote),
            catalog,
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

    /// For a server whose jobs' windows do not fit together.
    pub fn buffer_warning(&self, reads: &ReadPositions) -> Option<String> {
        let shortage = self.cache.lock().shortage(reads, self.blocks.weight());
        let (jobs, needed) = shortage.filter(|_| !self.catalog.direct)?;
        Some(format!(
            "{jobs} jobs shuffle with seeds of their own, and their windows do not fit in the \
             server's buffer, so blocks are decoded again and again; give it --buffer {}MiB or more, \
             or lower shuffle_window",
            needed.div_ceil(1 << 20)
        ))
    }

    /// For a read of any samples.
    pub fn indices_warning(&self) -> Option<String> {
        let is_large = self.blocks.weight() / 2 > self.blocks.shuffle_window();
        (is_large && !self.catalog.direct).then(|| {
            "the files decode to more than two shuffle windows, so a sample costs a whole block \
             unless its neighbours are read with it; use connect, which shuffles block by block, or \
             raise shuffle_window"
                .into()
        })
    }

    /// For a shuffled read of a rank that has workers of its own.
    pub fn ranks_warning(&self, run: Run) -> Option<String> {
        let (ranks, weight) = (run.stride / run.size.max(1), self.blocks.weight());
        let needs_most = self.blocks.length() / ranks.max(1)
            >= self.blocks.each().filter(|(rows, _)| !rows.is_empty()).count() as u64;
        let is_much = ranks >= MANY_RANKS && weight.saturating_mul(ranks - 1) >= REPEATED_BYTES;
        (needs_most && is_much && !self.catalog.direct).then(|| {
            format!(
                "a shuffle gives each of the {ranks} ranks rows of most blocks, so each decodes about \
                 {}; run `shardfeed serve` and have the ranks connect, which decodes each block once",
                ByteSize(weight)
            )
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
