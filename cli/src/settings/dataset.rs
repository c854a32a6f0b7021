//! A dataset's options. Each has one name as a flag, as a variable and as a key.

use std::{ffi::OsStr, num::NonZero, path::Path};

use anyhow::{Context, bail, ensure};
use clap::{Args, ValueEnum};
use serde::Deserialize;
use serde_json::{Map, Value};
use shardfeed_server::{DatasetConfig, DatasetOptions, Template};

use super::{
    source::PythonName,
    units::{Size, Timeout, parsed},
};

const MAX_WORKERS: usize = 4096;
const MAX_NAME: usize = 64;

#[derive(Clone, Copy, Debug, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Start {
    Auto,
    Fork,
    Spawn,
}

#[derive(Args, Clone, Debug, Default, Deserialize)]
#[command(next_help_heading = "Dataset options (for every dataset)")]
#[serde(default)]
pub struct DatasetSettings {
    #[arg(skip)]
    pub source: Option<String>,

    /// Worker processes [default: the CPUs allowed to this process]
    #[arg(long, env = "SHARDFEED_WORKERS", value_name = "N")]
    #[serde(deserialize_with = "parsed")]
    workers: Option<NonZero<usize>>,

    /// Further tries of a sample whose worker died [default: 2]
    #[arg(long, env = "SHARDFEED_RETRIES", value_name = "N")]
    #[serde(deserialize_with = "parsed")]
    retries: Option<u32>,

    /// Replace a worker that spends this long on one sample, or "none" [default: 2m]
    #[arg(long, env = "SHARDFEED_SAMPLE_TIMEOUT", value_name = "TIME")]
    #[serde(deserialize_with = "parsed")]
    sample_timeout: Option<Timeout>,

    /// Recycle a worker whose private memory is above this
    #[arg(long, env = "SHARDFEED_WORKER_MEMORY", value_name = "SIZE")]
    #[serde(deserialize_with = "parsed")]
    worker_memory: Option<Size>,

    /// Build the dataset once and fork, or build it in each worker [default: auto]
    #[arg(long, env = "SHARDFEED_START")]
    start: Option<Start>,

    /// Your label for the data; a saved state fits only the same label
    #[arg(long, env = "SHARDFEED_VERSION", value_name = "LABEL")]
    version: Option<String>,

    /// Keywords for the factory, as a JSON object
    #[arg(long, env = "SHARDFEED_ARGS", value_name = "JSON", value_parser = keywords)]
    args: Option<Map<String, Value>>,

    /// A Python callable that makes a batch of a list of samples, named like a source
    #[arg(long, env = "SHARDFEED_COLLATE", value_name = "CALLABLE")]
    collate: Option<String>,

    /// A Python callable to apply to each sample, named like a source
    #[arg(long, env = "SHARDFEED_TRANSFORM", value_name = "CALLABLE")]
    transform: Option<String>,

    /// Processes among which an iterable dataset is split [default: 8 if it splits itself by
    /// get_worker_info, else 1]
    #[arg(long, env = "SHARDFEED_LANES", value_name = "N")]
    #[serde(deserialize_with = "parsed")]
    lanes: Option<NonZero<u32>>,
}

fn keywords(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|e| format!("{e}; write it like '{{\"split\": \"train\"}}'"))
}

impl DatasetSettings {
    /// From an object with the file's keys. An error names the key.
    pub fn from_json(text: &str) -> anyhow::Result<Self> {
        let all: Map<String, Value> = serde_json::from_str(text)?;
        all.into_iter().try_fold(Self::default(), |settings, (key, value)| {
            let one = Value::Object([(key.clone(), value)].into_iter().collect());
            Ok(settings.or(serde_json::from_value(one).context(key)?))
        })
    }

    /// Takes what is not set here from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            source: self.source.or(other.source),
            workers: self.workers.or(other.workers),
            retries: self.retries.or(other.retries),
            sample_timeout: self.sample_timeout.or(other.sample_timeout),
            worker_memory: self.worker_memory.or(other.worker_memory),
            start: self.start.or(other.start),
            version: self.version.or(other.version),
            args: self.args.or(other.args),
            collate: self.collate.or(other.collate),
            transform: self.transform.or(other.transform),
            lanes: self.lanes.or(other.lanes),
        }
    }

    /// Makes its relative paths start from `folder`.
    pub fn anchor(&mut self, folder: &Path) -> anyhow::Result<()> {
        for name in [&mut self.source, &mut self.collate, &mut self.transform].into_iter().flatten()
        {
            *name = PythonName::parse(name)?.anchored(folder)?;
        }
        Ok(())
    }

    pub fn into_config(mut self, name: String, python: &OsStr) -> anyhow::Result<DatasetConfig> {
        ensure!(is_name(&name), "a name has 1 to {MAX_NAME} letters, digits, '_', '-' and '.'");
        self.anchor(Path::new("."))?;
        for name in [&self.source, &self.collate, &self.transform].into_iter().flatten() {
            PythonName::parse(name)?.check_file()?;
        }
        let Some(source) = self.source.take() else { bail!("it has no source") };
        let template =
            Template::Command(vec![python.into(), "-m".into(), "shardfeed._template".into()]);
        Ok(DatasetConfig { name, source, template, options: self.into_options()?, pinned: false })
    }

    pub fn into_options(self) -> anyhow::Result<DatasetOptions> {
        let defaults = DatasetOptions::default();
        let options = DatasetOptions {
            workers: self.workers.unwrap_or(defaults.workers),
            retries: self.retries.unwrap_or(defaults.retries),
            sample_timeout: self
                .sample_timeout
                .map_or(defaults.sample_timeout, |timeout| timeout.0),
            worker_memory: self.worker_memory.map(|size| size.0),
            start: match self.start {
                None | Some(Start::Auto) => shardfeed_server::Start::Auto,
                Some(Start::Fork) => shardfeed_server::Start::Fork,
                Some(Start::Spawn) => shardfeed_server::Start::Spawn,
            },
            version: self.version,
            args: self.args.unwrap_or_default(),
            collate: self.collate,
            transform: self.transform,
            lanes: self.lanes,
        };
        ensure!(
            options.workers.get() <= MAX_WORKERS,
            "workers is above the limit of {MAX_WORKERS}"
        );
        let lanes = options.lanes.map_or(1, NonZero::get) as usize;
        ensure!(lanes <= MAX_WORKERS, "lanes is above the limit of {MAX_WORKERS}");
        Ok(options)
    }
}

fn is_name(text: &str) -> bool {
    let allowed = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-' | '.');
    (1..=MAX_NAME).contains(&text.chars().count()) && text.chars().all(allowed)
}
