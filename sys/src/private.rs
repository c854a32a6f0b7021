//! Descriptors that a forked child must not keep.
//!
//! A child's copy of a socket hides its owner's death from the peer, and its copy of a memory file
//! keeps that memory allocated. So each fork, ours or the user's, starts with `/dev/null` in their
//! place. The numbers stay taken, since the child's copies of our objects still name them.
#![allow(unsafe_code)]

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
};

/// By descriptor: the identity of the file that was marked there, or 0. Closing needs no notice,
/// because the next file with that number has another identity. Unused pages take no memory.
static MARKS: [AtomicU64; 1 << 20] = [const { AtomicU64::new(0) }; 1 << 20];
/// No mark lies at or beyond this.
static END: AtomicUsize = AtomicUsize::new(0);

/// Keeps a socket, a pipe or a memory file from forked children. Other kinds, such as pidfds, may
/// all have one identity and must not be marked.
pub fn mark(descriptor: impl AsFd) {
    // No `Once`: a child forked in the middle of one would wait for ever. Two hooks do no harm.
    static HOOKED: AtomicBool = AtomicBool::new(false);
    if !HOOKED.load(SeqCst) {
        // SAFETY: the handler uses only atomics and system calls, and this library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(close_marked)) };
        HOOKED.store(true, SeqCst);
    }
    let number = descriptor.as_fd().as_raw_fd();
    if let (Some(mark), Some(identity)) = (MARKS.get(number as usize), identity(number)) {
        END.fetch_max(number as usize + 1, SeqCst);
        mark.store(identity, SeqCst);
    }
}

/// Lets forked children inherit this descriptor after all.
pub fn unmark(number: RawFd) {
    if let Some(mark) = MARKS.get(number as usize) {
        mark.store(0, SeqCst);
    }
}

fn identity(number: RawFd) -> Option<u64> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: `fstat` fails for a number that is not open, and otherwise fills in `status`.
    let status =
        unsafe { (libc::fstat(number, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }?;
    Some(status.st_dev.rotate_left(40) ^ status.st_ino)
}

extern "C" fn close_marked() {
    // SAFETY: the path is a C string.
    let nothing = unsafe { libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC) };
    for (number, mark) in (0..).zip(&MARKS[..END.swap(0, SeqCst)]) {
        if mark.load(SeqCst) != 0 && identity(number) == Some(mark.swap(0, SeqCst)) {
            // SAFETY: the descriptor is ours, and stays open for whoever owns it.
            unsafe { libc::dup3(nothing, number, libc::O_CLOEXEC) };
        }
    }
    // SAFETY: it was opened above, or is -1.
    unsafe { libc::close(nothing) };
}

#[cfg(test)]
mod tests {
    use std::io;

    use nix::{
        sys::wait::{WaitStatus, waitpid},
        unistd::{ForkResult, dup2, fork},
    };

    use super::*;

    fn survives_a_fork(number: RawFd) -> bool {
        let before = identity(number);
        // SAFETY: the child only makes system calls.
        match unsafe { fork() }.unwrap() {
            // SAFETY: always allowed.
            ForkResult::Child => unsafe { libc::_exit((identity(number) == before).into()) },
            ForkResult::Parent { child } => {
                waitpid(child, None) == Ok(WaitStatus::Exited(child, 1))
            }
        }
    }

    #[test]
    fn a_child_loses_what_is_marked_but_not_a_later_file_with_that_number() {
        let mut descriptor = io::pipe().unwrap().0.into();
        mark(&descriptor);
        assert!(!survives_a_fork(AsRawFd::as_raw_fd(&descriptor)));
        dup2(io::pipe().unwrap().0, &mut descriptor).unwrap();
        assert!(survives_a_fork(descriptor.as_raw_fd()));
    }
}
