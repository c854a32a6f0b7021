//! What a stream remembers of batches that have failed: who is charged, and who is left out.

use std::collections::BTreeMap;

use shardfeed_proto::v1::Failure;

/// How often a batch may lose its worker through no fault of its own before that counts against it
/// all the same. Without a limit, a sample that kills the template would be tried for ever.
const MAX_EXCUSES: u32 = 10;

/// What a worker was doing when it died.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Suspect {
    Sample(u64),
    /// Loading the batch's samples in one call.
    Samples,
    /// Something that concerns the whole batch, such as collating it.
    Batch,
}

impl Suspect {
    pub fn sample(self) -> Option<u64> {
        if let Self::Sample(sample) = self { Some(sample) } else { None }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Blame {
    pub batch: u64,
    pub suspect: Suspect,
    /// The cause is known to lie elsewhere, as with SIGTERM from a stranger.
    pub excused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    /// From 1.
    pub number: u32,
    pub allowed: u32,
}

impl Attempt {
    pub fn is_last(self) -> bool {
        self.number >= self.allowed
    }
}

/// How to make a batch that has failed before.
#[derive(Clone, Debug, Default)]
pub struct Retry {
    pub leave_out: Vec<u64>,
    /// First load each sample by itself, to learn which of them crashes.
    pub probe: bool,
}

#[derive(Debug, Default)]
struct Trouble {
    retry: Retry,
    attempts: BTreeMap<Suspect, u32>,
    excuses: u32,
    skipped: Vec<Failure>,
}

#[derive(Debug, Default)]
pub struct Troubles {
    batches: BTreeMap<u64, Trouble>,
    /// Samples left out so far, and how many of those were in batches that have been delivered.
    skipped: u64,
    skipped_and_delivered: u64,
}

impl Troubles {
    /// The first troubled batch from `batch` on.
    pub fn next_from(&self, batch: u64) -> Option<(u64, &Retry)> {
        self.batches.range(batch..).next().map(|(&batch, trouble)| (batch, &trouble.retry))
    }

    /// Records a death. `None` if it does not count as an attempt.
    pub fn charge(&mut self, blame: Blame, retries: u32) -> Option<Attempt> {
        let trouble = self.batches.entry(blame.batch).or_default();
        if blame.excused && trouble.excuses < MAX_EXCUSES {
            trouble.excuses += 1;
            return None;
        }
        if blame.suspect == Suspect::Samples && !trouble.retry.probe {
            trouble.retry.probe = true;
            return None;
        }
        let number = trouble.attempts.entry(blame.suspect).or_default();
        *number += 1;
        Some(Attempt { number: *number, allowed: retries.saturating_add(1) })
    }

    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    /// Leaves a sample out of a batch.
    pub fn skip(&mut self, batch: u64, sample: u64, failure: Failure) {
        let trouble = self.batches.entry(batch).or_default();
        trouble.retry.leave_out.push(sample);
        trouble.skipped.push(failure);
        self.skipped += 1;
    }

    /// The failure that takes the count past `limit`, if this batch is the next to be delivered.
    pub fn past_limit(&self, batch: u64, limit: u64) -> Option<&Failure> {
        let trouble = self.batches.get(&batch)?;
        trouble.skipped.get(usize::try_from(limit - self.skipped_and_delivered).ok()?)
    }

    pub fn take_skipped(&mut self, batch: u64) -> Vec<Failure> {
        let trouble = self.batches.get_mut(&batch);
        let skipped =
            trouble.map(|trouble| std::mem::take(&mut trouble.skipped)).unwrap_or_default();
        self.skipped_and_delivered += skipped.len() as u64;
        skipped
    }

    pub fn forget(&mut self, batch: u64) {
        self.batches.remove(&batch);
    }
}
