//! A dataset on a server, with a cursor into it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use prost::Message;
use serde::{Deserialize, Serialize};
use shardfeed_proto::{
    MAX_BATCH_SIZE, ORDER_VERSION, Pacing,
    v1::{
        Dataset, Failure, Feature, Part, Queue, ReadRequest, Sequential, Shuffled, Worker,
        WorkerDied, failure, read_request::Order,
    },
};

use crate::{
    Batch, Batching, ClientOptions, Connection, Error, Mix, Mixing, Pass, Ranks, Remote, State,
    Tail, Warning, Watch,
    cursor::{Cursor, EpochPosition, Point, Tracker},
    endpoint::Endpoint,
    journal::Journal,
    local::Service,
    ranks::Schedule,
    read_kind::ReadKind,
    transport::Transport,
    watch::tell,
};

const BAD_FILES_WARNED_OF: usize = 10;
/// A request may have 64 KiB.
const MOST_MIX_BYTES: usize = 60 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// Per rank. `None` gives single samples, not collated.
    pub batch_size: Option<u64>,
    pub shuffle: bool,
    pub seed: u64,
    pub tail: Tail,
    /// If false, batches come as they finish.
    pub in_order: bool,
    /// How many bad samples one pass may leave out. With 0, the first is an error.
    pub max_skipped: u64,
    /// Loaders that give the same name share one stream, first come first served. Ranks do not count.
    pub queue: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            batch_size: Some(1),
            shuffle: false,
            seed: 0,
            tail: Tail::default(),
            in_order: true,
            max_skipped: 0,
            queue: None,
        }
    }
}

/// Clones share one cursor. No call holds a lock while it waits, so any thread may make any call.
#[derive(Clone, Debug)]
pub struct Loader(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    endpoint: Endpoint,
    facts: Facts,
    cursor: Arc<Mutex<Cursor>>,
}

/// What is settled when a loader connects.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Facts {
    dataset: String,
    options: Options,
    /// The state at the start of epoch 0, which says what the order depends on.
    origin: State,
    /// The length that the dataset gives, if it is iterable perhaps wrongly.
    length: Option<u64>,
    /// Of the server that a queue lives in.
    instance: u64,
    /// As a server has given it. An embedded coordinator keeps to its first by itself.
    revision: String,
    /// The mix as it would be without any loaded state.
    mix: Option<Mix>,
    /// If the user has given one.
    epoch_size: Option<u64>,
    /// The user has given neither that nor weights.
    is_plain: bool,
}

/// All that it takes to have the same loader in another process. It is no stored format.
#[derive(Serialize, Deserialize)]
struct Portable {
    connection: Option<(Connection, ClientOptions)>,
    facts: Facts,
    cursor: Cursor,
}

/// With the size of an epoch. `None` if the dataset is read epoch by epoch, as one without parts is.
fn first_mix(
    dataset: &Dataset,
    mixing: &Mixing,
    shuffle: bool,
) -> Result<Option<(Mix, u64)>, String> {
    let is_asked_for = !mixing.weights.is_empty() || mixing.epoch_size.is_some();
    if !is_asked_for && (dataset.parts.is_empty() || dataset.samples() == 0) {
        return Ok(None);
    }
    if dataset.lanes > 0 {
        return Err(
            "weights and epoch_size need a dataset with indices, and this one is iterable".into()
        );
    }
    if !dataset.features().any(|feature| feature == Feature::Mix) {
        return Err("the server is too old for weights and epoch_size; upgrade it".into());
    }
    if mixing.epoch_size == Some(0) || (dataset.samples() == 0 && mixing.weights.is_empty()) {
        return Err("an epoch of a mix needs at least one sample".into());
    }
    let whole = [Part {
        name: String::new(),
        samples: dataset.samples(),
        fingerprint: dataset.fingerprint.clone(),
    }];
    Mix::new(if dataset.parts.is_empty() { &whole } else { &dataset.parts }, mixing, shuffle)
        .map(Some)
}

impl Loader {
    /// Waits until the dataset is ready. Its name may be empty if the server has only one.
    pub fn connect(
        connection: Connection,
        dataset: &str,
        options: Options,
        watch: Watch<'_>,
    ) -> Result<Self, Error> {
        Self::connect_with(
            (connection, ClientOptions::default()),
            dataset,
            (options, Mixing::default()),
            watch,
        )
    }

