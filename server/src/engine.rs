//! Joins the scheduler to readers and workers. All that they share is behind one lock, which is
//! never held across a wait, so a reader takes its batch without a trip through another task.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex},
    task::Waker,
    time::{Duration, Instant},
};

use shardfeed_proto::v1::{DeathId, WorkerDied, read_response};
use shardfeed_sys::slot::Slot;
use tokio::sync::{mpsc, watch};

use crate::{
    blocks::ReadPositions,
    buffers::{Contents, Spares},
    client::Caller,
    config::{Config, DatasetConfig},
    dataset::{Condition, Dataset, Pools, Role, Waiting},
    ids::{DatasetId, PoolId, StreamId, WorkerId},
    meter::{Rate, Share},
    plan::Plan,
    refusal::Refusal,
    scheduler::{Action, Scheduler, Shard},
};

/// Several workers may stall at once, but a reader that has not taken this many notices needs no more.
const UNREAD_WARNINGS: usize = 8;

pub struct Engine {
    pub config: Config,
    pub host: String,
    pub started: Instant,
    /// Tells this server from any other, and from itself after a restart.
    pub instance: u64,
    pub spares: Arc<Spares>,
    /// Fires when a dataset's condition changes, and turns true when the coordinator stops.
    pub stopping: watch::Sender<bool>,
    state: Mutex<State>,
}

pub struct State {
    pub scheduler: Scheduler<Contents>,
    /// By [`DatasetId`], so those that are retired stay.
    pub datasets: Vec<Dataset>,
    pub readers: BTreeMap<StreamId, Reader>,
    /// Those that are ready for shards.
    pub workers: BTreeMap<WorkerId, Worker>,
    pub failed_reloads: u64,
    ids: u64,
}

pub struct Reader {
    pub dataset: DatasetId,
    pub pool: PoolId,
    pub plan: Arc<Plan>,
    /// What status reports call it.
    pub label: String,
    pub caller: Caller,
    /// What it is to be sent before any further batch.
    pub notices: VecDeque<read_response::Kind>,
    /// The last warning that it was given.
    pub warned: String,
    pub waker: Option<Waker>,
    pub sent: u64,
    pub samples: Rate,
    pub waiting: Share,
    /// It is one of many that make up a pass.
    pub is_part: bool,
}

pub struct Worker {
    pub dataset: DatasetId,
    pub index: u32,
    pub pid: u32,
    pub commands: mpsc::UnboundedSender<WorkerCommand>,
    pub busy: Share,
    pub since: Instant,
    pub slot: Arc<Slot>,
}

/// What a worker's supervisor is told to do.
pub enum WorkerCommand {
    Run(Shard, Arc<Plan>),
    /// Kill it, before the kernel kills the whole container.
    FreeMemory,
}

impl Reader {
    /// Nothing if its trainer says how long it waits.
    pub fn time(&self, now: Instant) -> Waiting {
        match self.is_part || self.caller.reports() {
            true => Waiting::default(),
            false => Waiting { seconds: self.waiting.age(now), waited: self.waiting.total(now) },
        }
    }

    pub fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    pub fn notify(&mut self, notice: read_response::Kind) {
        self.notices.push_back(notice);
        self.wake();
    }

    /// Workers repeat a warning with each shard, and it is passed on once. Returns whether it is new.
    pub fn warn(&mut self, warning: &str) -> bool {
        let is_new = self.warned != warning && self.notices.len() < UNREAD_WARNINGS;
        if is_new {
            self.warned = warning.into();
            self.notify(read_response::Kind::Warning(warning.into()));
        }
        is_new
    }
}

impl State {
    pub fn new_id(&mut self) -> u64 {
        self.ids += 1;
        self.ids
    }

    pub fn add_dataset(&mut self, config: DatasetConfig, role: Role, now: Instant) -> DatasetId {
        let (workers, retries) = (config.options.workers.get(), config.options.retries);
        let pools = match config.pinned {
            true => {
                Pools::Pinned((0..workers).map(|_| self.scheduler.add_pool(1, retries)).collect())
            }
            false => Pools::Shared(self.scheduler.add_pool(workers, retries)),
        };
        self.datasets.push(Dataset::new(config, role, pools, now));
        DatasetId(self.datasets.len() - 1)
    }

