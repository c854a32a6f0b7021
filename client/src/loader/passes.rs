//! Starts a loader's passes, and words their requests.

use prost::Message;
use shardfeed_proto::{
    Pacing,
    v1::{Queue, ReadRequest, Sequential, Shuffled, read_request::Order},
};

use super::{Facts, Loader};
use crate::{
    Batch, Error, Pass, Ranks, Warning, Watch,
    cursor::{EpochPosition, Point, Tracker},
    endpoint::Endpoint,
    journal::Journal,
    ranks::Schedule,
    read_kind::ReadKind,
    watch::tell,
};

/// A request may have 64 KiB.
const MOST_MIX_BYTES: usize = 60 << 10;

impl Loader {
    /// The steps that one rank takes in a whole epoch, if that can be known.
    pub fn steps(&self, ranks: Ranks) -> Result<Option<u64>, Error> {
        Ok(self.read_kind(Some(0), ranks)?.steps())
    }

    /// Starts the next pass: over the rest of the epoch if a state was just loaded or a step set,
    /// over the next epoch if this one is over, and otherwise over this one from its start.
    pub fn pass(&self, ranks: Ranks, watch: Watch<'_>) -> Result<Pass, Error> {
        self.pass_with(ranks, None, watch)
    }

    /// As [`pass`](Self::pass), and says whether to prefetch the next epoch. By default that is done
    /// where no code of the user's could notice, and epochs follow each other closely.
    #[doc(hidden)]
    pub fn pass_with(
        &self,
        ranks: Ranks,
        prefetch: Option<bool>,
        watch: Watch<'_>,
    ) -> Result<Pass, Error> {
        let waiting = self.cursor().warning.take();
        waiting.map_or(Ok(()), |text| tell(watch, Some(&Warning::Other(text))))?;
        let mut cursor = self.cursor();
        if self.0.facts.options.shuffle
            && self.0.facts.options.queue.is_none()
            && cursor.would_repeat()
            && !std::mem::replace(&mut cursor.warned, true)
        {
            let warning = Warning::Other(format!(
                "the last pass stopped before the end of epoch {}, so this one repeats its \
                 batches; call set_epoch before each pass to choose the order",
                cursor.upcoming().epoch
            ));
            drop(cursor);
            tell(watch, Some(&warning))?;
        } else {
            drop(cursor);
        }
        let (tracker, start) = Tracker::start(&self.0.cursor);
        let first = self.position(start.position, ranks)?;
        let kind = self.read_kind(first, ranks)?;
        // Otherwise the cursor moves only with a batch, so a first one that fails costs no resume.
        if kind.steps() == Some(0) {
            tracker.reach(Point { position: EpochPosition::End, bookmark: None, ..start });
        }
        let mix =
            if kind.steps() == Some(0) { None } else { self.mix(start.epoch, first.unwrap_or(0))? };
        let mut request = ReadRequest { mix, ..self.request(start.epoch) };
        if let ReadKind::Turns(_) = kind {
            request.bookmark = Some(start.bookmark.as_deref().cloned().unwrap_or_default());
        }
        let prefetcher = &self.0.prefetcher;
        let is_likely = || self.0.facts.is_native && prefetcher.follows_closely(start.epoch);
        let next = match prefetch.unwrap_or_else(is_likely) {
            true => self.epoch_after(start.epoch, ranks),
            false => {
                prefetcher.cancel();
                None
            }
        };
        let prefetch = prefetcher.begin_pass((&request, &kind), next);
        Ok(Pass::of_loader(self.0.endpoint.clone(), (request, kind), (tracker, prefetch)))
    }

    /// `None` unless it has positions. If it cannot be read, its own pass will say why.
    fn epoch_after(&self, epoch: u64, ranks: Ranks) -> Option<(ReadRequest, ReadKind)> {
        let (epoch, kind) = (epoch.wrapping_add(1), self.read_kind(Some(0), ranks).ok()?);
        kind.steps().filter(|&steps| steps > 0)?;
        Some((ReadRequest { mix: self.mix(epoch, 0).ok()?, ..self.request(epoch) }, kind))
    }

    /// Where this rank's samples of a step are, as one batch. By default the epoch is the current one.
    pub fn locate(
        &self,
        step: u64,
        epoch: Option<u64>,
        ranks: Ranks,
        watch: Watch<'_>,
    ) -> Result<Batch, Error> {
        let epoch = epoch.unwrap_or_else(|| self.cursor().current().epoch);
        let kind = self.read_kind(Some(0), ranks)?;
        let ReadKind::Positions(schedule) = &kind else {
            return Err(Error::Invalid(
                "the steps of an iterable dataset or a queue cannot be located".into(),
            ));
        };
        if step >= schedule.steps() {
            return Err(Error::Invalid(format!(
                "there is no step {step}, since an epoch has {}",
                schedule.steps()
            )));
        }
        let resumed = self.cursor().resumed.filter(|(resumed, _)| *resumed == epoch);
        if resumed.is_some_and(|(_, at)| schedule.position_after(schedule.steps_before(at)) != at) {
            return Err(Error::Invalid(format!(
                "epoch {epoch} was resumed with another batch size or number of ranks, between two of \
                 its steps, so its batches have no step numbers; later epochs have"
            )));
        }
        let mix = self.mix(epoch, schedule.position_after(step))?;
        let request = ReadRequest { mix, locate: true, ..self.request(epoch) };
        let mut pass = Pass::of_step(self.0.endpoint.clone(), (request, kind), step, watch)?;
        pass.next_batch(watch)?.ok_or_else(|| Error::Other("the server has sent no batch".into()))
    }

