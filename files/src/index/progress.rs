use std::time::Duration;

use crate::error::Result;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Listing,
    Indexing,
    /// Recoding files and copying objects into the cache.
    Filling,
    Tokenizing,
}

/// How far a stage has come.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub stage: Stage,
    pub files_done: u64,
    pub files: u64,
    /// As the files are stored.
    pub bytes_done: u64,
    pub bytes: u64,
    pub elapsed: Duration,
    /// What has come up since the last report.
    pub warnings: Vec<String>,
}

/// An error ends the work.
pub type Report<'a> = &'a mut dyn FnMut(Progress) -> Result<()>;
