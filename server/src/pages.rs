//! The memory of a worker's buffer, which a connection sends from without a copy.
//!
//! What a connection has been given cannot be taken back, and its trainer may stall for ever. So an
//! excerpt keeps only its own pages once the buffer is given up.

use std::{
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use shardfeed_sys::shared::SharedMemory;

#[derive(Debug)]
pub struct Pages {
    pub memory: SharedMemory,
    /// A fork may have given another process a view of them, so they must stay as they are.
    pub frozen: AtomicBool,
    excerpts: Mutex<Vec<Range<usize>>>,
}

struct Excerpt(Arc<Pages>, Range<usize>);

impl Pages {
    pub fn new(memory: SharedMemory) -> Arc<Self> {
        Arc::new(Self { memory, frozen: false.into(), excerpts: Mutex::default() })
    }

    pub fn excerpt(self: &Arc<Self>, range: Range<usize>) -> Bytes {
        self.excerpts.lock().unwrap().push(range.clone());
        Bytes::from_owner(Excerpt(self.clone(), range))
    }

    /// Whether a worker may write here.
    pub fn are_unread(&self) -> bool {
        self.excerpts.lock().unwrap().is_empty()
    }

    /// Frees all that lie before or after the excerpts. No further excerpt may be made.
    pub fn give_up(&self) {
        if !self.frozen.load(Relaxed) {
            let excerpts = self.excerpts.lock().unwrap();
            let kept =
                excerpts.iter().cloned().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
            self.memory.release_around(kept.unwrap_or_default());
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.give_up();
    }
}

impl AsRef<[u8]> for Excerpt {
    fn as_ref(&self) -> &[u8] {
        &self.0.memory.bytes()[self.1.clone()]
    }
}

impl Drop for Excerpt {
    fn drop(&mut self) {
        let mut excerpts = self.0.excerpts.lock().unwrap();
        let index = excerpts.iter().position(|range| *range == self.1).expect("it was listed");
        excerpts.swap_remove(index);
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::unix::fs::MetadataExt};

    use super::*;

    #[test]
    fn an_excerpt_keeps_its_own_pages_and_no_others() {
        let (mut memory, descriptor) = SharedMemory::create(c"test", 16 << 20).unwrap();
        memory.bytes_mut().fill(7);
        let (pages, file) = (Pages::new(memory), File::from(descriptor));
        let first = pages.excerpt(1..100);
        let later = [5_000_001..5_100_000, 5_100_000..5_200_003].map(|range| pages.excerpt(range));
        drop(first);
        assert!(!pages.are_unread());

        pages.give_up();
        assert_eq!(later.concat(), vec![7; 200_002]);
        // Huge pages, where they are in use, are freed only as a whole.
        assert!(file.metadata().unwrap().blocks() * 512 <= 2 << 20);
        drop(later);
        assert!(pages.are_unread());
        drop(pages);
        assert_eq!(file.metadata().unwrap().blocks(), 0);
    }
}
