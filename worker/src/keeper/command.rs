//! The one child that a keeper is there for.

use std::{
    ffi::OsStr,
    io::{self, PipeReader, Read, Write},
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, process::CommandExt},
    },
    process,
};

use nix::{
    sys::signal::SigSet,
    unistd::{ForkResult, setpgid},
};
use shardfeed_proto::channel::{Keep, keeper_event::Kind};
use shardfeed_sys::process::pass_descriptor;

use crate::{signals, template::fork};

pub struct Command {
    pub pid: u32,
    /// Holds the errno if the child could not run its program.
    failure: Option<PipeReader>,
}

pub fn errno(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EINVAL)
}

impl Command {
    pub fn adopt(pid: u32) -> Self {
        Self { pid, failure: None }
    }

    /// Unlike `spawn`, this does not wait until the child runs its program: a child that is stopped
    /// before then would keep the keeper from watching its owner.
    pub fn start(keep: &Keep, descriptor: Option<OwnedFd>) -> io::Result<Self> {
        let mut words = keep.command.iter().map(|word| OsStr::from_bytes(word));
        let mut command = process::Command::new(words.next().unwrap_or_default());
        let variables = keep.environment.iter().filter_map(|entry| {
            let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
            Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
        });
        command.args(words).env_clear().envs(variables).process_group(0);
        if let Some(descriptor) = descriptor {
            pass_descriptor(&mut command, descriptor);
        }
        let (failure, mut report) = io::pipe()?;
        let ForkResult::Parent { child } = fork()? else {
            let _ = SigSet::empty().thread_set_mask();
            let _ = report.write_all(&errno(&command.exec()).to_ne_bytes());
            signals::exit(1)
        };
        // The child does so too. This way the group is there for the first signal.
        let _ = setpgid(child, child);
        Ok(Self { pid: child.as_raw() as u32, failure: Some(failure) })
    }

    /// What to tell the owner, once the child is reaped.
    pub fn ended(self, wait_status: i32) -> Kind {
        let mut errno = [0; 4];
        match self.failure.map(|mut pipe| pipe.read_exact(&mut errno)) {
            Some(Ok(())) => Kind::NotStarted(i32::from_ne_bytes(errno)),
            _ => Kind::Exited(wait_status),
        }
    }
}
