//! What PID 1 owes a container.
//!
//! Orphans become its children, and the kernel drops any signal that it has no handler for. To reap
//! strangers in the server itself would steal the exit statuses of its keepers, so the command runs
//! again as our only child, and this process does nothing else.

use std::{
    ffi::OsString,
    os::unix::process::ExitStatusExt,
    process::{Command, ExitStatus},
};

use anyhow::Context;
use nix::{
    sys::{
        signal::{SigSet, Signal, kill},
        signalfd::SignalFd,
    },
    unistd::Pid,
};
use shardfeed_sys::process::{reap, unblock_signals};

use crate::{Host, job};

/// Returns the child's exit status, or 128 + N for signal N.
pub fn run(arguments: &[OsString], host: &Host) -> anyhow::Result<u8> {
    use Signal::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    let taken = SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]);
    taken.thread_block()?;
    let signals = SignalFd::with_flags(&taken, nix::sys::signalfd::SfdFlags::SFD_CLOEXEC)?;
    let mut command = Command::new(&host.relaunch[0]);
    unblock_signals(command.args(&host.relaunch[1..]).args(arguments));
    let child = command.spawn().context("cannot start itself as a child of PID 1")?.id();
    loop {
        let Ok(Some(signal)) = signals.read_signal() else { continue };
        // A terminal has sent its signal to the child too.
        if signal.ssi_signo != SIGCHLD as u32 && signal.ssi_code != libc::SI_KERNEL {
            let _ = kill(Pid::from_raw(child as i32), Signal::try_from(signal.ssi_signo as i32)?);
        }
        while let Ok(Some((pid, status))) = reap(None) {
            if pid == child {
                return Ok(job::code(ExitStatus::from_raw(status)));
            }
        }
    }
}
