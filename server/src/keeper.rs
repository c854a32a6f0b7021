//! The owner's end of a keeper.

use std::{
    ffi::OsString,
    io,
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStringExt, process::ExitStatusExt},
    },
    path::PathBuf,
    process::{self, Command, ExitStatus, Stdio},
    thread,
    time::Duration,
};

use shardfeed_proto::channel::{Keep, KeeperRequest, keeper_request::Kind};
use shardfeed_sys::{
    channel::Channel,
    process::{PidFd, new_session, pass_descriptor, reap},
    sweep::{KILL_PATIENCE, PASS_INTERVAL, Progress, Sweep, Target},
};

/// A command to run under a keeper.
#[derive(Default)]
pub struct Job {
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    /// The command inherits it, and gets its number as a further argument.
    pub descriptor: Option<OwnedFd>,
    pub grace: Duration,
    pub socket_files: Vec<PathBuf>,
}

pub struct Keeper {
    pid: u32,
    /// Turns readable when the keeper ends.
    pub handle: PidFd,
    grace: Duration,
}

impl Keeper {
    /// Starts a keeper by the command `launcher`. The job ends when the returned lifeline closes.
    pub fn spawn(
        launcher: &[OsString],
        job: Job,
        stdio: [Stdio; 3],
    ) -> io::Result<(Self, Channel)> {
        let (lifeline, theirs) = Channel::pair()?;
        let [stdin, stdout, stderr] = stdio;
        let mut command = Command::new(&launcher[0]);
        command.args(&launcher[1..]).stdin(stdin).stdout(stdout).stderr(stderr);
        pass_descriptor(&mut command, theirs);
        new_session(&mut command);
        Self::instruct(command.spawn()?.id(), lifeline, job)
    }

    /// Gives its job to a keeper that is a child of this process.
    pub fn instruct(pid: u32, mut lifeline: Channel, job: Job) -> io::Result<(Self, Channel)> {
        let handle = PidFd::open(pid)?;

        let variable =
            |(name, value): (OsString, OsString)| [name.into_vec(), value.into_vec()].join(&b'=');
        let keep = Keep {
            command: job.command.into_iter().map(OsString::into_vec).collect(),
            environment: job.environment.into_iter().map(variable).collect(),
            owner_pid: process::id(),
            grace_ms: job.grace.as_millis() as u64,
            socket_files: job
                .socket_files
                .into_iter()
                .map(|p| p.into_os_string().into_vec())
                .collect(),
        };
        // If it has died already, the caller learns of that as of any later death.
        let request = KeeperRequest { kind: Some(Kind::Keep(keep)) };
        let _ = lifeline.send(&request, job.descriptor.into_iter().collect());
        lifeline.set_nonblocking()?;
        Ok((Self { pid, handle, grace: job.grace }, lifeline))
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// How it ended, if it has. It is not reaped yet, so that its session's number stays its own.
    pub fn status(&self) -> Option<ExitStatus> {
        self.handle.peek_status()
    }

    /// Blocks until the keeper and all of the job are gone, or have outlasted SIGKILL. Call it once
    /// the lifeline is shut. If the keeper has been killed, this does the keeper's work.
    /// Returns how the keeper ended.
    ///
    /// `sole_child` says that this process is a subreaper with no other children, so that every
    /// orphan it has is the job's. Otherwise a killed keeper's orphans are known by their session.
    pub fn finish(self, sole_child: bool) -> Option<ExitStatus> {
        // A stopped keeper would never notice the lifeline.
        self.handle.signal(libc::SIGCONT);
        self.handle.ends_within(self.grace + 3 * KILL_PATIENCE);
        if !self.status().is_some_and(|status| status.success()) {
            let target = match sole_child {
                true => Target::ChildrenOf(process::id()),
                false => Target::Session(self.pid()),
            };
            let mut sweep = Sweep::new(target, self.grace);
            while sweep.pass() == Progress::Pending {
                thread::sleep(PASS_INTERVAL);
            }
        }
        // This fails only if the host program reaps every child itself.
        reap(Some(self.pid)).ok()?.map(|(_, status)| ExitStatus::from_raw(status))
    }
}
