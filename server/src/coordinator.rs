//! The coordinator as its transports see it.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use shardfeed_proto::{
    text::clip,
    v1::{DescribeRequest, DescribeResponse, Failure, ReadRequest, StatusResponse},
};
use tokio::{sync::watch, task::JoinSet};

use crate::{
    Condition, Config, Direct, Read, Reading, Stopping,
    engine::{Engine, Reader},
    ids::PoolId,
    iteration::Iterations,
    plan::{BadRequest, Plan},
    pool,
    queue::Queues,
    reading::Opening,
    status,
};

const TICK: Duration = Duration::from_millis(250);
/// While no read is open. A new one need not wake it: no decision waits for less than a second.
const IDLE_TICK: Duration = Duration::from_secs(1);

/// Why a call is not served.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    NoSuchDataset(String),
    #[error(transparent)]
    BadRequest(#[from] BadRequest),
    #[error("{0}")]
    Failed(Box<Failure>),
    #[error("the queue lives in another server, or lived in this one before it was restarted")]
    QueueGone,
    #[error("this server has as many unfinished queues as it allows")]
    TooManyQueues,
    #[error(transparent)]
    Stopping(#[from] Stopping),
}

#[derive(Clone)]
pub struct Coordinator {
    engine: Arc<Engine>,
    iterations: Arc<Iterations>,
    queues: Arc<Queues>,
    tasks: Arc<Mutex<JoinSet<()>>>,
}

impl Coordinator {
    /// Starts each dataset's pool on the current runtime, and returns without waiting for them.
    pub fn start(config: Config) -> io::Result<Self> {
        let engine = Arc::new(Engine::new(config));
        let mut tasks = JoinSet::new();
        pool::start_all(&engine, &mut tasks)?;
        let (iterations, queues) = (Arc::<Iterations>::default(), Arc::default());
        tasks.spawn(keep_time(engine.clone(), iterations.clone()));
        Ok(Self { engine, iterations, queues, tasks: Arc::new(Mutex::new(tasks)) })
    }

    /// Ends all reads with [`Stopping`], and returns once the pools' processes are gone.
    pub async fn stop(&self) {
        self.engine.with(|state, _| {
            self.engine.stopping.send_replace(true);
            state.readers.values_mut().for_each(Reader::wake);
        });
        let tasks = std::mem::take(&mut *self.tasks.lock().unwrap());
        tasks.join_all().await;
    }

    /// Fires when a dataset's condition changes. Its value is whether the coordinator is stopping.
    pub(crate) fn changes(&self) -> watch::Receiver<bool> {
        self.engine.stopping.subscribe()
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.engine.is_stopping()
    }

    /// Ends when the coordinator starts to stop.
    pub(crate) fn stopping(&self) -> impl Future<Output = ()> + use<> {
        self.engine.stopped()
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The average over what has been sent, or 0.
    pub(crate) fn sample_bytes(&self, dataset: &str) -> f64 {
        let Ok(pool) = self.find(dataset) else { return 0.0 };
        self.engine.with(|state, _| {
            let dataset = &state.datasets[pool.0];
            dataset.bytes.total() / dataset.samples.total().max(1.0)
        })
    }

    pub(crate) fn conditions(&self) -> Vec<(&str, Condition)> {
        let names = self.engine.config.datasets.iter().map(|dataset| dataset.name.as_str());
        self.engine.with(|state, _| {
            names.zip(state.datasets.iter().map(|dataset| dataset.condition.clone())).collect()
        })
    }

    /// Waits until no dataset is being built for the first time.
    pub async fn settled(&self) {
        let mut changes = self.changes();
        while self.conditions().iter().any(|(_, condition)| *condition == Condition::Starting) {
            let _ = changes.changed().await;
        }
    }

    fn find(&self, name: &str) -> Result<PoolId, Refusal> {
        if self.engine.is_stopping() {
            return Err(Stopping.into());
        }
        let datasets = &self.engine.config.datasets;
        let matches = |own: &str| own == name || (name.is_empty() && datasets.len() == 1);
        datasets.iter().position(|dataset| matches(&dataset.name)).map(PoolId).ok_or_else(|| {
            let names: Vec<_> =
                datasets.iter().map(|dataset| format!("{:?}", dataset.name)).collect();
            let mut message = match name {
                "" => format!("name one of this server's datasets: {}", names.join(", ")),
                _ => format!("there is no dataset {name:?}; this server has {}", names.join(", ")),
            };
            clip(&mut message, 1000);
            Refusal::NoSuchDataset(message)
        })
    }

    pub fn describe(&self, request: &DescribeRequest) -> Result<DescribeResponse, Refusal> {
        let pool = self.find(&request.dataset)?;
        let files = self.engine.with(|state, _| state.datasets[pool.0].files.clone());
        let window_starts =
            request.windows_of.zip(files).map(|(epoch, files)| files.window_starts(epoch));
        Ok(self.engine.with(|state, now| {
            let deaths = &state.datasets[pool.0].deaths;
            DescribeResponse {
                dataset: Some(status::dataset(&self.engine, state, pool, now)),
                deaths: deaths
                    .after(request.deaths_after.unwrap_or(deaths.last()))
                    .cloned()
                    .collect(),
                last_death: Some(deaths.last()),
                window_starts: window_starts.unwrap_or_default(),
            }
        }))
    }

    pub fn status(&self) -> StatusResponse {
        self.engine.with(|state, now| status::server(&self.engine, state, now))
    }

    /// Opens a read, once the dataset has been built. `peer` names the reader in status reports.
    pub(crate) async fn read(
        &self,
        request: &ReadRequest,
        peer: &str,
    ) -> Result<Box<dyn Read>, Refusal> {
        let mut changes = self.changes();
        while self.condition(self.find(&request.dataset)?) == Condition::Starting {
            let _ = changes.changed().await;
        }
        self.read_now(request, peer)
    }

    /// Opens a read of a dataset that has been built.
    pub fn read_now(&self, request: &ReadRequest, peer: &str) -> Result<Box<dyn Read>, Refusal> {
        let (engine, pool) = (&self.engine, self.find(&request.dataset)?);
        let (length, lanes) = self.check(pool, &request.fingerprint)?;
        let open = |label: String| {
            let opening = Opening {
                engine,
                pool,
                label,
                deaths_after: request.deaths_after,
                trainer: request.trainer,
            };
            Ok::<Box<dyn Read>, Refusal>(match lanes {
                Some(lanes) => Box::new(self.iterations.read(opening, request, lanes)?),
                None => {
                    let files = engine.with(|state, _| state.datasets[pool.0].files.clone());
                    let plan = Plan::new(request, length.unwrap_or(0), files)?;
                    Box::new(opening.planned(plan, request.unordered, request.max_skipped))
                }
            })
        };
        match &request.queue {
            None => open(peer.to_owned()),
            Some(queue) => {
                self.queues.take(engine, pool, request, || open(format!("queue {:?}", queue.name)))
            }
        }
    }

    /// Opens a read of the only dataset.
    pub fn read_direct(&self, read: &Direct) -> Result<Reading, Refusal> {
        let (engine, pool) = (&self.engine, self.find("")?);
        self.check(pool, "")?;
        Ok(Opening::new(engine, pool, String::new()).direct(read))
    }

    fn condition(&self, pool: PoolId) -> Condition {
        self.engine.with(|state, _| state.datasets[pool.0].condition.clone())
    }

    /// The length and lanes of a dataset that is fit to be read.
    fn check(&self, pool: PoolId, expected: &str) -> Result<(Option<u64>, Option<u32>), Refusal> {
        let error = |reason: &str| self.engine.dataset_failure(pool, reason);
        Err(Refusal::Failed(Box::new(match self.condition(pool) {
            Condition::Starting => error("it is still being built"),
            Condition::Failed(reason) => error(&reason),
            Condition::Ready { fingerprint, .. }
                if !expected.is_empty() && expected != fingerprint =>
            {
                self.engine.mismatch(pool, expected, &fingerprint)
            }
            Condition::Ready { length, lanes, .. } => return Ok((length, lanes)),
        })))
    }
}

async fn keep_time(engine: Arc<Engine>, iterations: Arc<Iterations>) {
    let mut tick = IDLE_TICK;
    while engine.pause(tick).await {
        tick = engine.with(|state, now| {
            state.scheduler.tick(now);
            if state.readers.is_empty() { IDLE_TICK } else { TICK }
        });
        iterations.expire();
        engine.trim_spares();
        engine.expire_blocks();
    }
}
