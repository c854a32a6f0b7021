//! `shardfeed status`

use std::{
    fmt::Write as _,
    io::{self, IsTerminal, Write},
    thread,
    time::Duration,
};

use bytesize::ByteSize;
use clap::Args;
use serde_json::{Value, json};
use shardfeed_client::quiet;
use shardfeed_proto::v1::{DatasetState, DatasetStatus, StatusResponse, WorkerDied};
use shardfeed_sys::lines::printable;

use crate::remote::Target;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Trainers that wait for more than this share of the time are being held up.
const WAITING: f64 = 0.1;

#[derive(Args, Debug)]
pub struct Flags {
    #[command(flatten)]
    target: Target,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    /// Print again every second
    #[arg(long)]
    watch: bool,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let remote = flags.target.remote()?;
    let mut out = io::stdout();
    let clear = if flags.watch && !flags.json && out.is_terminal() { CLEAR_SCREEN } else { "" };
    loop {
        let text = match remote.status(&mut quiet) {
            Ok(status) if flags.json => as_json(&status).to_string(),
            Ok(status) => printable(&as_text(&status)?),
            Err(error) if !flags.watch => return Err(error.into()),
            Err(error) if flags.json => json!({ "error": error.to_string() }).to_string(),
            Err(error) => printable(&format!("error: {error}")),
        };
        writeln!(out, "{clear}{text}")?;
        if !flags.watch {
            return Ok(());
        }
        thread::sleep(WATCH_INTERVAL);
    }
}

fn state(state: DatasetState) -> &'static str {
    match state {
        DatasetState::Ready => "ready",
        DatasetState::Failed => "failed",
        DatasetState::Starting | DatasetState::Unspecified => "starting",
    }
}

/// Which side waits for the other, if there are two.
fn waiting(status: &DatasetStatus) -> Option<&'static str> {
    let total: f64 = status.trainers.iter().map(|trainer| trainer.waiting_share).sum();
    let held_up = total > WAITING * status.trainers.len() as f64;
    (!status.trainers.is_empty()).then_some(if held_up { "trainers" } else { "workers" })
}

fn as_text(server: &StatusResponse) -> Result<String, std::fmt::Error> {
    let uptime = humantime::format_duration(Duration::from_secs(server.uptime_seconds as u64));
    let (used, limit) = (ByteSize(server.buffer_bytes), ByteSize(server.buffer_limit_bytes));
    let StatusResponse { version, pid, host, .. } = server;
    let mut text =
        format!("shardfeed {version}, pid {pid} on {host}, up {uptime}, buffer {used} of {limit}");

    for status in &server.datasets {
        let dataset = status.dataset.clone().unwrap_or_default();
        write!(text, "\n\n{}: {}", dataset.name, state(dataset.state()))?;
        if dataset.state() == DatasetState::Ready {
            let bytes = ByteSize(status.bytes_per_second as u64).display().si();
            match dataset.lanes {
                0 => write!(text, ", {} samples", dataset.samples())?,
                lanes => write!(text, ", iterable in {lanes} lanes")?,
            }
            write!(text, ", {:.0} samples/s, {bytes}/s", status.samples_per_second)?;
        }
        if let Some(files) = &dataset.files {
            write!(text, "\n  {}", crate::progress::describe(files, "indexed"))?;
            if !files.bad_files.is_empty() {
                write!(text, ", {} left out as bad", files.bad_files.len())?;
            }
        }
        for line in dataset.error.iter().flat_map(|error| error.message.lines()) {
            write!(text, "\n  {line}")?;
        }
        text += match waiting(status) {
            Some("trainers") => "\n  trainers are waiting for workers",
            Some(_) => "\n  workers are waiting for trainers",
            None => "\n  no trainer is reading",
        };
        for worker in &dataset.workers {
            write!(
                text,
                "\n  worker {}: pid {}, {:.0}% busy",
                worker.index,
                worker.pid,
                100.0 * worker.busy
            )?;
        }
        for trainer in &status.trainers {
            let total = trainer.batches.map_or(String::new(), |n| format!(" of {n}"));
            write!(
                text,
                "\n  trainer {}: epoch {}, {}{total} batches, {:.0} samples/s, {:.0}% waiting",
                trainer.peer,
                trainer.epoch,
                trainer.batches_sent,
                trainer.samples_per_second,
                100.0 * trainer.waiting_share
            )?;
        }
        if status.deaths > 0 {
            write!(text, "\n  deaths: {}, most recently:", status.deaths)?;
        }
        for death in &status.recent_deaths {
            write!(text, "\n    {}", death.message)?;
        }
    }
    Ok(text)
}

fn as_json(server: &StatusResponse) -> Value {
    json!({
        "version": server.version,
        "host": server.host,
        "pid": server.pid,
        "uptime_seconds": server.uptime_seconds,
        "buffer_bytes": server.buffer_bytes,
        "buffer_limit_bytes": server.buffer_limit_bytes,
        "datasets": server.datasets.iter().map(dataset_json).collect::<Value>(),
    })
}

fn dataset_json(status: &DatasetStatus) -> Value {
    let dataset = status.dataset.clone().unwrap_or_default();
    let ready = dataset.state() == DatasetState::Ready;
    let workers =
        dataset.workers.iter().map(|w| json!({ "index": w.index, "pid": w.pid, "busy": w.busy }));
    let trainers = status.trainers.iter().map(|trainer| {
        json!({
            "peer": trainer.peer,
            "epoch": trainer.epoch,
            "batches_sent": trainer.batches_sent,
            "batches": trainer.batches,
            "samples_per_second": trainer.samples_per_second,
            "waiting_share": trainer.waiting_share,
        })
    });
    let deaths = status.recent_deaths.iter().map(|death| {
        let mut report = death_json(death);
        report["message"] = death.message.clone().into();
        report
    });
    json!({
        "name": dataset.name,
        "state": state(dataset.state()),
        "error": dataset.error.as_ref().map(|error| &error.message),
        "samples": dataset.samples,
        "epoch_bytes": dataset.files.as_ref().map(|files| files.epoch_bytes),
        "decoded_bytes": dataset.files.as_ref().map(|files| files.decoded_bytes),
        "indexed_bytes": dataset.files.as_ref().map(|files| files.indexed_bytes),
        "stored_bytes": dataset.files.as_ref().map(|files| files.stored_bytes),
        "seconds_left": dataset.files.as_ref().and_then(|files| files.seconds_left),
        "lanes": Some(dataset.lanes).filter(|&lanes| lanes > 0),
        "fingerprint": ready.then_some(&dataset.fingerprint),
        "samples_per_second": status.samples_per_second,
        "bytes_per_second": status.bytes_per_second,
        "waiting": waiting(status),
        "workers": workers.collect::<Value>(),
        "trainers": trainers.collect::<Value>(),
        "deaths": status.deaths,
        "recent_deaths": deaths.collect::<Value>(),
    })
}

/// A death with the attributes of Python's `WorkerDied`.
pub fn death_json(death: &WorkerDied) -> Value {
    json!({
        "pid": death.pid,
        "worker": death.worker,
        "host": death.host,
        "signal": death.signal,
        "signal_name": death.signal_name,
        "exit_code": death.exit_code,
        "core_dumped": death.core_dumped,
        "out_of_memory": death.out_of_memory,
        "timed_out": death.timed_out,
        "sample": death.sample,
        "file": death.file,
        "shard": death.shard,
        "attempts": death.attempts,
        "stack": death.stack,
        "stderr": death.stderr,
        "hint": death.hint,
    })
}
