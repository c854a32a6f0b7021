//! The latest batches of an iteration, for the ranks that have not taken theirs yet.

use std::collections::VecDeque;

use crate::read::source::WholeBatch;

const BATCH_OVERHEAD: u64 = 256;

#[derive(Default)]
pub struct Window {
    batches: VecDeque<WholeBatch>,
    /// The number of the first.
    start: u64,
    bytes: u64,
}

fn cost(batch: &WholeBatch) -> u64 {
    batch.header.size + BATCH_OVERHEAD + batch.lanes.as_ref().map_or(0, |lanes| lanes.cost())
}

impl Window {
    pub fn starting_at(start: u64) -> Self {
        Self { start, ..Self::default() }
    }

    pub fn start(&self) -> u64 {
        self.start
    }

    /// The number of the next batch to come.
    pub fn end(&self) -> u64 {
        self.start + self.batches.len() as u64
    }

    pub fn get(&self, number: u64) -> Option<&WholeBatch> {
        self.batches.get(number.checked_sub(self.start)? as usize)
    }

    pub fn push(&mut self, batch: WholeBatch) {
        self.bytes += cost(&batch);
        self.batches.push_back(batch);
    }

    /// Drops the oldest beyond `limit` bytes, but none from `keep_from` on.
    pub fn trim(&mut self, limit: u64, keep_from: u64) {
        while self.bytes > limit && self.start < keep_from {
            let Some(oldest) = self.batches.pop_front() else { return };
            self.bytes -= cost(&oldest);
            self.start += 1;
        }
    }

    pub fn clear(&mut self) {
        self.trim(0, u64::MAX);
    }
}
