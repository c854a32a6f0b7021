//! One status out of those of several replicas.

use shardfeed_proto::v1::{DatasetState, DatasetStatus, StatusResponse};

const SLOWEST: usize = 10;
const DEATHS: usize = 5;

/// Its version, host, pid and uptime are the first replica's.
pub fn sum(mut total: StatusResponse, other: StatusResponse) -> StatusResponse {
    total.buffer_bytes += other.buffer_bytes;
    total.buffer_limit_bytes += other.buffer_limit_bytes;
    let name = |status: &DatasetStatus| status.dataset.as_ref().map(|it| it.name.clone());
    for status in other.datasets {
        match total.datasets.iter_mut().find(|known| name(known) == name(&status)) {
            Some(known) => add(known, status),
            None => total.datasets.push(status),
        }
    }
    total.datasets.sort_by_key(name);
    total
}

fn add(total: &mut DatasetStatus, mut other: DatasetStatus) {
    total.samples_per_second += other.samples_per_second;
    total.bytes_per_second += other.bytes_per_second;
    total.deaths += other.deaths;
    total.recent_deaths.append(&mut other.recent_deaths);
    total.recent_deaths.drain(..total.recent_deaths.len().saturating_sub(DEATHS));

    total.slowest.append(&mut other.slowest);
    total.slowest.sort_by(|a, b| a.sample.cmp(&b.sample).then(b.seconds.total_cmp(&a.seconds)));
    total.slowest.dedup_by_key(|time| time.sample);
    total.slowest.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    total.slowest.truncate(SLOWEST);

    for trainer in other.trainers {
        match total.trainers.iter_mut().find(|known| known.id != 0 && known.id == trainer.id) {
            Some(known) if known.age_seconds > trainer.age_seconds => *known = trainer,
            Some(_) => {}
            None => total.trainers.push(trainer),
        }
    }

    // It is ready if any replica has it ready, and keeps the error of one that has not.
    let (dataset, mut theirs) =
        (total.dataset.get_or_insert_default(), other.dataset.unwrap_or_default());
    if dataset.state() != DatasetState::Ready && theirs.state() == DatasetState::Ready {
        std::mem::swap(dataset, &mut theirs);
    }
    dataset.workers.append(&mut theirs.workers);
    dataset.error = dataset.error.take().or(theirs.error);
    if let (Some(files), Some(more)) = (&mut dataset.files, theirs.files) {
        files.decoded_bytes += more.decoded_bytes;
    }
}