    /// A pass over the indices that its caller [supplies](Pass::supply). The cursor has no part in it.
    #[doc(hidden)]
    pub fn supplied_pass(
        &self,
        journal: Option<Journal>,
        (uncollated, max_skipped): (bool, u64),
        watch: Watch<'_>,
    ) -> Result<Pass, Error> {
        let request = ReadRequest { batch_size: 0, uncollated, max_skipped, ..self.request(0) };
        let journal = journal.unwrap_or_else(|| self.journal().clone());
        let endpoint = Endpoint { journal, ..self.0.endpoint.clone() };
        Pass::of_dataloader(endpoint, request, Pacing::Supplied, watch)
    }

    /// For a request of an epoch's positions from `first` on.
    pub(super) fn mix(
        &self,
        epoch: u64,
        first: u64,
    ) -> Result<Option<shardfeed_proto::v1::Mix>, Error> {
        let cursor = self.cursor();
        let both = cursor.mix.as_ref().zip(self.0.facts.mix.as_ref());
        let mix =
            both.map(|((mix, size), own)| mix.request(own, (epoch, *size, first))).transpose()?;
        if !self.is_embedded() && mix.as_ref().is_some_and(|mix| mix.encoded_len() > MOST_MIX_BYTES)
        {
            return Err(Error::Invalid(format!(
                "the weights of epoch {epoch} do not fit in a request; round them, or have fewer phases \
                 in one epoch"
            )));
        }
        Ok(mix)
    }

    /// The rest of an epoch from `position`, where `None` is the end of an iterable dataset's.
    fn read_kind(&self, position: Option<u64>, ranks: Ranks) -> Result<ReadKind, Error> {
        let (Facts { options, instance, .. }, samples) = (&self.0.facts, self.epoch_size());
        let batch_size = options.batch_size.unwrap_or(1);
        let of = |position, ranks| match (position, samples) {
            (Some(first), None) => ReadKind::turns(first, ranks, options.tail),
            (first, length) => {
                let positions = first.unwrap_or(0)..length.unwrap_or(0);
                Schedule::new(positions, batch_size, ranks, options.tail).map(ReadKind::Positions)
            }
        };
        match options.queue.clone() {
            None => of(position, ranks),
            Some(_) if position != Some(0) && position != samples => {
                Err(Error::Invalid("a queue cannot start in mid-epoch".into()))
            }
            Some(name) => match of(position, Ranks::ALONE)? {
                whole if whole.steps() == Some(0) => Ok(whole),
                whole => {
                    let ack = self.transport().remote().is_some_and(|remote| remote.options().ack);
                    let queue = Queue { name, instance: *instance, ack, ..Queue::default() };
                    Ok(ReadKind::Queue(queue, Box::new(whole)))
                }
            },
        }
    }

    pub(super) fn position(
        &self,
        position: EpochPosition,
        ranks: Ranks,
    ) -> Result<Option<u64>, Error> {
        match position {
            EpochPosition::Start => Ok(Some(0)),
            EpochPosition::At(position) => Ok(Some(position)),
            EpochPosition::End => Ok(self.epoch_size()),
            EpochPosition::Step(step) => {
                // Rank 0 takes the most steps.
                let epoch = self.read_kind(Some(0), ranks.first())?;
                let steps = epoch.steps().unwrap_or(u64::from(u32::MAX));
                if step > steps {
                    return Err(Error::Invalid(format!(
                        "step {step} was set, but an epoch has {steps}"
                    )));
                }
                self.position(
                    if step == 0 { EpochPosition::Start } else { epoch.position_after(step) },
                    ranks,
                )
            }
            EpochPosition::Scattered => Err(Error::Other(
                "with in_order=False or a queue, there is a state only between epochs".into(),
            )),
        }
    }

    /// A request for this epoch, for a [`ReadKind`] to complete.
    fn request(&self, epoch: u64) -> ReadRequest {
        let Facts { dataset, options, origin, revision, .. } = &self.0.facts;
        ReadRequest {
            dataset: dataset.clone(),
            fingerprint: origin.fingerprint.clone(),
            seed: origin.seed,
            epoch,
            order: Some(match origin.shuffle {
                0 => Order::Sequential(Sequential {}),
                version => Order::Shuffled(Shuffled { version }),
            }),
            batch_size: options.batch_size.unwrap_or(1),
            uncollated: options.batch_size.is_none(),
            unordered: !options.in_order,
            max_skipped: options.max_skipped,
            revision: revision.clone(),
            ..ReadRequest::default()
        }
    }
}
