//! Whether anybody still uses a shared read. It reads no clock.

use std::{
    any::Any,
    sync::Weak,
    time::{Duration, Instant},
};

/// How long a shared read keeps what it holds for nobody, for ranks that come late or come back.
pub const LINGER: Duration = Duration::from_secs(10);

/// For a consumer that is still connected, it waits a few times its longest pause, within these bounds.
const LEAST_PATIENCE: Duration = Duration::from_secs(20);
const MOST_PATIENCE: Duration = Duration::from_secs(1800);

pub struct Usage {
    pub suspended: bool,
    last_poll: Instant,
    /// Whether that poll had to wait.
    waiting: bool,
    longest_pause: Duration,
    /// When it was last seen to have an open call.
    last_held: Instant,
    connections: Vec<Weak<dyn Any + Send + Sync>>,
}

impl Usage {
    pub fn new(now: Instant) -> Self {
        Self {
            suspended: false,
            last_poll: now,
            waiting: false,
            longest_pause: Duration::ZERO,
            last_held: now,
            connections: Vec::new(),
        }
    }

    pub fn note_connection(&mut self, connection: Weak<dyn Any + Send + Sync>) {
        self.connections.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&connection));
        self.connections.push(connection);
    }

    pub fn note_poll(&mut self, waiting: bool, now: Instant) {
        if !self.waiting {
            self.longest_pause = self.longest_pause.max(now - self.last_poll);
        }
        self.suspended = false;
        self.last_poll = now;
        self.last_held = now;
        self.waiting = waiting;
    }

    /// Call a few times a second, with whether it has an open call.
    pub fn tick(&mut self, held: bool, now: Instant) {
        self.waiting &= held;
        if held {
            self.last_held = now;
        }
        if self.waiting {
            self.last_poll = now;
        }
    }

    /// How long nobody has asked it for a batch.
    pub fn idle(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.last_poll)
    }

    /// How long it has had no open call.
    pub fn unheld(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.last_held)
    }

    /// How long a queue may be idle. `None` if no consumer is connected any more.
    pub fn patience(&self) -> Option<Duration> {
        let connected = self.connections.iter().any(|known| known.strong_count() > 0);
        connected.then(|| (4 * self.longest_pause).clamp(LEAST_PATIENCE, MOST_PATIENCE))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn a_reader_that_waits_is_not_idle_until_it_has_gone() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut usage = Usage::new(start);
        usage.note_poll(true, at(1));
        usage.tick(true, at(100));
        assert_eq!(usage.idle(at(100)), Duration::ZERO);
        usage.tick(false, at(130));
        assert_eq!(usage.idle(at(130)), Duration::from_secs(30));
    }

    #[test]
    fn patience_grows_with_a_consumers_pauses_and_ends_with_its_connection() {
        let (start, connection) = (Instant::now(), Arc::new(()));
        let mut usage = Usage::new(start);
        let weak: Weak<()> = Arc::downgrade(&connection);
        usage.note_connection(weak);
        assert_eq!(usage.patience(), Some(LEAST_PATIENCE));
        usage.note_poll(false, start + Duration::from_secs(60));
        assert_eq!(usage.patience(), Some(Duration::from_secs(240)));
        drop(connection);
        assert_eq!(usage.patience(), None);
    }
}
