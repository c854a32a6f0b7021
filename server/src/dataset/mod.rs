//! What the coordinator knows of one dataset.

mod build;
mod deaths;
mod files;
mod parts;
mod times;
mod trainers;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use shardfeed_proto::channel::Indexing;
use tokio::sync::{mpsc::UnboundedSender, watch};

pub use self::{
    build::{Build, Kind},
    files::Files,
    parts::Parts,
    trainers::Waiting,
};
use self::{deaths::Deaths, times::SampleTimes, trainers::Trainers};
use crate::{
    config::DatasetConfig,
    ids::{PoolId, StreamId},
    meter::Rate,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Served,
    /// It takes the place of the one with its name once it is ready.
    Successor,
    /// A reload has replaced or removed it.
    Retired,
}

/// Of batches.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub sent: u64,
    /// Sent, and made for another read.
    pub shared: u64,
    /// A queue's, whose consumers have died.
    pub redelivered: u64,
    pub lost: u64,
}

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
    pub config: Arc<DatasetConfig>,
    pub role: Role,
    /// Turns true when its pool is to end.
    pub stopping: watch::Sender<bool>,
    pub required: bool,
    /// The server is not ready because of it.
    pub is_awaited: bool,
    /// Counts the changes after which its batches may differ.
    pub generation: u64,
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
    pub counts: Counts,
    pub trainers: Trainers,
    pub times: SampleTimes,
    /// Of the workers that are gone.
    pub busy_seconds: f64,
    pub pools: Pools,
    pub lane_requests: Option<UnboundedSender<LaneRequest>>,
    /// How many of those requests stand, for each client.
    pub lane_workers: BTreeMap<u64, usize>,
    /// For a source made of files.
    pub indexing: Indexing,
}

impl Dataset {
    pub fn new(config: DatasetConfig, role: Role, pools: Pools, now: Instant) -> Self {
        Self {
            required: config.required,
            config: config.into(),
            role,
            stopping: watch::Sender::new(false),
            is_awaited: role == Role::Served,
            generation: 0,
            condition: Condition::Starting,
            rebuilding: false,
            spawns: false,
            first_build: None,
            deaths: Deaths::new(),
            samples: Rate::new(now),
            bytes: Rate::new(now),
            counts: Counts::default(),
            trainers: Trainers::new(now),
            times: SampleTimes::default(),
            busy_seconds: 0.0,
            pools,
            lane_requests: None,
            lane_workers: BTreeMap::new(),
            indexing: Indexing::default(),
        }
    }

    pub fn build(&self) -> Option<&Arc<Build>> {
        if let Condition::Ready(build) = &self.condition { Some(build) } else { None }
    }

    pub fn files(&self) -> Option<&Arc<Files>> {
        if let Kind::Files(files) = &self.build()?.kind { Some(files) } else { None }
    }

    /// A dataset that is not required holds the server back only until it has been tried.
    pub fn set_required(&mut self, required: bool) {
        self.required = required;
        self.is_awaited &= match self.condition {
            Condition::Starting => true,
            Condition::Ready(_) => false,
            Condition::Failed(_) => required,
        };
    }
}
