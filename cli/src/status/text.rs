//! A status for people to read.

use std::{
    fmt::{self, Write},
    time::Duration,
};

use bytesize::ByteSize;
use shardfeed_client::ReplicaStatus;
use shardfeed_proto::v1::{DatasetState, DatasetStatus, StatusResponse};
use shardfeed_server::status::{is_held_up, jobs, json::state};

const SLOWEST: usize = 3;

fn server(status: &StatusResponse) -> String {
    let uptime = humantime::format_duration(Duration::from_secs(status.uptime_seconds as u64));
    let (used, limit) = (ByteSize(status.buffer_bytes), ByteSize(status.buffer_limit_bytes));
    let StatusResponse { version, pid, host, .. } = status;
    format!("shardfeed {version}, pid {pid} on {host}, up {uptime}, buffer {used} of {limit}")
}

pub fn render(total: &StatusResponse, replicas: &[ReplicaStatus]) -> Result<String, fmt::Error> {
    let mut text = server(total);
    if replicas.len() > 1 {
        let answering = replicas.iter().filter(|one| one.status.is_ok()).count();
        text = format!("totals over {answering} of {} replicas", replicas.len());
        for replica in replicas {
            match &replica.status {
                Ok(status) => write!(text, "\n  {}: {}", replica.address, server(status))?,
                Err(error) => write!(text, "\n  {error}")?,
            }
        }
    }
    for status in &total.datasets {
        dataset(&mut text, status, replicas.len() > 1)?;
    }
    Ok(text)
}

fn dataset(text: &mut String, status: &DatasetStatus, names_hosts: bool) -> fmt::Result {
    let dataset = status.dataset.clone().unwrap_or_default();
    write!(text, "\n\n{}: {}", dataset.name, state(dataset.state()))?;
    if dataset.state() == DatasetState::Ready {
        let bytes = ByteSize(status.bytes_per_second as u64).display().si();
        match dataset.lanes {
            0 => write!(text, ", {} samples", dataset.samples())?,
            lanes => write!(text, ", iterable in {lanes} lanes")?,
        }
        write!(text, ", {:.0} samples/s, {bytes}/s", status.samples_per_second)?;
        if dataset.error.is_some() {
            text.push_str("\n  but it has failed on a replica:");
        }
    }
    for line in dataset.error.iter().flat_map(|error| error.message.lines()) {
        write!(text, "\n  {line}")?;
    }
    if let Some(files) = &dataset.files {
        write!(text, "\n  {}", crate::progress::describe(files, "indexed"))?;
        if !files.bad_files.is_empty() {
            write!(text, ", {} left out as bad", files.bad_files.len())?;
        }
    }
    text.push_str(match is_held_up(status) {
        Some(true) => "\n  trainers are waiting for workers",
        Some(false) => "\n  workers are waiting for trainers",
        None => "\n  no trainer is reading",
    });
    for worker in &dataset.workers {
        let host = if names_hosts { format!(" on {}", worker.host) } else { String::new() };
        let (index, pid, busy) = (worker.index, worker.pid, 100.0 * worker.busy);
        write!(text, "\n  worker {index}: pid {pid}{host}, {busy:.0}% busy")?;
    }
    for job in jobs(status) {
        let client = job.client.map_or(String::new(), |name| format!(" of {name}"));
        let ranks = if job.ranks == 1 { "1 rank".into() } else { format!("{} ranks", job.ranks) };
        write!(
            text,
            "\n  job {:?}{client}: {ranks}, epoch {}, {:.0} samples/s, {:.0}% waiting",
            job.name,
            job.epoch,
            job.samples_per_second,
            100.0 * job.waiting_share
        )?;
    }
    let slowest = status.slowest.iter().take(SLOWEST);
    let slowest: Vec<_> =
        slowest.map(|it| format!("{} ({:.1} ms)", it.sample, 1e3 * it.seconds)).collect();
    if !slowest.is_empty() {
        write!(text, "\n  slowest samples: {}", slowest.join(", "))?;
    }
    if status.deaths > 0 {
        write!(text, "\n  deaths: {}, most recently:", status.deaths)?;
    }
    status.recent_deaths.iter().try_for_each(|death| write!(text, "\n    {}", death.message))
}
