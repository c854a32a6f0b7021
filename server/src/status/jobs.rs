//! A dataset's trainers, summed up by job.

use std::collections::BTreeMap;

use shardfeed_proto::v1::{DatasetStatus, Trainer};

/// Trainers that wait for more than this share of the time are being held up.
const HELD_UP: f64 = 0.1;

pub struct Job<'a> {
    pub name: &'a str,
    pub client: Option<&'a str>,
    /// Its loaders that are in a pass.
    pub ranks: usize,
    /// That of the rank which is furthest behind.
    pub epoch: u64,
    pub samples_per_second: f64,
    /// The mean over its ranks.
    pub waiting_share: f64,
}

fn mean_wait<'a>(trainers: impl ExactSizeIterator<Item = &'a Trainer>) -> Option<f64> {
    let count = trainers.len();
    (count > 0).then(|| trainers.map(|trainer| trainer.waiting_share).sum::<f64>() / count as f64)
}

/// The mean over all trainers, if there are any.
pub fn waiting_share(status: &DatasetStatus) -> Option<f64> {
    mean_wait(status.trainers.iter())
}

/// Whether the trainers wait for the workers, and not the other way round.
pub fn is_held_up(status: &DatasetStatus) -> Option<bool> {
    waiting_share(status).map(|share| share > HELD_UP)
}

/// A trainer that names no job goes by its address.
pub fn jobs(status: &DatasetStatus) -> Vec<Job<'_>> {
    let mut groups = BTreeMap::<(&str, &str), Vec<&Trainer>>::new();
    for trainer in &status.trainers {
        let name = if trainer.job.is_empty() { &trainer.peer } else { &trainer.job };
        groups.entry((&trainer.client, name)).or_default().push(trainer);
    }
    let jobs = groups.into_iter().map(|((client, name), ranks)| Job {
        name,
        client: Some(client).filter(|name| !name.is_empty()),
        ranks: ranks.len(),
        epoch: ranks.iter().map(|rank| rank.epoch).min().unwrap_or(0),
        samples_per_second: ranks.iter().map(|rank| rank.samples_per_second).sum(),
        waiting_share: mean_wait(ranks.into_iter()).unwrap_or(0.0),
    });
    jobs.collect()
}
