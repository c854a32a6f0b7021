//! `shardfeed serve`

use std::{
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use shardfeed_server::{
    Config, Coordinator,
    grpc::{self, Address, Listener},
};
use tokio::{
    runtime,
    signal::unix::{SignalKind, signal},
    time::{Instant, timeout_at},
};

use crate::{
    Host, progress,
    settings::{Flags, Settings},
};

/// How long connections get to take their last status before the server exits without them.
const DRAIN: Duration = Duration::from_secs(1);

/// The part of the grace time that is kept for exiting.
const EXIT_MARGIN: Duration = Duration::from_millis(200);

pub fn run(flags: Flags, host: &Host) -> anyhow::Result<()> {
    let settings = flags.resolve(host)?;
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    // Each worker takes five descriptors, and each trainer two.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most.min(1 << 16), most);

    let runtime =
        runtime::Builder::new_multi_thread().thread_name("shardfeed").enable_all().build()?;
    let result = runtime.block_on(serve(settings, host));
    runtime.shutdown_background();
    result
}

async fn serve(settings: Settings, host: &Host) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let grace = settings.grace;
    let (coordinator, listeners) = start(settings, host).await?;
    let addresses: Vec<_> = listeners.iter().map(|listener| listener.address().clone()).collect();
    let serving = tokio::spawn(grpc::serve(coordinator.clone(), listeners));

    let announce = async {
        progress::follow_indexing(&coordinator).await;
        for address in addresses {
            // Nobody may be reading it.
            let _ = writeln!(io::stdout(), "listening on {address}");
        }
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

/// Binds first, so that a port in use is found before any dataset is built.
pub async fn start(
    settings: Settings,
    host: &Host,
) -> anyhow::Result<(Coordinator, Vec<Listener>)> {
    let (mut listeners, mut socket_files) = (Vec::new(), Vec::new());
    for address in &settings.listen {
        listeners.push(
            Listener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?,
        );
        if let Address::Unix(path) = address {
            socket_files.push(path.clone());
        }
    }
    let coordinator = Coordinator::start(Config {
        datasets: settings.datasets,
        buffer: settings.buffer,
        grace: settings.grace,
        keeper: host.keeper(),
        socket_files,
        private: false,
        // Our own stdout is for programs that wait for the address.
        output: Arc::new(|_, lines| drop(io::stderr().write_all(lines.as_bytes()))),
    })?;
    Ok((coordinator, listeners))
}
