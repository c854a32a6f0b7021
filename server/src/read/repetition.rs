//! Notices lanes that give the same items, as those of a dataset that does not split itself do.

use std::collections::HashMap;

use crate::plan::{Digest, LanePosition};

/// Lanes are compared after so many batches, since a first item may well be the same in all.
const COMPARED: u64 = 3;

#[derive(Default)]
pub struct Repetition {
    /// A lane, by the digest of its first batches.
    lanes: HashMap<u64, usize>,
    found: bool,
    told: bool,
}

impl Repetition {
    pub fn note(&mut self, lane: usize, position: &LanePosition) {
        let is_due = position.batches == COMPARED
            || (position.ended && (1..COMPARED).contains(&position.batches));
        if let (true, Digest::Seen(digest)) = (is_due, position.digest) {
            self.found |= *self.lanes.entry(digest).or_insert(lane) != lane;
        }
    }

    /// Only once.
    pub fn warning(&mut self, dataset: &str, lanes: usize) -> Option<String> {
        if !self.found || self.told {
            return None;
        }
        self.told = true;
        Some(format!(
            "the workers of {dataset:?} begin with the same items, so each item may come {lanes} \
             times; split the items by the id and num_workers of get_worker_info, or read the \
             dataset with lanes=1 or one worker"
        ))
    }
}
