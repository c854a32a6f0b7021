use std::time::{Duration, Instant};

use crate::{Error, Warning, background::Reporter};

/// A restart that is over sooner is not worth a warning.
const WARN_AFTER: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Paces the attempts during one outage, and ends them.
pub struct Retry {
    timeout: Duration,
    outage: Option<Outage>,
}

struct Outage {
    since: Instant,
    failures: usize,
    warned: bool,
}

impl Retry {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, outage: None }
    }

    /// The server has been heard from.
    pub fn reset(&mut self) {
        self.outage = None;
    }

    /// Notes when a failed attempt began, if that is when the server was last known to be there.
    pub fn away_since(&mut self, since: Instant) {
        self.outage.get_or_insert(Outage { since, failures: 0, warned: false });
    }

    /// After a failure at one of so many `addresses`. Each is tried before any pause.
    pub async fn wait<T>(
        &mut self,
        cause: &str,
        addresses: usize,
        reporter: &Reporter<T>,
    ) -> Result<(), Error> {
        let outage =
            self.outage.get_or_insert(Outage { since: Instant::now(), failures: 0, warned: false });
        outage.failures += 1;
        if !outage.failures.is_multiple_of(addresses) {
            return Ok(());
        }
        let elapsed = outage.since.elapsed();
        let Some(left) = self.timeout.checked_sub(elapsed) else {
            let tried = match self.timeout {
                Duration::ZERO => String::new(),
                time => format!(" (tried for {time:?}, the reconnect_timeout)"),
            };
            return Err(Error::Unavailable(format!(
                "{cause}{tried}; check the address, and that `shardfeed serve` is running there"
            )));
        };
        if elapsed >= WARN_AFTER && !std::mem::replace(&mut outage.warned, true) {
            let text = format!("{cause}; trying for up to {:?}", self.timeout);
            reporter.warn(Warning::Other(text));
        }
        tokio::time::sleep((elapsed / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE).min(left)).await;
        Ok(())
    }
}
