//! One pass over an epoch.

use std::ops::ControlFlow;

use crate::{
    Batch, Error, Loader, Warning, Watch,
    background::ProcessLocal,
    course::Course,
    cursor::Place,
    intake::{Arrival, Wanted},
    missing::Missing,
    quiet,
    transport::Fetch,
    watch::tell,
};

/// Passes of one loader are independent. The loader's cursor follows whichever has last handed
/// over a batch.
///
/// After an error nothing is lost: the next call asks for the same batch again.
pub struct Pass {
    loader: Loader,
    course: Course,
    epoch: u64,
    generation: u64,
    missing: Missing,
    skipped: u64,
    fetching: Option<ProcessLocal<Fetch>>,
    /// What has come and is not handed over yet.
    arrived: Option<Arrival>,
}

/// A batch that does not count as handed over until [`Pass::accept`] has it.
pub struct Offer {
    pub batch: Batch,
    pub receipt: Receipt,
}

pub struct Receipt {
    step: u64,
    skipped: u64,
}

impl Pass {
    pub(crate) fn new(loader: Loader, course: Course, epoch: u64, generation: u64) -> Self {
        let missing = course.all_steps();
        Self {
            loader,
            course,
            epoch,
            generation,
            missing,
            skipped: 0,
            fetching: None,
            arrived: None,
        }
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// How many steps it has in all, if that is known.
    pub fn steps(&self) -> Option<u64> {
        self.course.steps()
    }

    /// Waits for the next batch. `None` at the end.
    pub fn next_batch(&mut self, watch: Watch<'_>) -> Result<Option<Batch>, Error> {
        Ok(self.offer(watch)?.map(|Offer { batch, receipt }| {
            self.accept(receipt);
            batch
        }))
    }

    /// As [`next_batch`](Self::next_batch), for a caller that may yet fail to use the batch. It
    /// must [`accept`](Self::accept) it before it asks for another.
    pub fn offer(&mut self, watch: Watch<'_>) -> Result<Option<Offer>, Error> {
        let offer = self.wait(watch);
        if let Err(Error::WorkerDied(death)) = &offer {
            self.loader.journal().note_fatal(death);
        }
        if offer.as_ref().is_err_and(|error| !matches!(error, Error::Interrupted)) {
            (self.fetching, self.arrived) = (None, None);
        }
        offer
    }

    pub fn accept(&mut self, Receipt { step, skipped }: Receipt) {
        self.missing.remove(step);
        self.skipped += skipped;
        if self.missing.is_empty() || self.course.is_queue() {
            self.fetching = None;
        }
        let place = if self.missing.is_empty() {
            Place::End
        } else if self.loader.options().in_order {
            self.course.place_after(step + 1)
        } else {
            Place::Scattered
        };
        self.loader.cursor().reach(self.generation, self.epoch, place);
    }

    fn wait(&mut self, watch: Watch<'_>) -> Result<Option<Offer>, Error> {
        while !self.missing.is_empty() {
            self.fetch(watch)?;
            let arrived = self.arrived.as_ref().and_then(|arrival| arrival.step.as_ref());
            for failure in arrived.into_iter().flat_map(|(_, delivery)| &delivery.skipped) {
                if self.loader.journal().note_skipped(failure) {
                    tell(watch, Some(&Warning::Skipped(Box::new(failure.clone()))))?;
                }
            }
            let Some((step, mut delivery)) = self.arrived.take().and_then(|arrival| arrival.step)
            else {
                self.missing = Missing::all(0);
                self.accept(Receipt { step: 0, skipped: 0 });
                break;
            };
            let receipt = Receipt { step, skipped: delivery.skipped.len() as u64 };
            match (delivery.batch, delivery.skipped.pop()) {
                (Some(batch), _) => return Ok(Some(Offer { batch, receipt })),
                (None, Some(failure)) if self.course.is_lockstep() => {
                    let hint = "every sample of this batch is bad, and to leave the batch out would \
                                put this rank a step behind the others";
                    return Err(failure.with_hint(hint).into());
                }
                (None, _) => self.accept(receipt),
            }
        }
        Ok(None)
    }

    fn fetch(&mut self, watch: Watch<'_>) -> Result<(), Error> {
        let task = match self.fetching.as_mut().and_then(ProcessLocal::get_mut) {
            Some(_) if self.arrived.is_some() => return Ok(()),
            Some(task) => task,
            None => {
                let mut request = self.loader.request(self.epoch);
                if !self.course.is_queue() {
                    request.max_skipped = request.max_skipped.saturating_sub(self.skipped);
                }
                let (course, missing) = (self.course.clone(), self.missing.clone());
                let task =
                    self.loader.transport().fetch(Wanted { request, course, missing }, watch)?;
                // What arrived before a fork is the parent's, and is not to be dropped here.
                std::mem::forget(self.arrived.take());
                self.fetching.insert(ProcessLocal::new(task)).get_mut().expect("it was made here")
            }
        };
        self.arrived = Some(task.next(&mut |warning| match warning {
            Some(Warning::Death(death)) if !self.loader.journal().note_death(death) => {
                ControlFlow::Continue(())
            }
            _ => watch(warning),
        })?);
        Ok(())
    }
}

/// Ignores warnings, and ends after an error.
impl Iterator for Pass {
    type Item = Result<Batch, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let item = self.next_batch(&mut quiet).transpose();
        if let Some(Err(_)) = item {
            self.missing = Missing::all(0);
        }
        item
    }
}
