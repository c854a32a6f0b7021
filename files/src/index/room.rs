//! Whether the cache has room for the runs that a shuffle reads together.

use bytesize::ByteSize;

use super::{Block, Index};

/// Small blocks that are compressed in haste take about this much more than the files do.
const GROWTH: f64 = 1.25;

/// In bytes of the cache. All but the capacity are estimates.
#[derive(Clone, Default)]
pub struct Room {
    /// `None` if nothing can be written.
    pub capacity: Option<u64>,
    pub all_runs: u64,
    group: u64,
    run: u64,
}

impl Room {
    fn holds(&self, bytes: u64) -> bool {
        self.capacity.is_some_and(|capacity| bytes.min(self.all_runs) <= capacity)
    }

    pub fn keeps_a_run(&self) -> bool {
        self.holds(self.run)
    }

    /// With some to spare, since groups differ.
    pub fn keeps_next_group(&self) -> bool {
        self.holds(self.group * 5 / 2)
    }
}

impl Index {
    pub(super) fn measure_room(&mut self) {
        let stored = |own: &[Block]| {
            let weight = |it: &Block| if it.cut.piece.is_some() { it.weight() } else { 0 };
            let size = self.files[own[0].file as usize].0.size as f64 * GROWTH;
            own.iter().map(weight).sum::<u64>().min(size as u64)
        };
        let all_runs: u64 = self.blocks.chunk_by(|a, b| a.file == b.file).map(stored).sum();
        let group = all_runs / self.order_blocks().groups();
        let run = all_runs
            / self.blocks.iter().filter(|it| it.cut.piece == Some(0)).count().max(1) as u64;
        self.room = Room { capacity: self.cache.capacity(), all_runs, group, run };
        // Documents are read once, from front to back.
        if !self.room.keeps_a_run() && !self.is_of_documents() {
            self.warnings.extend(self.room_warning());
        }
    }

    /// For a cache that is too small only for a shuffle.
    pub(super) fn group_warning(&self) -> Option<String> {
        self.room.keeps_a_run().then(|| self.room_warning()).flatten()
    }

    fn room_warning(&self) -> Option<String> {
        let Room { capacity, group, .. } = self.room;
        let is_kept = |run: &[Block]| self.run_key(&run[0]).is_some_and(|key| self.cache.has(&key));
        let mut runs = self.blocks.chunk_by(|_, next| next.follows()).filter(|run| run.len() > 1);
        if self.room.holds(group) || runs.all(is_kept) {
            return None;
        }
        let lack = match (capacity, self.cache.folder()) {
            (Some(capacity), _) => format!("cache_size is {}", ByteSize(capacity)),
            (None, Some(folder)) => format!("cache_dir {folder:?} cannot be written"),
            (None, None) => "cache_dir is off".into(),
        };
        Some(format!(
            "the blocks that are read together need about {} in the cache, and {lack}; reading \
             will be slow, since files are unpacked again and again",
            ByteSize(group)
        ))
    }
}
