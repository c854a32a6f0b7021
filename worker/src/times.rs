//! How long samples take: the slowest of the batch that is being made, and all of its shard.

use std::{cell::RefCell, cmp::Reverse, time::Duration};

use shardfeed_proto::{SAMPLE_BUCKETS, channel::Histogram, v1::SampleTime};

const KEPT: usize = 5;
/// Of the samples that take less, only the slowest is worth its bytes.
const SLOW: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct SampleTimes {
    /// Each by its offset in the batch, the slowest first.
    slowest: RefCell<Vec<(usize, Duration)>>,
    all: RefCell<Histogram>,
}

impl SampleTimes {
    pub(crate) fn note(&self, offset: usize, time: Duration) {
        self.count(1, time);
        let mut slowest = self.slowest.borrow_mut();
        if time < SLOW && slowest.first().is_some_and(|&(_, most)| time <= most) {
            return;
        }
        // A sample is loaded a second time when another is to be blamed.
        slowest.retain(|&(other, time)| time >= SLOW && other != offset);
        slowest.push((offset, time));
        slowest.sort_by_key(|&(_, time)| Reverse(time));
        slowest.truncate(KEPT);
    }

    fn count(&self, samples: u64, together: Duration) {
        let (mut all, seconds) = (self.all.borrow_mut(), together.as_secs_f64());
        all.counts.resize(SAMPLE_BUCKETS.len() + 1, 0);
        all.counts[SAMPLE_BUCKETS.partition_point(|&bound| bound < seconds / samples as f64)] +=
            samples;
        all.seconds += seconds;
    }

    pub(crate) fn histogram(&self) -> Histogram {
        self.all.take()
    }

    /// Ends the batch, whose samples these are. Those that were loaded in one call share its `time`.
    pub(crate) fn take(&self, samples: &[u64], count: u64, time: Duration) -> Vec<SampleTime> {
        if count > 0 && self.slowest.borrow().is_empty() {
            self.count(count, time);
        }
        let named = |(offset, time): (usize, Duration)| {
            Some(SampleTime { sample: *samples.get(offset)?, seconds: time.as_secs_f64() })
        };
        self.slowest.borrow_mut().drain(..).filter_map(named).collect()
    }
}
