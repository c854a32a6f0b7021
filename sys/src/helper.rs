//! A forked process that does tasks for its parent, so that a crash costs one task and names it.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::AsFd,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use nix::{
    sys::{
        prctl,
        signal::{SigHandler, Signal, kill, signal},
        wait::{WaitStatus, waitpid},
    },
    unistd::{ForkResult, Pid},
};

use crate::{
    channel::Channel,
    process::{PidFd, signal_name},
};

/// It is killed when this is dropped.
pub struct Helper {
    pid: Option<Pid>,
    pub channel: Channel,
}

pub enum Forked {
    Parent(Helper),
    Child(Child),
}

pub struct Child(Channel);

impl Child {
    /// It never returns into its parent's code, and runs none of its exit handlers.
    pub fn live(self, work: impl FnOnce(Channel) -> io::Result<()>) -> ! {
        let _ = catch_unwind(AssertUnwindSafe(|| {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            // The handlers of a template, and Rust's own, would let it outlive one of these that is sent.
            for fatal in [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGABRT] {
                // SAFETY: the default action is no handler.
                unsafe { signal(fatal, SigHandler::SigDfl) }?;
            }
            crate::procfs::die_first();
            crate::heap::keep_freed_memory();
            work(self.0)
        }));
        // SAFETY: it ends the process.
        unsafe { libc::_exit(1) }
    }
}

impl Helper {
    pub fn fork(fork: impl FnOnce() -> nix::Result<ForkResult>) -> io::Result<Forked> {
        let (channel, theirs) = Channel::pair()?;
        Ok(match fork()? {
            ForkResult::Parent { child } => Forked::Parent(Self { pid: Some(child), channel }),
            ForkResult::Child => Forked::Child(Child(Channel::new(theirs))),
        })
    }

    /// Waits for one that has said something or has died, and returns its place.
    pub fn ready<'a>(
        helpers: impl Iterator<Item = &'a Self>,
        timeout: Option<Duration>,
    ) -> io::Result<Option<usize>> {
        use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
        let channels: Vec<_> = helpers.map(|helper| &helper.channel).collect();
        if let Some(index) = channels.iter().position(|channel| channel.has_unread()) {
            return Ok(Some(index));
        }
        let mut watched: Vec<_> = channels
            .iter()
            .map(|channel| PollFd::new(channel.as_fd(), PollFlags::POLLIN))
            .collect();
        let timeout = timeout.and_then(|it| it.try_into().ok()).unwrap_or(PollTimeout::NONE);
        match poll(&mut watched, timeout) {
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok(watched.iter().position(|one| one.any() != Some(false)))
    }

    /// For one that waits for a task. It has this long for its exit steps.
    pub fn dismiss(self, grace: Duration) {
        self.channel.hang_up();
        if let Some(process) = self.pid.and_then(|pid| PidFd::open(pid.as_raw() as u32).ok()) {
            process.ends_within(grace);
        }
    }

    /// Ends it if it is alive, and tells how it has ended.
    pub fn end(mut self) -> String {
        match self.kill() {
            Some(WaitStatus::Signaled(_, how, _)) => {
                format!("was killed by {}", signal_name(how as i32))
            }
            _ => "ended without an answer".into(),
        }
    }

    fn kill(&mut self) -> Option<WaitStatus> {
        let pid = self.pid.take()?;
        let _ = kill(pid, Signal::SIGKILL);
        waitpid(pid, None).ok()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.kill();
    }
}
