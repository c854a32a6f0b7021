//! One worker, as a profile follows it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use nix::{time::ClockId, unistd::Pid};
use shardfeed_proto::{channel::Tick, v1::ProfileStage};
use shardfeed_sys::{slot::Slot, ticks::Ticks};

use super::tally::Tally;
use crate::engine::Worker;

/// The first and the latest reading of a clock, in seconds.
#[derive(Default)]
struct Readings(Option<(f64, f64)>);

impl Readings {
    fn add(&mut self, reading: f64) {
        self.0.get_or_insert((reading, reading)).1 = reading;
    }

    fn passed(&self) -> f64 {
        self.0.map_or(0.0, |(first, latest)| (latest - first).max(0.0))
    }
}

pub struct Watched {
    slot: Arc<Slot>,
    cursor: u64,
    pid: Pid,
    since: Instant,
    present: f64,
    busy: Readings,
    cpu: Readings,
    /// The seconds that its ticks stand for, and those of them in which it was making batches.
    sampled: f64,
    sampled_busy: f64,
}

impl Watched {
    pub fn new(worker: &Worker, now: Instant) -> Self {
        Self {
            slot: worker.slot.clone(),
            cursor: worker.slot.ticks().end(),
            pid: Pid::from_raw(worker.pid as i32),
            since: now,
            present: 0.0,
            busy: Readings::default(),
            cpu: Readings::default(),
            sampled: 0.0,
            sampled_busy: 0.0,
        }
    }

    pub fn ticks(&self) -> &Ticks {
        self.slot.ticks()
    }

    pub fn see(&mut self, worker: &Worker, now: Instant) {
        self.present = (now - self.since).as_secs_f64();
        self.busy.add(worker.busy.total(now));
    }

    pub fn collect(&mut self, tally: &mut Tally) {
        if let Ok(time) = ClockId::pid_cpu_clock_id(self.pid).and_then(ClockId::now) {
            self.cpu.add(Duration::from(time).as_secs_f64());
        }
        for tick in self.slot.ticks().read::<Tick>(&mut self.cursor) {
            // The first may reach back to before this profile.
            let seconds = (tick.micros as f64 / 1e6).min(self.since.elapsed().as_secs_f64());
            self.sampled += seconds;
            if tick.stage() != ProfileStage::Unspecified {
                self.sampled_busy += seconds;
                tally.add(tick.stage(), tick.frames, seconds);
            }
        }
    }

    /// Accounts for the time in which it had a shard and no tick shows it at work.
    pub fn finish(mut self, tally: &mut Tally) {
        self.collect(tally);
        let rest = (self.busy.passed() - self.sampled_busy).max(0.0);
        let unsampled = (self.present - self.sampled).clamp(0.0, rest);
        tally.add(ProfileStage::NotSampled, Vec::new(), unsampled);
        tally.add(ProfileStage::HandOver, Vec::new(), rest - unsampled);
        tally.worker_seconds += self.present;
        tally.busy_seconds += self.busy.passed();
        tally.cpu_seconds += self.cpu.passed();
    }
}
