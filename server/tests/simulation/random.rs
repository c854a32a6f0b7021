use std::time::Duration;

use shardfeed_proto::mix::mix;

pub struct Random {
    seed: u64,
    draws: u64,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self { seed, draws: 0 }
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.draws += 1;
        mix(self.seed, self.draws) % limit
    }

    pub fn percent(&mut self, chance: u64) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    /// From 1 to `limit`, with each order of magnitude about as likely as any other.
    pub fn scale(&mut self, limit: u64) -> u64 {
        let bits = self.below(u64::from(limit.ilog2()) + 2);
        1 + self.below(limit.min(1 << bits))
    }

    pub fn time(&mut self, limit: Duration) -> Duration {
        Duration::from_micros(self.scale(limit.as_micros() as u64 + 1) - 1)
    }
}
