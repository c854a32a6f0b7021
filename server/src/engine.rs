//! Joins the scheduler to readers and workers. All that they share is behind one lock, which is
//! never held across a wait, so a reader takes its batch without a trip through another task.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
    task::Waker,
    time::{Duration, Instant},
};

use shardfeed_proto::v1::{
    DatasetError, DeathId, Failure, FingerprintMismatch, WorkerDied, failure, read_response,
};
use tokio::sync::{mpsc, watch};

use crate::{
    Condition, Config,
    buffers::{Contents, Spares},
    dataset::{Dataset, Waiting},
    files::Demand,
    ids::{PoolId, StreamId, WorkerId},
    meter::{Rate, Share},
    plan::Plan,
    scheduler::{Action, Scheduler, Shard},
};

pub struct Engine {
    pub config: Config,
    pub host: String,
    pub started: Instant,
    pub spares: Arc<Spares>,
    /// Fires when a dataset's condition changes, and turns true when the coordinator stops.
    pub stopping: watch::Sender<bool>,
    state: Mutex<State>,
}

pub struct State {
    pub scheduler: Scheduler<Contents>,
    /// By [`PoolId`], as in the configuration.
    pub datasets: Vec<Dataset>,
    pub readers: BTreeMap<StreamId, Reader>,
    /// Those that are ready for shards.
    pub workers: BTreeMap<WorkerId, Worker>,
    ids: u64,
}

pub struct Reader {
    pub pool: PoolId,
    /// The scheduler's pool that makes its batches.
    pub crew: PoolId,
    pub plan: Arc<Plan>,
    /// What status reports call it.
    pub label: String,
    /// What it is to be sent before any further batch.
    pub notices: VecDeque<read_response::Kind>,
    pub waker: Option<Waker>,
    pub sent: u64,
    pub samples: Rate,
    pub waiting: Share,
    /// It is one of many that make up a pass, whose trainer says how long it waits.
    pub is_part: bool,
}

pub struct Worker {
    pub pool: PoolId,
    pub index: u32,
    pub pid: u32,
    pub orders: mpsc::UnboundedSender<Order>,
    pub busy: Share,
    pub since: Instant,
}

/// What a worker's supervisor is told to do.
pub enum Order {
    Run(Shard, Arc<Plan>),
    /// Kill it, before the kernel kills the whole container.
    FreeMemory,
}

impl Reader {
    pub fn time(&self, now: Instant) -> Waiting {
        match self.is_part {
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
}

impl State {
    pub fn new_id(&mut self) -> u64 {
        self.ids += 1;
        self.ids
    }

    fn readers_of(&mut self, pool: PoolId) -> impl Iterator<Item = &mut Reader> {
        self.readers.values_mut().filter(move |reader| reader.pool == pool)
    }

    /// Where the readers of a dataset of files are.
    pub fn demand(&self, pool: PoolId) -> Demand {
        let mut demand = Demand::default();
        for reader in self.readers.values().filter(|reader| reader.pool == pool) {
            if let Some(positions) = reader.plan.positions()
                && let Some(windows) = &positions.windows
            {
                demand.add(windows.epoch.id(), positions.start(reader.sent));
            }
        }
        demand
    }

    /// Tells every reader of the dataset.
    pub fn record_death(&mut self, pool: PoolId, death: WorkerDied) {
        self.datasets[pool.0].deaths.record(death);
        self.readers_of(pool).for_each(Reader::wake);
    }

    /// The dataset's first death after `seen`, which is moved on to it.
    pub fn next_death(&self, pool: PoolId, seen: &mut DeathId) -> Option<read_response::Kind> {
        let death = self.datasets[pool.0].deaths.after(*seen).next()?;
        *seen = death.id?;
        Some(read_response::Kind::Death(Box::new(death.clone())))
    }

    fn act(&mut self, now: Instant) {
        while let Some(action) = self.scheduler.action() {
            match action {
                Action::Wake(stream) => self.readers.get_mut(&stream).map_or((), Reader::wake),
                Action::Run(worker, shard) => {
                    let plan = self.readers[&shard.stream].plan.clone();
                    let worker = self.workers.get_mut(&worker).expect("it was offered");
                    worker.busy.set(true, now);
                    // If its supervisor is gone, the loss is about to be reported.
                    let _ = worker.orders.send(Order::Run(shard, plan));
                }
            }
        }
    }
}

impl Engine {
    pub fn new(config: Config) -> Self {
        let started = Instant::now();
        let mut scheduler = Scheduler::new(config.buffer);
        for dataset in &config.datasets {
            scheduler.add_pool(dataset.options.workers.get(), dataset.options.retries);
        }
        let datasets = config.datasets.iter().map(|dataset| {
            let pinned = if dataset.pinned { dataset.options.workers.get() } else { 0 };
            let crews = (0..pinned).map(|_| scheduler.add_pool(1, dataset.options.retries));
            Dataset::new(crews.collect(), started)
        });
        let datasets = datasets.collect();
        let (readers, workers) = Default::default();
        Self {
            config,
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            started,
            spares: Arc::default(),
            stopping: watch::Sender::new(false),
            state: Mutex::new(State { scheduler, datasets, readers, workers, ids: 0 }),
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

    pub fn last_death(&self, pool: PoolId) -> DeathId {
        self.with(|state, _| state.datasets[pool.0].deaths.last())
    }

    pub fn is_stopping(&self) -> bool {
        *self.stopping.borrow()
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

    pub fn expire_blocks(&self) {
        for pool in (0..self.config.datasets.len()).map(PoolId) {
            let found = self
                .with(|state, _| Some((state.datasets[pool.0].files.clone()?, state.demand(pool))));
            if let Some((files, demand)) = found {
                files.expire(&demand, Instant::now());
            }
        }
    }

    pub fn dataset_error(&self, pool: PoolId, message: &str) -> DatasetError {
        DatasetError { dataset: self.config.datasets[pool.0].name.clone(), message: message.into() }
    }

    pub fn dataset_failure(&self, pool: PoolId, message: &str) -> Failure {
        failure::Kind::DatasetError(self.dataset_error(pool, message)).into()
    }

    pub fn mismatch(&self, pool: PoolId, expected: &str, actual: &str) -> Failure {
        let dataset = self.config.datasets[pool.0].name.clone();
        let (expected, actual) = (expected.into(), actual.into());
        failure::Kind::FingerprintMismatch(FingerprintMismatch { dataset, expected, actual }).into()
    }

    /// Ends the dataset's reads if it has failed or become another. Returns whether it is news.
    pub fn set_condition(&self, pool: PoolId, new: Condition) -> bool {
        let changed = self.with(|state, _| {
            let old = std::mem::replace(&mut state.datasets[pool.0].condition, new.clone());
            let failure = match (&old, &new) {
                _ if old == new => return false,
                (_, Condition::Failed(reason)) => self.dataset_failure(pool, reason),
                (
                    Condition::Ready { fingerprint: was, .. },
                    Condition::Ready { fingerprint, .. },
                ) => self.mismatch(pool, was, fingerprint),
                _ => return true,
            };
            let notice = read_response::Kind::Failure(Box::new(failure));
            state.readers_of(pool).for_each(|reader| reader.notify(notice.clone()));
            true
        });
        self.stopping.send_if_modified(|_| changed);
        changed
    }
}
