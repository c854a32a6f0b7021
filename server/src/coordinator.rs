//! The coordinator as its transports see it.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use shardfeed_order::Epoch;
use shardfeed_proto::{
    Pacing,
    text::clip,
    v1::{
        DescribeRequest, DescribeResponse, ProfileRequest, ProfileResponse, ReadRequest,
        ReportRequest, ReportResponse, StatusResponse, epoch,
    },
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

use crate::{
    client::{Caller, Client},
    config::{Config, DatasetConfig},
    dataset::{Condition, Role},
    engine::{Engine, Reader},
    ids::DatasetId,
    pool, profile,
    read::{Batches, Origin, Read, ReadSpec, Registry},
    refusal::Refusal,
    reload, status,
};

const TICK: Duration = Duration::from_millis(250);
/// While no read is open. A new one need not wake it: no decision waits for less than a second.
const IDLE_TICK: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Coordinator {
    engine: Arc<Engine>,
    registry: Arc<Registry>,
    /// Starts a dataset's pool.
    pools: mpsc::UnboundedSender<DatasetId>,
    tasks: Arc<Mutex<JoinSet<()>>>,
}

impl Coordinator {
    /// Starts each dataset's pool on the current runtime, and returns without waiting for them.
    pub fn start(config: Config, datasets: Vec<DatasetConfig>) -> Self {
        let engine = Arc::new(Engine::new(config));
        let mut tasks = JoinSet::new();
        let pools = pool::start(&engine, &mut tasks);
        for dataset in datasets {
            let _ =
                pools.send(engine.with(|state, now| state.add_dataset(dataset, Role::Served, now)));
        }
        let registry = Arc::<Registry>::default();
        tasks.spawn(keep_time(engine.clone(), registry.clone()));
        Self { engine, registry, pools, tasks: Arc::new(Mutex::new(tasks)) }
    }

    /// Serves these datasets from now on. It builds only those that are new or have changed, and does
    /// not wait for them.
    pub fn reload(&self, datasets: Vec<DatasetConfig>) {
        for id in reload::apply(&self.engine, datasets) {
            // It fails only when the coordinator is stopping.
            let _ = self.pools.send(id);
        }
    }

    pub fn note_failed_reload(&self) {
        self.engine.with(|state, _| state.failed_reloads += 1);
    }

    /// Ends all reads with [`Refusal::Stopping`], and returns once the pools' processes are gone.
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
    pub(crate) fn sample_bytes(&self, id: DatasetId) -> f64 {
        self.engine.with(|state, _| {
            let dataset = &state.datasets[id.0];
            dataset.bytes.total() / dataset.samples.total().max(1.0)
        })
    }

    pub(crate) fn conditions(&self) -> Vec<(String, Condition)> {
        self.engine.with(|state, _| {
            let served = state.served().map(|id| &state.datasets[id.0]);
            served.map(|it| (it.config.name.clone(), it.condition.clone())).collect()
        })
    }

    /// Waits until no dataset is being built for the first time.
    pub async fn settled(&self) {
        let mut changes = self.changes();
        while self
            .conditions()
            .iter()
            .any(|(_, condition)| matches!(condition, Condition::Starting))
        {
            let _ = changes.changed().await;
        }
    }

    /// To a client, a dataset that is not its own is the same as none.
    pub(crate) fn find(&self, name: &str, client: &Client) -> Result<DatasetId, Refusal> {
        if self.engine.is_stopping() {
            return Err(Refusal::Stopping);
        }
        self.engine.with(|state, _| {
            let all = state.served().map(|id| (id, &state.datasets[id.0].config.name));
            let own: Vec<_> = all.filter(|(_, name)| client.may_read(name)).collect();
            let matches = |known: &str| known == name || (name.is_empty() && own.len() == 1);
            own.iter().find(|(_, known)| matches(known)).map(|&(id, _)| id).ok_or_else(|| {
                let names: Vec<_> = own.iter().map(|(_, name)| format!("{name:?}")).collect();
                let names = if own.is_empty() { "none".into() } else { names.join(", ") };
                let whose = if client.name.is_empty() { "server" } else { "client" };
                let mut message = match name {
                    "" => format!("name one of this {whose}'s datasets: {names}"),
                    _ => format!("there is no dataset {name:?}; this {whose} has {names}"),
                };
                clip(&mut message, 1000);
                Refusal::NoSuchDataset(message)
            })
        })
    }

    pub fn describe(&self, request: &DescribeRequest) -> Result<DescribeResponse, Refusal> {
        self.describe_to(&Client::default(), request)
    }

    pub(crate) fn describe_to(
        &self,
        client: &Client,
        request: &DescribeRequest,
    ) -> Result<DescribeResponse, Refusal> {
        let id = self.find(&request.dataset, client)?;
        let files = self.engine.with(|state, _| state.datasets[id.0].files().cloned());
        let window_starts = request.windows_of.zip(files).map(|(of, files)| {
            let shuffle = matches!(of.order, Some(epoch::Order::Shuffled(_)));
            files.window_starts(Epoch { seed: of.seed, number: of.epoch, shuffle })
        });
        Ok(self.engine.with(|state, now| {
            let deaths = &state.datasets[id.0].deaths;
            DescribeResponse {
                dataset: Some(status::dataset(&self.engine, state, id, now)),
                deaths: deaths
                    .after(request.deaths_after.unwrap_or(deaths.last()))
                    .cloned()
                    .collect(),
                last_death: Some(deaths.last()),
                window_starts: window_starts.unwrap_or_default(),
            }
        }))
    }

    /// Whether a dataset has a `collate` of the operator's.
    pub fn has_collate(&self, name: &str) -> bool {
        let has = |id: DatasetId| {
            self.engine.with(|state, _| state.datasets[id.0].config.options.collate.is_some())
        };
        self.find(name, &Client::default()).is_ok_and(has)
    }

    /// Whether each worker of the first dataset builds its own copy.
    pub fn spawns(&self) -> bool {
        self.engine.with(|state, _| state.datasets[0].spawns)
    }

    pub fn status(&self) -> StatusResponse {
        self.status_for(&Client::default())
    }

    pub(crate) fn status_for(&self, client: &Client) -> StatusResponse {
        self.engine.with(|state, now| status::server(&self.engine, state, client, now))
    }

    pub(crate) fn report(
        &self,
        request: ReportRequest,
        caller: Caller,
    ) -> Result<ReportResponse, Refusal> {
        self.registry.confirm(&caller, &request.confirmed);
        let id = self.find(&request.dataset, &caller.client)?;
        let caller = caller.of_job(&request.job, request.trainer_id)?;
        Ok(self.engine.with(|state, now| {
            let dataset = &mut state.datasets[id.0];
            let warning = dataset.trainers.note(caller, request, now).unwrap_or_default();
            ReportResponse { warning, instance: dataset.deaths.last().instance }
        }))
    }

    pub(crate) async fn profile(
        &self,
        client: &Client,
        request: &ProfileRequest,
    ) -> Result<ProfileResponse, Refusal> {
        profile::take(&self.engine, client, self.find(&request.dataset, client)?, request.seconds)
            .await
    }

    /// Opens a read, once the dataset has been built.
    pub(crate) async fn read(
        &self,
        request: &ReadRequest,
        caller: Caller,
    ) -> Result<Read, Refusal> {
        if let Some(queue) = &request.queue {
            self.registry.confirm(&caller, &queue.confirmed);
        }
        let caller = caller.of_job(&request.job, request.trainer_id)?;
        let mut changes = self.changes();
        while matches!(
            self.condition(self.find(&request.dataset, &caller.client)?),
            Condition::Starting
        ) {
            let _ = changes.changed().await;
        }
        let spec = self.check(request, Origin::Remote, caller)?;
        let is_revised = !request.revision.is_empty() && request.revision != spec.build.revision;
        let warning = is_revised.then(|| spec.build.revision_warning());
        let dataset = spec.dataset;
        let read = Read::open(&self.engine, &self.registry, spec, request)?;
        let files = self.engine.with(|state, now| {
            state.datasets[dataset.0].trainers.note_time(request.trainer.unwrap_or_default(), now);
            Some((state.datasets[dataset.0].files()?.clone(), state.read_positions(dataset, 0)))
        });
        let shortage = files.and_then(|(files, reads)| match request.indices.is_empty() {
            true => files.buffer_warning(&reads),
            false => files.indices_warning(),
        });
        // Indices come in many calls, and their client tells it once.
        shortage
            .iter()
            .filter(|_| request.indices.is_empty())
            .for_each(|it| tracing::warn!("{it}"));
        Ok(read.with_warning(warning).with_warning(shortage))
    }

    /// Opens a read for a trainer in this process. The dataset must have been built.
    pub fn read_in_process(&self, request: &ReadRequest, pacing: Pacing) -> Result<Read, Refusal> {
        let spec = self.check(request, Origin::InProcess(pacing), Caller::default())?;
        // A server may be given new code on purpose, but a trainer's own loader never is.
        let first = self.engine.with(|state, _| state.datasets[spec.dataset.0].first_build.clone());
        let (revision, details) = first.unwrap_or_default();
        spec.build.check_revision(&revision).map_err(Refusal::Failed)?;
        let warning = spec.build.may_differ_from(&details).then(|| spec.build.details_warning());
        let files = self.engine.with(|state, _| state.datasets[spec.dataset.0].files().cloned());
        let repeated = match (&spec.batches, files.filter(|_| spec.epoch.shuffle)) {
            (Batches::Runs(runs), Some(files)) => {
                runs.first().and_then(|it| files.ranks_warning(it))
            }
            _ => None,
        };
        let read = Read::open(&self.engine, &self.registry, spec, request)?;
        Ok(read.with_warning(warning).with_warning(repeated))
    }

    fn condition(&self, id: DatasetId) -> Condition {
        self.engine.with(|state, _| state.datasets[id.0].condition.clone())
    }

    fn check(
        &self,
        request: &ReadRequest,
        origin: Origin,
        caller: Caller,
    ) -> Result<ReadSpec, Refusal> {
        let id = self.find(&request.dataset, &caller.client)?;
        let (config, condition) = self.engine.with(|state, _| {
            let dataset = &state.datasets[id.0];
            self.engine
                .check_dataset(dataset)
                .map(|()| (dataset.config.clone(), dataset.condition.clone()))
        })?;
        match condition {
            Condition::Ready(build) => {
                ReadSpec::new(request, (origin, caller), (id, &config), build)
            }
            Condition::Starting => Err(config.failure("it is still being built").into()),
            Condition::Failed(reason) => Err(config.failure(&reason).into()),
        }
    }
}

async fn keep_time(engine: Arc<Engine>, registry: Arc<Registry>) {
    let mut tick = IDLE_TICK;
    while engine.pause(tick).await {
        let retired;
        (tick, retired) = engine.with(|state, now| {
            state.scheduler.tick(now);
            let mut retired = Vec::new();
            for (index, dataset) in state.datasets.iter_mut().enumerate() {
                dataset.trainers.expire(now);
                dataset.times.expire(now);
                retired.extend((dataset.role == Role::Retired).then_some(DatasetId(index)));
            }
            (if state.readers.is_empty() { IDLE_TICK } else { TICK }, retired)
        });
        registry.expire(&retired, Instant::now());
        engine.trim_spares();
        engine.expire_blocks();
    }
}
