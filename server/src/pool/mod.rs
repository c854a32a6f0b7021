//! Keeps a dataset's pool running: a keeper, a template under it, and a worker in each seat.
//!
//! [`tree`] runs one keeper and template until either fails, [`seat`] replaces workers, and
//! [`worker`] talks to one. This module starts the tree again.

mod announce;
mod assignment;
mod lanes;
mod launch;
mod link;
mod memory;
mod output;
mod report;
mod seat;
mod stack;
mod tree;
mod watchdog;
mod worker;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use shardfeed_proto::v1::WorkerDied;
use shardfeed_sys::{lines::printable, seccomp};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

use self::{
    memory::Memory,
    output::Forwarder,
    report::{Death, Role},
    seat::Seating,
    tree::End,
};
use crate::{
    config::{DatasetConfig, Pickled, Start},
    dataset::{Build, Condition},
    engine::Engine,
    ids::DatasetId,
};

/// How many failed starts in a row a dataset that has worked before may have, while its readers
/// wait, before they get an error.
const FAILED_STARTS: u32 = 3;

/// The same for trees that are killed from outside, which says little about the dataset.
const KILLED_STARTS: u32 = 8;

#[derive(Clone)]
struct Pool {
    dataset: DatasetId,
    config: Arc<DatasetConfig>,
    /// Turns true when the dataset is retired.
    retired: watch::Receiver<bool>,
    engine: Arc<Engine>,
    memory: Arc<Memory>,
    output: Forwarder,
    /// That of the tree whose template is ready, if there is one.
    seating: watch::Sender<Option<Seating>>,
    /// Takes the place of a template that was a fork of the host.
    pickled: Arc<OnceLock<Pickled>>,
}

/// Runs the pool of each dataset that is sent to it, until the coordinator stops.
pub fn start(engine: &Arc<Engine>, tasks: &mut JoinSet<()>) -> mpsc::UnboundedSender<DatasetId> {
    let (memory, engine) = (Arc::new(Memory::new()), engine.clone());
    let (output, written) = Forwarder::start(engine.config.output.clone());
    let (sender, mut datasets) = mpsc::unbounded_channel();
    tasks.spawn(memory.clone().watch(engine.clone()));
    tasks.spawn(async move {
        let mut pools = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                () = engine.stopped() => break,
                Some(id) = datasets.recv() => Pool::start(id, &engine, (&memory, &output), &mut pools),
                Some(_) = pools.join_next() => {}
            }
        }
        drop(output);
        pools.join_all().await;
        // A process that could not be killed may keep its pipe open.
        let _ = tokio::time::timeout(Duration::from_millis(500), written).await;
    });
    sender
}

/// The wait after this many failures in a row. The first costs nothing.
fn back_off(failures: u32) -> Duration {
    match failures.checked_sub(2) {
        None => Duration::ZERO,
        Some(doublings) => {
            (Duration::from_millis(100) * (1 << doublings.min(10))).min(Duration::from_secs(30))
        }
    }
}

impl Pool {
    fn start(
        id: DatasetId,
        engine: &Arc<Engine>,
        (memory, output): (&Arc<Memory>, &Forwarder),
        tasks: &mut JoinSet<()>,
    ) {
        let (lanes, wanted) = mpsc::unbounded_channel();
        let (config, retired) = engine.with(|state, _| {
            let dataset = &mut state.datasets[id.0];
            dataset.lane_requests = Some(lanes);
            (dataset.config.clone(), dataset.stopping.subscribe())
        });
        let pool = Self {
            dataset: id,
            config,
            retired,
            engine: engine.clone(),
            memory: memory.clone(),
            output: output.clone(),
            seating: watch::Sender::new(None),
            pickled: Arc::default(),
        };
        tasks.spawn(lanes::fill_all(pool.clone(), wanted));
        tasks.spawn(pool.supervise());
    }

    fn config(&self) -> &DatasetConfig {
        &self.config
    }

    fn is_stopping(&self) -> bool {
        self.engine.is_stopping() || *self.retired.borrow()
    }

    /// Ends when the coordinator starts to stop, or the dataset is retired.
    async fn stopped(&self) {
        let mut retired = self.retired.clone();
        tokio::select! {
            () = self.engine.stopped() => {}
            _ = retired.wait_for(|&retired| retired) => {}
        }
    }

    fn is_ready(&self) -> bool {
        self.build().is_some()
    }

    fn build(&self) -> Option<Arc<Build>> {
        self.engine.with(|state, _| state.datasets[self.dataset.0].build().cloned())
    }

    /// What stands in brackets before a process's lines. It names the dataset if there are several.
    fn label(&self, process: &str) -> String {
        match self.engine.with(|state, _| state.served().count()) {
            1 => process.to_owned(),
            _ => format!("{}/{process}", self.config().name),
        }
    }

    async fn supervise(self) {
        let name = &self.config().name;
        let mut start = self.config().options.start;
        let mut failures = 0;
        // What is left of old trees, which may take the grace time to end.
        let mut sweeps = JoinSet::new();
        loop {
            self.engine
                .with(|state, _| state.datasets[self.dataset.0].spawns = start == Start::Spawn);
            let (end, worked) = tree::run(&self, start, &mut sweeps).await;
            failures = if worked { 1 } else { failures + 1 };
            let verdict = match end {
                End::Stopped => break,
                End::Unforkable(hazard) => {
                    tracing::info!("{name:?} {hazard}, so each worker builds its own copy");
                    (start, failures) = (Start::Spawn, 0);
                    None
                }
                End::StuckAfterFork => {
                    launch::stop_forking_host(&self).await;
                    (start, failures) = (Start::Spawn, 0);
                    None
                }
                End::Killed(death) => (failures >= KILLED_STARTS).then(|| death.to_string()),
                End::NotBuilt(reason) if self.is_ready() && failures < FAILED_STARTS => {
                    tracing::warn!("{name:?} could not be built again: {}", printable(&reason));
                    None
                }
                End::NotBuilt(reason) | End::NoWorkers(reason) => Some(reason),
            };
            let mut delay = back_off(failures);
            if let Some(reason) = verdict.map(seccomp::explain) {
                delay = back_off(failures + 4);
                let error = printable(&self.config.error(&reason).to_string());
                if self.engine.set_condition(self.dataset, Condition::Failed(reason)) {
                    tracing::error!("{error}");
                    if *self.retired.borrow() {
                        tracing::error!("the reload of {name:?} has failed, so it stays as it was");
                        break;
                    }
                }
                tracing::info!("trying {name:?} again in {}", humantime::format_duration(delay));
            }
            while sweeps.try_join_next().is_some() {}
            if tokio::time::timeout(delay, self.stopped()).await.is_ok() {
                break;
            }
        }
        sweeps.join_all().await;
    }

    /// Publishes a death that concerns no shard.
    fn record(&self, death: &Death) -> WorkerDied {
        let report = self.engine.with(|state, _| {
            let report = death.report(self, state.datasets[self.dataset.0].deaths.next_id(), None);
            state.datasets[self.dataset.0].rebuilding |= !matches!(death.role, Role::Worker(_));
            state.record_death(self.dataset, report.clone());
            report
        });
        log(&report);
        report
    }
}

fn log(report: &WorkerDied) {
    let WorkerDied { dataset, pid, signal_name: signal, sample, file, .. } = report;
    tracing::warn!(dataset, pid, signal, sample, file, "WorkerDied: {report}");
}
