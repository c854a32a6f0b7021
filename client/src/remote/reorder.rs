//! Puts the steps that the spans of a pass bring back in order, and hands them to the trainer.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use shardfeed_proto::v1::Bookmark;

use super::{
    fleet::Fleet,
    room::{Reservation, Room},
    spread::{SpanId, Spread},
};
use crate::{
    background::Reporter,
    intake::{Arrival, Wanted},
    read_kind::ReadKind,
};

/// What the spans of a pass share.
pub struct ReorderBuffer {
    pub fleet: Arc<Fleet>,
    pub reporter: Reporter<Arrival>,
    pub room: Arc<Room>,
    in_order: bool,
    state: Mutex<State>,
}

pub struct State {
    pub spread: Spread,
    early: BTreeMap<u64, (Arrival, Option<Reservation>)>,
    /// As of the batches that have gone to the trainer, for the next call to start from.
    pub bookmark: Option<Arc<Bookmark>>,
    /// Whether a batch has come since the last look.
    pub heard: bool,
    /// Whether the server has ended a pass whose length was not known, or given a queue's item.
    pub finished: bool,
}

impl ReorderBuffer {
    pub fn new(fleet: Arc<Fleet>, wanted: &Wanted, reporter: Reporter<Arrival>) -> Self {
        let (divisible, paces) = (wanted.kind.steps().is_some(), fleet.state().paces.clone());
        let mut spread = Spread::new(wanted.missing.clone(), divisible, paces, Instant::now());
        if let ReadKind::Positions(schedule) = &wanted.kind {
            (spread.ranks, spread.steps_behind) = (schedule.ranks, schedule.steps_behind());
        }
        let state = Mutex::new(State {
            spread,
            early: BTreeMap::new(),
            bookmark: None,
            heard: false,
            finished: false,
        });
        Self { fleet, reporter, room: Room::new(), in_order: !wanted.request.unordered, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn arrive(&self, span: SpanId, arrival: Arrival, reservation: Option<Reservation>) {
        let (mut state, Some((step, delivery))) = (self.state(), &arrival.step) else { return };
        let bytes = delivery.batch.as_ref().map_or(0, |batch| batch.payload().len() as u64);
        state.heard = true;
        if state.spread.arrived(span, *step, bytes, Instant::now()) {
            state.early.insert(*step, (arrival, reservation));
        }
        let due = state.spread.head().filter(|_| self.in_order).unwrap_or(u64::MAX);
        while let Some(entry) = state.early.first_entry().filter(|entry| *entry.key() < due) {
            let (arrival, reservation) = entry.remove();
            state.bookmark = arrival.bookmark.clone().or(state.bookmark.take());
            self.reporter
                .send(Arrival { reservation: reservation.map(Reservation::ready), ..arrival });
        }
        // Another span may have the step that is due now.
        self.room.changed.notify_waiters();
    }

    /// With a queue's item, or with the end of a pass whose length was not known.
    pub fn finish(&self, arrival: Arrival) {
        self.reporter.send(arrival);
        self.state().finished = true;
    }
}

impl Drop for ReorderBuffer {
    fn drop(&mut self) {
        self.fleet.state().paces.extend(&self.state().spread.paces);
    }
}
