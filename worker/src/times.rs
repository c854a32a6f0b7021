//! The slowest samples of the batch that is being made.

use std::{cell::RefCell, cmp::Reverse, time::Duration};

use shardfeed_proto::v1::SampleTime;

const KEPT: usize = 5;
/// Of the samples that take less, only the slowest is worth its bytes.
const SLOW: Duration = Duration::from_millis(1);

/// Each by its offset in the batch, the slowest first.
#[derive(Default)]
pub(crate) struct SampleTimes(RefCell<Vec<(usize, Duration)>>);

impl SampleTimes {
    pub(crate) fn note(&self, offset: usize, time: Duration) {
        let mut slowest = self.0.borrow_mut();
        if time < SLOW && slowest.first().is_some_and(|&(_, most)| time <= most) {
            return;
        }
        // A sample is loaded a second time when another is to be blamed.
        slowest.retain(|&(other, time)| time >= SLOW && other != offset);
        slowest.push((offset, time));
        slowest.sort_by_key(|&(_, time)| Reverse(time));
        slowest.truncate(KEPT);
    }

    /// Ends the batch, whose samples these are.
    pub(crate) fn take(&self, samples: &[u64]) -> Vec<SampleTime> {
        let named = |(offset, time): (usize, Duration)| {
            Some(SampleTime { sample: *samples.get(offset)?, seconds: time.as_secs_f64() })
        };
        self.0.borrow_mut().drain(..).filter_map(named).collect()
    }
}
