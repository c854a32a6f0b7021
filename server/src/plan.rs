//! A read as a numbered list of batches.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use shardfeed_order::Epoch;
use shardfeed_proto::{
    ORDER_VERSION,
    channel::Task,
    v1::{ReadRequest, read_request},
};

use crate::{
    files::Files,
    lane::{Lane, LaneStart},
    positions::Positions,
};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadRequest(pub(crate) String);

/// A read by a DataLoader in this process, or of one lane. Unless it is an unmetered lane, its
/// batches are added as it goes, with [`Reading::supply`](crate::Reading::supply).
#[derive(Clone, Debug, Default)]
pub struct Direct {
    pub seed: u64,
    pub epoch: u64,
    pub uncollated: bool,
    pub unordered: bool,
    pub max_skipped: u64,
    pub lane: Option<LaneStart>,
    /// A lane of an iterable dataset is to run ahead as far as memory allows.
    pub unmetered: bool,
}

#[derive(Debug)]
pub struct Plan {
    pub epoch: u64,
    pub uncollated: bool,
    order: Epoch,
    batches: Batches,
}

/// What a batch's number stands for.
#[derive(Debug)]
enum Batches {
    /// Positions of the epoch, all known from the start.
    Positions(Positions),
    /// Keys that the reader supplies. A task is kept until its batch is delivered.
    Keys { supplied: Mutex<BTreeMap<u64, Task>>, lane: Option<Lane> },
    /// The next items of an iterable dataset.
    Items(Lane),
}

impl Plan {
    pub fn new(
        request: &ReadRequest,
        length: u64,
        files: Option<Arc<Files>>,
    ) -> Result<Self, BadRequest> {
        if request.deal.is_some() {
            return Err(BadRequest(
                "deal is for an iterable dataset; split this one with runs".into(),
            ));
        }
        let shuffle = match request.order {
            None | Some(read_request::Order::Sequential(_)) => false,
            Some(read_request::Order::Shuffled(order)) if order.version <= ORDER_VERSION => true,
            Some(read_request::Order::Shuffled(order)) => {
                return Err(BadRequest(format!(
                    "this server knows shuffles up to version {ORDER_VERSION}, not {}; upgrade it",
                    order.version
                )));
            }
        };
        let order = Epoch { seed: request.seed, number: request.epoch, shuffle };
        let batches = Batches::Positions(Positions::new(request, length, order, files)?);
        Ok(Self { epoch: request.epoch, uncollated: request.uncollated, order, batches })
    }

    pub fn direct(read: &Direct) -> Self {
        let batches = match read.lane.clone() {
            Some(start) if start.batch_size > 0 => Batches::Items(Lane::new(start)),
            start => Batches::Keys { supplied: Mutex::default(), lane: start.map(Lane::new) },
        };
        let order = Epoch { seed: read.seed, number: read.epoch, shuffle: false };
        Self { epoch: read.epoch, uncollated: read.uncollated, order, batches }
    }

    pub fn positions(&self) -> Option<&Positions> {
        if let Batches::Positions(positions) = &self.batches { Some(positions) } else { None }
    }

    pub fn lane(&self) -> Option<&Lane> {
        match &self.batches {
            Batches::Positions(_) => None,
            Batches::Keys { lane, .. } => lane.as_ref(),
            Batches::Items(lane) => Some(lane),
        }
    }

    pub fn is_of_items(&self) -> bool {
        matches!(self.batches, Batches::Items(_))
    }

    /// The size of the largest batch, or 1 if there is no telling.
    pub fn batch_size(&self) -> u64 {
        match &self.batches {
            Batches::Positions(positions) => positions.batch_size,
            Batches::Keys { .. } => 1,
            Batches::Items(lane) => lane.batch_size(),
        }
    }

    pub fn epoch_seed(&self) -> u64 {
        self.order.set_epoch_seed()
    }

    /// Gives tasks the numbers from `first` on. Each one's `seed` is to hold its place in the epoch.
    pub fn supply(&self, first: u64, tasks: Vec<Task>) {
        if let Batches::Keys { supplied, .. } = &self.batches {
            let seeded = |task: Task| Task { seed: self.order.batch_seed(task.seed), ..task };
            supplied.lock().unwrap().extend((first..).zip(tasks.into_iter().map(seeded)));
        }
    }

    pub fn forget(&self, batch: u64) {
        if let Batches::Keys { supplied, .. } = &self.batches {
            supplied.lock().unwrap().remove(&batch);
        }
    }

    pub fn task(&self, batch: u64) -> Task {
        match &self.batches {
            Batches::Positions(positions) => positions.task(batch, self.order),
            Batches::Keys { supplied, .. } => {
                supplied.lock().unwrap().get(&batch).cloned().unwrap_or_default()
            }
            Batches::Items(lane) => lane.task(batch),
        }
    }
}
