//! Whole batches, one after the other: what the parts of a read hand to each other.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use shardfeed_proto::{
    channel::Keys,
    v1::{Batch, Failure, read_response::Kind},
};

use super::bookmark::Positions;
use crate::{buffers::Data, refusal::Refusal};

pub trait Source: Send {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Refusal>>;

    /// Gives up its worker processes and finished batches, until it is polled again.
    fn suspend(&mut self) {}

    /// Whether it can be suspended without making any batch again that it has given.
    fn is_restorable(&self) -> bool {
        true
    }

    /// These four are as for a [`Read`](super::Read).
    fn supply(&mut self, _keys: Vec<Keys>) {}

    fn wind_down(&mut self, _batches: u64) {}

    fn run_ahead(&mut self, _batches: u64) {}

    fn appetite(&self) -> u64 {
        0
    }
}

#[derive(Clone)]
pub enum Event {
    Batch(WholeBatch),
    /// A stall or a warning.
    Notice(Kind),
    /// With the lanes at their ends, if there are lanes.
    End(Option<Arc<Positions>>),
    Failed(Box<Failure>),
}

#[derive(Clone)]
pub struct WholeBatch {
    pub header: Batch,
    pub data: Data,
    /// The failures of the samples that are left out of it.
    pub skipped: Vec<Failure>,
    /// Where the lanes are after it, if there are lanes.
    pub lanes: Option<Arc<Positions>>,
}
