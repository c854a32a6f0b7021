//! A dataset on a server, with a cursor into it.

use std::{
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
};

use serde::{Deserialize, Serialize};
use shardfeed_proto::{
    MAX_BATCH_SIZE, ORDER_VERSION,
    v1::{
        DescribeRequest, Failure, ReadRequest, Sequential, Shuffled, Worker, WorkerDied,
        read_request::Order,
    },
};

use crate::{
    Connection, Error, Pass, Ranks, Remote, State, Tail, Warning, Watch,
    cursor::{Cursor, Place},
    journal::Journal,
    ranks::Schedule,
    watch::tell,
};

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
}

impl Default for Options {
    fn default() -> Self {
        let (shuffle, seed, tail, max_skipped) = Default::default();
        Self { batch_size: Some(1), shuffle, seed, tail, in_order: true, max_skipped }
    }
}

/// Clones share one cursor. No call holds a lock while it waits, so any thread may make any call.
#[derive(Clone, Debug)]
pub struct Loader(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    remote: Remote,
    dataset: String,
    options: Options,
    /// The state at the start of epoch 0, which says what the order depends on.
    origin: State,
    cursor: Mutex<Cursor>,
    journal: Mutex<Journal>,
}

/// All that it takes to have the same loader in another process. It is no stored format.
#[derive(Serialize, Deserialize)]
struct Portable {
    connection: Connection,
    dataset: String,
    options: Options,
    origin: State,
    cursor: Cursor,
}

impl Loader {
    /// Waits until the dataset is ready. Its name may be empty if the server has only one.
    pub fn connect(
        connection: Connection,
        dataset: &str,
        options: Options,
        watch: Watch<'_>,
    ) -> Result<Self, Error> {
        if let Some(size) = options.batch_size.filter(|size| !(1..=MAX_BATCH_SIZE).contains(size)) {
            let message = format!("batch_size must be from 1 to {MAX_BATCH_SIZE}, not {size}");
            return Err(Error::Invalid(message));
        }
        let remote = Remote::new(connection)?;
        let ready = remote.ready(dataset, watch)?;
        let dataset = ready.dataset.unwrap_or_default();
        let shuffle = if options.shuffle { ORDER_VERSION } else { 0 };
        let origin = State::at_start(dataset.fingerprint, dataset.length, shuffle, options.seed);
        let loader = Self::new(remote, dataset.name, options, origin, Cursor::default());
        loader.journal().last_death = ready.last_death;
        Ok(loader)
    }

    fn new(
        remote: Remote,
        dataset: String,
        options: Options,
        origin: State,
        cursor: Cursor,
    ) -> Self {
        let (cursor, journal) = (Mutex::new(cursor), Mutex::default());
        Self(Arc::new(Shared { remote, dataset, options, origin, cursor, journal }))
    }

    /// A text from which [`unpack`](Self::unpack), of the same version, makes an independent copy.
    pub fn pack(&self) -> Result<String, Error> {
        let portable = Portable {
            connection: self.0.remote.connection().clone(),
            dataset: self.0.dataset.clone(),
            options: self.0.options.clone(),
            origin: self.0.origin.clone(),
            cursor: self.cursor().clone(),
        };
        serde_json::to_string(&portable).map_err(|error| Error::Other(error.to_string()))
    }

    pub fn unpack(text: &str) -> Result<Self, Error> {
        let Portable { connection, dataset, options, origin, cursor } = serde_json::from_str(text)
            .map_err(|error| {
                Error::Other(format!("another version packed this loader: {error}"))
            })?;
        Ok(Self::new(Remote::new(connection)?, dataset, options, origin, cursor))
    }

    pub fn dataset(&self) -> &str {
        &self.0.dataset
    }

    pub fn options(&self) -> &Options {
        &self.0.options
    }

    /// The length of the dataset.
    pub fn samples(&self) -> u64 {
        self.0.origin.samples
    }

    /// The steps that one rank takes in a whole epoch.
    pub fn steps(&self, ranks: Ranks) -> Result<u64, Error> {
        Ok(self.schedule(0..self.samples(), ranks)?.steps())
    }

