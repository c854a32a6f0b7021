//! Starts a pool's keeper and template, as new programs or as forks of the trainer.

use std::{
    env,
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    process,
};

use shardfeed_proto::{
    VERSION,
    channel::{self, Setup},
};
use shardfeed_sys::channel::Channel;
use tokio::sync::oneshot;

use super::Pool;
use crate::{
    HostRequest, Inheritance, Start, Template,
    keeper::{Job, Keeper},
};

/// `control` and `output` are the template's. Returns the keeper and its lifeline.
pub async fn keeper(
    pool: &Pool,
    control: OwnedFd,
    output: [OwnedFd; 2],
) -> io::Result<(Keeper, Channel)> {
    let server = &pool.engine.config;
    let job = Job { grace: server.grace, ..Job::default() };
    match &template(pool) {
        Template::Command(command) => {
            // The order of a set of strings, and so of many datasets, depends on the hash seed.
            let fixed = [("PYTHONHASHSEED", "0"), ("PYTHONUNBUFFERED", "1")];
            let environment =
                env::vars_os().chain(fixed.map(|(k, v)| (k.into(), v.into()))).collect();
            let job =
                Job { command: command.clone(), environment, descriptor: Some(control), ..job };
            let nothing = File::open("/dev/null")?;
            let stdio = [nothing.as_fd(), output[0].as_fd(), output[1].as_fd()];
            Keeper::spawn(&server.keeper, job, stdio.map(Some))
        }
        Template::Fork(host) => {
            let (ours, lifeline) = job.into_lifeline()?;
            let (reply, mut forked) = oneshot::channel();
            let _ = host.send(HostRequest::Fork(Inheritance { lifeline, control, output, reply }));
            let pid = tokio::select! {
                biased;
                pid = &mut forked => pid.map_err(io::Error::other)??,
                () = pool.stopped() => {
                    // From here on, the host sees that its answer is not wanted.
                    forked.close();
                    forked.try_recv().map_err(io::Error::other)??
                }
            };
            Ok((Keeper::adopt(pid, server.grace)?, ours))
        }
    }
}

fn template(pool: &Pool) -> Template {
    let pickled = pool.pickled.get().map(|pickled| Template::Command(pickled.command.clone()));
    pickled.unwrap_or_else(|| pool.config().template.clone())
}

/// From now on its templates are new programs, if the dataset can be handed to one. What a fork
/// lacks may have been started by the host itself.
pub async fn stop_forking_host(pool: &Pool) {
    let Template::Fork(host) = template(pool) else { return };
    let (reply, pickled) = oneshot::channel();
    let _ = host.send(HostRequest::Pickle(reply));
    tokio::select! {
        answer = pickled => if let Ok(Some(pickled)) = answer {
            let _ = pool.pickled.set(pickled);
        },
        () = pool.stopped() => {}
    }
}

pub fn not_started(pool: &Pool, errno: i32) -> String {
    let error = io::Error::from_raw_os_error(errno);
    match &template(pool) {
        Template::Command(command) => format!("cannot run {}: {error}", command[0].display()),
        Template::Fork(_) => error.to_string(),
    }
}

pub fn setup(pool: &Pool, start: Start) -> Setup {
    let config = pool.config();
    let start = match start {
        Start::Auto => channel::Start::Unspecified,
        Start::Fork => channel::Start::Fork,
        Start::Spawn => channel::Start::Spawn,
    };
    Setup {
        version: VERSION.into(),
        source: pool.pickled.get().map_or(&config.source, |pickled| &pickled.source).clone(),
        args: serde_json::Value::from(config.options.args.clone()).to_string(),
        collate: config.options.collate.clone().unwrap_or_default(),
        transform: config.options.transform.clone().unwrap_or_default(),
        start: start.into(),
        owner_pid: process::id(),
        grace_ms: pool.engine.config.grace.as_millis() as u64,
        pickles: pool.engine.config.pickles,
        files: config.options.files.clone().unwrap_or_default(),
        workers: config.options.workers.get() as u32,
        split: config.options.selection.split.clone().unwrap_or_default(),
        split_seed: config.options.selection.split_seed,
        filter: config.options.selection.filter.clone().unwrap_or_default(),
        part_defaults: config.options.part_defaults.clone(),
        retries: config.options.retries,
        sample_timeout_ms: config.options.sample_timeout.map(|time| time.as_millis() as u64),
    }
}
