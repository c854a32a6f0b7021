//! Who makes a call: the client, which is a team with a token, and the job and trainer within it.

use std::{
    any::Any,
    hash::{DefaultHasher, Hash, Hasher},
    num::NonZero,
    sync::{Arc, Weak},
};

use globset::{Glob, GlobSet};
use tokio::sync::Semaphore;

use crate::refusal::Refusal;

const MAX_JOB_NAME: usize = 256;
/// Each may hold several megabytes.
pub const MAX_PROFILES: usize = 16;

#[derive(Debug)]
pub struct Client {
    /// Empty for the server's own token, and where none is needed.
    pub name: String,
    pub weight: NonZero<u32>,
    pub profiles: Semaphore,
    /// `None` for all.
    datasets: Option<GlobSet>,
}

impl Default for Client {
    fn default() -> Self {
        Self {
            name: String::new(),
            weight: NonZero::<u32>::MIN,
            profiles: Semaphore::new(MAX_PROFILES),
            datasets: None,
        }
    }
}

impl Client {
    pub fn new(name: &str, weight: NonZero<u32>, datasets: &[String]) -> Result<Self, String> {
        let globs: Result<Vec<_>, _> = datasets.iter().map(|glob| Glob::new(glob)).collect();
        let datasets = globs.and_then(GlobSet::new).map_err(|error| error.to_string())?;
        Ok(Self { name: name.into(), weight, datasets: Some(datasets), ..Self::default() })
    }

    pub fn id(&self) -> u64 {
        hash(&self.name)
    }

    pub fn may_read(&self, dataset: &str) -> bool {
        self.datasets.as_ref().is_none_or(|globs| globs.is_match(dataset))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Caller {
    pub client: Arc<Client>,
    /// The other end of its connection.
    pub peer: String,
    /// It lives as long as that connection.
    pub connection: Option<Weak<dyn Any + Send + Sync>>,
    /// These are empty and 0 unless the request gives them.
    pub job: String,
    pub trainer_id: u64,
}

impl Caller {
    pub fn of_job(self, job: &str, trainer_id: u64) -> Result<Self, Refusal> {
        if job.len() > MAX_JOB_NAME {
            return Err(Refusal::bad_request(format!(
                "a job's name has at most {MAX_JOB_NAME} bytes"
            )));
        }
        Ok(Self { job: job.into(), trainer_id, ..self })
    }

    /// Whether it says for itself how long it waits.
    pub fn reports(&self) -> bool {
        self.trainer_id != 0
    }

    pub fn is_connected(&self) -> bool {
        self.connection.as_ref().is_none_or(|connection| connection.strong_count() > 0)
    }

    /// The same for all calls of one loader.
    pub fn reader(&self) -> u64 {
        if self.reports() { hash((&self.client.name, self.trainer_id)) } else { hash(&self.peer) }
    }

    /// A loader that names no job is one of its own.
    pub fn job_id(&self) -> u64 {
        if self.job.is_empty() { self.reader() } else { hash(&self.job) }
    }

    /// For the log.
    pub fn describe(&self) -> String {
        let named = [("job", &self.job), ("client", &self.client.name)];
        let named = named.iter().filter(|(_, name)| !name.is_empty());
        named.fold(self.peer.clone(), |text, (what, name)| format!("{text} of {what} {name:?}"))
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
