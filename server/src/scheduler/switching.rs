//! Chooses a pool's next worker and stream, so that costly switches of epoch are rare.
//!
//! Where a switch is cheap, the first stream in the queue gets any idle worker. Otherwise it gets one
//! that is in its epoch, or in none that is being read. Failing that, it takes one from another epoch:
//!
//! - A worker that has work in its own epoch leaves it only after its *tenure*, a multiple of the
//!   time of a switch, and only if that epoch has had more worker time. The lead must be one tenure
//!   for each worker that the other epoch has already, so that a fair division stays as it is.
//! - A worker that has no work leaves after its tenure, or at once for a reader that is short of
//!   batches and has no worker. That reader may be the one for which the others are waiting.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    SHARD_TIME, WorkerId,
    pool::Pool,
    queue::{Rank, Tier},
};

/// A tenure, in switches. So they take about one part in this many of a worker's time at most.
const TENURE: u32 = 16;

#[derive(Clone, Copy, Debug)]
struct Binding {
    epoch: u64,
    since: Instant,
}

/// How often each epoch occurs.
#[derive(Debug, Default)]
struct Counts(BTreeMap<u64, u32>);

impl Counts {
    fn of(&self, epoch: u64) -> u32 {
        self.0.get(&epoch).copied().unwrap_or(0)
    }

    fn add(&mut self, epoch: u64) {
        *self.0.entry(epoch).or_default() += 1;
    }

    fn remove(&mut self, epoch: u64) {
        match self.0.get_mut(&epoch) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.0.remove(&epoch)),
        }
    }
}

/// The workers of one pool, and the epochs that they and its streams are in.
#[derive(Debug, Default)]
pub struct Workers {
    /// What the latest switch took.
    pub switch_time: Duration,
    /// The one that has rested longest is first.
    idle: Vec<WorkerId>,
    /// Of those that have had a shard.
    bindings: BTreeMap<WorkerId, Binding>,
    bound: Counts,
    readers: Counts,
}

impl Workers {
    pub fn offer(&mut self, worker: WorkerId) {
        self.idle.push(worker);
    }

    pub fn withdraw(&mut self, worker: WorkerId) {
        self.idle.retain(|&idle| idle != worker);
        if let Some(binding) = self.bindings.remove(&worker) {
            self.bound.remove(binding.epoch);
        }
    }

    pub fn add_reader(&mut self, epoch: u64) {
        self.readers.add(epoch);
    }

    pub fn remove_reader(&mut self, epoch: u64) {
        self.readers.remove(epoch);
    }

    pub fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Whether streams compete for the workers from epochs between which it is costly to switch.
    pub fn are_contended(&self) -> bool {
        self.is_switch_costly() && self.readers.0.len() > 1
    }

    /// The idle worker that loses least by going to this epoch.
    pub fn nearest(&self, epoch: u64) -> Option<WorkerId> {
        self.at_hand(epoch).or(self.idle.first().copied())
    }

    /// Gives an idle worker a shard of this epoch. Returns the time that it will take to switch.
    pub fn occupy(&mut self, worker: WorkerId, epoch: u64, now: Instant) -> Duration {
        let index = self.idle.iter().rposition(|&idle| idle == worker);
        self.idle.remove(index.expect("the worker was picked for being idle"));
        if self.epoch_of(worker) == Some(epoch) {
            return Duration::ZERO;
        }
        if let Some(old) = self.bindings.insert(worker, Binding { epoch, since: now }) {
            self.bound.remove(old.epoch);
        }
        self.bound.add(epoch);
        self.switch_time
    }

    fn tenure(&self) -> Duration {
        self.switch_time.saturating_mul(TENURE)
    }

    fn is_switch_costly(&self) -> bool {
        self.tenure() > SHARD_TIME
    }

    fn epoch_of(&self, worker: WorkerId) -> Option<u64> {
        self.bindings.get(&worker).map(|binding| binding.epoch)
    }

    /// An idle worker that this epoch can have at no other's expense.
    fn at_hand(&self, epoch: u64) -> Option<WorkerId> {
        let mut idle = self.idle.iter().copied();
        if !self.is_switch_costly() {
            return idle.next_back();
        }
        let is_free = |worker| self.epoch_of(worker).is_none_or(|own| self.readers.of(own) == 0);
        let own = idle.clone().rfind(|&worker| self.epoch_of(worker) == Some(epoch));
        own.or_else(|| idle.rfind(|&worker| is_free(worker)))
    }
}

impl Pool {
    /// An idle worker and the stream that it is to serve. `None` if all are to stay idle for now.
    pub fn pair(&self, now: Instant) -> Option<(WorkerId, Rank)> {
        let first = self.queue.first()?;
        if let Some(worker) = self.workers.at_hand(first.epoch) {
            return Some((worker, first));
        }
        let tenure = self.workers.tenure();
        let has = self.workers.bound.of(first.epoch);
        let is_due = |rival: Rank| {
            rival.served > first.served.max(self.clock).saturating_add(tenure.saturating_mul(has))
        };
        let mut staying = None;
        let mut leaving = None;
        for &worker in &self.workers.idle {
            let Binding { epoch, since } = self.workers.bindings[&worker];
            let may_leave =
                first.tier != Tier::Stocked && now.saturating_duration_since(since) >= tenure;
            match self.queue.first_in(epoch) {
                None if may_leave || (first.tier == Tier::Short && has == 0) => {
                    return Some((worker, first));
                }
                None => {}
                Some(own) if may_leave && is_due(own) => leaving = Some((worker, first)),
                Some(own) => staying = Some((worker, own)),
            }
        }
        leaving.or(staying)
    }
}