    /// The datasets that have a pool.
    pub fn live(&self) -> impl Iterator<Item = DatasetId> {
        let ids = (0..self.datasets.len()).map(DatasetId);
        ids.filter(|id| self.datasets[id.0].role != Role::Retired)
    }

    /// Those that can be asked for, by name.
    pub fn served(&self) -> impl Iterator<Item = DatasetId> + use<> {
        let mut ids: Vec<_> =
            self.live().filter(|id| self.datasets[id.0].role == Role::Served).collect();
        ids.sort_by_key(|id| &self.datasets[id.0].config.name);
        ids.into_iter()
    }

    /// Whether the server as a whole is.
    pub fn is_ready(&self) -> bool {
        let served = || self.served().map(|id| &self.datasets[id.0]);
        served().all(|it| !it.is_awaited) && served().any(|it| it.build().is_some())
    }

    /// Ends a dataset's pool and its reads.
    pub fn retire(&mut self, id: DatasetId) {
        let dataset = &mut self.datasets[id.0];
        // That lets go of its build.
        dataset.condition = Condition::Failed(Refusal::Retired.to_string());
        dataset.role = Role::Retired;
        dataset.stopping.send_replace(true);
        self.readers_of(id).for_each(Reader::wake);
    }

    /// A successor has been tried.
    fn settle_succession(&mut self, id: DatasetId) {
        let name = self.datasets[id.0].config.name.clone();
        if self.datasets[id.0].build().is_none() {
            self.failed_reloads += 1;
            return self.retire(id);
        }
        for old in self.served() {
            if self.datasets[old.0].config.name == name {
                self.retire(old);
            }
        }
        self.datasets[id.0].role = Role::Served;
    }

    fn readers_of(&mut self, dataset: DatasetId) -> impl Iterator<Item = &mut Reader> {
        self.readers.values_mut().filter(move |reader| reader.dataset == dataset)
    }

    /// Where the readers of a dataset are in one of its parts.
    pub fn read_positions(&self, dataset: DatasetId, part: usize) -> ReadPositions {
        let mut positions = ReadPositions::default();
        for reader in self.readers.values().filter(|reader| reader.dataset == dataset) {
            if let Some((epoch, position)) = reader.plan.position_in(part, reader.sent) {
                positions.add(epoch, position);
            }
        }
        positions
    }

    /// Tells every reader of the dataset.
    pub fn record_death(&mut self, dataset: DatasetId, death: WorkerDied) {
        self.datasets[dataset.0].deaths.record(death);
        self.readers_of(dataset).for_each(Reader::wake);
    }

    fn act(&mut self, now: Instant) {
        while let Some(action) = self.scheduler.action() {
            match action {
                Action::Wake(stream) => {
                    if let Some(reader) = self.readers.get_mut(&stream) {
                        reader.wake();
                    }
                }
                Action::Run(worker, shard) => {
                    let plan = self.readers[&shard.stream].plan.clone();
                    let worker = self.workers.get_mut(&worker).expect("it was offered");
                    worker.busy.set(true, now);
                    // If its supervisor is gone, the loss is about to be reported.
                    let _ = worker.commands.send(WorkerCommand::Run(shard, plan));
                }
            }
        }
    }
}

impl Engine {
    pub fn new(config: Config) -> Self {
        let state = State {
            scheduler: Scheduler::new(config.buffer),
            datasets: Vec::new(),
            readers: BTreeMap::new(),
            workers: BTreeMap::new(),
            failed_reloads: 0,
            ids: 0,
        };
        Self {
            config,
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            started: Instant::now(),
            instance: RandomState::new().hash_one(0),
            spares: Arc::default(),
            stopping: watch::Sender::new(false),
            state: Mutex::new(state),
        }
    }

    /// Runs `change` under the lock, and then carries out what the scheduler has decided.
    pub fn with<T>(&self, change: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut state = self.state.lock().unwrap();
        let now = Instant::now();
        let result = change(&mut state, now);
        state.act(now);
        result
    }

    pub fn last_death(&self, dataset: DatasetId) -> DeathId {
        self.with(|state, _| state.datasets[dataset.0].deaths.last())
    }

