//! A status as `status --json` prints it, and as the admin port's page fetches it.

use serde_json::{Value, json};
use shardfeed_proto::v1::{DatasetState, DatasetStatus, StatusResponse, WorkerDied};

use super::jobs::{is_held_up, jobs, waiting_share};

/// The keys that tell no more than the metrics do.
const PUBLIC: [&str; 4] = ["version", "buffer_bytes", "buffer_limit_bytes", "datasets"];
const PUBLIC_OF_DATASET: [&str; 8] = [
    "name",
    "state",
    "samples_per_second",
    "bytes_per_second",
    "waiting_share",
    "worker_count",
    "busy_share",
    "deaths",
];

pub fn state(state: DatasetState) -> &'static str {
    match state {
        DatasetState::Ready => "ready",
        DatasetState::Failed => "failed",
        DatasetState::Starting | DatasetState::Unspecified => "starting",
    }
}

pub(crate) fn public(status: &StatusResponse) -> Value {
    let only =
        |all: &Value, keys: &[&str]| keys.iter().map(|&key| (key, all[key].clone())).collect();
    let mut public: Value = only(&server(status), &PUBLIC);
    for dataset in public["datasets"].as_array_mut().into_iter().flatten() {
        *dataset = only(dataset, &PUBLIC_OF_DATASET);
    }
    public
}

pub fn server(server: &StatusResponse) -> Value {
    json!({
        "version": server.version,
        "host": server.host,
        "pid": server.pid,
        "uptime_seconds": server.uptime_seconds,
        "buffer_bytes": server.buffer_bytes,
        "buffer_limit_bytes": server.buffer_limit_bytes,
        "datasets": server.datasets.iter().map(dataset_json).collect::<Value>(),
        "jobs": server.datasets.iter().flat_map(jobs_json).collect::<Value>(),
    })
}

fn jobs_json(status: &DatasetStatus) -> impl Iterator<Item = Value> {
    jobs(status).into_iter().map(|job| {
        json!({
            "name": job.name,
            "client": job.client,
            "dataset": status.dataset.as_ref().map(|dataset| &dataset.name),
            "ranks": job.ranks,
            "epoch": job.epoch,
            "samples_per_second": job.samples_per_second,
            "waiting_share": job.waiting_share,
        })
    })
}

fn dataset_json(status: &DatasetStatus) -> Value {
    let dataset = status.dataset.clone().unwrap_or_default();
    let ready = dataset.state() == DatasetState::Ready;
    let workers = dataset
        .workers
        .iter()
        .map(|w| json!({ "index": w.index, "pid": w.pid, "host": w.host, "busy": w.busy }));
    let busy = dataset.workers.iter().fold(0.0, |sum, worker| sum + worker.busy);
    let slowest =
        status.slowest.iter().map(|it| json!({ "sample": it.sample, "seconds": it.seconds }));
    let trainers = status.trainers.iter().map(|trainer| {
        json!({
            "peer": trainer.peer,
            "job": Some(&trainer.job).filter(|name| !name.is_empty()),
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
        "waiting": is_held_up(status).map(|held_up| if held_up { "trainers" } else { "workers" }),
        "waiting_share": waiting_share(status),
        "worker_count": dataset.workers.len(),
        "busy_share": busy / dataset.workers.len().max(1) as f64,
        "slowest": slowest.collect::<Value>(),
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
