//! The coordinator's state as status messages.

mod jobs;
pub mod json;

use std::{collections::BTreeMap, time::Instant};

use shardfeed_proto::{
    VERSION,
    channel::{Catalog, Indexing},
    v1::{Dataset, DatasetState, DatasetStatus, Feature, Files, StatusResponse, Trainer, Worker},
};

pub use self::jobs::{Job, is_held_up, jobs};
use crate::{
    client::Client,
    dataset::{Condition, Kind},
    engine::{Engine, Reader, State},
    ids::DatasetId,
};

const RECENT_DEATHS: usize = 5;
const FEATURES: [Feature; 5] =
    [Feature::Indices, Feature::Mix, Feature::Locate, Feature::Report, Feature::Claims];

pub(crate) fn dataset(engine: &Engine, state: &State, id: DatasetId, now: Instant) -> Dataset {
    let workers =
        state.workers.values().filter(|worker| worker.dataset == id).map(|worker| Worker {
            index: worker.index,
            pid: worker.pid,
            host: engine.host.clone(),
            busy: worker.busy.get(now),
        });
    let mut dataset = Dataset {
        name: state.datasets[id.0].config.name.clone(),
        workers: workers.collect(),
        features: FEATURES.map(Into::into).into(),
        ..Dataset::default()
    };
    dataset.workers.sort_by_key(|worker| worker.index);
    let known = &state.datasets[id.0];
    // A dataset of parts shows the part that it is at.
    let is_at_part = matches!(known.condition, Condition::Starting) && known.indexing.files > 0;
    if known.config.options.files.is_some() || is_at_part {
        let none = Catalog::default();
        let catalog = known.files().map_or(&none, |files| &files.catalog);
        let Indexing { bytes_done, bytes, seconds, tokenizing, .. } = known.indexing;
        let is_indexing = known.files().is_none();
        let left = (is_indexing && bytes_done > 0)
            .then(|| seconds * bytes.saturating_sub(bytes_done) as f64 / bytes_done as f64);
        dataset.files = Some(Files {
            indexed_bytes: bytes_done,
            stored_bytes: bytes,
            seconds_left: left,
            tokenizing: tokenizing && is_indexing,
            indexed: known.indexing.done,
            count: known.indexing.files,
            bad_files: catalog.bad_files.clone(),
            order_warning: catalog.order_warning.clone(),
            shuffle_warning: catalog.shuffle_warning.clone(),
            warnings: if is_indexing { &known.indexing.warnings } else { &catalog.warnings }
                .clone(),
            epoch_bytes: known.files().map_or(0, |files| files.blocks.weight()),
            decoded_bytes: known.files().map_or(0, |files| files.cache.decoded()),
        });
    }
    match &known.condition {
        Condition::Starting => dataset.set_state(DatasetState::Starting),
        Condition::Ready(build) => {
            dataset.set_state(DatasetState::Ready);
            dataset.lanes = build.kind.lanes().unwrap_or(0);
            dataset.samples = build.kind.length();
            dataset.fingerprint = build.fingerprint.clone();
            dataset.revision = build.revision.clone();
            dataset.warnings = build.warnings.clone();
            dataset.native = build.is_native;
            if let Kind::Parts(parts) = &build.kind {
                dataset.parts = parts.described.clone();
            }
            dataset.rebuilding = known.rebuilding;
        }
        Condition::Failed(reason) => {
            dataset.set_state(DatasetState::Failed);
            dataset.error = Some(known.config.error(reason));
        }
    }
    dataset
}

/// Those that report, as they say. Any other as far as its reads show it.
fn trainers(state: &State, id: DatasetId, now: Instant) -> Vec<Trainer> {
    let known = &state.datasets[id.0].trainers;
    let mut reported: BTreeMap<_, _> = known.list(now).map(|it| (it.id, it)).collect();
    let mut others = BTreeMap::new();
    for (stream, reader) in state.readers.iter().filter(|(_, it)| it.dataset == id) {
        let Reader { caller, label, is_part, .. } = reader;
        // A lane's or a queue's stream is no one trainer's.
        if caller.reports() && *label != caller.peer {
            continue;
        }
        if let Some(trainer) = reported.get_mut(&caller.trainer_id).filter(|_| caller.reports()) {
            // With several calls, the batches that it has taken stand in.
            trainer.batches_sent = if *is_part { trainer.batches_sent } else { reader.sent };
            continue;
        }
        let key = if *is_part { (None, caller.reader()) } else { (Some(stream), 0) };
        let trainer = others.entry(key).or_insert_with(|| Trainer {
            peer: label.clone(),
            id: caller.trainer_id,
            // Any replica's report is newer.
            age_seconds: if caller.reports() { f64::MAX } else { 0.0 },
            job: caller.job.clone(),
            client: caller.client.name.clone(),
            epoch: reader.plan.epoch.number,
            batches: reader.plan.runs().filter(|_| !is_part).map(|runs| runs.batches),
            waiting_share: match (caller.reports(), is_part) {
                (true, _) => 0.0,
                (false, true) => known.waiting_share(now),
                (false, false) => reader.waiting.get(now),
            },
            ..Trainer::default()
        });
        trainer.batches_sent += reader.sent;
        trainer.samples_per_second += reader.samples.get(now);
    }
    reported.into_values().chain(others.into_values()).collect()
}

pub(crate) fn server(
    engine: &Engine,
    state: &State,
    client: &Client,
    now: Instant,
) -> StatusResponse {
    let own = state.served().filter(|id| client.may_read(&state.datasets[id.0].config.name));
    let datasets = own.map(|id| {
        let known = &state.datasets[id.0];
        DatasetStatus {
            dataset: Some(dataset(engine, state, id, now)),
            trainers: trainers(state, id, now),
            samples_per_second: known.samples.get(now),
            bytes_per_second: known.bytes.get(now),
            slowest: known.times.slowest(),
            deaths: known.deaths.last().sequence,
            recent_deaths: known.deaths.latest(RECENT_DEATHS).cloned().collect(),
        }
    });
    StatusResponse {
        version: VERSION.into(),
        host: engine.host.clone(),
        pid: std::process::id(),
        uptime_seconds: now.duration_since(engine.started).as_secs_f64(),
        buffer_bytes: state.scheduler.stored(),
        buffer_limit_bytes: engine.config.buffer,
        datasets: datasets.collect(),
        instance: engine.instance,
    }
}
