//! `shardfeed demo`

use std::{
    io::{self, Write},
    num::NonZero,
};

use anyhow::{Context, bail, ensure};
use shardfeed_client::{Batch, Connection, Loader, Options, quiet};
use shardfeed_proto::v1::node::Kind;
use shardfeed_server::{DatasetConfig, DatasetOptions, Template, grpc};
use shardfeed_sys::process::PidFd;

use crate::{
    Host, read, serve,
    settings::{DEFAULT_GRACE, Settings},
};

const BATCH_SIZE: u64 = 100;

pub fn run(host: &Host) -> anyhow::Result<()> {
    let dataset = DatasetConfig {
        name: "demo".into(),
        source: String::new(),
        template: Template::Command(host.template()),
        pinned: false,
        required: false,
        last_batch_time: Default::default(),
        options: DatasetOptions { workers: NonZero::new(3).expect("not 0"), ..Default::default() },
    };
    let settings = Settings {
        listen: vec![grpc::Address::Tcp(([127, 0, 0, 1], 0).into())],
        admin: None,
        policy: Default::default(),
        log_format: Default::default(),
        buffer: 8 << 20,
        grace: DEFAULT_GRACE,
        datasets: vec![dataset],
    };
    let runtime = tokio::runtime::Runtime::new()?;
    let server = runtime.block_on(serve::start(settings, host))?;
    let result = show(&server.addresses[0].to_string());
    runtime.block_on(server.coordinator.stop());
    result
}

fn show(address: &str) -> anyhow::Result<()> {
    let mut out = io::stdout();
    let options = Options { batch_size: Some(BATCH_SIZE), shuffle: true, ..Options::default() };
    let loader = Loader::connect(Connection::to(address), "demo", options, &mut quiet)?;
    let length = loader.samples().unwrap_or(0);
    let pids: Vec<_> = loader.workers(&mut quiet)?.iter().map(|worker| worker.pid).collect();
    let victim = *pids.first().context("no worker has started")?;
    let handle = PidFd::open(victim)?;
    writeln!(out, "Serving {} samples on {address}, from workers {pids:?}.", length)?;

    writeln!(out, "\nReading a shuffled epoch over gRPC:")?;
    let undisturbed = read::epoch(&loader, 0, |_, _| Ok(()))?;
    writeln!(out, "{undisturbed}")?;

    writeln!(out, "\nReading it again, and killing pid {victim} on the way:")?;
    let mut seen = Vec::new();
    let disturbed = read::epoch(&loader, 0, |step, batch| {
        if step == 10 {
            handle.signal(libc::SIGKILL);
        }
        seen.extend(indices(batch)?);
        Ok(())
    })?;
    writeln!(out, "{disturbed}")?;

    seen.sort_unstable();
    ensure!(
        loader.failures(&mut quiet)?.iter().any(|death| death.pid == victim),
        "no death was reported"
    );
    ensure!(seen.into_iter().eq(0..length), "some samples did not come exactly once");
    ensure!(disturbed.checksum == undisturbed.checksum, "the two epochs differ");
    Ok(writeln!(out, "\nThe epoch is whole: each sample came once, and the checksums are equal.")?)
}

fn indices(batch: &Batch) -> anyhow::Result<impl Iterator<Item = u64>> {
    if let Some(Kind::List(fields)) = &batch.root().kind
        && let Some(Kind::Tensor(indices)) = fields.items.last().and_then(|last| last.kind.as_ref())
    {
        let (numbers, _) = batch.bytes(indices.data.unwrap_or_default()).as_chunks();
        return Ok(numbers.iter().map(|bytes| u64::from_le_bytes(*bytes)));
    }
    bail!("a batch has no indices")
}
