//! A dataset's options. Each has one name as a flag, as a variable and as a key.

use std::{ffi::OsStr, num::NonZero, path::Path};

use anyhow::{Context, bail, ensure};
use clap::{Args, ValueEnum};
use serde::Deserialize;
use serde_json::{Map, Value};
use shardfeed_server::{DatasetConfig, DatasetOptions, Template};

use super::{
    FileSettings,
    source::{MAX_NAME, PythonName, Source, is_name},
    units::{Size, Timeout, count, parsed, positive},
};

use crate::Host;

const MAX_WORKERS: usize = 4096;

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
    #[arg(long, env = "SHARDFEED_WORKERS", value_name = "N", value_parser = positive::<NonZero<usize>>)]
    #[serde(deserialize_with = "count")]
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
    #[arg(long, env = "SHARDFEED_DATA_VERSION", value_name = "LABEL")]
    version: Option<String>,

    /// Keywords for a source that is a callable, as a JSON object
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
    #[arg(long, env = "SHARDFEED_LANES", value_name = "N", value_parser = positive::<NonZero<u32>>)]
    #[serde(deserialize_with = "count")]
    lanes: Option<NonZero<u32>>,
    /// Read apart, since serde's `flatten` would lose the line of an error.
    #[command(flatten)]
    #[serde(skip)]
    pub files: FileSettings,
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
            let both = Self::deserialize(&one)
                .and_then(|own| Ok(Self { files: FileSettings::deserialize(&one)?, ..own }));
            Ok(settings.or(both.context(key)?))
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
            files: self.files.or(other.files),
        }
    }

    /// Makes its relative paths start from `folder`.
    pub fn anchor(&mut self, folder: &Path) -> anyhow::Result<()> {
        if let Some(source) = &mut self.source {
            *source = Source::parse(source)?.anchored(folder)?;
        }
        for name in [&mut self.collate, &mut self.transform].into_iter().flatten() {
            *name = PythonName::parse(name)?.anchored(folder)?;
        }
        Ok(())
    }

    pub fn is_of_files(&self) -> bool {
        matches!(self.source.as_deref().map(Source::parse), Some(Ok(Source::Files(_))))
    }

    pub fn into_config(
        mut self,
        name: String,
        python: &OsStr,
        host: &Host,
    ) -> anyhow::Result<DatasetConfig> {
        ensure!(is_name(&name), "a name has 1 to {MAX_NAME} letters, digits, '_', '-' and '.'");
        self.anchor(Path::new("."))?;
        let Some(source) = self.source.clone() else { bail!("it has no source") };
        let object = (!self.is_of_files()).then_some(&source);
        let names: Vec<_> =
            object.into_iter().chain(&self.collate).chain(&self.transform).collect();
        names.iter().try_for_each(|name| PythonName::parse(name)?.check_file())?;
        let template = Template::Command(match names[..] {
            [] => host.template(),
            _ => vec![python.into(), "-m".into(), "shardfeed._worker.template".into()],
        });
        Ok(DatasetConfig { name, source, template, options: self.into_options()?, pinned: false })
    }

    pub fn into_options(self) -> anyhow::Result<DatasetOptions> {
        let files = if self.is_of_files() {
            ensure!(
                self.args.as_ref().is_none_or(Map::is_empty),
                "args are for a Python source, not for files"
            );
            ensure!(self.lanes.is_none(), "lanes are for an iterable dataset, not for files");
            Some(serde_json::to_string(&(self.source, self.files.into_options()?))?)
        } else {
            ensure!(
                self.files == FileSettings::default(),
                "options such as select and columns are for files, not for a Python source"
            );
            None
        };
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
            files,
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
