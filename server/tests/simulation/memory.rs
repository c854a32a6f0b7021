//! Counts the bytes that are alive, by `Drop`, and checks after each call of the scheduler that:
//!
//! 1. Once a shard has finished, they fit the budget, or else each live parcel is the only one of
//!    an attentive trainer. After a tick the same holds, or one parcel is alone. Nothing but a
//!    finished shard adds bytes.
//! 2. When a shard starts, they fit the budget together with the expected sizes of all shards
//!    younger than a second, or else nothing is alive and only one of those shards has a size.
//! 3. No parcel is dropped undelivered while everything, running or made, would fit.
//! 4. After a tick, no trainer waits beside an idle worker with no shard running, unless a young
//!    shard or an attentive trainer holds memory. So stalls and hangs hold up nobody else. A worker
//!    that is being kept in its epoch does not count as idle.
//! 5. A shard starts only within its stream's share, unless its trainer is waiting.
//! 6. A sequential stream loses no parcel. Its bytes do not count in rules 1 to 4.
//!
//! Where batches are shared, a parcel has no one trainer. The scheduler may then count more bytes than
//! are alive, and only rules 2 and 4 and the number of parcels in rule 1 are checked.
//!
//! A trainer is attentive for a second after it asks or is woken. That time doubles whenever it
//! loses parcels by staying away, until it next completes a batch.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, time::Duration};

use shardfeed_server::scheduler::Shard;

use crate::{
    trainers::State,
    world::{SECOND, World},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Finished,
    Tick,
    Other,
}

#[derive(Clone, Copy, Debug)]
struct Allocation {
    job: usize,
    last_batch: u64,
    bytes: u64,
}

#[derive(Default)]
struct Heap {
    live: BTreeMap<u64, Allocation>,
    /// For each job.
    bytes: Vec<u64>,
    /// Since the last audit.
    dropped: Vec<Allocation>,
}

pub struct Payload {
    pub serial: u64,
    pub job: usize,
    /// Those of each batch.
    pub samples: Vec<Vec<u64>>,
    heap: Rc<RefCell<Heap>>,
}

impl Drop for Payload {
    fn drop(&mut self) {
        let mut heap = self.heap.borrow_mut();
        let allocation = heap.live.remove(&self.serial).expect("it was allocated");
        heap.bytes[allocation.job] -= allocation.bytes;
        heap.dropped.push(allocation);
    }
}

#[derive(Clone, Default)]
struct Attention {
    since: Duration,
    doublings: u32,
    has_lost: bool,
}

pub struct Memory {
    heap: Rc<RefCell<Heap>>,
    attention: Vec<Attention>,
}

impl Memory {
    pub fn new(jobs: usize) -> Self {
        let heap = Heap { bytes: vec![0; jobs], ..Heap::default() };
        Self { heap: Rc::new(RefCell::new(heap)), attention: vec![Attention::default(); jobs] }
    }

    pub fn live(&self) -> u64 {
        self.heap.borrow().bytes.iter().sum()
    }

    pub fn held_by(&self, job: usize) -> u64 {
        self.heap.borrow().bytes[job]
    }

    pub fn allocate(
        &self,
        serial: u64,
        job: usize,
        first: u64,
        samples: Vec<Vec<u64>>,
        bytes: u64,
    ) -> Payload {
        let (mut heap, last_batch) = (self.heap.borrow_mut(), first + samples.len() as u64 - 1);
        heap.live.insert(serial, Allocation { job, last_batch, bytes });
        heap.bytes[job] += bytes;
        Payload { serial, job, samples, heap: self.heap.clone() }
    }

    pub fn attend(&mut self, job: usize, time: Duration) {
        let attention = &mut self.attention[job];
        attention.doublings += u32::from(std::mem::take(&mut attention.has_lost));
        attention.since = time;
    }

    pub fn delivered(&mut self, job: usize) {
        self.attention[job].doublings = 0;
    }

    fn is_attentive(&self, job: usize, time: Duration) -> bool {
        let Attention { since, doublings, .. } = self.attention[job];
        time < since + SECOND * (1 << doublings.min(20))
    }
}

