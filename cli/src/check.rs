//! `shardfeed serve --check`

use std::{
    future::poll_fn,
    io::{self, Write},
};

use anyhow::{anyhow, bail, ensure};
use shardfeed_proto::{
    Pacing,
    v1::{Dataset, DatasetState, Failure, ReadRequest, Run, failure, read_response::Kind},
};
use shardfeed_server::{Coordinator, Response};
use shardfeed_sys::lines::printable;

use crate::progress;

/// Prints a line for each dataset, and fails if any does.
pub async fn run(coordinator: &Coordinator) -> anyhow::Result<()> {
    progress::follow_indexing(coordinator).await;
    let mut failed = Vec::new();
    for dataset in coordinator.status().datasets.into_iter().filter_map(|one| one.dataset) {
        let verdict = check(coordinator, &dataset).await.unwrap_or_else(|error| {
            failed.push(format!("{:?}", dataset.name));
            format!("failed: {error:#}").replace('\n', "\n  ")
        });
        writeln!(io::stdout(), "{}", printable(&format!("{}: {verdict}", dataset.name)))?;
    }
    ensure!(failed.is_empty(), "cannot serve {}", failed.join(", "));
    Ok(())
}

async fn check(coordinator: &Coordinator, dataset: &Dataset) -> anyhow::Result<String> {
    if dataset.state() != DatasetState::Ready {
        bail!("{}", dataset.error.clone().unwrap_or_default().message);
    }
    let mut request = ReadRequest { dataset: dataset.name.clone(), ..ReadRequest::default() };
    let size = match dataset.lanes {
        0 if dataset.samples() == 0 => return Ok("ok, but it has no samples".into()),
        0 => {
            request.runs.push(Run { first: 0, size: 1, stride: 1, count: 1 });
            format!("{} samples", dataset.samples())
        }
        lanes => {
            request.batch_size = 1;
            format!("iterable in {lanes} lanes")
        }
    };
    let Some(failure) = first_batch(coordinator, &request).await? else {
        return Ok(format!("ok, {size}"));
    };
    // No sample is to blame, so it may be meant for trainers that collate by themselves.
    let is_of_batch =
        matches!(&failure.kind, Some(failure::Kind::SampleError(it)) if it.sample.is_none());
    let uncollated = ReadRequest { uncollated: true, ..request };
    if is_of_batch
        && !coordinator.has_collate(&dataset.name)
        && first_batch(coordinator, &uncollated).await?.is_none()
    {
        return Ok(format!("ok, {size}, but only with batch_size=None: {failure}"));
    }
    bail!("{failure}")
}

/// Why there is none, if the dataset has a fault.
async fn first_batch(
    coordinator: &Coordinator,
    request: &ReadRequest,
) -> anyhow::Result<Option<Box<Failure>>> {
    let mut read = coordinator.read_in_process(request, Pacing::Ahead(1))?;
    loop {
        match poll_fn(|cx| read.poll(cx, u64::MAX)).await.map_err(|error| anyhow!(error))? {
            Response::Batch(..) | Response::Other(Kind::End(_)) => return Ok(None),
            Response::Other(Kind::Failure(failure)) => return Ok(Some(failure)),
            Response::Chunk(_) | Response::Other(_) => {}
        }
    }
}
