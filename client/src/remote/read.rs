//! Fetches the steps of a pass ahead of the trainer, over as many connections as it takes.

use std::sync::Arc;

use shardfeed_proto::v1::{
    ReadRequest, feed_service_client::FeedServiceClient, read_response::Kind,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Link, retry::Retry};
use crate::{
    Error, Warning,
    assemble::{Assembler, Delivery},
    background::Reporter,
    dial::Failed,
    missing::Missing,
    ranks::Schedule,
};

/// The bytes of batches that wait for the trainer. Two may wait whatever their size.
const PREFETCH: u64 = 16 << 20;
/// What a batch counts for at least, for its tree.
const LEAST_COST: u64 = 16 << 10;

/// The part of a pass that has not come yet.
pub struct Wanted {
    /// Without its runs.
    pub request: ReadRequest,
    pub schedule: Schedule,
    pub missing: Missing,
}

pub struct Arrival {
    pub step: u64,
    pub delivery: Delivery,
    _room: Option<OwnedSemaphorePermit>,
}

pub(super) async fn read(
    link: Arc<Link>,
    mut wanted: Wanted,
    reporter: Reporter<Arrival>,
) -> Result<(), Error> {
    let room = Arc::new(Semaphore::new(PREFETCH as usize));
    let mut retry = Retry::new(link.connection.reconnect_timeout);
    while let Err(failed) = stream(&link, &mut wanted, &room, &mut retry, &reporter).await {
        if wanted.missing.is_empty() {
            break;
        }
        link.recover(failed, &mut retry, &reporter).await?;
        link.ready(&wanted.request.dataset, &mut retry, &reporter).await?;
    }
    Ok(())
}

async fn stream(
    link: &Link,
    wanted: &mut Wanted,
    room: &Arc<Semaphore>,
    retry: &mut Retry,
    reporter: &Reporter<Arrival>,
) -> Result<(), Failed> {
    let (connection, address) = (&link.connection, link.address());
    let asked = wanted.missing.clone();
    let runs = asked.ranges().flat_map(|steps| wanted.schedule.runs(steps)).collect();
    let request = ReadRequest { runs, ..wanted.request.clone() };
    let mut responses =
        match FeedServiceClient::new(connection.dial(address).await?).read(request).await {
            Ok(response) => response.into_inner(),
            Err(status) => return Err(connection.judge(address, status).await),
        };

    let mut assembler = Assembler::new(link.recycler.clone());
    let mut permit = None;
    loop {
        let response = match responses.message().await {
            Ok(Some(response)) => response,
            Ok(None) => return Err(Failed::ForNow("the stream was cut short".into())),
            Err(status) => return Err(connection.judge(address, status).await),
        };
        retry.reset();
        let whole = match response.kind {
            Some(Kind::Batch(header)) => {
                drop(permit.take());
                let cost = header.size.clamp(LEAST_COST, PREFETCH / 2) as u32;
                permit = room.clone().acquire_many_owned(cost).await.ok();
                assembler.begin(header)?
            }
            Some(Kind::Chunk(chunk)) => assembler.add(&chunk)?,
            Some(Kind::End(_)) if wanted.missing.is_empty() => return Ok(()),
            Some(Kind::End(_)) => return Err(out_of_turn(address).into()),
            Some(Kind::Failure(failure)) => return Err((*failure).into()),
            Some(Kind::Skipped(skipped)) => {
                assembler.skip(*skipped);
                continue;
            }
            Some(Kind::Death(death)) => {
                wanted.request.deaths_after = death.id;
                reporter.warn(Warning::Death(death));
                continue;
            }
            Some(Kind::Stall(stall)) => {
                reporter.warn(Warning::Stall(stall));
                continue;
            }
            None => continue,
        };
        if let Some((index, delivery)) = whole {
            let in_turn =
                |step: &u64| wanted.request.unordered || wanted.missing.nth(0) == Some(*step);
            let step = asked.nth(index).filter(in_turn).filter(|&step| wanted.missing.remove(step));
            let step = step.ok_or_else(|| out_of_turn(address))?;
            let allowance = &mut wanted.request.max_skipped;
            *allowance = allowance.saturating_sub(delivery.skipped.len() as u64);
            reporter.send(Arrival { step, delivery, _room: permit.take() });
        }
    }
}

fn out_of_turn(address: &str) -> Error {
    Error::Other(format!("{address} did not send the batches that were asked for"))
}
