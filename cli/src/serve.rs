//! `shardfeed serve`

use std::{io, sync::Arc, thread, time::Duration};

use anyhow::{Context, anyhow};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use shardfeed_server::{
    Config, Coordinator,
    admin::{Admin, OpenTo},
    grpc::{self, Access, Address, Connections, Guard, Listener},
};
use shardfeed_sys::{
    lines::{Stream, printable},
    log::{Log, print},
    seccomp,
};
use tokio::{
    runtime,
    signal::unix::{SignalKind, signal},
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, timeout_at},
};

use crate::{
    Host, check,
    log::{self, LogFormat},
    progress,
    settings::{Flags, Settings},
    socket_keeper,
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
pub fn run(flags: Flags, host: &Host) -> u8 {
    let given = flags.log_format();
    let (written, flags) = (flags.clone(), flags.with_file());
    let log_format = flags.as_ref().map_or(given, Flags::log_format);
    let log = log_format.install();
    let result = flags.and_then(|flags| {
        let settings = flags.resolve(host)?;
        seccomp::check().map_err(anyhow::Error::msg)?;
        // Workers need most of the CPUs, and a spare thread only moves a busy connection about.
        let threads = std::thread::available_parallelism().map_or(1, |cpus| cpus.get().div_ceil(2));
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("shardfeed")
            .enable_all()
            .build()?;
        let result = match written.check {
            true => runtime.block_on(only_check(settings, host, log.clone())),
            false => runtime.block_on(serve(&written, settings, host, log.clone())),
        };
        runtime.shutdown_background();
        result
    });
    match (&result, log_format) {
        (Ok(()), _) => {}
        (Err(error), LogFormat::Json) => tracing::error!("{error:#}"),
        (Err(error), LogFormat::Text) => log.add_own(&format!("error: {error:#}\n")),
    }
    log::flush(&log);
    result.is_err().into()
}

/// It binds no address, so it can run beside a server with the same config.
async fn only_check(settings: Settings, host: &Host, log: Log) -> anyhow::Result<()> {
    Guard::new(settings.policy.clone()).map_err(|error| anyhow!(error))?;
    let coordinator = start_coordinator(settings, host, log);
    let verdict = check::run(&coordinator).await;
    coordinator.stop().await;
    verdict
}

/// `flags` are without what the config file says.
async fn serve(flags: &Flags, settings: Settings, host: &Host, log: Log) -> anyhow::Result<()> {
    let mut hangup = signal(SignalKind::hangup())?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (grace, fixed) = (settings.grace, settings.fixed());
    let Running { coordinator, addresses, admin, access, serving } =
        start_with_log(settings, host, log.clone()).await?;
    let listeners = addresses.iter().map(|address| format!("listening on {address}\n"));
    let lines = listeners.chain(admin.map(|address| format!("admin on {address}\n"))).collect();
    let announcing = announce(coordinator.clone(), log, lines)?;
    loop {
        tokio::select! {
            _ = terminate.recv() => break tracing::info!("stopping on SIGTERM"),
            _ = interrupt.recv() => break tracing::info!("stopping on SIGINT"),
            _ = hangup.recv() => {}
        }
        if let Err(error) = reload(flags, host, &fixed, (&coordinator, &access)) {
            coordinator.note_failed_reload();
            tracing::error!("keeping the old config: {}", printable(&format!("{error:#}")));
        }
    }
    drop(announcing);

    // The keepers see to whatever is left at the deadline, without us.
    let (now, deadline) = (Instant::now(), Instant::now() + grace - EXIT_MARGIN.min(grace / 2));
    let _ = tokio::join!(
        timeout_at(deadline, coordinator.stop()),
        timeout_at(deadline.min(now + DRAIN), serving)
    );
    Ok(())
}

/// Changes nothing if it fails.
fn reload(
    flags: &Flags,
    host: &Host,
    fixed: &[(&str, String)],
    (coordinator, access): (&Coordinator, &Access),
) -> anyhow::Result<()> {
    let settings = flags.clone().with_file()?.resolve(host)?;
    let changed = settings.fixed().into_iter().filter(|new| !fixed.contains(new));
    access.replace(settings.policy.clients).map_err(|error| anyhow!(error))?;
    for (option, _) in changed {
        tracing::warn!("the change to {option} needs a restart");
    }
    coordinator.reload(settings.datasets);
    tracing::info!("read the config again on SIGHUP");
    Ok(())
}

/// Shows the indexing, and then prints `lines`, unless the result is dropped first. It has a thread
/// of its own, since nobody may be reading stdout or the terminal.
fn announce(coordinator: Coordinator, log: Log, lines: String) -> io::Result<oneshot::Sender<()>> {
    let (wanted, unwanted) = oneshot::channel();
    let runtime = runtime::Builder::new_current_thread().enable_time().build()?;
    let announce = async move {
        tokio::select! {
            biased;
            _ = unwanted => {}
            () = progress::follow_indexing(&coordinator) => {
                // Whoever has read the address finds the start in the log.
                log::flush(&log);
                let _ = print(Stream::Stdout, &lines);
            }
        }
    };
    thread::Builder::new()
        .name("shardfeed-start".into())
        .spawn(move || runtime.block_on(announce))?;
    Ok(wanted)
}

pub struct Running {
    pub coordinator: Coordinator,
    pub addresses: Vec<Address>,
    admin: Option<Address>,
    access: Arc<Access>,
    serving: JoinHandle<()>,
}

/// Starts a server that logs only what its pools print.
pub async fn start(settings: Settings, host: &Host) -> anyhow::Result<Running> {
    let log = settings.log_format.open();
    start_with_log(settings, host, log).await
}

/// Reads the secrets and binds first, so that a mistake is found before any dataset is built.
async fn start_with_log(settings: Settings, host: &Host, log: Log) -> anyhow::Result<Running> {
    let connections = Connections::new(connection_limit(&settings)?);
    let guard = Guard::new(settings.policy.clone()).map_err(|error| anyhow!(error))?;
    let bind = async |address: &Address| {
        Listener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
    };
    let socket_file = |address: &Address| match address {
        Address::Unix(path) => Some(path.clone()),
        Address::Tcp(_) => None,
    };
    let socket_files: Vec<_> =
        settings.listen.iter().chain(&settings.admin).filter_map(socket_file).collect();
    if !socket_files.is_empty() {
        socket_keeper::start(host.keeper(), socket_files).context("cannot start a keeper")?;
    }
    let mut listeners = Vec::new();
    for address in &settings.listen {
        listeners.push(bind(address).await?);
    }
    let admin_listener = match &settings.admin {
        Some(address) => Some(bind(address).await?),
        None => None,
    };
    let (access, open_to) = (guard.access.clone(), open_to(&settings));
    let coordinator = start_coordinator(settings, host, log);

    let admin = admin_listener.map(|listener| {
        let address = listener.address().clone();
        tracing::info!("answering probes, admin on {address}");
        let (coordinator, connections, access) =
            (coordinator.clone(), connections.clone(), access.clone());
        tokio::spawn(Admin { coordinator, connections, access, open_to }.serve(listener));
        address
    });
    let addresses = listeners.iter().map(|listener| listener.address().clone()).collect();
    let serving = tokio::spawn(grpc::serve(coordinator.clone(), listeners, guard, connections));
    Ok(Running { coordinator, addresses, admin, access, serving })
}

fn start_coordinator(settings: Settings, host: &Host, output: Log) -> Coordinator {
    let Settings { buffer, grace, datasets, .. } = settings;
    Coordinator::start(
        Config { buffer, grace, keeper: host.keeper(), pickles: false, output },
        datasets,
    )
}

fn open_to(settings: &Settings) -> OpenTo {
    let needs_certificate = settings.policy.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some());
    let each = settings.listen.iter().map(|address| match address {
        Address::Tcp(_) if needs_certificate => OpenTo::Nobody,
        Address::Tcp(address) if address.ip().to_canonical().is_loopback() => OpenTo::ThisMachine,
        Address::Tcp(_) => OpenTo::Anybody,
        Address::Unix(_) => OpenTo::Nobody,
    });
    each.max().unwrap_or(OpenTo::Nobody)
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
