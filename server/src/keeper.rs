//! The owner's end of a keeper.

use std::{
    ffi::OsString,
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{ffi::OsStringExt, process::ExitStatusExt},
    },
    path::PathBuf,
    process::{self, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use shardfeed_proto::channel::{Keep, KeeperRequest, keeper_request::Kind};
use shardfeed_sys::{
    channel::Channel,
    private,
    process::{PidFd, reap},
    spawn, stopped,
    sweep::{KILL_PATIENCE, PASS_INTERVAL, Progress, Sweep, Target},
};

/// How often an owner that waits for its keeper calls [`Keeper::wake`].
pub const WAKE_INTERVAL: Duration = Duration::from_millis(250);

/// A command to run under a keeper.
#[derive(Default)]
pub struct Job {
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    /// The command inherits it, and gets its number as a further argument.
    pub descriptor: Option<OwnedFd>,
    pub grace: Duration,
    /// The keeper stays until this process has ended, and then removes these.
    pub socket_files: Vec<PathBuf>,
}

impl Job {
    /// Makes a lifeline with this job waiting in it, and returns our end and the keeper's. The job
    /// ends when ours closes. What does not fit in the socket is left for [`Channel::flush`].
    pub fn into_lifeline(self) -> io::Result<(Channel, OwnedFd)> {
        // Without these calls, a keeper could be neither watched nor told to clean up.
        PidFd::check_support()?;
        let (mut ours, theirs) = Channel::pair()?;
        private::mark(&ours);
        private::mark(&theirs);
        ours.set_nonblocking()?;

        let variable = |(name, value)| spawn::variable(name, value).into_vec();
        let path = |path: PathBuf| path.into_os_string().into_vec();
        let keep = Keep {
            command: self.command.into_iter().map(OsString::into_vec).collect(),
            environment: self.environment.into_iter().map(variable).collect(),
            owner_pid: process::id(),
            grace_ms: self.grace.as_millis() as u64,
            socket_files: self.socket_files.into_iter().map(path).collect(),
        };
        let request = KeeperRequest { kind: Some(Kind::Keep(keep)) };
        match ours.send(&request, self.descriptor.into_iter().collect()) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok((ours, theirs)),
        }
    }
}

pub struct Keeper {
    pid: u32,
    /// Turns readable when the keeper ends.
    pub handle: PidFd,
    grace: Duration,
}

impl Keeper {
    /// Starts a keeper by the command `launcher`, and returns it with its lifeline. Where `stdio`
    /// has `None`, the job shares ours.
    pub fn spawn(
        launcher: &[OsString],
        job: Job,
        stdio: [Option<BorrowedFd<'_>>; 3],
    ) -> io::Result<(Self, Channel)> {
        let grace = job.grace;
        let (lifeline, theirs) = job.into_lifeline()?;
        let pid = spawn::detached(launcher, theirs.as_fd(), stdio)?;
        // It fails only if the keeper is gone already.
        let _ = stopped::continue_on_input(theirs.as_fd(), pid);
        Ok((Self::adopt(pid, grace)?, lifeline))
    }

    /// For a keeper that is a child of this process. After an error, close its lifeline.
    pub fn adopt(pid: u32, grace: Duration) -> io::Result<Self> {
        let handle = PidFd::open(pid).inspect_err(|_| Self::abandon(pid))?;
        Ok(Self { pid, handle, grace })
    }

    /// For a keeper that nobody is going to watch. It ends its job and itself when its lifeline
    /// closes, and is reaped then.
    pub fn abandon(pid: u32) {
        let reaper = thread::Builder::new().name("shardfeed-reap".into());
        let _ = reaper.spawn(move || {
            while reap(Some(pid)) == Ok(None) {
                let _ = kill(Pid::from_raw(pid as i32), Signal::SIGCONT);
                thread::sleep(PASS_INTERVAL);
            }
        });
    }

    /// Continues it if it is stopped. It does that by itself, but only once it has started up.
    pub fn wake(&self) {
        self.handle.signal(libc::SIGCONT);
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
        let deadline = Instant::now() + self.grace + 3 * KILL_PATIENCE;
        while !self.handle.ends_within(WAKE_INTERVAL) && Instant::now() < deadline {
            self.wake();
        }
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
