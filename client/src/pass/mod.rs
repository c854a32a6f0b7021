//! One pass over an epoch, for `connect`, `load` and `DataLoader` alike.

mod dataloader;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use shardfeed_proto::{
    Pacing,
    v1::{Bookmark, PassSettings, ReadRequest, read_request::Order},
};

use crate::{
    Batch, Error, Warning, Watch,
    background::{Event, ProcessLocal},
    cursor::{EpochPosition, Point, Tracker},
    endpoint::Endpoint,
    intake::Arrival,
    missing::Missing,
    prefetch::Prefetch,
    quiet,
    read_kind::ReadKind,
    remote::{Claim, Holder, OpenPass},
    transport::Fetch,
    watch::{SLICE, tell},
};

/// Passes of one loader are independent. The loader's cursor follows whichever has last handed
/// over a batch.
///
/// After an error nothing is lost: the next call asks for the same batch again.
pub struct Pass {
    endpoint: Endpoint,
    /// For `kind` to complete. Its `max_skipped` is the budget of the whole pass.
    request: ReadRequest,
    kind: ReadKind,
    owner: Owner,
    missing: Missing,
    taken: u64,
    skipped: u64,
    /// As of the batches that have been handed over.
    bookmark: Option<Arc<Bookmark>>,
    fetching: Option<ProcessLocal<Fetch>>,
    /// That was started before this pass began.
    is_prefetched: bool,
    waiting_since: Option<Instant>,
    /// What has come and is not handed over yet.
    arrived: Option<Arrival>,
    /// What servers are told of it.
    reported: Option<ProcessLocal<OpenPass>>,
    holder: Holder,
}

enum Owner {
    Loader(Tracker, Box<Prefetch>),
    /// Its keys and its workers' random draws cannot be had again, so it has only one read, and an
    /// error that ends that is final.
    DataLoader {
        failure: Option<Error>,
    },
}

/// A batch that does not count as handed over until [`Pass::accept`] has it.
pub struct Offer {
    pub batch: Batch,
    pub receipt: Receipt,
}

pub struct Receipt {
    step: u64,
    samples: u64,
    skipped: u64,
    bookmark: Option<Arc<Bookmark>>,
    claim: Option<Arc<Claim>>,
}

