//! The coordinator as its transports see it.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use shardfeed_proto::{
    text::clip,
    v1::{DescribeRequest, DescribeResponse, Failure, ReadRequest, StatusResponse, failure},
};
use tokio::{sync::watch, task::JoinSet};

use crate::{
    Condition, Config, Reading, Stopping,
    engine::{Engine, Reader, State},
    ids::{PoolId, StreamId},
    meter::{Rate, Share},
    plan::{BadRequest, Plan},
    pool,
    scheduler::Demand,
    status,
};

const TICK: Duration = Duration::from_millis(250);

/// Why a call is not served.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    NoSuchDataset(String),
    #[error(transparent)]
    BadRequest(#[from] BadRequest),
    #[error("{0}")]
    Failed(Box<Failure>),
    #[error(transparent)]
    Stopping(#[from] Stopping),
}

#[derive(Clone)]
pub struct Coordinator {
    engine: Arc<Engine>,
    tasks: Arc<Mutex<JoinSet<()>>>,
}

impl Coordinator {
    /// Starts each dataset's pool on the current runtime, and returns without waiting for them.
    pub fn start(config: Config) -> io::Result<Self> {
        let engine = Arc::new(Engine::new(config));
        let mut tasks = JoinSet::new();
        pool::start_all(&engine, &mut tasks)?;
        tasks.spawn(keep_time(engine.clone()));
        Ok(Self { engine, tasks: Arc::new(Mutex::new(tasks)) })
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
    pub fn changes(&self) -> watch::Receiver<bool> {
        self.engine.stopping.subscribe()
    }

    pub fn conditions(&self) -> Vec<(&str, Condition)> {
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
        Ok(self.engine.with(|state, now| {
            let deaths = &state.datasets[pool.0].deaths;
            DescribeResponse {
                dataset: Some(status::dataset(&self.engine, state, pool, now)),
                deaths: deaths
                    .after(request.deaths_after.unwrap_or(deaths.last()))
                    .cloned()
                    .collect(),
                last_death: Some(deaths.last()),
            }
        }))
    }

    pub fn status(&self) -> StatusResponse {
        self.engine.with(|state, now| status::server(&self.engine, state, now))
    }

    /// Opens a read, once the dataset has been built. `peer` names the reader in status reports.
    pub async fn read(&self, request: &ReadRequest, peer: &str) -> Result<Reading, Refusal> {
        let mut changes = self.changes();
        loop {
            let pool = self.find(&request.dataset)?;
            match self.engine.with(|state, now| self.open(state, pool, request, peer, now))? {
                Some(reading) => return Ok(reading),
                None => drop(changes.changed().await),
            }
        }
    }

    fn open(
        &self,
        state: &mut State,
        pool: PoolId,
        request: &ReadRequest,
        peer: &str,
        now: Instant,
    ) -> Result<Option<Reading>, Refusal> {
        let refuse = |failure| Err(Refusal::Failed(Box::new(failure)));
        let expected = &request.fingerprint;
        let plan = match &state.datasets[pool.0].condition {
            Condition::Starting => return Ok(None),
            Condition::Failed(reason) => {
                let error = self.engine.dataset_error(pool, reason);
                return refuse(failure::Kind::DatasetError(error).into());
            }
            Condition::Ready { fingerprint, .. }
                if !expected.is_empty() && expected != fingerprint =>
            {
                return refuse(self.engine.mismatch(pool, expected, fingerprint));
            }
            Condition::Ready { length, .. } => Plan::new(request, *length)?,
        };
        let id = StreamId(state.new_id());
        let demand = Demand {
            batches: plan.batches,
            batch_size: plan.batch_size,
            in_order: !request.unordered,
            max_skipped: request.max_skipped,
        };
        let reader = Reader {
            pool,
            plan: Arc::new(plan),
            peer: peer.to_owned(),
            notices: VecDeque::new(),
            waker: None,
            sent: 0,
            samples: Rate::new(now),
            waiting: Share::new(now),
        };
        state.readers.insert(id, reader);
        state.scheduler.open(id, pool, demand, now);
        let deaths_seen = request.deaths_after.unwrap_or(state.datasets[pool.0].deaths.last());
        Ok(Some(Reading { engine: self.engine.clone(), id, deaths_seen, partial: None }))
    }
}

async fn keep_time(engine: Arc<Engine>) {
    while pool::pause(&engine, TICK).await {
        engine.with(|state, now| state.scheduler.tick(now));
        engine.trim_spares();
    }
}
