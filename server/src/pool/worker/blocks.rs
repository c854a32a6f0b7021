//! A worker's requests for decoded blocks, in the middle of a shard.

use std::{io, time::Instant};

use shardfeed_proto::channel::{Grant, grant, worker_event::Kind};

use super::Worker;
use crate::files::Step;

fn out_of_turn() -> io::Error {
    io::Error::other("a request for blocks out of turn")
}

impl Worker<'_> {
    pub(super) fn hear_of_blocks(&mut self, request: Kind) -> io::Result<()> {
        let (files, lease) =
            self.files.as_ref().zip(self.lease.as_mut()).ok_or_else(out_of_turn)?;
        let mut cache = files.cache.lock().unwrap();
        match request {
            Kind::Need(need) => {
                cache.need(lease, &need.blocks, Instant::now()).ok_or_else(out_of_turn)?
            }
            Kind::Decoded(size) => {
                let room = cache.room(lease, size).ok_or_else(out_of_turn)?;
                self.link.send(&Grant { kind: Some(grant::Kind::Room(room)) }, Vec::new());
                return Ok(());
            }
            Kind::Stored(stored) => {
                cache.settle(lease, stored, true);
                files.changed.send_replace(());
            }
            _ => return Err(out_of_turn()),
        }
        drop(cache);
        self.grant();
        Ok(())
    }

    /// Answers, or starts to wait. The time that others take is not held against this worker.
    pub(super) fn grant(&mut self) {
        let Some((files, lease)) = self.files.as_ref().zip(self.lease.as_mut()) else { return };
        let demand = self.pool.engine.with(|state, _| state.demand(self.pool.id));
        self.watchdog.reset();
        // Before the look at the cache, so that no change is missed.
        let changes = files.changed.subscribe();
        let step = files.cache.lock().unwrap().step(lease, &demand, Instant::now());
        self.waiting = matches!(step, Step::Wait).then_some(changes);
        let kind = match step {
            Step::Decode(block) => grant::Kind::Decode(block),
            Step::Places(places) => grant::Kind::Places(places),
            Step::Wait => return,
        };
        self.link.send(&Grant { kind: Some(kind) }, Vec::new());
    }

    /// `stopped` says that the worker is sure to write no more.
    pub(super) fn end_lease(&mut self, stopped: bool) {
        if let Some((files, lease)) = self.files.as_ref().zip(self.lease.take()) {
            files.cache.lock().unwrap().release(lease, stopped);
            files.changed.send_replace(());
        }
    }

    /// The file that it is reading.
    pub(super) fn file(&self) -> Option<String> {
        let blocks = &self.files.as_ref()?.catalog;
        match self.lease.as_ref().and_then(|lease| lease.reading_ahead()) {
            Some(block) => blocks.file_of_block(block),
            None => blocks.file_of_sample(self.whereabouts().1.suspect().sample()?),
        }
        .cloned()
    }
}
