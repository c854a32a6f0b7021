//! What a coordinator is started with.

use std::{ffi::OsString, io, os::fd::OwnedFd, sync::mpsc, time::Duration};

pub use shardfeed_options::{DatasetOptions, Start};
use shardfeed_proto::v1::{DatasetError, Failure, failure};
use shardfeed_sys::log::Log;
use tokio::sync::oneshot;

pub struct Config {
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

#[derive(Clone, Debug)]
pub struct DatasetConfig {
    pub name: String,
    /// Only the template interprets it.
    pub source: String,
    pub template: Template,
    pub options: DatasetOptions,
    /// Each worker takes only the batches of its own lane.
    pub pinned: bool,
    /// How long a worker may go on with its batch when it is no longer needed. Only one that gets
    /// to the end of it runs its exit steps.
    pub last_batch_time: Duration,
    /// The server is not ready until this dataset has been.
    pub required: bool,
}

impl DatasetConfig {
    pub(crate) fn builds_the_same(&self, other: &Self) -> bool {
        let (Template::Command(own), Template::Command(theirs)) = (&self.template, &other.template)
        else {
            return false;
        };
        (&self.name, &self.source, own, &self.options)
            == (&other.name, &other.source, theirs, &other.options)
    }

    pub(crate) fn error(&self, message: &str) -> DatasetError {
        DatasetError { dataset: self.name.clone(), message: message.into() }
    }

    pub(crate) fn failure(&self, message: &str) -> Failure {
        failure::Kind::DatasetError(self.error(message)).into()
    }
}

/// Where a pool's template comes from.
#[derive(Clone, Debug)]
pub enum Template {
    /// A command, which gets a descriptor's number as a further argument.
    Command(Vec<OsString>),
    /// A fork of this process. It has to be made on a thread of the host's, so it is asked for here.
    Fork(mpsc::Sender<HostRequest>),
}

pub enum HostRequest {
    Fork(Inheritance),
    /// Forks of the host get stuck. The answer is `None` if only a fork can have the dataset.
    Pickle(oneshot::Sender<Option<Pickled>>),
}

/// The host's dataset for a template that is a new program.
pub struct Pickled {
    pub source: String,
    pub command: Vec<OsString>,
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
