//! One worker's hold on blocks, for the length of a shard.

use std::{
    collections::{HashSet, VecDeque},
    ops::Range,
    sync::Arc,
};

use shardfeed_order::Windowed;

use super::Demand;

/// An unshuffled read looks no further ahead.
const REACH: usize = 1024;

/// It knows blocks by their turns in its order.
#[derive(Debug)]
pub struct Lease {
    pub(super) order: Arc<Windowed>,
    pub(super) demand: Demand,
    positions: Range<u64>,
    /// The first blocks of the runs that its worker has yet to be told to recode.
    pub(super) runs_ahead: Vec<u32>,
    pub(super) current: Range<u32>,
    pub(super) ahead: Range<u32>,
    pub(super) horizon: u32,
    pub(super) pinned: HashSet<u32>,
    pub(super) needed: Vec<u32>,
    /// So many of those are known to be decoded, or to have a decoder.
    pub(super) covered: usize,
    /// With its room, once it has one.
    pub(super) decoding: Option<(u32, Option<Range<u64>>)>,
    /// Those that it decodes next, and whose requests it has in flight.
    pub(super) reserved: VecDeque<u32>,
}

impl Lease {
    /// For a shard of these positions, in a read that ends with `last`.
    pub fn new(demand: Demand, positions: Range<u64>, last: u64) -> Self {
        let order = demand.order.clone();
        let (current, horizon) = (order.current(positions.start), order.horizon(last));
        let ahead = order.ahead(positions.clone());
        Self {
            runs_ahead: order.runs_ahead(positions.clone(), horizon).to_vec(),
            order,
            demand,
            positions,
            current,
            ahead: ahead.start..ahead.end.min(horizon),
            horizon,
            pinned: HashSet::new(),
            needed: Vec::new(),
            covered: 0,
            decoding: None,
            reserved: VecDeque::new(),
        }
    }

    /// The turns that the read comes to before long, in their order.
    pub(super) fn within_reach(&self) -> impl Iterator<Item = u32> {
        let windows = self.demand.windows_from(self.positions.start);
        let mut left = self.order.blocks.shuffle_window();
        let is_near = move |&turn: &u32| {
            let was = left;
            left = left.saturating_sub(self.order.weight(turn));
            self.order.epoch.shuffle || was > 0
        };
        windows.take(if self.order.epoch.shuffle { 2 } else { REACH }).flatten().take_while(is_near)
    }

    /// The block that its worker is decoding, if it does not need it yet.
    pub fn reading_ahead(&self) -> Option<u32> {
        let (turn, _) = self.decoding.as_ref().filter(|(turn, _)| !self.needed.contains(turn))?;
        Some(self.order.block(*turn))
    }
}
