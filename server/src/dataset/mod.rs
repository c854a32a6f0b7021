//! What the coordinator knows of one dataset.

mod build;
mod deaths;
mod files;
mod parts;

use std::{sync::Arc, time::Instant};

use shardfeed_proto::{channel::Indexing, v1::TrainerTime};
use tokio::sync::{mpsc::UnboundedSender, watch};

use self::deaths::Deaths;
pub use self::{
    build::{Build, Kind},
    files::Files,
    parts::Parts,
};
use crate::{
    ids::{PoolId, StreamId},
    meter::Rate,
};

const LONGEST_REPORT: f64 = 86_400.0;

#[derive(Clone, Debug)]
pub enum Condition {
    /// Being built for the first time.
    Starting,
    /// It stays so while its pool is restarted.
    Ready(Arc<Build>),
    Failed(String),
}

/// The scheduler's pools that a dataset's standing workers are in.
#[derive(Debug)]
pub enum Pools {
    Shared(PoolId),
    /// Each worker has one to itself, and takes only the batches of its own lane.
    Pinned(Vec<PoolId>),
}

/// A lane's wish for a worker. Each reading of a lane gets a fresh copy of the dataset that way.
#[derive(Debug)]
pub struct LaneRequest {
    pub stream: StreamId,
    pub pool: PoolId,
    pub index: u32,
    /// Closes when the lane is no longer read.
    pub until: watch::Receiver<()>,
}

#[derive(Debug)]
pub struct Dataset {
    pub condition: Condition,
    /// It is ready, but its template has died and no worker has come since.
    pub rebuilding: bool,
    /// Each worker builds its own copy.
    pub spawns: bool,
    /// The revision and details of its first build.
    pub first_build: Option<(String, String)>,
    pub deaths: Deaths,
    pub samples: Rate,
    pub bytes: Rate,
    pub batches: u64,
    /// Of the reads that have closed or that report their own, and of the workers that are gone.
    pub trainers: Waiting,
    pub busy_seconds: f64,
    /// The seconds that trainers have lately reported, and the part of them in which they waited.
    pub reported: [Rate; 2],
    pub pools: Pools,
    pub lane_requests: Option<UnboundedSender<LaneRequest>>,
    /// How many of those requests stand.
    pub lane_workers: usize,
    /// For a source made of files.
    pub indexing: Indexing,
}

impl Dataset {
    pub fn new(pools: Pools, now: Instant) -> Self {
        Self {
            condition: Condition::Starting,
            rebuilding: false,
            spawns: false,
            first_build: None,
            deaths: Deaths::new(),
            samples: Rate::new(now),
            bytes: Rate::new(now),
            batches: 0,
            trainers: Waiting::default(),
            busy_seconds: 0.0,
            reported: [Rate::new(now); 2],
            pools,
            lane_requests: None,
            lane_workers: 0,
            indexing: Indexing::default(),
        }
    }

    pub fn build(&self) -> Option<&Arc<Build>> {
        if let Condition::Ready(build) = &self.condition { Some(build) } else { None }
    }

    pub fn files(&self) -> Option<&Arc<Files>> {
        if let Kind::Files(files) = &self.build()?.kind { Some(files) } else { None }
    }

    /// The numbers are a client's, and may be anything.
    pub fn note_trainer(&mut self, time: TrainerTime, now: Instant) {
        let TrainerTime { seconds, waited_seconds: waited } = time;
        if (0.0..=LONGEST_REPORT).contains(&seconds) && waited >= 0.0 {
            let waited = waited.min(seconds);
            self.trainers = self.trainers + Waiting { seconds, waited };
            self.reported[0].add(seconds, now);
            self.reported[1].add(waited, now);
        }
    }
}

/// Trainers' time in a pass, and the part of it in which no batch was ready.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waiting {
    pub seconds: f64,
    pub waited: f64,
}

impl std::ops::Add for Waiting {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { seconds: self.seconds + other.seconds, waited: self.waited + other.waited }
    }
}
