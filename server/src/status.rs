//! The coordinator's state as status messages.

use std::time::Instant;

use shardfeed_proto::{
    VERSION,
    channel::{Catalog, Indexing},
    v1::{Dataset, DatasetState, DatasetStatus, Feature, Files, StatusResponse, Trainer, Worker},
};

use crate::{
    dataset::{Condition, Kind},
    engine::{Engine, State},
    ids::DatasetId,
};

const RECENT_DEATHS: usize = 5;

pub fn dataset(engine: &Engine, state: &State, id: DatasetId, now: Instant) -> Dataset {
    let workers =
        state.workers.values().filter(|worker| worker.dataset == id).map(|worker| Worker {
            index: worker.index,
            pid: worker.pid,
            host: engine.host.clone(),
            busy: worker.busy.get(now),
        });
    let mut dataset = Dataset {
        name: engine.config.datasets[id.0].name.clone(),
        workers: workers.collect(),
        features: [Feature::Indices, Feature::Mix, Feature::Locate].map(Into::into).into(),
        ..Dataset::default()
    };
    dataset.workers.sort_by_key(|worker| worker.index);
    let known = &state.datasets[id.0];
    // A dataset of parts shows the part that it is at.
    let is_at_part = matches!(known.condition, Condition::Starting) && known.indexing.files > 0;
    if engine.config.datasets[id.0].options.files.is_some() || is_at_part {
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
            if let Kind::Parts(parts) = &build.kind {
                dataset.parts = parts.described.clone();
            }
            dataset.rebuilding = known.rebuilding;
        }
        Condition::Failed(reason) => {
            dataset.set_state(DatasetState::Failed);
            dataset.error = Some(engine.dataset_error(id, reason));
        }
    }
    dataset
}

pub fn server(engine: &Engine, state: &State, now: Instant) -> StatusResponse {
    let datasets = state.datasets.iter().enumerate().map(|(index, known)| {
        let readers = state.readers.values().filter(|reader| reader.dataset == DatasetId(index));
        let [seconds, waited] = known.reported.map(|rate| rate.get(now));
        let trainers = readers.map(|reader| Trainer {
            peer: reader.label.clone(),
            epoch: reader.plan.epoch.number,
            batches_sent: reader.sent,
            batches: reader.plan.runs().map(|runs| runs.batches),
            samples_per_second: reader.samples.get(now),
            waiting_share: if reader.is_part {
                waited / seconds.max(f64::MIN_POSITIVE)
            } else {
                reader.waiting.get(now)
            },
        });
        DatasetStatus {
            dataset: Some(dataset(engine, state, DatasetId(index), now)),
            trainers: trainers.collect(),
            samples_per_second: known.samples.get(now),
            bytes_per_second: known.bytes.get(now),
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
    }
}
