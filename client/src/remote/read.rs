//! Fetches the steps of a pass ahead of the trainer, over as many connections as it takes.

use std::sync::Arc;

use shardfeed_proto::v1::{feed_service_client::FeedServiceClient, read_response::Kind};
use tokio::sync::Semaphore;

use super::{Link, retry::Retry};
use crate::{
    Error,
    background::Reporter,
    dial::Failed,
    intake::{Arrival, Intake, Intaken, Wanted},
};

/// The bytes of batches that wait for the trainer. Two may wait whatever their size.
const PREFETCH: u64 = 16 << 20;
/// What a batch counts for at least, for its tree.
const LEAST_COST: u64 = 16 << 10;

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
    let (mut intake, request) = Intake::start(wanted, link.recycler.clone());
    // A queue's item is always read to its end, so it cannot block the connection for other calls.
    let kept = link.current.lock().unwrap().1.clone().filter(|_| wanted.course.is_queue());
    let channel = match kept {
        Some(channel) => channel,
        None => connection.dial(address).await?,
    };
    let mut responses = match FeedServiceClient::new(channel).read(request).await {
        Ok(response) => response.into_inner(),
        Err(status) => return Err(connection.judge(address, status).await),
    };

    let mut permit = None;
    let mut last = None;
    loop {
        let response = match responses.message().await {
            Ok(Some(response)) => response,
            Ok(None) if wanted.missing.is_empty() => break,
            Ok(None) => return Err(Failed::ForNow("the stream was cut short".into())),
            Err(_) if wanted.missing.is_empty() => break,
            Err(status) => return Err(connection.judge(address, status).await),
        };
        retry.reset();
        let Some(response) = response.kind else { continue };
        if let Kind::Batch(header) = &response {
            drop(permit.take());
            let cost = header.size.clamp(LEAST_COST, PREFETCH / 2) as u32;
            permit = room.clone().acquire_many_owned(cost).await.ok();
        }
        match intake.take(response, wanted)? {
            Intaken::Nothing | Intaken::Done => {}
            Intaken::Warning(warning) => reporter.warn(warning),
            // Whoever gets it drops this task. If that reset each of a queue's calls, the server
            // would take it for an attack.
            Intaken::Arrival(arrival) if wanted.course.is_queue() => last = Some(arrival),
            Intaken::Arrival(arrival) => reporter.send(Arrival { room: permit.take(), ..arrival }),
        }
    }
    last.into_iter().for_each(|arrival| reporter.send(arrival));
    Ok(())
}
