//! Chooses a pool's next worker and stream, so that costly switches of epoch are rare.
//!
//! Where a switch is cheap, the first stream in the queue gets any idle worker. Otherwise it gets
//! one that is in its epoch, or in none that is being read. Failing that, it takes one from another
//! epoch:
//!
//! - A worker that has work in its own epoch leaves it only after its *tenure*, a multiple of the
//!   time of a switch, and only if that epoch has had more worker time. The lead must be one tenure
//!   for each worker that the other epoch has already, so that a fair division stays as it is.
//! - A worker that has no work leaves after its tenure, once it has been idle for a few switches'
//!   time. It leaves at once for a reader that is short of batches and has no worker, since the
//!   readers of its own epoch may be waiting for that one.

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
/// How long a worker is idle before it counts as spare, in switches. One would be too few: a switch
/// holds up its reader for that long, and with it any stream that is read in step with that one.
const REST: u32 = 4;

#[derive(Clone, Copy, Debug)]
struct Binding {
    epoch: u64,
    since: Instant,
}

#[derive(Clone, Copy, Debug, Default)]
struct Epoch {
    workers: u32,
    last_shard: Option<Instant>,
}

/// The workers of one pool, and the epochs that they and its streams are in.
#[derive(Debug, Default)]
pub struct Workers {
    /// What the latest switch took.
    pub switch_time: Duration,
    /// With the time at which each became idle, the earliest first.
    idle: Vec<(WorkerId, Instant)>,
    /// Of those that have had a shard.
    bindings: BTreeMap<WorkerId, Binding>,
    /// Those that have a worker.
    epochs: BTreeMap<u64, Epoch>,
    /// How many streams each epoch has.
    readers: BTreeMap<u64, u32>,
    last_switch: Option<Instant>,
}

impl Workers {
    pub fn offer(&mut self, worker: WorkerId, now: Instant) {
        self.idle.push((worker, now));
    }

    pub fn withdraw(&mut self, worker: WorkerId) {
        self.idle.retain(|&(idle, _)| idle != worker);
        self.unbind(worker);
    }

    pub fn add_reader(&mut self, epoch: u64) {
        *self.readers.entry(epoch).or_default() += 1;
    }

    pub fn remove_reader(&mut self, epoch: u64) {
        let readers = self.readers.get_mut(&epoch).expect("it was added");
        *readers -= 1;
        if *readers == 0 {
            self.readers.remove(&epoch);
        }
    }

    pub fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Whether streams compete for the workers from epochs between which it is costly to switch.
    pub fn are_contended(&self) -> bool {
        self.is_switch_costly() && self.readers.len() > 1
    }

    /// The idle worker that loses least by going to this epoch.
    pub fn nearest(&self, epoch: u64) -> Option<WorkerId> {
        self.at_hand(epoch).or(self.idle.first().map(|&(worker, _)| worker))
    }

    /// Gives an idle worker a shard of this epoch. Returns the time that it will take to switch.
    pub fn occupy(&mut self, worker: WorkerId, epoch: u64, now: Instant) -> Duration {
        let index = self.idle.iter().rposition(|&(idle, _)| idle == worker);
        self.idle.remove(index.expect("the worker was picked for being idle"));
        self.epochs.entry(epoch).or_default().last_shard = Some(now);
        if self.epoch_of(worker) == Some(epoch) {
            return Duration::ZERO;
        }
        self.unbind(worker);
        self.bindings.insert(worker, Binding { epoch, since: now });
        self.epochs.entry(epoch).or_default().workers += 1;
        self.last_switch = Some(now);
        self.switch_time
    }

    fn unbind(&mut self, worker: WorkerId) {
        let Some(binding) = self.bindings.remove(&worker) else { return };
        let epoch = self.epochs.get_mut(&binding.epoch).expect("it had this worker");
        epoch.workers -= 1;
        if epoch.workers == 0 {
            self.epochs.remove(&binding.epoch);
        }
    }

    /// An epoch that is still at work gives up one worker at a time. It may need the next one
    /// itself once a stream that is read in step with it has become faster.
    fn is_spare(&self, epoch: u64, idle_since: Instant, now: Instant) -> bool {
        let rest = self.switch_time.saturating_mul(REST);
        let is_past = |time: Instant| now.saturating_duration_since(time) >= rest;
        let is_quiet = self.epochs[&epoch].last_shard.is_none_or(is_past);
        is_past(idle_since) && (is_quiet || self.last_switch.is_none_or(is_past))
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
        let mut idle = self.idle.iter().map(|&(worker, _)| worker);
        if !self.is_switch_costly() {
            return idle.next_back();
        }
        let is_free =
            |worker| self.epoch_of(worker).is_none_or(|own| !self.readers.contains_key(&own));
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
        let has = self.workers.epochs.get(&first.epoch).map_or(0, |epoch| epoch.workers);
        let is_needed = first.tier == Tier::Short && has == 0;
        let has_had_more = |own| self.queue.lead(own, first) > tenure.saturating_mul(has);
        let mut staying = None;
        let mut leaving = None;
        for &(worker, idle_since) in &self.workers.idle {
            let Binding { epoch, since } = self.workers.bindings[&worker];
            let may_leave =
                first.tier != Tier::Stocked && now.saturating_duration_since(since) >= tenure;
            match self.queue.first_in(epoch) {
                Some(own) if may_leave && has_had_more(own) => leaving = Some(worker),
                Some(own) => staying = Some((worker, own)),
                None if is_needed
                    || (may_leave && self.workers.is_spare(epoch, idle_since, now)) =>
                {
                    return Some((worker, first));
                }
                None => {}
            }
        }
        leaving.map(|worker| (worker, first)).or(staying)
    }
}
