//! The batches of a shard, each with its samples and its seed.

use std::{ops::Range, sync::Arc};

use shardfeed_order::{Epoch, Mixed, Order, Part};
use shardfeed_proto::channel::{Keys, Lane, Positions, Shard, shard::Batches};

/// One batch to make.
#[derive(Debug, Default)]
pub struct Task {
    pub seed: u64,
    pub samples: Vec<u64>,
    /// Load each sample by itself first, so that a crash names one.
    pub probe: bool,
    /// If it is not collated, it is a list of its samples, and not its one sample.
    pub listed: bool,
    /// It is only to say where its samples are.
    pub locate: bool,
    /// A DataLoader's keys, pickled, if they are not plain indices. `samples` then only number them.
    pub keys: Vec<u8>,
}

impl Task {
    /// A batch of a lane. An item has no index, so it goes by its number in the lane.
    pub(crate) fn of_items(lane: &Lane, batch: u64) -> Self {
        let first = batch * lane.batch_size;
        Self { samples: (first..first + lane.batch_size).collect(), ..Self::default() }
    }
}

pub(crate) struct Orders(Arc<[Part]>);

impl Orders {
    pub fn new(parts: Arc<[Part]>) -> Self {
        Self(parts)
    }

    fn get(&self, positions: &Positions, epoch: Epoch) -> Order {
        let Some(mix) = &positions.mix else { return self.0[0].order(epoch) };
        Order::Mixed(Mixed::new(self.0.clone(), mix, epoch).expect("it has been checked").into())
    }

    /// Each is worked out only when it is asked for, since a worker may stop early.
    pub fn tasks<'a>(&mut self, shard: &'a Shard) -> impl Iterator<Item = Task> + use<'a> {
        let epoch = epoch(shard);
        let tasks: Box<dyn Iterator<Item = Task>> = match (&shard.batches, &shard.lane) {
            (Some(Batches::Positions(positions)), _) => {
                let order = self.get(positions, epoch);
                Box::new(ranges(positions).map(move |range| Task {
                    seed: epoch.batch_seed(range.start),
                    samples: order.samples(range),
                    ..Task::default()
                }))
            }
            (Some(Batches::Supplied(supplied)), _) => {
                Box::new(supplied.batches.iter().map(move |Keys { step, samples, pickled }| Task {
                    seed: epoch.batch_seed(*step),
                    samples: samples.clone(),
                    keys: pickled.to_vec(),
                    ..Task::default()
                }))
            }
            (Some(Batches::Items(count)), Some(lane)) => {
                Box::new((lane.first..lane.first + count).map(|batch| Task::of_items(lane, batch)))
            }
            _ => Box::new(std::iter::empty()),
        };
        tasks.map(|task| as_retried(task, shard))
    }
}

pub(crate) fn epoch(shard: &Shard) -> Epoch {
    let shuffle =
        matches!(&shard.batches, Some(Batches::Positions(positions)) if positions.shuffle);
    Epoch { seed: shard.seed, number: shard.epoch, shuffle }
}

fn ranges(positions: &Positions) -> impl Iterator<Item = Range<u64>> {
    positions.runs.iter().flat_map(|run| {
        (0..run.count)
            .map(|batch| run.first + batch * run.stride)
            .map(|first| first..first + run.size)
    })
}

fn as_retried(mut task: Task, shard: &Shard) -> Task {
    (task.probe, task.listed, task.locate) = (shard.probe, shard.listed, shard.locate);
    if !shard.leave_out.is_empty() {
        task.samples.retain(|sample| !shard.leave_out.contains(sample));
        if task.samples.is_empty() {
            task.keys.clear();
        }
    }
    task
}
