//! Finds out which system calls a seccomp profile blocks.
//!
//! A profile may kill whoever makes a blocked call, so each is tried in a child process.
#![allow(unsafe_code)]

use std::{fs, os::unix::process::ExitStatusExt, process::ExitStatus};

use libc::{c_int, c_long};
use nix::errno::Errno;
use syscalls::Sysno;

/// How a signal handler starts the line that names a blocked call.
pub const BLOCKED: &str = "SIGSYS: seccomp blocks the system call ";

/// A system call, with arguments that hold no address.
pub type Call = (c_long, [c_long; 2]);

/// Without any one of these, no pool starts. Where a profile may look at the arguments, they are the
/// real ones.
const NEEDED: [Call; 12] = [
    (libc::SYS_epoll_create1, [0, 0]),
    (libc::SYS_eventfd2, [0, 0]),
    (libc::SYS_memfd_create, [0, 0]),
    (libc::SYS_pidfd_open, [0, 0]),
    (libc::SYS_pidfd_send_signal, [-1, 0]),
    (libc::SYS_prctl, [libc::PR_SET_CHILD_SUBREAPER as _, 1]),
    (libc::SYS_recvmsg, [-1, 0]),
    (libc::SYS_sendmsg, [-1, 0]),
    (libc::SYS_setpgid, [0, -1]),
    (libc::SYS_setsid, [0, 0]),
    (libc::SYS_signalfd4, [-1, 0]),
    (libc::SYS_socketpair, [libc::AF_UNIX as _, libc::SOCK_STREAM as _]),
];

/// "getppid" for its number. Fit for a signal handler.
pub fn name(number: c_long) -> Option<&'static str> {
    Sysno::new(number as usize).map(|call| call.name())
}

/// Fails, with their names, if calls are blocked that shardfeed cannot start without.
pub fn check() -> Result<(), String> {
    complaint(blocked().collect()).map_or(Ok(()), Err)
}

/// Adds the blocked calls to the reason for a failed start, unless it names them already.
pub fn explain(reason: String) -> String {
    match complaint(blocked().filter(|call| !reason.contains(call)).collect()) {
        Some(complaint) => format!("{reason}\nhint: {complaint}"),
        None => reason,
    }
}

fn complaint(calls: Vec<&str>) -> Option<String> {
    let (noun, them) = if calls.len() == 1 { ("call", "it") } else { ("calls", "them") };
    (!calls.is_empty()).then(|| {
        format!(
            "seccomp blocks the system {noun} {}, which shardfeed needs; allow {them} in the \
             container's or service's seccomp profile",
            calls.join(", ")
        )
    })
}

fn blocked() -> impl Iterator<Item = &'static str> {
    // If a child that tries nothing fails too, a failure says nothing of a call.
    let suspects = if allows(&NEEDED) || !allows(&[]) { &[] } else { &NEEDED[..] };
    suspects.iter().filter(|&&call| !allows(&[call])).filter_map(|call| name(call.0))
}

fn has_filter() -> bool {
    let status = fs::read("/proc/thread-self/status").unwrap_or_default();
    String::from_utf8_lossy(&status).lines().any(|line| line == "Seccomp:\t2")
}

/// Whether this thread may make all of these calls. False also if that cannot be found out.
pub fn allows(calls: &[Call]) -> bool {
    if !has_filter() {
        return true;
    }
    // A bare clone runs no library's fork handlers. With no signal at its end, the child is also out
    // of reach of a host program that waits for any child.
    // SAFETY: the child makes only raw system calls.
    let child = unsafe { libc::syscall(libc::SYS_clone, 0, 0, 0, 0, 0) };
    if child == 0 {
        try_and_exit(calls);
    }
    child > 0 && wait(child as libc::pid_t).is_some_and(|status| status.success())
}

fn try_and_exit(calls: &[Call]) -> ! {
    let refused = |&(number, [first, second]): &Call| {
        // SAFETY: no argument is an address but null, which the kernel checks.
        let result = unsafe { libc::syscall(number, first, second, 0_usize, 0_usize, 0_usize) };
        matches!(Errno::result(result), Err(Errno::EPERM | Errno::EACCES | Errno::ENOSYS))
    };
    // SAFETY: the limit is valid, the default action is no handler, and `_exit` is always allowed.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        libc::signal(libc::SIGSYS, libc::SIG_DFL);
        libc::_exit(calls.iter().any(refused).into())
    }
}

fn wait(child: libc::pid_t) -> Option<ExitStatus> {
    let mut status: c_int = 0;
    loop {
        // SAFETY: `status` is a valid place for the result.
        match Errno::result(unsafe { libc::waitpid(child, &mut status, libc::__WCLONE) }) {
            Err(Errno::EINTR) => {}
            result => return result.ok().map(|_| ExitStatus::from_raw(status)),
        }
    }
}
