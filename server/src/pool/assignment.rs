//! A shard as a worker is told it, and the way back from a worker's slot to a sample.

use std::{io, sync::Arc};

use shardfeed_proto::{
    channel::{self, Done},
    v1::{SampleError, failure},
};
use shardfeed_sys::slot::{Activity, Position};

use super::report::Doing;
use crate::{
    buffers::Contents,
    plan::Plan,
    scheduler::{Outcome, Parcel, SHARD_TIME, Shard},
};

pub struct Assignment {
    pub shard: Shard,
    pub plan: Arc<Plan>,
    pub message: channel::Shard,
}

impl Assignment {
    pub fn new(shard: Shard, plan: Arc<Plan>) -> Self {
        let task = |batch| {
            let mut task = plan.task(batch);
            task.samples.retain(|sample| !shard.retry.leave_out.contains(sample));
            if task.samples.is_empty() && !shard.retry.leave_out.is_empty() {
                task.keys.clear();
            }
            task.probe = shard.retry.probe;
            task
        };
        let message = channel::Shard {
            epoch: plan.epoch,
            epoch_seed: plan.epoch_seed(),
            uncollated: plan.uncollated,
            tasks: shard.batches.clone().map(task).collect(),
            // Where the estimates are far off, the rest of the shard is better cut anew.
            time_limit_us: 4 * SHARD_TIME.as_micros() as u64,
            byte_limit: shard.bytes,
            lane: plan.lane().map(|lane| lane.at(shard.stream, shard.batches.start)),
            ..channel::Shard::default()
        };
        Self { shard, plan, message }
    }

    /// Checks a worker's answer. Returns the first batch that was not made, and what came of the shard.
    pub fn outcome(
        &self,
        parcels: Vec<Parcel<Contents>>,
        done: Done,
        dataset: &str,
    ) -> io::Result<(u64, Outcome<Contents>)> {
        let made = parcels.iter().map(|parcel| parcel.batches).sum::<u64>();
        let (answered, asked) =
            (made + u64::from(done.error.is_some()), self.message.tasks.len() as u64);
        if answered > asked || !(answered > 0 || done.ended || done.diverged) {
            return Err(io::Error::other(format!("{answered} batches for a shard of {asked}")));
        }
        let mut failure = done.error.map(|error| {
            let sample = error.sample.filter(|_| done.skippable);
            let file = error.sample.and_then(|sample| self.file_of(sample));
            (
                failure::Kind::SampleError(SampleError { dataset: dataset.into(), file, ..error })
                    .into(),
                sample,
            )
        });
        if let Some(lane) = self.plan.lane() {
            parcels
                .iter()
                .flat_map(|parcel| &parcel.payload.index)
                .for_each(|made| lane.note_batch(made));
            failure = failure.or_else(|| done.diverged.then(|| (lane.divergence(dataset), None)));
        }
        Ok((
            self.shard.batches.start + made,
            Outcome { parcels, failure, switch: Default::default() },
        ))
    }

    fn file_of(&self, sample: u64) -> Option<String> {
        self.plan.positions()?.files.as_ref()?.file_of_sample(sample).cloned()
    }

    /// The batch and the activity that a slot's position stands for.
    pub fn locate(&self, position: Option<Position>) -> (Option<u64>, Doing) {
        let located = position.and_then(|Position { task, activity }| {
            let samples = &self.message.tasks.get(task as usize)?.samples;
            let doing = match activity {
                Activity::SetEpoch => Doing::SetEpoch,
                Activity::Sample(offset) if self.plan.is_of_items() => {
                    Doing::Item(*samples.get(offset as usize)?)
                }
                Activity::Sample(offset) => Doing::Sample(*samples.get(offset as usize)?),
                Activity::Fetch(block) => return Some((None, Doing::ReadingAhead(block))),
                Activity::Replay(_) => Doing::Replaying,
                Activity::Samples => Doing::Samples(samples.len()),
                Activity::Collate => Doing::Collating(samples.len()),
            };
            Some((Some(self.shard.batches.start + u64::from(task)), doing))
        });
        located.unwrap_or((None, Doing::Nothing))
    }
}