    /// As [`connect`](Self::connect), with further options, and with weights for the dataset's parts or
    /// a size for its epochs.
    pub fn connect_with(
        (connection, client): (Connection, ClientOptions),
        dataset: &str,
        (options, mixing): (Options, Mixing),
        watch: Watch<'_>,
    ) -> Result<Self, Error> {
        if options.queue.is_some() && connection.addresses.len() > 1 {
            return Err(Error::Invalid(
                "a queue is kept on one server, so give one address".into(),
            ));
        }
        if client.ack && options.queue.is_none() {
            return Err(Error::Invalid("ack=True is for a queue, so give queue a name".into()));
        }
        Self::open(
            Transport::Remote(Box::new(Remote::with_options(connection, client)?)),
            dataset,
            (options, mixing),
            watch,
        )
    }

    #[doc(hidden)]
    pub fn embed(
        service: Arc<dyn Service>,
        options: (Options, Mixing),
        watch: Watch<'_>,
    ) -> Result<Self, Error> {
        Self::open(Transport::Local(service), "", options, watch)
    }

    fn open(
        transport: Transport,
        dataset: &str,
        (options, mixing): (Options, Mixing),
        watch: Watch<'_>,
    ) -> Result<Self, Error> {
        if let Some(size) = options.batch_size.filter(|size| !(1..=MAX_BATCH_SIZE).contains(size)) {
            let message = format!("batch_size must be from 1 to {MAX_BATCH_SIZE}, not {size}");
            return Err(Error::Invalid(message));
        }
        let (ready, replicas) = transport.ready(dataset, watch)?;
        if options.queue.is_some() && replicas > 1 {
            let message =
                format!("a queue is kept on one server, but the address has {replicas} replicas");
            return Err(Error::Invalid(message));
        }
        let dataset = ready.dataset.unwrap_or_default();
        let batching = (dataset.lanes > 0).then_some(Batching {
            lanes: dataset.lanes,
            batch_size: options.batch_size,
            drop_last: options.tail == Tail::Drop,
        });
        if batching.is_some() && options.shuffle {
            let message =
                "an iterable dataset decides its own order, so it cannot take shuffle=True";
            return Err(Error::Invalid(message.into()));
        }
        let mix = first_mix(&dataset, &mixing, options.shuffle).map_err(Error::Invalid)?;
        let shuffle = if options.shuffle { ORDER_VERSION } else { 0 };
        let samples = dataset.samples.filter(|_| batching.is_none());
        let origin = State::at_start(dataset.fingerprint, samples, batching, shuffle, options.seed);
        let instance = ready.last_death.unwrap_or_default().instance;
        let revision =
            if let Transport::Remote(_) = transport { dataset.revision } else { String::new() };
        let facts = Facts {
            dataset: dataset.name,
            options,
            origin,
            length: dataset.samples,
            instance,
            revision,
            mix: mix.as_ref().map(|(mix, _)| mix.clone()),
            epoch_size: mixing.epoch_size,
            is_plain: mixing.epoch_size.is_none() && mixing.weights.is_empty(),
        };
        let loader = Self::new(transport, facts, Cursor::default());
        loader.cursor().mix = mix;
        // Now, and not when the run has come that far.
        for start in mixing.weights.keys() {
            loader.mix(start / loader.epoch_size().unwrap_or(1), 0)?;
        }
        loader.journal().set_last_death(ready.last_death);
        let files = dataset.files.unwrap_or_default();
        for (number, bad) in files.bad_files.into_iter().enumerate() {
            let warning = Warning::Skipped(Box::new(failure::Kind::SampleError(bad).into()));
            loader.journal().note(&warning);
            if number < BAD_FILES_WARNED_OF {
                tell(watch, Some(&warning))?;
            }
        }
        for text in files.warnings.into_iter().chain(dataset.warnings) {
            tell(watch, Some(&Warning::Other(text)))?;
        }
        let of_order =
            if loader.options().shuffle { files.shuffle_warning } else { files.order_warning };
        if !of_order.is_empty() {
            tell(watch, Some(&Warning::Other(of_order)))?;
        }
        Ok(loader)
    }

