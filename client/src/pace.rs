//! How far a `DataLoader` runs ahead: by what its trainer takes in a second. A value that the trainer
//! shares with the workers then reaches the samples in about that time.

use std::time::{Duration, Instant};

const SPAN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// The start of the current span, and the batches taken in it.
    since: Option<Instant>,
    taken: u64,
    /// In a span of the right length at the pace of the last.
    before: u64,
}

impl Pace {
    pub fn note_batch(&mut self, now: Instant) {
        let elapsed = now - *self.since.get_or_insert(now);
        self.taken += 1;
        if elapsed >= SPAN {
            let before = (self.taken as f64 / elapsed.div_duration_f64(SPAN)) as u64;
            *self = Self { since: Some(now), taken: 0, before };
        }
    }

    pub fn batches(&self) -> u64 {
        self.before.max(self.taken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_trainer_up_at_once_and_down_within_two_seconds() {
        let (mut pace, mut now) = (Pace::default(), Instant::now());
        let mut take = |batches, step| {
            for _ in 0..batches {
                now += Duration::from_millis(step);
                pace.note_batch(now);
            }
            pace.batches()
        };
        assert_eq!(take(500, 1), 500);
        assert_eq!(take(20, 100), 10);
        assert_eq!(take(2, 5000), 0);
    }
}
