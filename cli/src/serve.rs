//! `shardfeed serve`

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, anyhow};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use shardfeed_server::{
    Config, Coordinator, admin,
    grpc::{self, Address, Connections, Guard, Listener},
};
use tokio::{
    runtime,
    signal::unix::{SignalKind, signal},
    task::JoinHandle,
    time::{Instant, timeout_at},
};

use crate::{
    Host,
    log::LogFormat,
    progress,
    settings::{Flags, Settings},
};

/// How long connections get to take their last status before the server exits without them.
const DRAIN: Duration = Duration::from_secs(1);
/// The part of the grace time that is kept for exiting.
const EXIT_MARGIN: Duration = Duration::from_millis(200);

/// Descriptors that connections must leave, so that a dead worker can always be replaced.
const DESCRIPTORS: u64 = 32;
const DESCRIPTORS_PER_WORKER: u64 = 8;
const LEAST_CONNECTIONS: u64 = 8;

/// Returns the exit code.
pub fn run(flags: Flags, host: &Host) -> anyhow::Result<u8> {
    let given = flags.log_format();
    let flags = flags.with_file();
    let log_format = flags.as_ref().map_or(given, Flags::log_format);
    log_format.install();
    let result = flags.and_then(|flags| {
        let settings = flags.resolve(host)?;
        // Workers need most of the CPUs, and a spare thread only moves a busy connection about.
        let threads = std::thread::available_parallelism().map_or(1, |cpus| cpus.get().div_ceil(2));
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("shardfeed")
            .enable_all()
            .build()?;
        let result = runtime.block_on(serve(settings, host));
        runtime.shutdown_background();
        result
    });
    match result {
        Err(error) if log_format == LogFormat::Json => {
            tracing::error!("{error:#}");
            Ok(1)
        }
        result => result.map(|()| 0),
    }
}

async fn serve(settings: Settings, host: &Host) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let grace = settings.grace;
    let Running { coordinator, addresses, admin, serving } = start(settings, host).await?;
    let announce = async {
        progress::follow_indexing(&coordinator).await;
        let listeners = addresses.iter().map(|address| format!("listening on {address}\n"));
        let lines: String =
            listeners.chain(admin.map(|address| format!("admin on {address}\n"))).collect();
        // Nobody may be reading it.
        let _ = io::stdout().write_all(lines.as_bytes());
        std::future::pending().await
    };
    tokio::select! {
        _ = terminate.recv() => tracing::info!("stopping on SIGTERM"),
        _ = interrupt.recv() => tracing::info!("stopping on SIGINT"),
        () = announce => {}
    }

    // The keepers see to whatever is left at the deadline, without us.
    let (now, deadline) = (Instant::now(), Instant::now() + grace - EXIT_MARGIN.min(grace / 2));
    let _ = tokio::join!(
        timeout_at(deadline, coordinator.stop()),
        timeout_at(deadline.min(now + DRAIN), serving)
    );
    Ok(())
}

pub struct Running {
    pub coordinator: Coordinator,
    pub addresses: Vec<Address>,
    admin: Option<Address>,
    serving: JoinHandle<()>,
}

/// Reads the secrets and binds first, so that a mistake is found before any dataset is built.
pub async fn start(settings: Settings, host: &Host) -> anyhow::Result<Running> {
    let connections = Connections::new(connection_limit(&settings)?);
    let guard = Guard::new(settings.policy).map_err(|error| anyhow!(error))?;
    let bind = async |address: &Address| {
        Listener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
    };
    let (mut listeners, mut socket_files) = (Vec::new(), Vec::new());
    for address in &settings.listen {
        listeners.push(bind(address).await?);
        if let Address::Unix(path) = address {
            socket_files.push(path.clone());
        }
    }
    let admin_listener = match &settings.admin {
        Some(address) => Some(bind(address).await?),
        None => None,
    };
    let coordinator = Coordinator::start(Config {
        datasets: settings.datasets,
        buffer: settings.buffer,
        grace: settings.grace,
        keeper: host.keeper(),
        socket_files,
        pickles: false,
        output: settings.log_format.sink(),
    })?;

    let admin = admin_listener.map(|listener| {
        let address = listener.address().clone();
        tracing::info!("answering probes, admin on {address}");
        tokio::spawn(admin::serve(coordinator.clone(), listener, connections.clone()));
        address
    });
    let addresses = listeners.iter().map(|listener| listener.address().clone()).collect();
    let serving = tokio::spawn(grpc::serve(coordinator.clone(), listeners, guard, connections));
    Ok(Running { coordinator, addresses, admin, serving })
}

/// Also raises the limit on descriptors as far as is allowed, up to a point: workers inherit it, and
/// some programs close every descriptor below it.
fn connection_limit(settings: &Settings) -> anyhow::Result<usize> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most.min(1 << 16), most);
    let workers: usize =
        settings.datasets.iter().map(|dataset| dataset.options.workers.get()).sum();
    let kept = DESCRIPTORS + DESCRIPTORS_PER_WORKER * (workers + settings.datasets.len()) as u64;
    Ok(getrlimit(Resource::RLIMIT_NOFILE)?.0.saturating_sub(kept).max(LEAST_CONNECTIONS) as usize)
}