impl World {
    pub fn audit(&mut self, call: Call, started: bool) {
        let (live, budget) = (self.contested_bytes(), self.scenario.budget);
        if self.shares() {
            assert!(self.scheduler.stored() >= self.memory.live(), "the scheduler miscounts");
            let readers = self.trainers.iter().filter(|trainer| trainer.has_a_share()).count();
            let is_over = live > budget && self.contested().len() > readers;
            assert!(!is_over, "the buffer is over its budget: {:?}", self.contested());
        } else {
            assert_eq!(self.scheduler.stored(), self.memory.live(), "the scheduler miscounts");
            self.audit_losses();
            if live > budget && call != Call::Other {
                self.audit_excess(call);
            }
        }
        if started {
            let young = self.expected(SECOND);
            let fits = live + young.iter().sum::<u64>() <= budget;
            assert!(fits || (live == 0 && young.len() == 1), "{young:?} start beside {live} bytes");
        }
        if call == Call::Tick {
            self.audit_waits();
        }
    }

    pub fn audit_share(&self, shard: &Shard) {
        let job = shard.stream.0 as usize;
        let streams = self.trainers.iter().filter(|trainer| trainer.has_a_share()).count();
        let share = self.scenario.budget / streams as u64;
        let running = self.workers.values().filter_map(|worker| worker.work.as_ref());
        let own = running.filter(|work| work.shard.stream == shard.stream);
        let held = self.memory.held_by(job) + own.map(|work| work.shard.bytes).sum::<u64>();
        let fits = held + shard.bytes <= share;
        let may_exceed = self.trainers[job].was_told_to_wait || self.shares();
        assert!(fits || may_exceed, "{shard:?} is beyond its share");
    }

    /// The live parcels that could be dropped.
    fn contested(&self) -> Vec<Allocation> {
        let heap = self.memory.heap.borrow();
        let live = heap.live.values().copied();
        live.filter(|parcel| !self.scenario.jobs[parcel.job].is_sequential()).collect()
    }

    fn contested_bytes(&self) -> u64 {
        let jobs = self.scenario.jobs.iter().enumerate();
        let contested = jobs.filter(|(_, job)| !job.is_sequential());
        contested.map(|(job, _)| self.memory.held_by(job)).sum()
    }

    /// The expected sizes of the running shards that have one and are younger than `age`.
    fn expected(&self, age: Duration) -> Vec<u64> {
        let running = self.workers.values().filter_map(|worker| worker.work.as_ref());
        let young = running.filter(|work| self.time - work.since < age);
        young.map(|work| work.shard.bytes).filter(|&bytes| bytes > 0).collect()
    }

    fn audit_excess(&self, call: Call) {
        let (live, mut holders) = (self.contested(), Vec::new());
        if call == Call::Tick && live.len() == 1 {
            return;
        }
        for &Allocation { job, .. } in &live {
            let taking = self.memory.is_attentive(job, self.time) && !holders.contains(&job);
            assert!(taking, "trainer {job} keeps the buffer over its budget: {live:?}");
            holders.push(job);
        }
    }

    fn audit_losses(&mut self) {
        let dropped = std::mem::take(&mut self.memory.heap.borrow_mut().dropped);
        let freed = dropped.iter().map(|allocation| allocation.bytes).sum::<u64>();
        for Allocation { job, last_batch, .. } in dropped {
            let delivery = &self.deliveries[job];
            if delivery.has(last_batch) || self.trainers[job].state == State::Gone {
                continue;
            }
            let expected = self.expected(Duration::MAX).iter().sum::<u64>();
            let is_full = self.contested_bytes() + freed + expected > self.scenario.budget;
            let may_lose = !self.scenario.jobs[job].is_sequential();
            let needed = ((is_full || self.trainers[job].is_suspended) && may_lose)
                || delivery.is_over_its_skips();
            assert!(needed, "batch {last_batch} of trainer {job} is dropped for no reason");
            // A trainer that is woken to extend its stream only seems to be attentive.
            let is_away =
                !self.memory.is_attentive(job, self.time) || self.scenario.jobs[job].is_open();
            self.memory.attention[job].has_lost |= is_away;
        }
    }

    fn audit_waits(&self) {
        let idle = |pool| self.workers.values().any(|w| w.pool == pool && self.is_free(w));
        for job in 0..self.trainers.len() {
            if self.waits_for_a_worker(job) && idle(self.scenario.jobs[job].pool) {
                let mut holders =
                    self.contested().into_iter().flat_map(|a| self.on_track_of(a.job));
                // The patience of a shared parcel's holder is not followed.
                let taking = holders
                    .any(|it| self.memory.is_attentive(it, self.time) || self.has_slow_link(it));
                assert!(taking || !self.expected(SECOND).is_empty(), "trainer {job} waits in vain");
            }
        }
    }
}
