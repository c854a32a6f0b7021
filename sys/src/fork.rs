//! Noticing that this process has forked.
#![allow(unsafe_code)]

use std::sync::{
    Once,
    atomic::{AtomicU64, Ordering::SeqCst},
};

static FORKS: AtomicU64 = AtomicU64::new(0);

extern "C" fn note() {
    FORKS.fetch_add(1, SeqCst);
}

/// A number that rises, in both parent and child, with each fork after the first call.
pub fn count() -> u64 {
    static HOOK: Once = Once::new();
    // SAFETY: the handler touches one atomic, and this library is never unloaded.
    HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(Some(note), None, None) });
    FORKS.load(SeqCst)
}
