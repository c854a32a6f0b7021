//! A shard as a worker is told it, and the way back from a worker's slot to a sample.

use shardfeed_proto::channel;
use shardfeed_sys::slot::{Activity, Position};

use super::report::Doing;
use crate::{
    plan::Plan,
    scheduler::{SHARD_TIME, Shard},
};

pub struct Assignment {
    pub shard: Shard,
    pub message: channel::Shard,
}

impl Assignment {
    pub fn new(shard: Shard, plan: &Plan) -> Self {
        let task = |batch| {
            let mut task = plan.task(batch);
            task.samples.retain(|sample| !shard.care.leave_out.contains(sample));
            task.probe = shard.care.probe;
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
            ..channel::Shard::default()
        };
        Self { shard, message }
    }

    /// The batch and the activity that a slot's position stands for.
    pub fn locate(&self, position: Option<Position>) -> (Option<u64>, Doing) {
        let located = position.and_then(|Position { task, activity }| {
            let samples = &self.message.tasks.get(task as usize)?.samples;
            let doing = match activity {
                Activity::SetEpoch => Doing::SetEpoch,
                Activity::Sample(offset) => Doing::Sample(*samples.get(offset as usize)?),
                Activity::Samples => Doing::Samples(samples.len()),
                Activity::Collate => Doing::Collating(samples.len()),
            };
            Some((Some(self.shard.batches.start + u64::from(task)), doing))
        });
        located.unwrap_or((None, Doing::Nothing))
    }
}
