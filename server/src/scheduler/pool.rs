//! The pools, and which of them is next to start a shard.
//!
//! Pools compete only for memory. Their clocks have nothing to do with each other, so they take
//! turns.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Index,
    time::Instant,
};

use super::{
    PoolId, WorkerId,
    pace::Pace,
    queue::{Queue, Tier},
    switching::Workers,
};

#[derive(Debug, Default)]
pub struct Pool {
    pub size: usize,
    pub retries: u32,
    pub workers: Workers,
    pub queue: Queue,
    /// The count of all shards when it last started one.
    pub turn: u64,
    /// From earlier streams, for a new one to start with.
    pub pace: Pace,
}

impl Pool {
    /// Its place among the pools, if it has an idle worker and a stream that wants one.
    fn place(&self, id: PoolId) -> Option<(Tier, u64, PoolId)> {
        let first = self.queue.first().filter(|_| self.workers.has_idle())?;
        Some((first.tier, self.turn, id))
    }
}

#[derive(Debug, Default)]
pub struct Pools {
    all: BTreeMap<PoolId, Pool>,
    added: usize,
    ready: BTreeSet<(Tier, u64, PoolId)>,
    of_worker: BTreeMap<WorkerId, PoolId>,
}

impl Pools {
    pub fn add(&mut self, size: usize, retries: u32) -> PoolId {
        let id = PoolId(self.added);
        self.added += 1;
        self.all.insert(id, Pool { size, retries, ..Pool::default() });
        id
    }

    pub fn remove(&mut self, id: PoolId) {
        self.pass_over(id);
        self.all.remove(&id);
    }

    /// A coordinator that stops may remove a lane's pool before the lane's reader has left.
    pub fn get(&self, id: PoolId) -> Option<&Pool> {
        self.all.get(&id)
    }

    /// The only way to change a pool, so that its place among the others stays right.
    pub fn change(&mut self, id: PoolId, change: impl FnOnce(&mut Pool)) {
        let Some(pool) = self.all.get_mut(&id) else { return };
        if let Some(old) = pool.place(id) {
            self.ready.remove(&old);
        }
        change(pool);
        self.ready.extend(pool.place(id));
    }

    pub fn forget_ended_jobs(&mut self) {
        self.all.values_mut().for_each(|pool| pool.queue.forget_ended_jobs());
    }

    pub fn next_in_turn(&self) -> Option<PoolId> {
        self.ready.first().map(|&(.., id)| id)
    }

    /// The pool gets no turn until it next changes.
    pub fn pass_over(&mut self, id: PoolId) {
        if let Some(place) = self.get(id).and_then(|pool| pool.place(id)) {
            self.ready.remove(&place);
        }
    }

    pub fn offer(&mut self, worker: WorkerId, id: PoolId, now: Instant) {
        self.of_worker.insert(worker, id);
        self.change(id, |pool| pool.workers.offer(worker, now));
    }

    pub fn withdraw(&mut self, worker: WorkerId) {
        if let Some(id) = self.of_worker.remove(&worker) {
            self.change(id, |pool| pool.workers.withdraw(worker));
        }
    }
}

impl Index<PoolId> for Pools {
    type Output = Pool;

    fn index(&self, id: PoolId) -> &Pool {
        &self.all[&id]
    }
}
