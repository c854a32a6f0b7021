//! A shard as a worker is told it, and the way back from a worker's slot to a sample.

use std::{io, sync::Arc, time::Duration};

use shardfeed_proto::{
    channel::{self, Done},
    v1::{SampleError, failure},
};
use shardfeed_sys::slot::{Activity, Position};

use super::report::Doing;
use crate::{
    buffers::Contents,
    dataset::Kind,
    plan::{Plan, Work},
    scheduler::{Outcome, Parcel, SHARD_TIME, Shard},
};

pub struct Assignment {
    pub shard: Shard,
    pub plan: Arc<Plan>,
}

impl Assignment {
    pub fn message(&self) -> channel::Shard {
        let Self { shard, plan } = self;
        channel::Shard {
            seed: plan.epoch.seed,
            epoch: plan.epoch.number,
            uncollated: plan.uncollated,
            locate: plan.locate,
            listed: matches!(plan.work, Work::Indices { .. }),
            batches: Some(plan.describe(shard.batches.clone())),
            leave_out: shard.retry.leave_out.clone(),
            probe: shard.retry.probe,
            // Where the estimates are far off, the rest of the shard is better cut anew.
            time_limit_us: 4 * SHARD_TIME.as_micros() as u64,
            byte_limit: shard.bytes,
            lane: plan.lane().map(|lane| lane.at(shard.stream, shard.batches.start)),
            ..channel::Shard::default()
        }
    }

    /// Checks a worker's answer. Returns the first batch that was not made, and what came of the shard.
    pub fn outcome(
        &self,
        parcels: Vec<Parcel<Contents>>,
        done: Done,
        dataset: &str,
        files: Option<&Kind>,
    ) -> io::Result<(u64, Outcome<Contents>)> {
        let made = parcels.iter().map(|parcel| parcel.batches).sum::<u64>();
        let (answered, asked) = (
            made + u64::from(done.error.is_some()),
            self.shard.batches.end - self.shard.batches.start,
        );
        if answered > asked || !(answered > 0 || done.ended || done.diverged) {
            return Err(io::Error::other(format!("{answered} batches for a shard of {asked}")));
        }
        let mut failure = done.error.map(|error| {
            let sample = error.sample.filter(|_| done.skippable);
            let file = error.sample.and_then(|sample| files?.file_of_sample(sample).cloned());
            let file = file.or(error.file.clone());
            (
                failure::Kind::SampleError(SampleError { dataset: dataset.into(), file, ..error })
                    .into(),
                sample,
            )
        });
        if let Some(lane) = self.plan.lane() {
            for made in parcels.iter().flat_map(|parcel| &parcel.payload.index) {
                lane.note_batch(made);
            }
            if done.ended {
                lane.note_end(done.last);
            }
            failure = failure.or_else(|| done.diverged.then(|| (lane.divergence(dataset), None)));
        }
        Ok((
            self.shard.batches.start + made,
            Outcome { parcels, failure, switch: Duration::from_micros(done.switch_us) },
        ))
    }

    /// The batch and the activity that a slot's position stands for.
    pub fn locate(&self, position: Option<Position>) -> (Option<u64>, Doing) {
        let located = position.and_then(|Position { task, activity }| {
            let batch = self.shard.batches.clone().nth(task as usize)?;
            let mut samples = self.plan.samples(batch);
            samples.retain(|sample| !self.shard.retry.leave_out.contains(sample));
            let doing = match activity {
                Activity::SetEpoch => Doing::SetEpoch,
                Activity::Sample(offset) if matches!(self.plan.work, Work::Items(_)) => {
                    Doing::Item(*samples.get(offset as usize)?)
                }
                Activity::Sample(offset) => Doing::Sample(*samples.get(offset as usize)?),
                Activity::Fetch(block) => return Some((None, Doing::ReadingAhead(block))),
                Activity::Replay(_) => Doing::Replaying,
                Activity::Samples => Doing::Samples(samples.len()),
                Activity::Collate => Doing::Collating(samples.len()),
            };
            Some((Some(batch), doing))
        });
        located.unwrap_or((None, Doing::Nothing))
    }
}
