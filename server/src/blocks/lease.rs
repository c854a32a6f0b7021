//! One worker's hold on blocks, for the length of a shard.

use std::{collections::HashSet, ops::Range, sync::Arc};

use shardfeed_order::Windowed;

/// It knows blocks by their turns in its order.
#[derive(Debug)]
pub struct Lease {
    pub(super) order: Arc<Windowed>,
    pub(super) current: Range<u32>,
    pub(super) ahead: Range<u32>,
    pub(super) horizon: u32,
    pub(super) pinned: HashSet<u32>,
    pub(super) needed: Vec<u32>,
    /// So many of those are known to be decoded, or to have a decoder.
    pub(super) covered: usize,
    /// With its room, once it has one.
    pub(super) decoding: Option<(u32, Option<Range<u64>>)>,
}

impl Lease {
    /// For a shard of these positions, in a read that ends with `last`.
    pub fn new(order: Arc<Windowed>, positions: Range<u64>, last: u64) -> Self {
        let (current, horizon) = (order.current(positions.start), order.horizon(last));
        let ahead = order.ahead(positions);
        Self {
            order,
            current,
            ahead: ahead.start..ahead.end.min(horizon),
            horizon,
            pinned: HashSet::new(),
            needed: Vec::new(),
            covered: 0,
            decoding: None,
        }
    }

    /// The block that its worker is decoding, if it does not need it yet.
    pub fn reading_ahead(&self) -> Option<u32> {
        let (turn, _) = self.decoding.as_ref().filter(|(turn, _)| !self.needed.contains(turn))?;
        Some(self.order.block(*turn))
    }
}
