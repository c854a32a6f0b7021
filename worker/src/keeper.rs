//! The keeper runs one command, and sees to it that nothing the command starts outlives it, or the
//! keeper's owner.
//!
//! It is a subreaper, so every orphan below it becomes its child, whatever session it has moved
//! to. It runs none of the user's code, so it is there to act when the owner is killed.

use std::{
    ffi::OsStr,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStrExt, process::CommandExt},
    },
    path::Path,
    process::{self, Command},
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::{
        prctl,
        signal::{SigHandler, SigSet, Signal, killpg, signal},
        signalfd::{SfdFlags, SignalFd},
        wait::{Id, WaitPidFlag, waitid},
    },
    unistd::{Pid, getpgid, getpgrp, getppid},
};
use shardfeed_proto::channel::{
    Keep, KeeperEvent, KeeperRequest, keeper_event::Kind, keeper_request,
};
use shardfeed_sys::{
    channel::Channel,
    process::{PidFd, pass_descriptor, readable, reap},
    socket_file,
    sweep::{PASS_INTERVAL, Progress, Sweep, Target},
};

/// Keeps the command that the owner names on `lifeline`, and returns when all of it is gone.
/// With `adopted`, that child of this process is the command, and is running already.
pub fn run(lifeline: OwnedFd, adopted: Option<u32>) -> io::Result<()> {
    let signals = catch_signals()?;
    prctl::set_child_subreaper(true)?;
    prctl::set_name(c"shardfeed-keep")?;

    let mut lifeline = Channel::new(lifeline);
    let Ok(KeeperRequest { kind: Some(keeper_request::Kind::Keep(keep)) }) = lifeline.receive()
    else {
        return Ok(());
    };
    // A child that the owner forked holds the lifeline open too, so watch the owner as well.
    let owner = PidFd::open(keep.owner_pid).ok();
    let Some(owner) = owner.filter(|_| getppid().as_raw() as u32 == keep.owner_pid) else {
        return Ok(());
    };
    let mut keeper = Keeper { lifeline, signals, command: adopted };

    match adopted {
        Some(pid) => keeper.tell(Kind::Started(pid)),
        None => keeper.start(&keep),
    }
    let watched = keeper.watch(&owner);
    keeper.sweep(Duration::from_millis(keep.grace_ms));
    remove_socket_files(&keep, &owner);
    watched
}

/// Takes the signals that are sent to whole jobs off the keeper: only its owner ends it.
#[allow(unsafe_code)]
fn catch_signals() -> io::Result<SignalFd> {
    use Signal::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
    let caught = SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]);
    caught.thread_block()?;
    // Being ignored is inherited across exec, by us and then by the command.
    for inherited in [SIGCHLD, SIGINT, SIGTERM, SIGXFSZ] {
        // SAFETY: this installs no handler.
        unsafe { signal(inherited, SigHandler::SigDfl) }?;
    }
    Ok(SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

struct Keeper {
    lifeline: Channel,
    signals: SignalFd,
    /// The command's pid, until it is reaped.
    command: Option<u32>,
}

impl Keeper {
    fn tell(&mut self, kind: Kind) {
        // With the owner gone there is nobody to tell, and the work is the same.
        let _ = self.lifeline.send(&KeeperEvent { kind: Some(kind) }, Vec::new());
    }

    #[allow(unsafe_code)]
    fn start(&mut self, keep: &Keep) {
        let mut words = keep.command.iter().map(|word| OsStr::from_bytes(word));
        let mut command = Command::new(words.next().unwrap_or_default());
        let variables = keep.environment.iter().filter_map(|entry| {
            let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
            Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
        });
        command.args(words).env_clear().envs(variables).process_group(0);
        if let Ok(descriptor) = self.lifeline.descriptor() {
            pass_descriptor(&mut command, descriptor);
        }
        // SAFETY: setting the signal mask is allowed between fork and exec.
        unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
        match command.spawn() {
            Ok(child) => {
                self.command = Some(child.id());
                self.tell(Kind::Started(child.id()));
            }
            Err(error) => self.tell(Kind::NotStarted(error.raw_os_error().unwrap_or(libc::EINVAL))),
        }
    }

    /// Returns when the command has ended or the owner has let go.
    fn watch(&mut self, owner: &PidFd) -> io::Result<()> {
        self.lifeline.set_nonblocking()?;
        self.reap_children(false);
        while let Some(command) = self.command {
            match self.lifeline.try_receive::<KeeperRequest>() {
                Ok(Some(KeeperRequest { kind: Some(keeper_request::Kind::Signal(number)) })) => {
                    // The command is not reaped yet, so its group's number is still its own.
                    let _ = killpg(Pid::from_raw(command as i32), Signal::try_from(number)?);
                    continue;
                }
                Ok(_) => {}
                Err(_) => break,
            }
            let watched = [owner.as_fd(), self.lifeline.as_fd(), self.signals.as_fd()];
            if readable(watched.map(Some), None)?[0] {
                break;
            }
            self.reap_children(false);
        }
        Ok(())
    }

    /// Reaps the children that have ended, and tells whether any other is left.
    fn reap_children(&mut self, kill_their_groups: bool) -> bool {
        while let Ok(Some(_)) = self.signals.read_signal() {}
        loop {
            match reap(kill_their_groups.then(kill_group_of_a_dead_child).flatten()) {
                Ok(Some((pid, wait_status))) if self.command == Some(pid) => {
                    self.command = None;
                    self.tell(Kind::Exited(wait_status));
                }
                Ok(Some(_)) => {}
                Ok(None) => return true,
                Err(errno) => return errno != Errno::ECHILD,
            }
        }
    }

    fn sweep(&mut self, grace: Duration) {
        let mut sweep = Sweep::new(Target::ChildrenOf(process::id()), grace);
        // Only having no children proves that the tree is gone: /proc is not read in an instant.
        while self.reap_children(sweep.grace_is_over()) {
            if let Progress::Stuck(pids) = sweep.pass() {
                return pids.into_iter().for_each(|pid| self.tell(Kind::Unkillable(pid)));
            }
            if sweep.patience_is_over() {
                return;
            }
            let _ = readable([Some(self.signals.as_fd())], Some(PASS_INTERVAL));
        }
    }
}

/// Kills the process group of one child that has ended, and returns that child's pid.
///
/// A process that forks and exits in a loop is gone before /proc shows it, so a sweep never hits
/// it. A signal to its group does, and until the dead child is reaped the group's number cannot be
/// given to a stranger.
fn kill_group_of_a_dead_child() -> Option<u32> {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    let child = waitid(Id::All, peek).ok()?.pid()?;
    if let Some(group) = getpgid(Some(child)).ok().filter(|&group| group != getpgrp()) {
        let _ = killpg(group, Signal::SIGKILL);
    }
    Some(child.as_raw() as u32)
}

fn remove_socket_files(keep: &Keep, owner: &PidFd) {
    if !keep.socket_files.is_empty() {
        // A dying owner closes the lifeline a moment before its listeners.
        owner.ends_within(Duration::from_millis(50));
    }
    for path in &keep.socket_files {
        socket_file::remove_if_stale(Path::new(OsStr::from_bytes(path)));
    }
}
