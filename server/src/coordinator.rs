//! The coordinator as its transports see it.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use shardfeed_order::Epoch;
use shardfeed_proto::{
    Pacing,
    text::clip,
    v1::{DescribeRequest, DescribeResponse, ReadRequest, StatusResponse, epoch},
};
use tokio::{sync::watch, task::JoinSet};

use crate::{
    config::Config,
    dataset::Condition,
    engine::{Engine, Reader},
    ids::DatasetId,
    pool,
    read::{Batches, Caller, Origin, Read, ReadSpec, Registry},
    refusal::Refusal,
    status,
};

const TICK: Duration = Duration::from_millis(250);
/// While no read is open. A new one need not wake it: no decision waits for less than a second.
const IDLE_TICK: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Coordinator {
    engine: Arc<Engine>,
    registry: Arc<Registry>,
    tasks: Arc<Mutex<JoinSet<()>>>,
}

impl Coordinator {
    /// Starts each dataset's pool on the current runtime, and returns without waiting for them.
    pub fn start(config: Config) -> Self {
        let engine = Arc::new(Engine::new(config));
        let mut tasks = JoinSet::new();
        pool::start_all(&engine, &mut tasks);
        let registry = Arc::<Registry>::default();
        tasks.spawn(keep_time(engine.clone(), registry.clone()));
        Self { engine, registry, tasks: Arc::new(Mutex::new(tasks)) }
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
    pub(crate) fn sample_bytes(&self, dataset: &str) -> f64 {
        let Ok(id) = self.find(dataset) else { return 0.0 };
        self.engine.with(|state, _| {
            let dataset = &state.datasets[id.0];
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
        while self
            .conditions()
            .iter()
            .any(|(_, condition)| matches!(condition, Condition::Starting))
        {
            let _ = changes.changed().await;
        }
    }

    fn find(&self, name: &str) -> Result<DatasetId, Refusal> {
        if self.engine.is_stopping() {
            return Err(Refusal::Stopping);
        }
        let datasets = &self.engine.config.datasets;
        let matches = |own: &str| own == name || (name.is_empty() && datasets.len() == 1);
        datasets.iter().position(|dataset| matches(&dataset.name)).map(DatasetId).ok_or_else(|| {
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
        let id = self.find(&request.dataset)?;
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

    /// Whether each worker of the first dataset builds its own copy.
    pub fn spawns(&self) -> bool {
        self.engine.with(|state, _| state.datasets[0].spawns)
    }

    pub fn status(&self) -> StatusResponse {
        self.engine.with(|state, now| status::server(&self.engine, state, now))
    }

    /// Opens a read, once the dataset has been built.
    pub(crate) async fn read(
        &self,
        request: &ReadRequest,
        caller: Caller,
    ) -> Result<Read, Refusal> {
        let mut changes = self.changes();
        while matches!(self.condition(self.find(&request.dataset)?), Condition::Starting) {
            let _ = changes.changed().await;
        }
        let spec = self.check(request, Origin::Remote)?;
        let is_revised = !request.revision.is_empty() && request.revision != spec.build.revision;
        let warning = is_revised.then(|| spec.build.revision_warning());
        let dataset = spec.dataset;
        let read = Read::open(&self.engine, &self.registry, spec, request, caller)?;
        let files = self.engine.with(|state, _| {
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
        let spec = self.check(request, Origin::InProcess(pacing))?;
        // A server may be given new code on purpose, but a trainer's own loader never is.
        let first = self.engine.with(|state, _| state.datasets[spec.dataset.0].first_build.clone());
        let (revision, details) = first.unwrap_or_default();
        spec.build.check_revision(&revision).map_err(Refusal::Failed)?;
        let warning = spec.build.may_differ_from(&details).then(|| spec.build.details_warning());
        let caller = Caller { label: String::new(), connection: None };
        let files = self.engine.with(|state, _| state.datasets[spec.dataset.0].files().cloned());
        let repeated = match (&spec.batches, files.filter(|_| spec.epoch.shuffle)) {
            (Batches::Runs(runs), Some(files)) => {
                runs.first().and_then(|it| files.ranks_warning(it))
            }
            _ => None,
        };
        let read = Read::open(&self.engine, &self.registry, spec, request, caller)?;
        Ok(read.with_warning(warning).with_warning(repeated))
    }

    fn condition(&self, id: DatasetId) -> Condition {
        self.engine.with(|state, _| state.datasets[id.0].condition.clone())
    }

    fn check(&self, request: &ReadRequest, origin: Origin) -> Result<ReadSpec, Refusal> {
        let id = self.find(&request.dataset)?;
        let reason = match self.condition(id) {
            Condition::Ready(build) => {
                return ReadSpec::new(
                    request,
                    origin,
                    (id, &self.engine.config.datasets[id.0]),
                    build,
                );
            }
            Condition::Starting => "it is still being built".into(),
            Condition::Failed(reason) => reason,
        };
        Err(self.engine.dataset_failure(id, &reason).into())
    }
}

async fn keep_time(engine: Arc<Engine>, registry: Arc<Registry>) {
    let mut tick = IDLE_TICK;
    while engine.pause(tick).await {
        tick = engine.with(|state, now| {
            state.scheduler.tick(now);
            if state.readers.is_empty() { IDLE_TICK } else { TICK }
        });
        registry.expire(Instant::now());
        engine.trim_spares();
        engine.expire_blocks();
    }
}