    fn new(transport: Transport, facts: Facts, cursor: Cursor) -> Self {
        let endpoint = Endpoint { transport: Arc::new(transport), journal: Journal::default() };
        Self(Arc::new(Shared { endpoint, facts, cursor: Arc::new(Mutex::new(cursor)) }))
    }

    /// A text from which [`unpack`](Self::unpack), of the same version, makes an independent copy.
    #[doc(hidden)]
    pub fn pack(&self) -> Result<String, Error> {
        let connection =
            self.transport().remote().map(|it| (it.connection().clone(), it.options().clone()));
        let portable =
            Portable { connection, facts: self.0.facts.clone(), cursor: self.cursor().clone() };
        serde_json::to_string(&portable).map_err(|error| Error::Other(error.to_string()))
    }

    /// An embedded loader needs a `service` like the one that it had.
    #[doc(hidden)]
    pub fn unpack(text: &str, service: Option<Arc<dyn Service>>) -> Result<Self, Error> {
        let unusable = |why: String| Error::Other(format!("cannot unpack this loader: {why}"));
        let Portable { connection, facts, cursor } =
            serde_json::from_str(text).map_err(|e| unusable(e.to_string()))?;
        let transport = match connection {
            Some((connection, client)) => {
                Transport::Remote(Box::new(Remote::with_options(connection, client)?))
            }
            None => Transport::Local(service.ok_or_else(|| unusable("it has no service".into()))?),
        };
        Ok(Self::new(transport, facts, cursor))
    }

    pub fn dataset(&self) -> &str {
        &self.0.facts.dataset
    }

    #[doc(hidden)]
    pub fn fingerprint(&self) -> &str {
        &self.0.facts.origin.fingerprint
    }

    /// The trainer has waited for a thread that was looking ahead.
    #[doc(hidden)]
    pub fn note_wait(&self, time: Duration) {
        if let Some(remote) = self.transport().remote() {
            remote.note_wait(time);
        }
    }

    /// For the calls that it makes from now on.
    #[doc(hidden)]
    pub fn set_job(&self, name: String) {
        if let Some(remote) = self.transport().remote() {
            remote.set_job(name);
        }
    }

    #[doc(hidden)]
    pub fn is_embedded(&self) -> bool {
        matches!(self.transport(), Transport::Local(_))
    }

    pub fn options(&self) -> &Options {
        &self.0.facts.options
    }

    /// The samples in an epoch. For an iterable dataset it is only what that claims.
    pub fn samples(&self) -> Option<u64> {
        self.epoch_size().or(self.0.facts.length)
    }

    /// The steps that one rank takes in a whole epoch, if that can be known.
    pub fn steps(&self, ranks: Ranks) -> Result<Option<u64>, Error> {
        Ok(self.read_kind(Some(0), ranks)?.steps())
    }

