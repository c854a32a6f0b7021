//! Profiles: follows a dataset's workers for a while, and adds up their ticks.
//!
//! A profile shares nothing with others and leaves nothing to undo, so it may be dropped at any time.

mod tally;
mod watched;

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use shardfeed_proto::v1::ProfileResponse;
use shardfeed_sys::preempt;
use tokio::{task::spawn_blocking, time::Instant};

use self::{tally::Tally, watched::Watched};
use crate::{
    client::{Client, MAX_PROFILES},
    dataset::Condition,
    engine::Engine,
    ids::{DatasetId, WorkerId},
    refusal::Refusal,
};

const SECONDS: RangeInclusive<f64> = 0.1..=300.0;
const POLL: Duration = Duration::from_millis(20);
/// How long workers go on sampling after a profile's last look at them.
const LINGER: Duration = Duration::from_millis(500);

pub async fn take(
    engine: &Engine,
    client: &Client,
    dataset: DatasetId,
    seconds: f64,
) -> Result<ProfileResponse, Refusal> {
    if !SECONDS.contains(&seconds) {
        let (least, most) = SECONDS.into_inner();
        let message = format!("a profile lasts {least} to {most} seconds, not {seconds}");
        return Err(Refusal::bad_request(message));
    }
    let (config, condition) = engine.with(|state, _| {
        let dataset = &state.datasets[dataset.0];
        (dataset.config.clone(), dataset.condition.clone())
    });
    if let Condition::Failed(reason) = condition {
        return Err(config.failure(&reason).into());
    }
    let _place =
        client.profiles.try_acquire().map_err(|_| Refusal::TooManyProfiles(MAX_PROFILES))?;
    let may_preempt = spawn_blocking(preempt::is_allowed).await.unwrap_or(false);

    let mut profile = Profile { may_preempt, ..Profile::default() };
    let began = Instant::now();
    let end = began + Duration::from_secs_f64(seconds);
    profile.look(engine, dataset);
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        if !engine.pause(left.min(POLL)).await {
            return Err(Refusal::Stopping);
        }
        profile.look(engine, dataset);
    }
    let Profile { watched, mut tally, workers, .. } = profile;
    watched.into_values().for_each(|worker| worker.finish(&mut tally));
    Ok(ProfileResponse {
        dataset: config.name.clone(),
        seconds: began.elapsed().as_secs_f64(),
        workers: workers as u32,
        ..tally.into_response()
    })
}

#[derive(Default)]
struct Profile {
    watched: BTreeMap<WorkerId, Watched>,
    tally: Tally,
    /// The most that there were at one time.
    workers: usize,
    may_preempt: bool,
}

impl Profile {
    fn look(&mut self, engine: &Engine, dataset: DatasetId) {
        let gone: Vec<_> = engine.with(|state, now| {
            for (id, worker) in state.workers.iter().filter(|(_, it)| it.dataset == dataset) {
                self.watched
                    .entry(*id)
                    .or_insert_with(|| Watched::new(worker, now))
                    .see(worker, now);
            }
            self.watched.keys().copied().filter(|id| !state.workers.contains_key(id)).collect()
        });
        // A slot outlives its worker, so what that wrote last is still there.
        for worker in gone.iter().filter_map(|id| self.watched.remove(id)) {
            worker.finish(&mut self.tally);
        }
        self.workers = self.workers.max(self.watched.len());
        for worker in self.watched.values_mut() {
            worker.ticks().want_for(LINGER, self.may_preempt);
            worker.collect(&mut self.tally);
        }
    }
}
