//! The settings of `shardfeed serve`. Flags beat `SHARDFEED_*` variables, which beat the file.

mod cache;
mod clients;
mod dataset;
mod file;
pub mod parts;
mod server;
mod source;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::Args;
use shardfeed_options::FileSettings;
pub(crate) use shardfeed_options::units;
use shardfeed_server::{
    DatasetConfig,
    grpc::{Address, Policy},
};
use shardfeed_sys::cgroup::memory_allowed;

pub(crate) use self::file::ConfigFile;
pub use self::{
    cache::CacheSettings,
    dataset::DatasetSettings,
    source::{Source, anchor_tokenizer},
};
use self::{clients::ClientSettings, server::ServerSettings};
use crate::{Host, log::LogFormat};

pub const DEFAULT_GRACE: Duration = Duration::from_secs(5);

#[derive(Args, Clone, Debug)]
pub(crate) struct Flags {
    /// A file, folder, glob, brace range or URL. Or python:path/to/file.py:name or
    /// python:package.module:name: a dataset, or a callable that returns one. It is served under the
    /// folder's, file's or object's name, unless NAME gives another
    #[arg(value_name = "[NAME=]SOURCE")]
    sources: Vec<String>,

    /// A TOML file with these options as keys, and a [datasets.NAME] table for each dataset
    #[arg(long, env = "SHARDFEED_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// Build every dataset, load a batch of each, and exit with 0 if all of that works
    #[arg(long)]
    pub check: bool,

    #[command(flatten)]
    server: ServerSettings,

    #[command(flatten)]
    cache: CacheSettings,

    #[command(flatten)]
    dataset: DatasetSettings,

    /// Those of the config file.
    #[arg(skip)]
    datasets: BTreeMap<String, DatasetSettings>,
    #[arg(skip)]
    clients: BTreeMap<String, ClientSettings>,
}

/// The settings with every default filled in.
pub(crate) struct Settings {
    pub listen: Vec<Address>,
    pub admin: Option<Address>,
    pub policy: Policy,
    pub log_format: LogFormat,
    pub buffer: u64,
    pub grace: Duration,
    pub datasets: Vec<DatasetConfig>,
}

impl Settings {
    /// What a reload cannot change, each with the name of its option.
    pub fn fixed(&self) -> [(&'static str, String); 7] {
        [
            ("listen", format!("{:?}", self.listen)),
            ("admin", format!("{:?}", self.admin)),
            ("the paths for TLS", format!("{:?}", self.policy.tls)),
            ("max_batch_size", self.policy.max_batch_size.to_string()),
            ("log_format", format!("{:?}", self.log_format)),
            ("buffer", self.buffer.to_string()),
            ("grace", format!("{:?}", self.grace)),
        ]
    }
}

pub fn default_buffer() -> anyhow::Result<u64> {
    Ok(memory_allowed().context("cannot tell how much memory there is")? / 4)
}

/// Each argument is `[NAME=]SOURCE`, and may give its source to a dataset of the config file.
pub(crate) fn add_sources(
    arguments: &[String],
    datasets: &mut BTreeMap<String, DatasetSettings>,
) -> anyhow::Result<()> {
    let mut named = BTreeSet::new();
    for argument in arguments {
        let (name, source) = match argument.split_once('=') {
            // A partition's folder is called like `year=2026`.
            Some((name, source)) if !name.contains([':', '/']) && !Path::new(argument).exists() => {
                (name.to_owned(), source)
            }
            _ => (Source::parse(argument)?.name(), argument.as_str()),
        };
        ensure!(
            named.insert(name.clone()),
            "two sources are called {name:?}; write them as NAME=SOURCE, or quote a glob to serve its files as one"
        );
        datasets.entry(name).or_default().source = Some(source.to_owned());
    }
    Ok(())
}

impl Flags {
    pub fn log_format(&self) -> LogFormat {
        self.server.log_format.unwrap_or_default()
    }

    /// Takes what is not set from the config file, if there is one.
    pub fn with_file(self) -> anyhow::Result<Self> {
        let Some(path) = &self.config else { return Ok(self) };
        let file = ConfigFile::read(path).with_context(|| path.display().to_string())?;
        let (server, cache) = (self.server.or(file.server), self.cache.or(file.cache));
        Ok(Self { server, cache, datasets: file.datasets, clients: file.clients, ..self })
    }

    pub fn resolve(self, host: &Host) -> anyhow::Result<Settings> {
        let (log_format, server, mut datasets) = (self.log_format(), self.server, self.datasets);

        add_sources(&self.sources, &mut datasets)?;
        ensure!(
            !datasets.is_empty(),
            "there is nothing to serve; give a source such as data/ or python:data.py:train, or --config"
        );
        let python = server.python.clone().map_or(host.python.clone(), Into::into);
        let any_files = datasets.values().any(DatasetSettings::is_of_files);
        let datasets = datasets.into_iter().map(|(name, own)| {
            let mut given = self.dataset.clone();
            given.cache = self.cache.clone();
            if any_files && !own.is_of_files() && own.parts.is_none() {
                given.files = FileSettings::default();
            }
            let context = format!("dataset {name:?}");
            given.or(own).into_config(name, &python, host).context(context)
        });

        Ok(Settings {
            datasets: datasets.collect::<Result<_, _>>()?,
            listen: server.listen(!self.clients.is_empty())?,
            admin: server.admin()?,
            policy: server.policy(clients::resolve(self.clients)?)?,
            buffer: server.buffer.map_or_else(default_buffer, |size| Ok(size.0))?,
            grace: server.grace.map_or(DEFAULT_GRACE, |time| time.0),
            log_format,
        })
    }
}
