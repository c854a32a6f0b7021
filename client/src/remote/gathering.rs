//! Puts the steps that the spans of a pass bring back in order, and hands them to the trainer.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use super::{
    fleet::Fleet,
    room::{Place, Room},
    spread::{SpanId, Spread},
};
use crate::{
    Error,
    background::Reporter,
    course::Course,
    intake::{Arrival, Wanted},
};

/// What the spans of a pass share.
pub struct Gathering {
    pub fleet: Arc<Fleet>,
    pub reporter: Reporter<Arrival>,
    pub room: Arc<Room>,
    in_order: bool,
    state: Mutex<State>,
}

pub struct State {
    pub spread: Spread,
    early: BTreeMap<u64, (Arrival, Option<Place>)>,
    /// How many more samples the pass may leave out.
    pub allowance: u64,
    /// Whether a batch has come since the last look.
    pub heard: bool,
    pub outcome: Option<Result<(), Error>>,
}

impl Gathering {
    pub fn new(fleet: Arc<Fleet>, wanted: &Wanted, reporter: Reporter<Arrival>) -> Self {
        let (divisible, paces) = (wanted.course.steps().is_some(), fleet.state().paces.clone());
        let mut spread = Spread::new(wanted.missing.clone(), divisible, paces, Instant::now());
        if let Course::Positions(schedule) = &wanted.course {
            spread.ranks = schedule.ranks;
        }
        let (early, allowance) = (BTreeMap::new(), wanted.request.max_skipped);
        let state = Mutex::new(State { spread, early, allowance, heard: false, outcome: None });
        Self { fleet, reporter, room: Room::new(), in_order: !wanted.request.unordered, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn arrive(&self, span: SpanId, arrival: Arrival, place: Option<Place>) {
        let (mut state, Some((step, delivery))) = (self.state(), &arrival.step) else { return };
        let bytes = delivery.batch.as_ref().map_or(0, |batch| batch.payload().len() as u64);
        state.heard = true;
        if state.spread.arrived(span, *step, bytes, Instant::now()) {
            state.early.insert(*step, (arrival, place));
        }
        let due = state.spread.head().filter(|_| self.in_order).unwrap_or(u64::MAX);
        while state.outcome.is_none()
            && let Some(entry) = state.early.first_entry().filter(|entry| *entry.key() < due)
        {
            let (arrival, place) = entry.remove();
            let skipped = arrival.step.as_ref().map_or(&[][..], |(_, delivery)| &delivery.skipped);
            // Each replica counts only those of its own span.
            if let Some(failure) = skipped.get(state.allowance as usize) {
                state.outcome = Some(Err(failure.clone().one_too_many().into()));
                break;
            }
            state.allowance -= skipped.len() as u64;
            self.reporter.send(Arrival { place: place.map(Place::ready), ..arrival });
        }
        // Another span may have the step that is due now.
        self.room.changed.notify_waiters();
    }

    /// With a queue's item, or with the end of a pass whose length was not known.
    pub fn finish(&self, arrival: Arrival) {
        self.reporter.send(arrival);
        self.state().outcome = Some(Ok(()));
    }
}

impl Drop for Gathering {
    fn drop(&mut self) {
        self.fleet.state().paces.extend(&self.state().spread.paces);
    }
}
