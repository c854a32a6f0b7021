//! Reading a file through a mapping, without dying of it.
//!
//! A mapped page that the file no longer has, or that the disk cannot deliver, raises SIGBUS. The
//! process's handler passes that to [`absorb`], which lets the read run on over zeros and has it
//! reported as failed. The caller can then find the cause with an ordinary read.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    fs::File,
    io,
    sync::atomic::{
        AtomicUsize,
        Ordering::{Relaxed, SeqCst},
        compiler_fence,
    },
};

use memmap2::{Advice, Mmap, MmapOptions};

/// The mapping that is being read. Its size is 0 if there is none, or once it has faulted.
static START: AtomicUsize = AtomicUsize::new(0);
static SIZE: AtomicUsize = AtomicUsize::new(0);

/// A read-only mapping of a file. Only one thread of a process may use these.
pub struct MappedFile(Mmap);

impl MappedFile {
    pub fn new(file: &File, size: u64) -> io::Result<Self> {
        // SAFETY: a change to the file shows as other bytes, or as a fault that `read` survives.
        let map = unsafe { MmapOptions::new().len(size as usize).map(file) }?;
        map.advise(Advice::Random)?;
        Ok(Self(map))
    }

    /// What `read` makes of the file's bytes. After `None` the mapping is of no further use.
    pub fn read<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
        START.store(self.0.as_ptr().expose_provenance(), Relaxed);
        SIZE.store(self.0.len(), Relaxed);
        compiler_fence(SeqCst);
        let result = read(&self.0);
        compiler_fence(SeqCst);
        (SIZE.swap(0, Relaxed) > 0).then_some(result)
    }
}

/// For the handler of SIGBUS. Returns whether the fault is dealt with, so that it may just return.
pub fn absorb(address: *mut c_void) -> bool {
    let (start, size) = (START.load(Relaxed), SIZE.load(Relaxed));
    if !(start..start + size).contains(&address.addr()) {
        return false;
    }
    SIZE.store(0, Relaxed);
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let start = std::ptr::with_exposed_provenance_mut(start);
    // SAFETY: it replaces exactly the mapping that is being read, which stays readable.
    unsafe { libc::mmap(start, size, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
}
