//! Fetches from servers the batches whose indices a sampler supplies as it goes.
//!
//! A request is small, so the batches go in stretches. Each is fetched as a pass of its own would be,
//! from any replicas, and the next is under way before this one ends.

use std::{collections::VecDeque, time::Duration};

use prost::Message;
use shardfeed_proto::{
    channel::Keys,
    v1::{Indices, ReadRequest},
};

use super::Remote;
use crate::{
    Error,
    background::{Event, Task},
    intake::{Arrival, Wanted},
    read_kind::ReadKind,
};

/// A request may have 64 KiB.
const MOST_BYTES: usize = 62 << 10;
/// What the protocol adds to each batch's entry, at most.
const FRAMING: usize = 5;
const MOST_BATCHES: u64 = 256;
const IN_FLIGHT: usize = 2;

pub struct Supplied {
    request: ReadRequest,
    /// Each with the batches that it has yet to bring, or why it could not begin.
    stretches: VecDeque<Result<(u64, Task<Arrival>), Error>>,
    steps: u64,
    /// How many batches the next stretch should have. It starts small, as a pass may be short.
    size: u64,
}

impl Supplied {
    pub fn new(request: ReadRequest) -> Self {
        Self { request, stretches: VecDeque::new(), steps: 0, size: 8 }
    }

    pub fn appetite(&self) -> u64 {
        if self.stretches.len() < IN_FLIGHT { self.size } else { 0 }
    }

    pub fn supply(&mut self, remote: &Remote, keys: Vec<Keys>) {
        let (mut stretch, mut bytes) = (Vec::new(), 0);
        for Keys { step, samples, .. } in keys {
            let batch = Indices { samples, position: step };
            let own = batch.encoded_len() + FRAMING;
            if bytes + own > MOST_BYTES {
                self.begin(remote, std::mem::take(&mut stretch), std::mem::take(&mut bytes));
            }
            stretch.push(batch);
            bytes += own;
        }
        self.begin(remote, stretch, bytes);
    }

    fn begin(&mut self, remote: &Remote, batches: Vec<Indices>, bytes: usize) {
        let (first, count) = (self.steps, batches.len() as u64);
        let Some(samples) = batches.first().map(|batch| batch.samples.len()) else { return };
        self.steps += count;
        // With a little to spare, so that no stretch of one batch is left over.
        let fitting = count * (MOST_BYTES - MOST_BYTES / 16) as u64 / bytes as u64;
        self.size = (4 * self.size).min(fitting).clamp(1, MOST_BATCHES);
        let wanted = Wanted {
            request: self.request.clone(),
            kind: ReadKind::Indices(first, batches.into()),
            missing: std::iter::once(first..self.steps).collect(),
            finished: Vec::new(),
        };
        self.stretches.push_back(match bytes > MOST_BYTES {
            true => Err(Error::Invalid(format!(
                "a batch of {samples} indices does not fit in a request; use smaller batches"
            ))),
            false => remote.read(wanted).map(|task| (count, task)),
        });
    }

    /// `None` after a wait of at most `timeout`. Some batch must be missing.
    pub fn next(&mut self, timeout: Duration) -> Result<Option<Event<Arrival>>, Error> {
        let first = self.stretches.front_mut().expect("a batch is missing");
        let (left, task) = first.as_mut().map_err(|error| error.clone())?;
        let event = task.poll(timeout)?;
        *left -= u64::from(matches!(event, Some(Event::Item(_))));
        if *left == 0 {
            self.stretches.pop_front();
        }
        Ok(event)
    }
}
