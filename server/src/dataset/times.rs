//! How long a dataset's samples take.

use std::time::{Duration, Instant};

use shardfeed_proto::{SAMPLE_BUCKETS, channel::Histogram, v1::SampleTime};

const SLOWEST: usize = 10;
/// So that a slow start does not hide what is slow now.
const REMEMBERED: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct SampleTimes {
    /// For each of [`SAMPLE_BUCKETS`], and for the times beyond them.
    pub counts: [u64; SAMPLE_BUCKETS.len() + 1],
    pub seconds: f64,
    /// The slowest first.
    slowest: Vec<(SampleTime, Instant)>,
}

impl SampleTimes {
    pub fn add(&mut self, shard: &Histogram) {
        for (count, more) in self.counts.iter_mut().zip(&shard.counts) {
            *count += more;
        }
        self.seconds += shard.seconds;
    }

    pub fn note(&mut self, time: SampleTime, now: Instant) {
        let is_slower = |(known, _): &(SampleTime, Instant)| known.seconds >= time.seconds;
        let is_known = |it: &(SampleTime, Instant)| it.0.sample == time.sample && is_slower(it);
        if self.slowest.get(SLOWEST - 1).is_some_and(is_slower) || self.slowest.iter().any(is_known)
        {
            return;
        }
        self.slowest.retain(|(known, _)| known.sample != time.sample);
        self.slowest.insert(self.slowest.partition_point(is_slower), (time, now));
        self.slowest.truncate(SLOWEST);
    }

    pub fn expire(&mut self, now: Instant) {
        self.slowest.retain(|(_, seen)| now.saturating_duration_since(*seen) < REMEMBERED);
    }

    pub fn slowest(&self) -> Vec<SampleTime> {
        self.slowest.iter().map(|(time, _)| *time).collect()
    }
}
