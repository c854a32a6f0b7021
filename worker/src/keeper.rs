//! The keeper runs one command, and sees to it that nothing the command starts outlives it, or the
//! keeper's owner.
//!
//! It is a subreaper, so every orphan below it becomes its child, whatever session it has moved
//! to. It runs none of the user's code, so it is there to act when the owner is killed.

mod command;

use std::{
    ffi::OsStr,
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{ffi::OsStrExt, process::parent_id},
    },
    path::Path,
    process,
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
    unistd::{Pid, getpgid, getpgrp},
};
use shardfeed_proto::channel::{
    Keep, KeeperEvent, KeeperRequest, keeper_event::Kind, keeper_request,
};
use shardfeed_sys::{
    channel::Channel,
    process::{PidFd, readable, reap},
    socket_file,
    stopped::AlarmClock,
    sweep::{PASS_INTERVAL, Progress, Sweep, Target},
};

use self::command::Command;

/// The longest that the keeper sleeps. If it is away for twice as long, it has been stopped.
const NAP: Duration = Duration::from_secs(1);

/// Keeps the command that the owner names on `lifeline`, and returns when all of it is gone.
/// With `adopted`, that child of this process is the command, and is running already.
///
/// The owner sends its instructions before it starts the keeper, so they are there even if the
/// owner is not.
pub fn run(lifeline: OwnedFd, adopted: Option<u32>) -> io::Result<()> {
    let mut keeper = Keeper {
        lifeline: Channel::new(lifeline),
        signals: catch_signals()?,
        alarm_clock: AlarmClock::new().ok(),
        command: adopted.map(Command::adopt),
    };
    keeper.set_alarm_clock();
    prctl::set_child_subreaper(true)?;
    prctl::set_name(c"shardfeed-keep")?;

    let keep = keeper.instructions().unwrap_or_default();
    // The lifeline alone would not do: a child of the owner may hold it open.
    let owner = PidFd::open(keep.owner_pid).ok().filter(|_| parent_id() == keep.owner_pid);
    let watched = owner.as_ref().map_or(Ok(()), |owner| {
        keeper.start(&keep);
        keeper.watch(owner)
    });
    keeper.sweep(Duration::from_millis(keep.grace_ms));
    keeper.remove_socket_files(&keep, owner.as_ref())?;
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
    alarm_clock: Option<AlarmClock>,
    /// Until it is reaped.
    command: Option<Command>,
}

impl Keeper {
    fn tell(&mut self, kind: Kind) {
        // With the owner gone there is nobody to tell, and the work is the same.
        let _ = self.lifeline.send(&KeeperEvent { kind: Some(kind) }, Vec::new());
    }

    /// Called before each sleep. Once its owner is dead, nobody else would continue a stopped keeper.
    fn set_alarm_clock(&mut self) {
        if let Some(clock) = &mut self.alarm_clock {
            clock.set(2 * NAP);
        }
    }

    /// `None` if the owner has gone before it could send all of a long command.
    fn instructions(&mut self) -> Option<Keep> {
        self.lifeline.set_nonblocking().ok()?;
        loop {
            self.set_alarm_clock();
            if let Some(request) = self.lifeline.try_receive::<KeeperRequest>().ok()? {
                let keeper_request::Kind::Keep(keep) = request.kind? else { return None };
                return Some(keep);
            }
            nap([self.lifeline.as_fd()]).ok()?;
        }
    }

    fn start(&mut self, keep: &Keep) {
        if !keep.command.is_empty() {
            match Command::start(keep, self.lifeline.descriptor().ok()) {
                Ok(command) => self.command = Some(command),
                Err(error) => self.tell(Kind::NotStarted(command::errno(&error))),
            }
        }
        if let Some(command) = &self.command {
            self.tell(Kind::Started(command.pid));
        }
    }

    /// Returns when the command has ended or the owner has let go.
    fn watch(&mut self, owner: &PidFd) -> io::Result<()> {
        self.reap_children(false);
        while let Some(command) = &self.command {
            match self.lifeline.try_receive::<KeeperRequest>() {
                Ok(Some(KeeperRequest { kind: Some(keeper_request::Kind::Signal(number)) })) => {
                    // The command is not reaped yet, so its group's number is still its own.
                    let _ = killpg(Pid::from_raw(command.pid as i32), Signal::try_from(number)?);
                    continue;
                }
                Ok(_) => {}
                Err(_) => break,
            }
            self.set_alarm_clock();
            if nap([owner.as_fd(), self.lifeline.as_fd(), self.signals.as_fd()])?[0] {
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
                Ok(Some((pid, wait_status))) => {
                    if let Some(command) = self.command.take_if(|command| command.pid == pid) {
                        self.tell(command.ended(wait_status));
                    }
                }
                Ok(None) => return true,
                Err(errno) => return errno != Errno::ECHILD,
            }
        }
    }

    fn sweep(&mut self, grace: Duration) {
        let mut sweep = Sweep::new(Target::ChildrenOf(process::id()), grace);
        // Only having no children proves that the tree is gone: /proc is not read in an instant.
        while self.reap_children(sweep.grace_is_over()) {
            self.set_alarm_clock();
            if let Progress::Stuck(pids) = sweep.pass() {
                for pid in pids {
                    self.tell(Kind::Unkillable(pid));
                }
                return;
            }
            if sweep.patience_is_over() {
                return;
            }
            let _ = readable([Some(self.signals.as_fd())], Some(PASS_INTERVAL));
        }
    }

    /// Waits for the owner's end first, since the owner listens on them until then.
    fn remove_socket_files(&mut self, keep: &Keep, owner: Option<&PidFd>) -> io::Result<()> {
        if let Some(owner) = owner.filter(|_| !keep.socket_files.is_empty()) {
            while nap([owner.as_fd()])? == [false] {
                self.set_alarm_clock();
            }
        }
        for path in &keep.socket_files {
            socket_file::remove_if_stale(Path::new(OsStr::from_bytes(path)));
        }
        Ok(())
    }
}

fn nap<const N: usize>(watched: [BorrowedFd<'_>; N]) -> io::Result<[bool; N]> {
    readable(watched.map(Some), Some(NAP))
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
