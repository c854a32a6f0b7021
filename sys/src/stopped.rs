//! Ways to continue a process that SIGSTOP has stopped, so that nobody waits for it for ever.
#![allow(unsafe_code)]

use std::{
    io,
    mem::ManuallyDrop,
    os::fd::{AsRawFd, BorrowedFd},
    time::Duration,
};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::{
        signal::{SigEvent, SigevNotify, Signal},
        timer::{Expiration, Timer, TimerSetTimeFlags},
    },
    time::ClockId,
};

use crate::procfs::Stat;

/// The libc crate lacks it.
const F_SETSIG: i32 = 10;

/// Continues each stopped process that is `wanted`.
pub fn continue_all(wanted: impl Fn(&Stat) -> bool) {
    for process in Stat::all() {
        if process.is_stopped()
            && wanted(&process)
            && let Some(handle) = process.handle()
        {
            handle.signal(libc::SIGCONT);
        }
    }
}

/// Has the kernel continue the process `pid` whenever the peer of `socket` writes, closes or dies.
pub fn continue_on_input(socket: BorrowedFd<'_>, pid: u32) -> io::Result<()> {
    for (command, argument) in [(F_SETSIG, libc::SIGCONT), (libc::F_SETOWN, pid as i32)] {
        // SAFETY: both commands take a number.
        Errno::result(unsafe { libc::fcntl(socket.as_raw_fd(), command, argument) })?;
    }
    let flags = OFlag::from_bits_retain(fcntl(socket, FcntlArg::F_GETFL)?);
    fcntl(socket, FcntlArg::F_SETFL(flags | OFlag::O_ASYNC))?;
    Ok(())
}

/// A timer by which a process continues itself. It lasts as long as the process, which can still be
/// stopped on its way out.
pub struct AlarmClock(ManuallyDrop<Timer>);

impl AlarmClock {
    pub fn new() -> io::Result<Self> {
        let event = SigevNotify::SigevSignal { signal: Signal::SIGCONT, si_value: 0 };
        Ok(Self(ManuallyDrop::new(Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(event))?)))
    }

    /// Replaces any earlier setting. It rings once: a repeating timer ends when a stop discards
    /// its signal.
    pub fn set(&mut self, time: Duration) {
        // It fails only for an invalid time.
        let _ = self.0.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty());
    }
}
