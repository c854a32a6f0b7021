//! Gives each reading of a lane a seat of its own, for as long as it is read.

use shardfeed_proto::v1::read_response;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

use super::{Pool, seat::Seat};
use crate::ids::{PoolId, StreamId};

/// A lane's wish for a worker. Each reading of a lane gets a fresh copy of the dataset that way.
#[derive(Debug)]
pub struct LaneSeat {
    pub stream: StreamId,
    pub crew: PoolId,
    pub index: u32,
    pub until: watch::Receiver<()>,
}

pub(super) async fn fill_all(pool: Pool, mut wanted: mpsc::UnboundedReceiver<LaneSeat>) {
    let mut lanes = JoinSet::new();
    loop {
        tokio::select! {
            Some(lane) = wanted.recv() => drop(lanes.spawn(fill(pool.clone(), lane))),
            Some(_) = lanes.join_next() => {}
            () = pool.engine.stopped() => return,
        }
    }
}

/// Keeps a worker in the lane, in whichever tree there is.
async fn fill(pool: Pool, LaneSeat { stream, crew, index, mut until }: LaneSeat) {
    let mut trees = pool.seating.subscribe();
    loop {
        let seating = tokio::select! {
            biased;
            _ = until.changed() => break,
            tree = trees.wait_for(Option::is_some) => tree.ok().and_then(|tree| tree.clone()),
        };
        let Some(seating) = seating else { break };
        let seat = Seat { pool: pool.clone(), seating, index, crew, until: Some(until.clone()) };
        if let Some(reason) = seat.fill().await {
            let failure = pool.engine.dataset_failure(pool.id, &reason);
            let notice = read_response::Kind::Failure(Box::new(failure));
            pool.engine.with(|state, _| {
                state.readers.get_mut(&stream).map(|reader| reader.notify(notice))
            });
            let _ = until.changed().await;
        }
    }
    pool.engine.with(|state, _| state.scheduler.remove_pool(crew));
}
