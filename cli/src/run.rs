//! `shardfeed run`

use std::{
    cell::Cell,
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    io::{self, Write},
    os::{fd::AsFd, unix::process::parent_id},
    time::Duration,
};

use anyhow::Context;
use clap::Args;
use nix::sys::{
    prctl,
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
use shardfeed_sys::{lines::Stream, process::PidFd};

use crate::{Host, job::Job, settings::units::Time};

#[derive(Args, Debug)]
pub struct Flags {
    /// The number in the label of each line, such as the rank
    #[arg(long, default_value_t = 0, value_name = "N")]
    index: u64,

    /// Time between SIGTERM and SIGKILL for what is left at the end
    #[arg(long, default_value = "5s", value_name = "TIME")]
    grace: Time,

    /// Give every torch DataLoader of the command shardfeed's workers, as shardfeed.patch() does
    #[arg(long)]
    patch: bool,

    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(flags: Flags, host: &Host) -> anyhow::Result<u8> {
    let mut environment: BTreeMap<_, _> = env::vars_os().collect();
    if flags.patch {
        let lack = "--patch needs the shardfeed command that pip installs";
        let given = environment.remove(OsStr::new("PYTHONPATH")).filter(|it| !it.is_empty());
        let folders = given.iter().flat_map(env::split_paths);
        let path =
            env::join_paths([host.patch_folder.clone().context(lack)?].into_iter().chain(folders));
        environment
            .insert("PYTHONPATH".into(), path.context("cannot put shardfeed on PYTHONPATH")?);
    }
    let forwarded = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    forwarded.thread_block()?;
    let signals = SignalFd::with_flags(&forwarded, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    // If the keeper is killed, its orphans come to us.
    prctl::set_child_subreaper(true)?;
    // There is none to watch if it is outside our container.
    let mut parent = PidFd::open(parent_id()).ok();

    let label = Some(flags.index.to_string());
    let mut job =
        Job::start(host, flags.command, environment.into_iter().collect(), label, flags.grace.0)
            .context("cannot start the keeper")?;
    let unread = Cell::new(false);
    let mut console = |stream, bytes: &[u8]| {
        let written = match stream {
            Stream::Stdout => io::stdout().write_all(bytes),
            Stream::Stderr => io::stderr().write_all(bytes),
        };
        unread.update(|unread| {
            unread || written.is_err_and(|e| e.kind() == io::ErrorKind::BrokenPipe)
        });
    };
    while job.step([Some(signals.as_fd()), parent.as_ref().map(AsFd::as_fd)], None, &mut console)? {
        while let Some(signal) = signals.read_signal()? {
            job.signal(signal.ssi_signo as i32);
        }
        // A command in a pipeline ends when its reader does.
        if parent.take_if(|parent| parent.ends_within(Duration::ZERO)).is_some() || unread.get() {
            job.end();
        }
    }
    Ok(job.finish(true, &mut console))
}
