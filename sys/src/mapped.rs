//! Reading a file through a mapping, without dying of it.
//!
//! A mapped page that the file no longer has, or that the disk cannot deliver, raises SIGBUS. The
//! process's handler passes that to [`absorb`], which lets the read run on over zeros and has it
//! reported as failed. The caller can then find the cause with an ordinary read.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    ffi::c_void,
    fs::File,
    io,
    marker::PhantomData,
    sync::atomic::{
        AtomicUsize,
        Ordering::{Relaxed, SeqCst},
        compiler_fence,
    },
};

use memmap2::{Advice, Mmap, MmapOptions};

thread_local! {
    /// The mapping that this thread is reading. A fault's handler runs on the thread that faulted,
    /// and can use this because it needs neither setting up nor dropping.
    static READING: Reading = const {
        Reading { start: AtomicUsize::new(0), size: AtomicUsize::new(0) }
    };
}

struct Reading {
    start: AtomicUsize,
    /// 0 if there is no such mapping, or once it has faulted.
    size: AtomicUsize,
}

/// A read-only mapping of a file.
///
/// A fault turns all of it into zeros, and only the thread that faulted would learn of that. So it
/// can be neither shared with another thread nor sent to one:
///
/// ```compile_fail,E0277
/// fn share(_: &impl Sync) {}
/// fn with(file: shardfeed_sys::mapped::MappedFile) { share(&file) }
/// ```
///
/// ```compile_fail,E0277
/// fn send(_: impl Send) {}
/// fn with(file: shardfeed_sys::mapped::MappedFile) { send(file) }
/// ```
pub struct MappedFile {
    map: Mmap,
    has_faulted: Cell<bool>,
    one_thread: PhantomData<*const ()>,
}

impl MappedFile {
    pub fn new(file: &File, size: u64) -> io::Result<Self> {
        // SAFETY: a change to the file shows as other bytes, or as a fault that `read` survives.
        let map = unsafe { MmapOptions::new().len(size as usize).map(file) }?;
        map.advise(Advice::Random)?;
        Ok(Self { map, has_faulted: Cell::new(false), one_thread: PhantomData })
    }

    /// What `read` makes of the file's bytes. It is `None` if this read or an earlier one faulted.
    pub fn read<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let watch = Watch::start(self);
        let result = read(&self.map);
        drop(watch);
        (!self.has_faulted.get()).then_some(result)
    }
}

/// While it lives, [`absorb`] knows of a mapping. A panic cannot leave it with a stale address.
struct Watch<'a> {
    file: &'a MappedFile,
    /// The start and size of the read that this one is within.
    outer: (usize, usize),
}

impl<'a> Watch<'a> {
    fn start(file: &'a MappedFile) -> Self {
        let outer = replace_reading((file.map.as_ptr().expose_provenance(), file.map.len()));
        Self { file, outer }
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let (_, size) = replace_reading(self.outer);
        if size == 0 {
            self.file.has_faulted.set(true);
        }
    }
}

/// No read of a mapping is moved across this.
fn replace_reading((start, size): (usize, usize)) -> (usize, usize) {
    compiler_fence(SeqCst);
    let before = READING.with(|now| (now.start.swap(start, Relaxed), now.size.swap(size, Relaxed)));
    compiler_fence(SeqCst);
    before
}

/// For the handler of SIGBUS. Returns whether the fault is dealt with, so that it may just return.
pub fn absorb(address: *mut c_void) -> bool {
    let (start, size) = READING.with(|now| (now.start.load(Relaxed), now.size.load(Relaxed)));
    if !(start..start + size).contains(&address.addr()) {
        return false;
    }
    READING.with(|now| now.size.store(0, Relaxed));
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let start = std::ptr::with_exposed_provenance_mut(start);
    // SAFETY: it replaces exactly the mapping that is being read, which stays readable.
    unsafe { libc::mmap(start, size, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Write,
        panic::{AssertUnwindSafe, catch_unwind},
        thread,
    };

    use nix::sys::memfd::{MFdFlags, memfd_create};

    use super::*;

    fn mapped() -> MappedFile {
        let mut file = File::from(memfd_create("test", MFdFlags::MFD_CLOEXEC).unwrap());
        file.write_all(b"abc").unwrap();
        MappedFile::new(&file, 3).unwrap()
    }

    fn fault_at(bytes: &[u8]) -> bool {
        absorb(bytes.as_ptr().cast_mut().cast())
    }

    #[test]
    fn a_fault_fails_its_read_and_every_later_one() {
        let file = mapped();
        assert_eq!(file.read(<[u8]>::to_vec).unwrap(), b"abc");
        assert_eq!(file.read(|bytes| assert!(fault_at(bytes))), None);
        assert_eq!(file.read(<[u8]>::to_vec), None);
    }

    #[test]
    fn threads_that_read_at_the_same_time_do_not_see_each_others_reads() {
        let first = mapped().read(|bytes| {
            let other = || (fault_at(bytes), mapped().read(fault_at));
            let seen = thread::scope(|scope| scope.spawn(other).join().unwrap());
            assert_eq!(seen, (false, None));
            bytes[0]
        });
        assert_eq!(first, Some(b'a'));
    }

    #[test]
    fn a_read_that_has_panicked_is_over() {
        let file = mapped();
        catch_unwind(AssertUnwindSafe(|| file.read(|bytes| bytes[3]))).unwrap_err();
        assert!(!fault_at(&file.map));
    }
}
