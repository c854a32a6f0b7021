//! Gives each reading of a lane a seat of its own, for as long as it is read.

use shardfeed_proto::v1::read_response;
use tokio::{sync::mpsc, task::JoinSet};

use super::{
    Pool,
    seat::{Seat, Serves},
};
use crate::dataset::LaneRequest;

pub(super) async fn fill_all(pool: Pool, mut wanted: mpsc::UnboundedReceiver<LaneRequest>) {
    let mut lanes = JoinSet::new();
    loop {
        tokio::select! {
            Some(lane) = wanted.recv() => drop(lanes.spawn(fill(pool.clone(), lane))),
            Some(_) = lanes.join_next() => {}
            () = pool.stopped() => break,
        }
    }
    lanes.join_all().await;
}

/// Keeps a worker in the lane, in whichever tree there is.
async fn fill(pool: Pool, LaneRequest { stream, pool: joins, index, mut until }: LaneRequest) {
    let mut trees = pool.seating.subscribe();
    loop {
        let seating = tokio::select! {
            biased;
            _ = until.changed() => break,
            () = pool.stopped() => break,
            tree = trees.wait_for(Option::is_some) => tree.ok().and_then(|tree| tree.clone()),
        };
        let Some(seating) = seating else { break };
        let seat =
            Seat { pool: pool.clone(), seating, index, joins, serves: Serves::Lane(until.clone()) };
        if let Some(reason) = seat.fill().await {
            let failure = pool.config().failure(&reason);
            let notice = read_response::Kind::Failure(Box::new(failure));
            pool.engine.with(|state, _| {
                state.readers.get_mut(&stream).map(|reader| reader.notify(notice))
            });
            tokio::select! {
                _ = until.changed() => {}
                () = pool.stopped() => {}
            }
        }
    }
    pool.engine.with(|state, _| state.scheduler.remove_pool(joins));
}