    pub fn is_stopping(&self) -> bool {
        *self.stopping.borrow()
    }

    /// Whether the reads of a dataset may go on.
    pub fn check_dataset(&self, dataset: &Dataset) -> Result<(), Refusal> {
        match dataset.role {
            _ if self.is_stopping() => Err(Refusal::Stopping),
            Role::Retired => Err(Refusal::Retired),
            Role::Served | Role::Successor => Ok(()),
        }
    }

    pub fn check_served(&self, id: DatasetId) -> Result<(), Refusal> {
        self.with(|state, _| self.check_dataset(&state.datasets[id.0]))
    }

    /// Ends when the coordinator starts to stop.
    pub fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let mut changes = self.stopping.subscribe();
        async move { drop(changes.wait_for(|&stopping| stopping).await) }
    }

    /// Sleeps, and returns false as soon as the coordinator stops.
    pub async fn pause(&self, time: Duration) -> bool {
        tokio::time::timeout(time, self.stopped()).await.is_err()
    }

    /// Keeps spare buffers within what finished batches leave of the budget.
    pub fn trim_spares(&self) {
        let (stored, now) = self.with(|state, now| (state.scheduler.stored(), now));
        self.spares.trim(self.config.buffer.saturating_sub(stored), now);
    }

    /// Before a worker makes a new buffer, spares also give way to the shards that are running.
    /// Otherwise they do not, since most shards are written into a spare.
    pub fn make_room_for_buffer(&self) {
        let (used, now) =
            self.with(|state, now| (state.scheduler.stored() + state.scheduler.reserved(), now));
        self.spares.trim(self.config.buffer.saturating_sub(used), now);
    }

    pub fn expire_blocks(&self) {
        for id in self.with(|state, _| state.served()) {
            let Some(build) = self.with(|state, _| state.datasets[id.0].build().cloned()) else {
                continue;
            };
            let files =
                (0..build.parts.len()).filter_map(|part| Some((part, build.kind.files(part)?)));
            for (part, files) in files.filter(|(_, files)| files.cache.decoded() > 0) {
                let reads = self.with(|state, _| state.read_positions(id, part));
                files.cache.expire(&reads, Instant::now());
            }
        }
    }

    /// Ends the dataset's reads if it has failed or become another. Returns whether it is news.
    pub fn set_condition(&self, id: DatasetId, new: Condition) -> bool {
        use read_response::Kind::{Failure, Warning};
        let (changed, warning) = self.with(|state, _| {
            let dataset = &mut state.datasets[id.0];
            if dataset.role == Role::Retired {
                return (false, None);
            }
            let old = std::mem::replace(&mut dataset.condition, new.clone());
            dataset.rebuilding = false;
            dataset.set_required(dataset.required);
            if let Condition::Ready(build) = &new {
                dataset
                    .first_build
                    .get_or_insert_with(|| (build.revision.clone(), build.details.clone()));
            }
            let (warning, failure) = match (&old, &new) {
                (Condition::Failed(was), Condition::Failed(reason)) if was == reason => {
                    return (false, None);
                }
                (_, Condition::Failed(reason)) => {
                    (None, Some(dataset.config.failure(reason).into()))
                }
                (Condition::Ready(was), Condition::Ready(build)) => match build.continues(was) {
                    Ok(()) if !build.may_differ_from(&was.details) => return (false, None),
                    Ok(()) => (Some(build.details_warning()), None),
                    Err(failure) if was.fingerprint != build.fingerprint => (None, Some(failure)),
                    Err(failure) => (Some(build.revision_warning()), Some(failure)),
                },
                _ => (None, None),
            };
            dataset.generation += 1;
            if dataset.role == Role::Successor {
                state.settle_succession(id);
            }
            let notices = warning.clone().map(Warning).into_iter().chain(failure.map(Failure));
            for notice in notices {
                state.readers_of(id).for_each(|reader| reader.notify(notice.clone()));
            }
            (true, warning)
        });
        if let Some(warning) = warning {
            tracing::warn!("{warning}");
        }
        self.stopping.send_if_modified(|_| changed);
        changed
    }
}
