//! What each batch of a stream is to hold: all that a pool needs to know of a read.

mod lane;
mod runs;

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use shardfeed_order::{Epoch, Order, Part};
use shardfeed_proto::channel::{self, Keys, shard};
use shardfeed_proto::v1::Mix;

pub use self::{
    lane::{Digest, Lane, LanePosition},
    runs::Runs,
};
use crate::blocks::{Demand, Lease};

/// By which the blocks of named samples are known, whatever the seed.
const STORED_ORDER: Epoch = Epoch { seed: 0, number: 0, shuffle: false };

#[derive(Debug)]
pub struct Plan {
    pub epoch: Epoch,
    pub uncollated: bool,
    /// Its batches only say where their samples are.
    pub locate: bool,
    pub work: Work,
}

/// What a batch's number stands for.
#[derive(Debug)]
pub enum Work {
    /// Positions of the epoch, all known from the start.
    Positions { runs: Runs, order: Order, mix: Option<Mix> },
    /// Samples that the request has named.
    Indices { batches: Arc<[Keys]>, parts: Arc<[Part]> },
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

    /// The order in which a part is read at this batch, and the position in it.
    pub fn position_in(&self, part: usize, batch: u64) -> Option<(Epoch, u64)> {
        let Work::Positions { runs, order, .. } = &self.work else { return None };
        let position = runs.start(batch);
        let Order::Mixed(mixed) = order else { return Some((self.epoch, position)) };
        let (pass, own) = mixed.within(part, position..mixed.length);
        (!own.is_empty()).then_some((pass, own.start))
    }

    /// For a shard's hold on the blocks of a part that is made of files.
    pub fn lease(&self, part: usize, batches: &Range<u64>) -> Option<Lease> {
        let windowed = |order| if let Order::Windowed(order) = order { Some(order) } else { None };
        let (runs, order) = match &self.work {
            Work::Positions { runs, order, .. } => (runs, order),
            Work::Indices { parts, .. } => {
                // Nothing is known of what comes next, so nothing is read ahead.
                let order = windowed(parts.get(part)?.order(STORED_ORDER))?;
                return Some(Lease::new(Demand::new(order, Box::new(|_| None)), 0..0, 0));
            }
            Work::Supplied { .. } | Work::Items(_) => return None,
        };
        let (positions, end) =
            (runs.start(batches.start)..runs.start(batches.end), runs.start(u64::MAX));
        let Order::Mixed(mixed) = order else {
            let runs = runs.clone();
            let demand =
                Demand::new(windowed(order.clone())?, Box::new(move |it| runs.first_within(it)));
            return Some(Lease::new(demand, positions, end - 1));
        };
        let own = mixed.parts.get(part)?;
        let (pass, rest) = mixed.within(part, positions.start..end);
        // One rank of several has rows of most blocks only in a shuffle.
        let needs_all =
            self.epoch.shuffle || runs.first().is_some_and(|run| run.stride <= run.size);
        let all =
            Box::new(move |span: Range<u64>| Some(span).filter(|it| needs_all && !it.is_empty()));
        let demand = Demand::new(windowed(own.order(pass))?, all);
        Some(Lease::new(demand, mixed.within(part, positions).1, rest.end.max(rest.start + 1) - 1))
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
            Work::Positions { runs, mix, .. } => shard::Batches::Positions(channel::Positions {
                mix: mix.clone(),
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
            Work::Positions { runs, order, .. } => order.samples(runs.positions(batch)),
            Work::Supplied { keys, .. } => {
                keys.lock().unwrap().get(&batch).map_or(Vec::new(), |keys| keys.samples.clone())
            }
            Work::Indices { batches, .. } => batches[batch as usize].samples.clone(),
            Work::Items(lane) => lane.items(batch).collect(),
        }
    }
}
