//! What a coordinator is started with.

use std::{ffi::OsString, io, os::fd::OwnedFd, sync::mpsc, time::Duration};

pub use shardfeed_options::{DatasetOptions, Start};
use shardfeed_sys::log::Log;
use tokio::sync::oneshot;

pub struct Config {
    pub datasets: Vec<DatasetConfig>,
    /// The bytes of finished batches that may wait for their readers.
    pub buffer: u64,
    /// The time between SIGTERM and SIGKILL when a pool is ended.
    pub grace: Duration,
    /// The command that runs a keeper. It gets a descriptor's number as a further argument.
    pub keeper: Vec<OsString>,
    /// Takes the labelled lines that the pools' processes print.
    pub output: Log,
    /// Batches may hold pickles. Such a coordinator is never served over gRPC.
    pub pickles: bool,
}

#[derive(Clone)]
pub struct DatasetConfig {
    pub name: String,
    /// Only the template interprets it.
    pub source: String,
    pub template: Template,
    pub options: DatasetOptions,
    /// Each worker takes only the batches of its own lane.
    pub pinned: bool,
}

/// Where a pool's template comes from.
#[derive(Clone)]
pub enum Template {
    /// A command, which gets a descriptor's number as a further argument.
    Command(Vec<OsString>),
    /// A fork of this process. It has to be made on a thread of the host's, so it is asked for here.
    Fork(mpsc::Sender<Inheritance>),
}

/// A request to fork a keeper with a template under it.
pub struct Inheritance {
    pub lifeline: OwnedFd,
    pub control: OwnedFd,
    /// Their stdout and stderr.
    pub output: [OwnedFd; 2],
    /// Takes the keeper's pid.
    pub reply: oneshot::Sender<io::Result<u32>>,
}
