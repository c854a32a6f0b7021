//! A worker's requests for decoded blocks, in the middle of a shard.

use std::{collections::hash_map::Entry, io, time::Instant};

use shardfeed_proto::channel::{Decode, Grant, grant, worker_event::Kind};

use super::Worker;
use crate::{
    blocks::Step,
    dataset,
    pool::{assignment::Assignment, report::Doing},
};

fn out_of_turn() -> io::Error {
    io::Error::other("a request for blocks out of turn")
}

impl Worker<'_> {
    pub(super) fn hear_of_blocks(&mut self, request: Kind) -> io::Result<()> {
        if let Kind::Heartbeat(heartbeat) = &request {
            self.watchdog.reset();
            let stream = self.assignment.as_ref().ok_or_else(out_of_turn)?.shard.stream;
            for warning in &heartbeat.warnings {
                self.pass_on(stream, warning);
            }
            return Ok(());
        }
        if let (Kind::Need(need), Some(assignment)) = (&request, &self.assignment) {
            self.part = need.part as usize;
            if let Entry::Vacant(free) = self.leases.entry(self.part) {
                let lease = assignment.plan.lease(self.part, &assignment.shard.batches);
                free.insert(lease.ok_or_else(out_of_turn)?);
            }
        }
        let own = self.seat.files(self.part).zip(self.leases.get_mut(&self.part));
        let (files, lease) = own.ok_or_else(out_of_turn)?;
        let cache = &files.cache;
        match request {
            Kind::Need(need) => {
                cache.lock().need(lease, &need.blocks, Instant::now()).ok_or_else(out_of_turn)?
            }
            Kind::Decoded(size) => {
                let room = cache.lock().room(lease, size).ok_or_else(out_of_turn)?;
                self.link.send(&Grant { kind: Some(grant::Kind::Room(room)) }, Vec::new());
                return Ok(());
            }
            Kind::Stored(stored) => cache.settle(lease, stored),
            _ => return Err(out_of_turn()),
        }
        self.grant();
        Ok(())
    }

    /// Answers, or starts to wait. The time that others take is not held against this worker.
    pub(super) fn grant(&mut self) {
        let (part, dataset) = (self.part, self.pool.dataset);
        let Some((files, lease)) = self.seat.files(part).zip(self.leases.get_mut(&part)) else {
            return;
        };
        let reads = || self.pool.engine.with(|state, _| state.read_positions(dataset, part));
        self.watchdog.reset();
        // Before the look at the cache, so that no change is missed.
        let changes = files.cache.changed.subscribe();
        let step = files.cache.lock().step(lease, &reads, Instant::now());
        self.waiting = matches!(step, Step::Wait).then_some(changes);
        let kind = match step {
            Step::Decode(block, then) => grant::Kind::Decode(Decode { block, then }),
            Step::Places(places) => grant::Kind::Places(places),
            Step::Wait => return,
        };
        self.link.send(&Grant { kind: Some(kind) }, Vec::new());
    }

    /// The blocks to read ahead, if the worker reads rows straight from the files.
    pub(super) fn upcoming(&self, assignment: &Assignment) -> Vec<u32> {
        let Some(dataset::Kind::Files(files)) = self.seat.indexed() else { return Vec::new() };
        let lease =
            files.catalog.direct.then(|| assignment.plan.lease(0, &assignment.shard.batches));
        lease.flatten().map_or(Vec::new(), |lease| files.cache.lock().upcoming(&lease))
    }

    /// `doing` is what the worker has left unfinished. `stopped` says that it is sure to write no more.
    pub(super) fn end_lease(&mut self, doing: Doing, stopped: bool) {
        if let (Doing::ReadingAhead(block), Some(files)) = (doing, self.seat.files(self.part)) {
            files.cache.lock().troubled.insert(block);
        }
        for (part, lease) in self.leases.drain() {
            if let Some(files) = self.seat.files(part) {
                files.cache.lock().release(lease, stopped);
                files.cache.changed.send_replace(());
            }
        }
    }

    /// The file that it reads while doing this.
    pub(super) fn file(&self, doing: Doing) -> Option<String> {
        match doing {
            Doing::ReadingAhead(block) => self.seat.files(self.part)?.file_of_block(block).cloned(),
            doing => self.seat.indexed()?.file_of_sample(doing.suspect().sample()?).cloned(),
        }
    }
}
