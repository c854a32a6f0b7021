//! The memory that batches are assembled in: aligned, writable and recycled.

use std::{
    fmt::Debug,
    io,
    ops::{Deref, DerefMut},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use memmap2::{Advice, MmapMut};
use shardfeed_proto::layout::ALIGNMENT;

/// Less than this is left to the allocator, which recycles small blocks well.
const MAP_FROM: usize = 64 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// Spare blocks are kept up to this many bytes, or up to this many of the latest.
const SPARE_BYTES: usize = 32 << 20;
const SPARE_BLOCKS: usize = 4;

/// A smaller batch is quicker to copy. So is one beyond this many lent bytes or batches: a trainer
/// that keeps its batches is not to keep the workers' buffers.
const LEND_FROM: usize = 256 << 10;
const LENT_BYTES: usize = 256 << 20;
const LENT_BLOCKS: usize = 4;

/// Blocks that no batch uses now, oldest first.
///
/// Nobody waits for the lock. After a fork it may be held by a thread that no longer exists.
#[derive(Debug, Default)]
pub struct Recycler {
    spares: Mutex<Vec<MmapMut>>,
    /// The bytes that are on loan.
    lent: Arc<AtomicUsize>,
}

/// A batch's bytes in a worker's buffer, which belong to the holder alone. They stay where they are.
pub trait Lent: DerefMut<Target = [u8]> + Debug + Send + Sync {}

impl<T: DerefMut<Target = [u8]> + Debug + Send + Sync> Lent for T {}

/// The bytes of one batch, starting at a multiple of 64. They belong to the holder alone.
#[derive(Debug)]
pub struct Payload {
    block: Block,
    size: usize,
}

#[derive(Debug)]
enum Block {
    Heap { bytes: Vec<u8>, start: usize },
    Mapped { map: MmapMut, home: Weak<Recycler> },
    Lent { bytes: Box<dyn Lent>, count: Arc<AtomicUsize> },
}

impl Recycler {
    /// Keeps the very memory of a large batch, or else gives it back to be copied.
    pub(crate) fn keep(&self, bytes: Box<dyn Lent>) -> Result<Payload, Box<dyn Lent>> {
        let size = bytes.len();
        let fit = size >= LEND_FROM && bytes.as_ptr().align_offset(ALIGNMENT) == 0;
        if !fit || self.lent.load(Relaxed) + size > LENT_BYTES.max(LENT_BLOCKS * size) {
            return Err(bytes);
        }
        self.lent.fetch_add(size, Relaxed);
        Ok(Payload { block: Block::Lent { bytes, count: self.lent.clone() }, size })
    }

    /// The contents are those of some earlier batch.
    pub(crate) fn payload(self: &Arc<Self>, size: usize) -> io::Result<Payload> {
        let block = if size < MAP_FROM {
            let bytes = vec![0; size + ALIGNMENT];
            Block::Heap { start: bytes.as_ptr().align_offset(ALIGNMENT), bytes }
        } else {
            let map = self.spare(size).map_or_else(|| map(size), Ok)?;
            Block::Mapped { map, home: Arc::downgrade(self) }
        };
        Ok(Payload { block, size })
    }

    fn spare(&self, size: usize) -> Option<MmapMut> {
        let mut spares = self.spares.try_lock().ok()?;
        let index = spares.iter().rposition(|map| size <= map.len() && map.len() / 2 <= size)?;
        Some(spares.remove(index))
    }

    fn put(&self, map: MmapMut) {
        let Ok(mut spares) = self.spares.try_lock() else { return };
        let limit = SPARE_BYTES.max(SPARE_BLOCKS * map.len());
        spares.push(map);
        while spares.iter().map(|map| map.len()).sum::<usize>() > limit {
            spares.remove(0);
        }
    }
}

/// Somewhat larger than asked for, to fit the next batch too. The mapping is private, so a forked
/// child keeps what it saw.
fn map(size: usize) -> io::Result<MmapMut> {
    let roomy = size.saturating_add(size / 8);
    if size < HUGE_PAGE {
        return MmapMut::map_anon(roomy);
    }
    let map = MmapMut::map_anon(roomy.checked_next_multiple_of(HUGE_PAGE).unwrap_or(roomy))?;
    // Only faster where it works.
    let _ = map.advise(Advice::HugePage);
    Ok(map)
}

impl Deref for Payload {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.block {
            Block::Heap { bytes, start } => &bytes[*start..][..self.size],
            Block::Mapped { map, .. } => &map[..self.size],
            Block::Lent { bytes, .. } => bytes,
        }
    }
}

impl DerefMut for Payload {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.block {
            Block::Heap { bytes, start } => &mut bytes[*start..][..self.size],
            Block::Mapped { map, .. } => &mut map[..self.size],
            Block::Lent { bytes, .. } => bytes,
        }
    }
}

impl Drop for Payload {
    fn drop(&mut self) {
        let block = std::mem::replace(&mut self.block, Block::Heap { bytes: Vec::new(), start: 0 });
        match block {
            Block::Heap { .. } => {}
            Block::Mapped { map, home } => {
                if let Some(home) = home.upgrade() {
                    home.put(map);
                }
            }
            Block::Lent { count, .. } => _ = count.fetch_sub(self.size, Relaxed),
        }
    }
}
