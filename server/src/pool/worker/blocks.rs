//! A worker's requests for decoded blocks, in the middle of a shard.

use std::{io, time::Instant};

use shardfeed_proto::channel::{Decode, Grant, grant, worker_event::Kind};

use super::Worker;
use crate::{
    blocks::Step,
    pool::{assignment::Assignment, report::Doing},
};

fn out_of_turn() -> io::Error {
    io::Error::other("a request for blocks out of turn")
}

impl Worker<'_> {
    pub(super) fn hear_of_blocks(&mut self, request: Kind) -> io::Result<()> {
        let (files, lease) = self.seat.files().zip(self.lease.as_mut()).ok_or_else(out_of_turn)?;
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
            Kind::Heartbeat(heartbeat) => {
                self.watchdog.reset();
                let stream = self.assignment.as_ref().ok_or_else(out_of_turn)?.shard.stream;
                for warning in &heartbeat.warnings {
                    self.pass_on(stream, warning);
                }
                return Ok(());
            }
            _ => return Err(out_of_turn()),
        }
        self.grant();
        Ok(())
    }

    /// Answers, or starts to wait. The time that others take is not held against this worker.
    pub(super) fn grant(&mut self) {
        let Some((files, lease)) = self.seat.files().zip(self.lease.as_mut()) else { return };
        let reads = || self.pool.engine.with(|state, _| state.read_positions(self.pool.dataset));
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

    /// Returns the blocks that the worker is to have fetched or recoded in the background.
    pub(super) fn start_lease(&mut self, assignment: &Assignment) -> Vec<u32> {
        self.lease = assignment.plan.lease(&assignment.shard.batches);
        match self.seat.files().zip(self.lease.as_ref()) {
            Some((files, lease)) if files.catalog.direct => files.cache.lock().upcoming(lease),
            Some((_, lease)) => lease.runs_ahead(),
            None => Vec::new(),
        }
    }

    /// `doing` is what the worker has left unfinished. `stopped` says that it is sure to write no more.
    pub(super) fn end_lease(&mut self, doing: Doing, stopped: bool) {
        let Some((files, lease)) = self.seat.files().zip(self.lease.take()) else { return };
        let mut cache = files.cache.lock();
        if let Doing::ReadingAhead(block) = doing {
            cache.troubled.insert(block);
        }
        cache.release(lease, stopped);
        files.cache.changed.send_replace(());
    }

    /// The file that it reads while doing this.
    pub(super) fn file(&self, doing: Doing) -> Option<String> {
        let files = self.seat.files()?;
        match doing {
            Doing::ReadingAhead(block) => files.file_of_block(block).cloned(),
            doing => files.file_of_sample(doing.suspect().sample()?).cloned(),
        }
    }
}
