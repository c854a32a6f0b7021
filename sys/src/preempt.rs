//! Lets a thread that mostly sleeps run as soon as it wakes.
//!
//! On a busy CPU, a sampler would otherwise often run only once the thread that it samples blocks, and
//! so blame the blocking line for the computing before it. Linux 6.12 lets a thread with a shorter
//! time slice go first. That needs no privilege, and older kernels ignore it.
#![allow(unsafe_code)]

use std::{mem, sync::OnceLock};

use crate::seccomp;

/// The shortest that the kernel gives.
const SLICE_NANOSECONDS: u64 = 100_000;

/// Whether this process and its children can call [`ask`] without being killed for it.
pub fn is_allowed() -> bool {
    static ALLOWED: OnceLock<bool> = OnceLock::new();
    let calls = [(libc::SYS_sched_getattr, [0, 0]), (libc::SYS_sched_setattr, [0, 0])];
    *ALLOWED.get_or_init(|| seccomp::allows(&calls))
}

/// For the calling thread. Its priority stays as it is.
pub fn ask() {
    // SAFETY: all zeros are a valid `sched_attr`, and the kernel is told its size.
    unsafe {
        let mut attributes: libc::sched_attr = mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = SLICE_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
