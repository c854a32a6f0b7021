//! How long batches take and how large they are, and so how many go in one shard.

use std::time::Duration;

use super::Parcel;

/// What a shard should take: long enough that its round trip costs about 1%, and short enough that
/// no reader notices waiting for the whole of it.
pub const SHARD_TIME: Duration = Duration::from_millis(5);

const SHARD_BYTES: u64 = 4 << 20;
const SHARD_BATCHES: u64 = 1024;

/// Estimates per sample, so that they carry over to another batch size. Zero until the first shard
/// is back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    seconds: f64,
    bytes: f64,
}

impl Pace {
    pub fn observe<P>(&mut self, parcels: &[Parcel<P>], batch_size: u64, took: Duration) {
        let samples = parcels.iter().map(|parcel| parcel.batches * batch_size).sum::<u64>() as f64;
        if samples == 0.0 {
            return;
        }
        let seconds = took.as_secs_f64() / samples;
        let bytes = parcels.iter().map(|parcel| parcel.content).sum::<u64>() as f64 / samples;
        // Both follow a rise at once and a fall by degrees: guessing too low costs more.
        self.seconds = seconds.max((self.seconds + seconds) / 2.0);
        self.bytes = bytes.max(0.875 * self.bytes + 0.125 * bytes);
    }

    pub fn time(&self, samples: u64) -> Duration {
        Duration::try_from_secs_f64(self.seconds * samples as f64).unwrap_or_default()
    }

    pub fn bytes(&self, samples: u64) -> u64 {
        (self.bytes * samples as f64).ceil() as u64
    }

    pub fn batches_per_shard(&self, batch_size: u64) -> u64 {
        if self.bytes == 0.0 {
            return 1;
        }
        let in_time = SHARD_TIME.as_nanos() / self.time(batch_size).as_nanos().max(1);
        (in_time as u64).min(SHARD_BYTES / self.bytes(batch_size)).clamp(1, SHARD_BATCHES)
    }
}
