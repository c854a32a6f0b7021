//! Handles to processes, and descriptors that cross an `exec`.
#![allow(unsafe_code)]

use std::{
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Command, ExitStatus},
    time::Duration,
};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, FdFlag, fcntl},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::signal::Signal,
};

/// A handle to one process. Unlike its pid, it never comes to mean another. It turns readable
/// when the process ends.
#[derive(Debug)]
pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: u32) -> io::Result<Self> {
        // SAFETY: the call takes no pointers.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
        // SAFETY: the kernel has just made this descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }))
    }

    /// Fails, with the name of the system call, where handles cannot be opened or used.
    pub fn check_support() -> io::Result<()> {
        let refused = |call: &str, error: io::Error| match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => error,
            _ => io::Error::other(format!(
                "the system call {call} failed: {error}; shardfeed needs Linux 5.4 or later, and a \
                 seccomp profile that allows this call"
            )),
        };
        let own = Self::open(std::process::id()).map_err(|error| refused("pidfd_open", error))?;
        own.try_signal(0).map_err(|error| refused("pidfd_send_signal", error))
    }

    /// Sends a signal. A process that has ended, or is no longer ours to signal, is left at that:
    /// callers go by whether it ends.
    pub fn signal(&self, signal: i32) {
        let _ = self.try_signal(signal);
    }

    fn try_signal(&self, signal: i32) -> io::Result<()> {
        let (own, info) = (self.0.as_raw_fd(), std::ptr::null::<libc::siginfo_t>());
        // SAFETY: a null `info` asks for the defaults.
        Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, own, signal, info, 0) })?;
        Ok(())
    }

    /// How a child of this process has ended, if it has. It is left to be reaped.
    pub fn peek_status(&self) -> Option<ExitStatus> {
        let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        // SAFETY: all zeros are a valid `siginfo_t`, and `waitid` fills in the members read here.
        let (code, status) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_PIDFD, self.0.as_raw_fd() as libc::id_t, &mut info, flags);
            (info.si_code, info.si_status())
        };
        match code {
            libc::CLD_EXITED => Some(ExitStatus::from_raw(status << 8)),
            libc::CLD_KILLED => Some(ExitStatus::from_raw(status)),
            libc::CLD_DUMPED => Some(ExitStatus::from_raw(status | 0x80)),
            _ => None,
        }
    }

    pub fn ends_within(&self, time: Duration) -> bool {
        matches!(readable([Some(self.as_fd())], Some(time)), Ok([true]))
    }
}

impl From<OwnedFd> for PidFd {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}

impl From<PidFd> for OwnedFd {
    fn from(process: PidFd) -> Self {
        process.0
    }
}

impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for PidFd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Waits until one of the descriptors can be read or is closed, and tells which. None is, if the
/// time ran out or a signal came.
pub fn readable<const N: usize>(
    descriptors: [Option<BorrowedFd<'_>>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let mut polled: Vec<_> =
        descriptors.iter().flatten().map(|fd| PollFd::new(*fd, PollFlags::POLLIN)).collect();
    let timeout =
        timeout.map_or(PollTimeout::NONE, |time| time.try_into().unwrap_or(PollTimeout::MAX));
    match poll(&mut polled, timeout) {
        Ok(_) | Err(Errno::EINTR) => {}
        Err(errno) => return Err(errno.into()),
    }
    let mut results = polled.iter().map(|fd| fd.any().unwrap_or(true));
    Ok(descriptors.map(|fd| fd.is_some() && results.next() == Some(true)))
}

/// Reaps the child with this pid, or any child, if it has ended. Gives its pid and wait status.
/// (The wrapper in nix loses the status of a child that a real-time signal has ended.)
pub fn reap(pid: Option<u32>) -> nix::Result<Option<(u32, i32)>> {
    let (which, mut status) = (pid.map_or(-1, |pid| pid as i32), 0);
    // SAFETY: `status` is a valid place for the result.
    let pid = Errno::result(unsafe { libc::waitpid(which, &mut status, libc::WNOHANG) })?;
    Ok((pid != 0).then_some((pid as u32, status)))
}

/// Lets `command` inherit a descriptor, and gives its number as the next argument. It is for `exec`:
/// to spawn the command would take a real fork, which [`crate::spawn`] avoids.
pub fn pass_descriptor(command: &mut Command, descriptor: OwnedFd) {
    command.arg(descriptor.as_raw_fd().to_string());
    let inherit = move || Ok(fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?);
    // SAFETY: `fcntl` may be called between fork and exec.
    unsafe { command.pre_exec(inherit) };
}

/// Takes over the descriptor that our parent has left for this process. Call it once.
pub fn take_descriptor(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointers, and fails for a number that is not open.
    Errno::result(unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    // SAFETY: it is open, and was passed to this process for the caller alone.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

/// Has `command` start with no signal blocked, whatever this thread blocks.
pub fn unblock_signals(command: &mut Command) {
    // SAFETY: `sigprocmask` may be called between fork and exec.
    unsafe { command.pre_exec(|| Ok(nix::sys::signal::SigSet::empty().thread_set_mask()?)) };
}

/// "SIGSEGV" for 11.
pub fn signal_name(signal: i32) -> String {
    Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |name| name.to_string())
}
