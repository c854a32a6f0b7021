//! Which blocks a read has rows of. One rank of many has none of most, and must not read those ahead.

use std::{
    collections::{BTreeSet, HashMap},
    fmt, iter,
    ops::Range,
    sync::{Arc, Mutex},
};

use shardfeed_order::Windowed;

/// With so many rows of a window for each of its blocks, a read needs next to all of them.
const DENSE: u64 = 8;

/// Gives the first of a read's positions in a span that follow each other.
type Positions = Box<dyn Fn(Range<u64>) -> Option<Range<u64>> + Send + Sync>;

pub struct Demand {
    pub(super) order: Arc<Windowed>,
    first_within: Positions,
    /// By a window's first turn: the turns that are needed, unless all are.
    windows: Mutex<HashMap<u32, Option<BTreeSet<u32>>>>,
}

impl fmt::Debug for Demand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Demand").finish_non_exhaustive()
    }
}

impl Demand {
    pub fn new(order: Arc<Windowed>, first_within: Positions) -> Self {
        Self { order, first_within, windows: Mutex::default() }
    }

    fn of_window(&self, span: Range<u64>, blocks: u64) -> Option<BTreeSet<u32>> {
        let (order, first) = (&self.order, (self.first_within)(span.clone()));
        let (mut own, mut rows) = (Vec::new(), 0);
        for positions in iter::successors(first, |last| (self.first_within)(last.end..span.end)) {
            rows += positions.end - positions.start;
            if blocks == 1 || rows >= (DENSE * blocks).min(span.end - span.start) {
                return None;
            }
            own.push(positions);
        }
        let samples = own.into_iter().flat_map(|positions| order.samples(positions));
        Some(samples.filter_map(|sample| order.turn(order.blocks.block_of(sample))).collect())
    }

    pub fn has(&self, turn: u32) -> bool {
        let span = self.order.positions_of(turn);
        let (turns, mut windows) = (self.order.current(span.start), self.windows.lock().unwrap());
        let own =
            windows.entry(turns.start).or_insert_with(|| self.of_window(span, turns.len() as u64));
        own.as_ref().is_none_or(|own| own.contains(&turn))
    }

    /// The turns of each window that the read has rows of, from the window of this position on.
    pub fn windows_from(&self, position: u64) -> impl Iterator<Item = Range<u32>> {
        let order = &self.order;
        let next = |from| Some(order.current((self.first_within)(from..order.length())?.start));
        iter::successors(next(position), move |turns| next(order.needed_until(turns.start)))
    }
}