pub enum Polled {
    Offer(Offer),
    Pending,
    End,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Upcoming {
    Unknown,
    Batch,
    End,
    /// Only a poll can tell.
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Caller {
    /// It is the trainer, and has nothing to do meanwhile.
    Waits,
    LooksAhead,
}

impl Pass {
    pub(crate) fn of_loader(
        endpoint: Endpoint,
        (request, kind): (ReadRequest, ReadKind),
        (tracker, prefetch): (Tracker, Prefetch),
    ) -> Self {
        Self::new(endpoint, request, kind, Owner::Loader(tracker, prefetch.into()))
    }

    /// Of one step, which no cursor follows.
    pub(crate) fn of_step(
        endpoint: Endpoint,
        (request, kind): (ReadRequest, ReadKind),
        step: u64,
        watch: Watch<'_>,
    ) -> Result<Self, Error> {
        let mut pass = Self::new(endpoint, request, kind, Owner::DataLoader { failure: None });
        pass.missing = std::iter::once(step..step + 1).collect();
        pass.start_fetch(pass.missing.clone(), Pacing::Free, watch)?;
        Ok(pass)
    }

    fn new(endpoint: Endpoint, request: ReadRequest, kind: ReadKind, owner: Owner) -> Self {
        let missing =
            if let ReadKind::Supplied = kind { Missing::all(0) } else { kind.all_steps() };
        Self {
            endpoint,
            bookmark: request.bookmark.clone().map(Arc::new),
            request,
            kind,
            owner,
            missing,
            taken: 0,
            skipped: 0,
            fetching: None,
            is_prefetched: false,
            waiting_since: None,
            arrived: None,
            reported: None,
            holder: Holder::default(),
        }
    }

    pub fn epoch(&self) -> u64 {
        self.request.epoch
    }

    /// How many steps it has in all, if that is known.
    pub fn steps(&self) -> Option<u64> {
        self.kind.steps()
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
        loop {
            match self.poll(SLICE, watch)? {
                Polled::Offer(offer) => return Ok(Some(offer)),
                Polled::Pending => tell(watch, None)?,
                Polled::End => return Ok(None),
            }
        }
    }

    /// As [`offer`](Self::offer), but it waits only once, and for at most `timeout`.
    #[doc(hidden)]
    pub fn poll(&mut self, timeout: Duration, watch: Watch<'_>) -> Result<Polled, Error> {
        self.attempt(|pass| pass.advance(timeout, watch))
    }

    /// What comes next, as far as is known after at most `timeout`. No position changes by this.
    #[doc(hidden)]
    pub fn peek(&mut self, timeout: Duration, watch: Watch<'_>) -> Result<Upcoming, Error> {
        if self.missing.is_empty() {
            return Ok(Upcoming::End);
        }
        // Its next batch would be lost to the queue's other readers.
        if self.kind.is_queue() {
            return Ok(Upcoming::Other);
        }
        self.attempt(|pass| pass.fetch(timeout, Caller::LooksAhead, watch))?;
        Ok(match self.arrived.as_ref().map(|arrival| &arrival.step) {
            None => Upcoming::Unknown,
            Some(None) => Upcoming::End,
            Some(Some((_, delivery))) if delivery.batch.is_some() => Upcoming::Batch,
            Some(Some(_)) => Upcoming::Other,
        })
    }

    /// What the ranks must agree on. Servers are told, and compare it with the other ranks' passes of
    /// that `number`. `None` if ranks have no part in it.
    #[doc(hidden)]
    pub fn announce(&self, number: u64) -> Option<PassSettings> {
        let ((rank, world_size), start) = match &self.kind {
            ReadKind::Positions(schedule) => (schedule.ranks.get(), schedule.start()),
            ReadKind::Turns(deal) => ((deal.rank, deal.world_size), deal.first),
            ReadKind::Queue(..) | ReadKind::Supplied | ReadKind::Indices(..) => return None,
        };
        let ReadRequest { batch_size, seed, epoch, order, .. } = self.request;
        // An iterable dataset may shuffle by its epoch and seed.
        let shuffle = matches!(order, Some(Order::Shuffled(_))) || self.steps().is_none();
        let settings =
            PassSettings { number, rank, world_size, batch_size, shuffle, seed, epoch, start };
        if let Some(reported) = self.reported.as_ref().and_then(ProcessLocal::get) {
            reported.compare(settings);
        }
        Some(settings)
    }

    /// The trainer has failed on the last batch that it has from a queue.
    #[doc(hidden)]
    pub fn give_back(&self) {
        if let Some(remote) = self.endpoint.transport.remote().filter(|_| self.kind.is_queue()) {
            remote.give_back(&self.holder);
        }
    }

    /// Warns, unless the loader has given this warning before.
    #[doc(hidden)]
    pub fn warn_once(&self, text: String, watch: Watch<'_>) -> Result<(), Error> {
        self.endpoint.journal.report(&Warning::Dataset(text), watch)
    }

    fn attempt<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        if let Owner::DataLoader { failure: Some(error) } = &self.owner {
            return Err(error.clone());
        }
        let error = match step(self).inspect_err(|_| self.waiting_since = None) {
            Err(error) if !matches!(error, Error::Interrupted) => error,
            polled => return polled,
        };
        if let Error::WorkerDied(death) = &error {
            self.endpoint.journal.note_fatal(death);
        }
        if let Owner::DataLoader { failure } = &mut self.owner {
            *failure = Some(error.clone());
        }
        self.fetching = None;
        self.arrived = None;
        Err(error)
    }

    pub fn accept(&mut self, Receipt { step, samples, skipped, bookmark, claim }: Receipt) {
        if let Some(reported) = self.reported.as_ref().and_then(ProcessLocal::get) {
            reported.note_batch(samples);
        }
        if let (Some(claim), Some(remote)) = (claim, self.endpoint.transport.remote()) {
            remote.hold(&self.holder, claim);
        }
        self.missing.remove(step);
        self.taken += 1;
        self.skipped += skipped;
        self.bookmark = bookmark.or(self.bookmark.take());
        self.reach(match self.request.unordered {
            _ if self.missing.is_empty() => EpochPosition::End,
            true => EpochPosition::Scattered,
            false => self.kind.position_after(step + 1),
        });
    }

    fn reach(&mut self, position: EpochPosition) {
        let Owner::Loader(tracker, prefetch) = &self.owner else { return };
        if position == EpochPosition::End || self.kind.is_queue() {
            self.fetching = None;
        }
        // Not only when the end is asked for, since Lightning takes `len` batches and keeps the pass.
        if position == EpochPosition::End {
            self.reported = None;
            prefetch.note_end(self.request.epoch);
        }
        let bookmark = self.bookmark.clone().filter(|_| position != EpochPosition::End);
        tracker.reach(Point { epoch: self.request.epoch, position, bookmark });
    }

    fn advance(&mut self, timeout: Duration, watch: Watch<'_>) -> Result<Polled, Error> {
        while !self.missing.is_empty() {
            if !self.fetch(timeout, Caller::Waits, watch)? {
                return Ok(Polled::Pending);
            }
            self.judge_skipped(watch)?;
            let Arrival { step, bookmark, claim, .. } =
                self.arrived.take().expect("it has been fetched");
            let Some((step, mut delivery)) = step else {
                self.missing = Missing::all(0);
                self.bookmark = bookmark.or(self.bookmark.take());
                self.reach(EpochPosition::End);
                break;
            };
            let samples = delivery.batch.as_ref().map_or(0, Batch::samples);
            let receipt =
                Receipt { step, samples, skipped: delivery.skipped.len() as u64, bookmark, claim };
            match (delivery.batch, delivery.skipped.pop()) {
                (Some(batch), _) => return Ok(Polled::Offer(Offer { batch, receipt })),
                (None, Some(failure)) if self.kind.is_lockstep() => {
                    let hint = "every sample of this batch is bad, and to leave the batch out would \
                                put this rank a step behind the others";
                    return Err(failure.with_hint(hint).into());
                }
                (None, _) => self.accept(receipt),
            }
        }
        if let Owner::Loader(tracker, _) = &mut self.owner {
            tracker.end();
        }
        Ok(Polled::End)
    }

    /// The one place where a pass's skip budget is kept. Each replica and each lane counts only its
    /// own part of the pass, and only the server can count a queue's.
    fn judge_skipped(&self, watch: Watch<'_>) -> Result<(), Error> {
        let Some((_, delivery)) = self.arrived.as_ref().and_then(|arrival| arrival.step.as_ref())
        else {
            return Ok(());
        };
        let left = self.request.max_skipped.saturating_sub(self.skipped);
        if let Some(failure) = delivery.skipped.get(left as usize).filter(|_| !self.kind.is_queue())
        {
            return Err(failure.clone().one_too_many().into());
        }
        for failure in &delivery.skipped {
            self.endpoint.journal.report(&Warning::Skipped(Box::new(failure.clone())), watch)?;
        }
        Ok(())
    }

    /// Returns whether something has arrived.
    fn fetch(
        &mut self,
        timeout: Duration,
        caller: Caller,
        watch: Watch<'_>,
    ) -> Result<bool, Error> {
        if self.fetching.as_ref().and_then(ProcessLocal::get).is_none() {
            // What arrived before a fork is the parent's, and is not to be dropped here.
            std::mem::forget(self.arrived.take());
            if let Owner::DataLoader { .. } = self.owner {
                let message = "a DataLoader's iterator cannot be used after a fork; make a new one";
                return Err(Error::Other(message.into()));
            }
            self.start_fetch(self.missing.clone(), Pacing::Free, watch)?;
        }
        let fetch =
            self.fetching.as_mut().and_then(ProcessLocal::get_mut).expect("it was made here");
        let reported = self.reported.as_ref().and_then(ProcessLocal::get);
        if let Some(text) = reported.and_then(OpenPass::take_warning) {
            self.endpoint.journal.report(&Warning::Dataset(text), watch)?;
        }
        while self.arrived.is_none() {
            let since = *self.waiting_since.get_or_insert_with(Instant::now);
            let event = match reported.filter(|_| caller == Caller::Waits) {
                Some(reported) => reported.blocked(|| fetch.next(timeout)),
                None => fetch.next(timeout),
            };
            match event {
                Ok(Some(Event::Item(arrival))) => {
                    (self.arrived, self.waiting_since) = (Some(arrival), None);
                    if let Owner::Loader(_, prefetch) = &mut self.owner {
                        let steps = (self.taken + 1, self.missing.count() - 1);
                        prefetch.note_batch(&self.endpoint, since.elapsed(), steps);
                    }
                }
                Ok(Some(Event::Warning(warning))) => {
                    self.endpoint.journal.report(&warning, watch)?
                }
                Ok(None) => return Ok(false),
                Err(error) if self.is_prefetched && self.may_be_stale(&error) => {
                    self.fetching = None;
                    return self.fetch(timeout, caller, watch);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    fn may_be_stale(&self, error: &Error) -> bool {
        let Owner::Loader(_, prefetch) = &self.owner else { return false };
        prefetch.may_be_stale(&self.endpoint, error, self.taken)
    }

    fn start_fetch(
        &mut self,
        missing: Missing,
        pacing: Pacing,
        watch: Watch<'_>,
    ) -> Result<(), Error> {
        let bookmark = self.bookmark.as_deref().cloned();
        let request = ReadRequest { bookmark, ..self.request.clone() };
        let mut wanted = self.endpoint.wanted(request, self.kind.clone(), missing);
        if let Some(remote) = self.endpoint.transport.remote().filter(|_| !self.request.locate) {
            if self.reported.as_ref().and_then(ProcessLocal::get).is_none() {
                let reported =
                    remote.open_pass(&self.request.dataset, self.epoch(), self.steps())?;
                self.reported = Some(ProcessLocal::new(reported));
            }
            wanted.finished = remote.take_finished(&self.holder)?;
        }
        let prefetched = match &mut self.owner {
            Owner::Loader(_, prefetch) => prefetch.own.take().filter(|it| it.get().is_some()),
            Owner::DataLoader { .. } => None,
        };
        self.is_prefetched = prefetched.is_some();
        let start = || self.endpoint.transport.fetch(wanted, pacing, watch).map(ProcessLocal::new);
        self.fetching = Some(prefetched.map_or_else(start, Ok)?);
        Ok(())
    }
}

impl Receipt {
    #[doc(hidden)]
    pub fn step(&self) -> u64 {
        self.step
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
