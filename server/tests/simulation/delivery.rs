//! Checks what one stream's workers are told and its trainer is given.

use std::collections::{BTreeMap, BTreeSet};

use shardfeed_proto::v1::{Failure, SampleError, failure::Kind};
use shardfeed_server::scheduler::{Attempt, Blame, Shard, Suspect};

use crate::scenario::Job;

/// How many accidents a batch is forgiven.
const EXCUSES: u32 = 10;

pub struct Delivery {
    job: Job,
    retries: u32,
    /// The batches that have been asked for, less those that are known not to exist.
    pub limit: u64,
    pub is_truncated: bool,
    /// How many batches workers have returned, and the end of the furthest shard.
    made: u64,
    pub reached: u64,
    running: BTreeSet<u64>,
    delivered: BTreeSet<u64>,
    records: BTreeMap<u64, Record>,
    skips_reported: u64,
}

/// What has gone wrong in one batch.
#[derive(Default)]
struct Record {
    accidents: u32,
    died_in_one_call: bool,
    charges: Vec<Suspect>,
    /// The samples that have raised or used up their attempts, in turn. `None` is the whole batch.
    condemned: Vec<Option<u64>>,
    /// How many of those the trainer has been told of.
    reported: usize,
}

fn failure(batch: u64, sample: Option<u64>) -> Failure {
    Kind::SampleError(SampleError { sample, message: batch.to_string(), ..Default::default() })
        .into()
}

fn subject(failure: &Failure) -> (u64, Option<u64>) {
    let Some(Kind::SampleError(error)) = &failure.kind else {
        panic!("nobody reported {failure:?}")
    };
    (error.message.parse().unwrap(), error.sample)
}

impl Delivery {
    pub fn new(job: Job, retries: u32) -> Self {
        Self {
            limit: job.spec.batches,
            job,
            retries,
            is_truncated: false,
            made: 0,
            reached: 0,
            running: BTreeSet::new(),
            delivered: BTreeSet::new(),
            records: BTreeMap::new(),
            skips_reported: 0,
        }
    }

    pub fn count(&self) -> u64 {
        self.delivered.len() as u64
    }

    pub fn has(&self, batch: u64) -> bool {
        self.delivered.contains(&batch)
    }

    pub fn first_missing(&self) -> u64 {
        (0..).find(|&batch| !self.has(batch)).expect("not all are delivered")
    }

    pub fn has_a_shard(&self) -> bool {
        !self.running.is_empty()
    }

    /// A batch that cannot be made without ending the stream has been met.
    pub fn has_lost_a_batch(&self) -> bool {
        self.records.values().any(|record| record.condemned.contains(&None))
    }

    pub fn truncated(&mut self, batches: u64) {
        self.limit = self.limit.min(batches);
        self.is_truncated = true;
    }

    pub fn is_over_its_skips(&self) -> bool {
        let condemned = self.records.values().map(|record| record.condemned.len() as u64);
        condemned.sum::<u64>() > self.job.spec.max_skipped
    }

    pub fn started(&mut self, shard: &Shard) {
        assert!(!shard.batches.is_empty());
        assert!(shard.batches.end <= self.limit, "{shard:?} goes past the end");
        if self.job.is_sequential() {
            assert!(!self.has_a_shard(), "a sequential stream has two shards");
            assert_eq!(shard.batches.start, self.made, "a sequential batch is made out of turn");
        }
        self.reached = self.reached.max(shard.batches.end);
        for batch in shard.batches.clone() {
            assert!(!self.has(batch), "batch {batch} is made after its delivery");
            assert!(self.running.insert(batch), "two workers have batch {batch}");
            let condemned = self.records.get(&batch).map_or(&[][..], |record| &record.condemned);
            let left_out: Vec<_> = shard.retry.leave_out.iter().copied().map(Some).collect();
            assert_eq!(left_out, condemned, "batch {batch} leaves out other than the bad samples");
            let allowed = self.job.spec.max_skipped;
            assert!(left_out.len() as u64 <= allowed, "batch {batch} is tried after it has failed");
        }
    }

    pub fn returned(&mut self, shard: &Shard, made: u64) {
        self.made += made;
        self.running.retain(|batch| !shard.batches.contains(batch));
    }

    pub fn condemn(&mut self, batch: u64, sample: Option<u64>) -> Failure {
        self.records.entry(batch).or_default().condemned.push(sample);
        failure(batch, sample)
    }

    /// The attempt that a death should count as, if any, and its report.
    pub fn charge(&mut self, blame: Blame) -> Option<(Attempt, Failure)> {
        let Blame { batch, suspect, excused } = blame;
        let record = self.records.entry(batch).or_default();
        record.accidents += u32::from(excused);
        if excused && record.accidents <= EXCUSES {
            return None;
        }
        if suspect == Suspect::Samples {
            let again = std::mem::replace(&mut record.died_in_one_call, true);
            assert!(!again, "batch {batch} is not retried one sample at a time");
            return None;
        }
        record.charges.push(suspect);
        let number = record.charges.iter().filter(|&&charged| charged == suspect).count() as u32;
        if number > self.retries {
            record.condemned.push(suspect.sample());
        }
        Some((Attempt { number, allowed: self.retries + 1 }, failure(batch, suspect.sample())))
    }

    pub fn skipped(&mut self, batch: u64, failures: &[Failure]) {
        for failure in failures {
            let record = self.records.entry(batch).or_default();
            let due = record.condemned.get(record.reported).map(|&sample| (batch, sample));
            assert_eq!(Some(subject(failure)), due, "the wrong sample is reported as skipped");
            record.reported += 1;
            self.skips_reported += 1;
        }
        assert!(self.skips_reported <= self.job.spec.max_skipped, "too many are skipped");
    }

    pub fn delivered(&mut self, batch: u64, samples: &[u64]) {
        assert!(!self.job.spec.in_order || batch == self.count(), "batch {batch} is out of turn");
        assert!(self.delivered.insert(batch), "batch {batch} is delivered twice");
        let record = self.records.get(&batch);
        let skipped = record.map_or(&[][..], |record| &record.condemned[..record.reported]);
        let mut all: Vec<_> = samples.iter().chain(skipped.iter().flatten()).copied().collect();
        all.sort_unstable();
        assert!(all.iter().copied().eq(self.job.samples(batch)), "batch {batch} covers {all:?}");
    }

    pub fn failed(&self, failure: &Failure) {
        let (batch, sample) = subject(failure);
        assert_eq!(self.first_missing(), batch, "the failure of batch {batch} is out of turn");
        assert!(batch < self.limit, "batch {batch} fails although it does not exist");
        let record = &self.records[&batch];
        let allowance = self.job.spec.max_skipped - self.skips_reported;
        let mut unreported = record.condemned[record.reported..].iter().zip(0..);
        let fatal = unreported.find(|(sample, before)| sample.is_none() || *before == allowance);
        assert_eq!(Some(sample), fatal.map(|(sample, _)| *sample), "the wrong cause is named");
    }

    pub fn ended(&self) {
        assert_eq!(self.count(), self.job.length, "the stream ends early");
        assert!(!self.job.is_open() || self.is_truncated, "an open-ended stream ends by itself");
    }
}
