//! A worker's buffer in the coordinator's hands: parts of it are read, or lent to a trainer to write
//! in, without a copy.
//!
//! The types keep three rules. A [`Loan`] overlaps nothing else that is handed out. No page is freed
//! or written again under an [`Excerpt`] or a loan. And what was on loan during a fork stays as it is.
#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    ops::{Deref, DerefMut, Range},
    process, slice,
    sync::{Arc, Mutex, MutexGuard},
};

use crate::{fork, shared::SharedMemory};

/// A multiple of any page size.
const GRAIN: usize = 64 << 10;

/// The owner. What a connection has been given cannot be taken back, and its trainer may stall for
/// ever. So once the owner is dropped, what is still handed out keeps only its own pages.
#[derive(Debug)]
pub struct Pages(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    memory: SharedMemory,
    uses: Mutex<Uses>,
}

#[derive(Debug, Default)]
struct Uses {
    /// Of each excerpt and loan.
    out: Vec<Range<usize>>,
    /// What is or has been on loan, and so may no longer be what the worker wrote.
    lent: Vec<Range<usize>>,
    /// A fork may have given another process a view of a loan.
    frozen: bool,
}

/// Bytes to read.
#[derive(Debug)]
pub struct Excerpt {
    shared: Arc<Shared>,
    range: Range<usize>,
}

/// Bytes that belong to the holder alone. A forked child may use and drop its copy.
#[derive(Debug)]
pub struct Loan {
    excerpt: ManuallyDrop<Excerpt>,
    pid: u32,
    forks: u64,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Pages {
    pub fn new(memory: SharedMemory) -> Self {
        Self(Arc::new(Shared { memory, uses: Mutex::default() }))
    }

    pub fn size(&self) -> usize {
        self.0.memory.size()
    }

    /// # Panics
    ///
    /// If the range is out of bounds, or any of it has been lent since the worker wrote it.
    pub fn excerpt(&self, range: Range<usize>) -> Excerpt {
        Excerpt::new(&self.0, range)
    }

    /// Whether the worker may write here again. Make no excerpt until it has done so.
    pub fn reclaim(&self) -> bool {
        let mut uses = self.0.uses();
        let free = uses.out.is_empty() && !uses.frozen;
        if free {
            uses.lent.clear();
        }
        free
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.0.free_unused();
    }
}

impl Shared {
    fn uses(&self) -> MutexGuard<'_, Uses> {
        self.uses.lock().unwrap()
    }

    /// Gives pages back to the system now, though the worker still maps them. They read as zeros
    /// afterwards, so call it only once the owner is gone.
    fn free_unused(&self) {
        let uses = self.uses();
        if uses.frozen {
            return;
        }
        let kept = uses.out.iter().cloned().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        let kept = kept.unwrap_or_default();
        let (before, after) = (kept.start / GRAIN * GRAIN, kept.end.next_multiple_of(GRAIN));
        for range in [0..before, after..self.memory.size()].into_iter().filter(|r| !r.is_empty()) {
            // SAFETY: the range lies within the mapping, and outside all that is handed out. Without
            // the owner, new excerpts lie within old ones. If this fails, the pages go when the
            // worker unmaps them.
            unsafe {
                let start = self.memory.as_ptr().add(range.start).cast_mut();
                libc::madvise(start.cast(), range.len(), libc::MADV_REMOVE);
            }
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.free_unused();
    }
}

impl Excerpt {
    fn new(shared: &Arc<Shared>, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= shared.memory.size());
        let mut uses = shared.uses();
        let is_lent = uses.lent.iter().any(|lent| overlap(lent, &range));
        if !is_lent {
            uses.out.push(range.clone());
        }
        drop(uses);
        assert!(!is_lent, "these bytes have been lent");
        Self { shared: shared.clone(), range }
    }

    /// A part of this one, with offsets from its start.
    pub fn slice(&self, within: Range<usize>) -> Self {
        assert!(within.end <= self.range.len());
        Self::new(&self.shared, self.range.start + within.start..self.range.start + within.end)
    }

    /// Gives itself back if anybody else is reading any of these bytes.
    pub fn into_loan(self) -> Result<Loan, Self> {
        let mut uses = self.shared.uses();
        let alone = uses.out.iter().filter(|other| overlap(other, &self.range)).count() == 1;
        if alone {
            uses.lent.push(self.range.clone());
        }
        drop(uses);
        if !alone {
            return Err(self);
        }
        Ok(Loan { excerpt: ManuallyDrop::new(self), pid: process::id(), forks: fork::count() })
    }

    fn start(&self) -> *const u8 {
        self.shared.memory.as_ptr().wrapping_add(self.range.start)
    }
}

impl AsRef<[u8]> for Excerpt {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range lies within the mapping, and is listed, so it is neither freed,
        // reclaimed nor lent to another.
        unsafe { slice::from_raw_parts(self.start(), self.range.len()) }
    }
}

impl Drop for Excerpt {
    fn drop(&mut self) {
        let out = &mut self.shared.uses().out;
        let index = out.iter().position(|range| *range == self.range).expect("it was listed");
        out.swap_remove(index);
    }
}

impl Deref for Loan {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.excerpt.as_ref()
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for an excerpt. The mapping is writable, no other excerpt overlapped this one
        // when it was lent, and none can be made since.
        unsafe {
            slice::from_raw_parts_mut(self.excerpt.start().cast_mut(), self.excerpt.range.len())
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // In a child the lock may be held by a thread that does not exist, and the pages are not its own.
        if self.pid == process::id() {
            self.excerpt.shared.uses().frozen |= self.forks != fork::count();
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.excerpt) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::unix::fs::MetadataExt};

    use super::*;

    fn sevens() -> (Pages, File) {
        let (mut memory, descriptor) = SharedMemory::create(c"test", 16 << 20).unwrap();
        memory.bytes_mut().fill(7);
        (Pages::new(memory), File::from(descriptor))
    }

    #[test]
    fn an_excerpt_keeps_its_own_pages_and_no_others() {
        let (pages, file) = sevens();
        drop(pages.excerpt(1..100));
        let kept = [5_000_001..5_100_000, 5_100_000..5_200_003].map(|range| pages.excerpt(range));
        assert!(!pages.reclaim());

        drop(pages);
        assert_eq!([kept[0].as_ref(), kept[1].as_ref()].concat(), vec![7; 200_002]);
        // Huge pages, where they are in use, are freed only as a whole.
        assert!(file.metadata().unwrap().blocks() * 512 <= 2 << 20);
        drop(kept);
        assert_eq!(file.metadata().unwrap().blocks(), 0);
    }

    #[test]
    fn bytes_that_another_reads_are_not_lent() {
        let (pages, _file) = sevens();
        let (wanted, other, _beside) =
            (pages.excerpt(0..100), pages.excerpt(99..200), pages.excerpt(100..200));
        let wanted = wanted.into_loan().unwrap_err();
        drop(other);
        wanted.into_loan().unwrap().fill(1);
    }

    #[test]
    #[should_panic = "have been lent"]
    fn bytes_that_were_lent_are_not_handed_out_again() {
        let (pages, _file) = sevens();
        drop(pages.excerpt(0..100).into_loan());
        pages.excerpt(50..60);
    }
}
