//! What each batch of a stream is to hold: all that a pool needs to know of a read.

mod lane;
mod runs;

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use shardfeed_order::{Epoch, Order, Windowed};
use shardfeed_proto::channel::{self, Keys, shard};

pub use self::{
    lane::{Digest, Lane, LanePosition},
    runs::Runs,
};
use crate::blocks::{Demand, Lease};

#[derive(Debug)]
pub struct Plan {
    pub epoch: Epoch,
    pub uncollated: bool,
    pub work: Work,
}

/// What a batch's number stands for.
#[derive(Debug)]
pub enum Work {
    /// Positions of the epoch, all known from the start.
    Positions { runs: Runs, order: Order },
    /// Samples that the request has named. The order is the stored one.
    Indices { batches: Arc<[Keys]>, order: Order },
    /// Keys that the reader supplies. They are kept until their batch is delivered.
    Supplied { keys: Mutex<BTreeMap<u64, Keys>>, lane: Option<Lane> },
    /// The next items of an iterable dataset.
    Items(Lane),
}

impl Plan {
    pub fn runs(&self) -> Option<&Runs> {
        if let Work::Positions { runs, .. } = &self.work { Some(runs) } else { None }
    }

    pub fn lane(&self) -> Option<&Lane> {
        match &self.work {
            Work::Positions { .. } | Work::Indices { .. } => None,
            Work::Supplied { lane, .. } => lane.as_ref(),
            Work::Items(lane) => Some(lane),
        }
    }

    /// For a read of files.
    pub fn windowed(&self) -> Option<(&Runs, &Arc<Windowed>)> {
        match &self.work {
            Work::Positions { runs, order: Order::Windowed(order) } => Some((runs, order)),
            _ => None,
        }
    }

    /// For a shard of a read of files.
    pub fn lease(&self, batches: &Range<u64>) -> Option<Lease> {
        if let Work::Indices { order: Order::Windowed(order), .. } = &self.work {
            // Nothing is known of what comes next, so nothing is read ahead.
            return Some(Lease::new(Demand::new(order.clone(), Box::new(|_| None)), 0..0, 0));
        }
        let (runs, order) = self.windowed()?;
        let (positions, runs) = (runs.start(batches.start)..runs.start(batches.end), runs.clone());
        let last = runs.start(u64::MAX) - 1;
        let own = Box::new(move |span| runs.first_within(span));
        Some(Lease::new(Demand::new(order.clone(), own), positions, last))
    }

    /// Gives the keys the numbers from `first` on.
    pub fn supply(&self, first: u64, more: Vec<Keys>) {
        if let Work::Supplied { keys, .. } = &self.work {
            keys.lock().unwrap().extend((first..).zip(more));
        }
    }

    pub fn forget(&self, batch: u64) {
        if let Work::Supplied { keys, .. } = &self.work {
            keys.lock().unwrap().remove(&batch);
        }
    }

    /// These batches, as a worker is told them.
    pub fn describe(&self, batches: Range<u64>) -> shard::Batches {
        match &self.work {
            Work::Positions { runs, .. } => shard::Batches::Positions(channel::Positions {
                length: runs.length,
                shuffle: self.epoch.shuffle,
                runs: runs.slice(batches),
            }),
            Work::Supplied { keys, .. } => {
                let keys = keys.lock().unwrap();
                let batches = keys.range(batches).map(|(_, keys)| keys.clone()).collect();
                shard::Batches::Supplied(channel::Supplied { batches })
            }
            Work::Indices { batches: all, .. } => {
                let batches = all[batches.start as usize..batches.end as usize].to_vec();
                shard::Batches::Supplied(channel::Supplied { batches })
            }
            Work::Items(_) => shard::Batches::Items(batches.end - batches.start),
        }
    }

    /// Workers work these out for themselves. The coordinator needs them only to name one.
    pub fn samples(&self, batch: u64) -> Vec<u64> {
        match &self.work {
            Work::Positions { runs, order } => order.samples(runs.positions(batch)),
            Work::Supplied { keys, .. } => {
                keys.lock().unwrap().get(&batch).map_or(Vec::new(), |keys| keys.samples.clone())
            }
            Work::Indices { batches, .. } => batches[batch as usize].samples.clone(),
            Work::Items(lane) => lane.items(batch).collect(),
        }
    }
}
