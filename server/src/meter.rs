//! Averages over the last few seconds, in constant memory.

use std::time::Instant;

/// The age at which an event counts for 1/e of a new one.
const WINDOW_SECONDS: f64 = 3.0;

fn fade(from: Instant, to: Instant) -> f64 {
    (-to.saturating_duration_since(from).as_secs_f64() / WINDOW_SECONDS).exp()
}

/// An amount per second.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    start: Instant,
    updated: Instant,
    sum: f64,
    total: f64,
}

impl Rate {
    pub fn new(now: Instant) -> Self {
        Self { start: now, updated: now, sum: 0.0, total: 0.0 }
    }

    pub fn add(&mut self, amount: f64, now: Instant) {
        (self.sum, self.updated) = (self.sum * fade(self.updated, now) + amount, now);
        self.total += amount;
    }

    pub fn total(&self) -> f64 {
        self.total
    }

    pub fn get(&self, now: Instant) -> f64 {
        // A young meter has seen only part of a window.
        let seconds = WINDOW_SECONDS * (1.0 - fade(self.start, now));
        self.sum * fade(self.updated, now) / seconds.max(1e-3)
    }
}

/// The share of the time that something is the case.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    seconds: Rate,
    on: bool,
    /// The seconds for which it was the case, up to the last change.
    total: f64,
}

impl Share {
    pub fn new(now: Instant) -> Self {
        Self { seconds: Rate::new(now), on: false, total: 0.0 }
    }

    pub fn set(&mut self, on: bool, now: Instant) {
        if on != self.on {
            self.total = self.total(now);
            let weight = WINDOW_SECONDS * (1.0 - fade(self.seconds.updated, now));
            self.seconds.add(if self.on { weight } else { 0.0 }, now);
            self.on = on;
        }
    }

    pub fn total(&self, now: Instant) -> f64 {
        let open = now.saturating_duration_since(self.seconds.updated).as_secs_f64();
        self.total + if self.on { open } else { 0.0 }
    }

    /// Seconds since it was made.
    pub fn age(&self, now: Instant) -> f64 {
        now.saturating_duration_since(self.seconds.start).as_secs_f64()
    }

    pub fn get(mut self, now: Instant) -> f64 {
        self.set(false, now);
        self.seconds.get(now).min(1.0)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn steady_events_give_their_rate_and_share() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let (mut rate, mut share) = (Rate::new(start), Share::new(start));
        for step in 0..100 {
            share.set(true, at(20 * step));
            share.set(false, at(20 * step + 5));
            rate.add(10.0, at(20 * step + 10));
        }
        assert!((rate.get(at(2000)) - 500.0).abs() < 5.0);
        assert!((share.get(at(2000)) - 0.25).abs() < 0.01);
        assert!(rate.get(at(60_000)) < 0.01);
    }
}
