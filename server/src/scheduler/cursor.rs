//! A reader's place in a parcel, and how long that keeps the parcel from being dropped.

use std::time::{Duration, Instant};

/// How long a reader may leave a batch lying before it counts as stalled.
pub const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct ParcelCursor {
    /// The parcel's first batch, and how many of its batches are delivered.
    pub first: u64,
    pub delivered: u64,
    entered: Instant,
    /// When the reader last asked for the batch that it is at, or was woken for it.
    asked: Option<Instant>,
}

impl ParcelCursor {
    pub fn new(first: u64, now: Instant) -> Self {
        Self { first, delivered: 0, entered: now, asked: Some(now) }
    }

    pub fn batch(self) -> u64 {
        self.first + self.delivered
    }

    pub fn ask(&mut self, now: Instant) {
        self.asked = Some(now);
    }

    pub fn advance(&mut self) {
        (self.delivered, self.asked) = (self.delivered + 1, None);
    }

    pub fn is_in_a_batch(self) -> bool {
        self.asked.is_some()
    }

    /// A batch is safe for as long as the reader keeps asking for it. Between batches the time runs
    /// from the start of the parcel, or a slow reader of a thousand would hold it for minutes.
    pub fn is_held(self, patience: Duration, now: Instant) -> bool {
        now.saturating_duration_since(self.asked.unwrap_or(self.entered)) < patience
    }
}
