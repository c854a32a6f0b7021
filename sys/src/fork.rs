//! Noticing that this process has forked.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

static FORKS: AtomicU64 = AtomicU64::new(0);

extern "C" fn note() {
    FORKS.fetch_add(1, SeqCst);
}

/// A number that rises, in both parent and child, with each fork after the first call.
pub fn count() -> u64 {
    // No `Once`: a child forked in the middle of one would wait for ever. Two hooks do no harm.
    static HOOKED: AtomicBool = AtomicBool::new(false);
    if !HOOKED.load(SeqCst) {
        // SAFETY: the handler touches one atomic, and this library is never unloaded.
        unsafe { libc::pthread_atfork(Some(note), None, None) };
        HOOKED.store(true, SeqCst);
    }
    FORKS.load(SeqCst)
}
