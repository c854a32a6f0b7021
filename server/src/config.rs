//! What a coordinator is started with.

use std::{
    ffi::OsString,
    io,
    num::NonZero,
    os::fd::OwnedFd,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use shardfeed_sys::lines::Stream;
use tokio::sync::oneshot;

/// Takes the labelled lines that a pool's processes print. It is called on a thread of its own, so
/// it may block: that holds up only the processes that print.
pub type Sink = Arc<dyn Fn(Stream, &str) + Send + Sync>;

pub struct Config {
    pub datasets: Vec<DatasetConfig>,
    /// The bytes of finished batches that may wait for their readers.
    pub buffer: u64,
    /// The time between SIGTERM and SIGKILL when a pool is ended.
    pub grace: Duration,
    /// The command that runs a keeper. It gets a descriptor's number as a further argument.
    pub keeper: Vec<OsString>,
    /// Socket files for the keepers to remove if the coordinator is killed.
    pub socket_files: Vec<PathBuf>,
    pub output: Sink,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Start {
    /// As `Fork`, unless the dataset would not survive that.
    #[default]
    Auto,
    /// Build the dataset once, and fork the workers from it.
    Fork,
    /// Build it in each worker.
    Spawn,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DatasetOptions {
    pub workers: NonZero<usize>,
    pub retries: u32,
    pub sample_timeout: Option<Duration>,
    pub worker_memory: Option<u64>,
    pub start: Start,
    pub version: Option<String>,
    pub args: Map<String, Value>,
    pub collate: Option<String>,
    pub transform: Option<String>,
    /// For an iterable dataset. By default it depends on whether the dataset splits itself.
    pub lanes: Option<NonZero<u32>>,
    /// For a source made of files: where they are and how to read them. Only the template interprets it.
    pub files: Option<String>,
}

impl Default for DatasetOptions {
    fn default() -> Self {
        Self {
            workers: thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN),
            retries: 2,
            sample_timeout: Some(Duration::from_secs(120)),
            worker_memory: None,
            start: Start::Auto,
            version: None,
            args: Map::new(),
            collate: None,
            transform: None,
            lanes: None,
            files: None,
        }
    }
}

impl DatasetOptions {
    /// Saved states hold this, so it is a stored format. An option that is not set leaves no trace
    /// in it, which lets later versions add options. An iterable dataset has lanes for a length.
    pub(crate) fn fingerprint(
        &self,
        length: Option<u64>,
        lanes: Option<u32>,
        files: Option<&str>,
    ) -> String {
        // Where a callable's file lies differs between machines, so only its name counts.
        let name =
            |callable: &Option<String>| json!(callable.as_ref().map(|c| c.rsplit(':').next()));
        let mut facts = json!({
            "args": Some(&self.args).filter(|args| !args.is_empty()),
            "collate": name(&self.collate),
            "files": files,
            "lanes": lanes,
            "length": length.filter(|_| lanes.is_none()),
            "transform": name(&self.transform),
            "version": self.version,
        });
        facts.as_object_mut().expect("it was just written").retain(|_, value| !value.is_null());
        facts.sort_all_objects();
        Sha256::digest(facts.to_string())[..12].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full() -> DatasetOptions {
        DatasetOptions {
            version: Some("2".into()),
            args: serde_json::from_str(r#"{"split": "train", "crop": [1, 2.5]}"#).unwrap(),
            collate: Some("python:/app/data.py:pad".into()),
            transform: Some("python:data:flip".into()),
            ..DatasetOptions::default()
        }
    }

    #[test]
    fn fingerprints_are_unchanged() {
        assert_eq!(
            DatasetOptions::default().fingerprint(Some(60_000), None, None),
            "afef87b606cdf362f998da3e"
        );
        assert_eq!(full().fingerprint(Some(10), None, None), "633c74c5eb1ae9f7764f37ed");
    }

    #[test]
    fn where_and_how_a_dataset_runs_is_not_in_its_fingerprint() {
        let moved = DatasetOptions {
            collate: Some("python:/mnt/data.py:pad".into()),
            workers: NonZero::new(77).unwrap(),
            start: Start::Spawn,
            ..full()
        };
        assert_eq!(
            moved.fingerprint(Some(10), None, None),
            full().fingerprint(Some(10), None, None)
        );
    }
}