    /// Starts the next pass: over the rest of the epoch if a state was just loaded or a step set,
    /// over the next epoch if this one is over, and otherwise over this one from its start.
    pub fn pass(&self, ranks: Ranks, watch: Watch<'_>) -> Result<Pass, Error> {
        let mut cursor = self.cursor();
        if self.0.options.shuffle
            && cursor.would_repeat()
            && !std::mem::replace(&mut cursor.warned, true)
        {
            let warning = Warning::Other(format!(
                "the last pass stopped before the end of epoch {}, so this one repeats its \
                 batches; call set_epoch before each pass to choose the order",
                cursor.epoch
            ));
            drop(cursor);
            tell(watch, Some(&warning))?;
            cursor = self.cursor();
        }
        let (epoch, place) = cursor.upcoming();
        let schedule = self.schedule(self.position(place, ranks)?..self.samples(), ranks)?;
        // Otherwise the cursor moves only with a batch, so a first one that fails costs no resume.
        let generation = cursor.generation;
        if schedule.steps() == 0 {
            cursor.reach(generation, epoch, Place::End);
        }
        Ok(Pass::new(self.clone(), schedule, epoch, generation))
    }

    /// Chooses the epoch of the next pass, and how many of its steps to pass over.
    pub fn set_epoch(&self, epoch: u64, step: Option<u64>) {
        self.cursor().set_epoch(epoch, step);
    }

    /// The position after the batches handed over so far.
    pub fn state(&self, ranks: Ranks) -> Result<State, Error> {
        let Cursor { epoch, place, .. } = *self.cursor();
        Ok(State { epoch, position: self.position(place, ranks)?, ..self.0.origin.clone() })
    }

    pub fn load_state(&self, state: &State) -> Result<(), Error> {
        state.check(&self.0.origin)?;
        self.cursor().load(state);
        Ok(())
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

    /// Ends its thread and connections. Its state can still be saved.
    pub fn close(&self) {
        self.0.remote.close();
    }

    fn refresh(&self, patient: bool, watch: Watch<'_>) -> Result<Vec<Worker>, Error> {
        let deaths_after = self.journal().last_death;
        let request = DescribeRequest { dataset: self.0.dataset.clone(), deaths_after };
        let answer = self.0.remote.describe(request, patient, watch)?;
        for death in answer.deaths {
            if self.journal().note_death(&death) {
                tell(watch, Some(&Warning::Death(Box::new(death))))?;
            }
        }
        self.journal().last_death = answer.last_death;
        Ok(answer.dataset.unwrap_or_default().workers)
    }

    fn schedule(&self, positions: Range<u64>, ranks: Ranks) -> Result<Schedule, Error> {
        Schedule::new(positions, self.0.options.batch_size.unwrap_or(1), ranks, self.0.options.tail)
    }

    fn position(&self, place: Place, ranks: Ranks) -> Result<u64, Error> {
        match place {
            Place::Start => Ok(0),
            Place::Position(position) => Ok(position),
            Place::End => Ok(self.samples()),
            Place::Step(step) => {
                // Rank 0 takes the most steps.
                let epoch = self.schedule(0..self.samples(), ranks.first())?;
                if step > epoch.steps() {
                    let message =
                        format!("step {step} was set, but an epoch has {}", epoch.steps());
                    return Err(Error::Invalid(message));
                }
                Ok(epoch.position_after(step))
            }
            Place::Scattered => Err(Error::Other(
                "with in_order=False, a state can be saved only between epochs".into(),
            )),
        }
    }

    /// A request for this epoch, without its runs.
    pub(crate) fn request(&self, epoch: u64) -> ReadRequest {
        let Shared { dataset, options, origin, .. } = &*self.0;
        ReadRequest {
            dataset: dataset.clone(),
            fingerprint: origin.fingerprint.clone(),
            seed: origin.seed,
            epoch,
            order: Some(match origin.shuffle {
                0 => Order::Sequential(Sequential {}),
                version => Order::Shuffled(Shuffled { version }),
            }),
            uncollated: options.batch_size.is_none(),
            unordered: !options.in_order,
            max_skipped: options.max_skipped,
            deaths_after: self.journal().last_death,
            ..ReadRequest::default()
        }
    }

    pub(crate) fn remote(&self) -> &Remote {
        &self.0.remote
    }

    pub(crate) fn cursor(&self) -> MutexGuard<'_, Cursor> {
        self.0.cursor.lock().unwrap()
    }

    pub(crate) fn journal(&self) -> MutexGuard<'_, Journal> {
        self.0.journal.lock().unwrap()
    }
}