    /// Starts the next pass: over the rest of the epoch if a state was just loaded or a step set,
    /// over the next epoch if this one is over, and otherwise over this one from its start.
    pub fn pass(&self, ranks: Ranks, watch: Watch<'_>) -> Result<Pass, Error> {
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
        Ok(Pass::of_loader(self.0.endpoint.clone(), request, kind, tracker))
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

    /// For an iterable dataset.
    #[doc(hidden)]
    pub fn lanes(&self) -> Option<u32> {
        self.0.facts.origin.batching.map(|batching| batching.lanes)
    }

    /// For a dataset of parts: how many times over all ranks together have read each. Out of order,
    /// this is as of the epoch's start.
    pub fn passes(&self, ranks: Ranks) -> Result<BTreeMap<String, f64>, Error> {
        let Point { epoch, position, .. } = self.cursor().current().clone();
        let position = match position {
            EpochPosition::Scattered => None,
            position => self.position(position, ranks)?,
        };
        match (&self.cursor().mix, &self.0.facts.mix) {
            (Some((mix, size)), Some(own)) => {
                mix.passes(own, (epoch, *size, position.unwrap_or(0)))
            }
            _ => Ok(BTreeMap::new()),
        }
    }

    /// Chooses the epoch of the next pass, and how many of its steps to skip.
    pub fn set_epoch(&self, epoch: u64, step: Option<u64>) {
        self.cursor().set_epoch(epoch, step);
    }

    /// The position after the batches handed over so far.
    pub fn state(&self, ranks: Ranks) -> Result<State, Error> {
        let Point { epoch, position, bookmark } = self.cursor().current().clone();
        let position = self.position(position, ranks)?;
        Ok(State { epoch, position, ..self.origin() }.with_bookmark(bookmark.as_deref()))
    }

    pub fn load_state(&self, state: &State) -> Result<(), Error> {
        let Facts { mix, epoch_size, .. } = &self.0.facts;
        let mut own = self.origin();
        if mix.is_some() && state.mix.is_some() {
            own.samples = epoch_size.or(state.samples.filter(|&size| size > 0)).or(own.samples);
        }
        state.check(&own)?;
        let bookmark = state.decode_bookmark()?;
        let at = (state.epoch, state.samples.unwrap_or(0), state.position.unwrap_or(0));
        let mix = state.mix.as_ref().zip(mix.as_ref()).map(|(saved, own)| saved.continued(own, at));
        let (mix, mut cursor) = (mix.transpose()?, self.cursor());
        cursor.warning = mix.as_ref().zip(self.0.facts.mix.as_ref()).and_then(|(mix, own)| {
            let is_changed = self.0.facts.is_plain && !mix.goes_on_as(own);
            is_changed.then(|| {
                "the state was saved with other parts or weights, and its epochs keep their size, so an epoch \
                 no longer has each sample once; pass weights or epoch_size if you intend that"
                    .into()
            })
        });
        cursor.mix = mix.zip(state.samples);
        cursor.load(state, bookmark);
        Ok(())
    }

    /// The state at the start of epoch 0.
    fn origin(&self) -> State {
        let (origin, mix) = (self.0.facts.origin.clone(), self.cursor().mix.clone());
        if let Some(mix) = mix { origin.with_mix(mix) } else { origin }
    }

    /// The positions in an epoch, unless the dataset is iterable.
    fn epoch_size(&self) -> Option<u64> {
        self.cursor().mix.as_ref().map(|(_, size)| *size).or(self.0.facts.origin.samples)
    }

    /// For a request of an epoch's positions from `first` on.
    fn mix(&self, epoch: u64, first: u64) -> Result<Option<shardfeed_proto::v1::Mix>, Error> {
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

    pub fn workers(&self, watch: Watch<'_>) -> Result<Vec<Worker>, Error> {
        self.refresh(true, watch)
    }

    /// The deaths in the dataset's pool since this loader connected, but for those it has failed on.
    pub fn failures(&self, watch: Watch<'_>) -> Result<Vec<WorkerDied>, Error> {
        match self.refresh(false, watch) {
            Err(Error::Interrupted) => Err(Error::Interrupted),
            // With the server away, there are still those that it has told of.
            _ => Ok(self.journal().survived()),
        }
    }

    pub fn skipped(&self) -> Vec<Failure> {
        self.journal().skipped()
    }

    /// Ends its thread and connections. Its state can still be saved. A queue's last batch counts as
    /// finished.
    pub fn close(&self) {
        if let Some(remote) = self.transport().remote().filter(|_| self.options().queue.is_some()) {
            remote.confirm_all(self.dataset());
        }
        self.abandon();
    }

    /// As [`close`](Self::close), but a queue's last batch does not count as finished.
    pub fn abandon(&self) {
        self.transport().close();
    }

    fn refresh(&self, patient: bool, watch: Watch<'_>) -> Result<Vec<Worker>, Error> {
        let Facts { dataset, origin, .. } = &self.0.facts;
        self.0.endpoint.refresh(dataset, &origin.fingerprint, patient, watch)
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

    fn position(&self, position: EpochPosition, ranks: Ranks) -> Result<Option<u64>, Error> {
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

    fn transport(&self) -> &Transport {
        &self.0.endpoint.transport
    }

    fn cursor(&self) -> MutexGuard<'_, Cursor> {
        self.0.cursor.lock().unwrap()
    }

    fn journal(&self) -> &Journal {
        &self.0.endpoint.journal
    }
}
