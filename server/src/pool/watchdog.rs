//! Notices that a worker has stopped moving.

use std::time::Duration;

use shardfeed_sys::slot::Position;

const WARN_AFTER: Duration = Duration::from_secs(20);

#[derive(Debug, PartialEq, Eq)]
pub enum Alarm {
    Slow(Duration),
    Stuck(Duration),
}

/// It counts its own ticks and reads no clock, so that time during which the whole container was
/// frozen is not held against the worker.
pub struct Watchdog {
    timeout: Option<Duration>,
    last: Option<Option<Position>>,
    still: Duration,
}

impl Watchdog {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, last: None, still: Duration::ZERO }
    }

    pub fn interval(&self) -> Duration {
        let tenth = self.timeout.map_or(Duration::MAX, |timeout| timeout / 10);
        tenth.clamp(Duration::from_millis(5), Duration::from_millis(250))
    }

    pub fn reset(&mut self) {
        self.last = None;
    }

    /// Whether the worker has not moved since the last tick, and no timeout is going to end that.
    pub fn waits_without_limit(&self) -> bool {
        self.timeout.is_none() && !self.still.is_zero()
    }

    /// For how long the worker has not moved.
    pub fn still(&self) -> Duration {
        self.still
    }

    pub fn tick(&mut self, position: Option<Position>) -> Option<Alarm> {
        let before = self.still;
        let moved = self.last.replace(position) != Some(position);
        self.still = if moved { Duration::ZERO } else { before + self.interval() };
        match self.timeout {
            Some(timeout) if self.still >= timeout => Some(Alarm::Stuck(timeout)),
            _ => {
                (before < WARN_AFTER && self.still >= WARN_AFTER).then_some(Alarm::Slow(WARN_AFTER))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use shardfeed_sys::slot::Activity;

    use super::*;

    #[test]
    fn each_sample_has_its_own_time_and_is_warned_of_once() {
        let mut watchdog = Watchdog::new(Some(Duration::from_secs(30)));
        let mut alarms = |offset, ticks| -> Vec<_> {
            let position = Some(Position { task: 0, activity: Activity::Sample(offset) });
            (0..ticks).filter_map(|tick| Some((tick, watchdog.tick(position)?))).collect()
        };
        assert_eq!(alarms(0, 80), []);
        let (slow, stuck) = (Alarm::Slow(WARN_AFTER), Alarm::Stuck(Duration::from_secs(30)));
        assert_eq!(alarms(1, 121), [(80, slow), (120, stuck)]);
    }
}
