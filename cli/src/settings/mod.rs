//! The settings of `shardfeed serve`. Flags beat `SHARDFEED_*` variables, which beat the file.

mod dataset;
mod file;
mod files;
mod source;
pub mod units;

use std::{
    collections::BTreeSet,
    net::ToSocketAddrs,
    path::{self, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::{Args, builder::BoolishValueParser};
use serde::Deserialize;
use shardfeed_proto::DEFAULT_ADDRESS;
use shardfeed_server::{DatasetConfig, grpc::Address};
use shardfeed_sys::cgroup::memory_allowed;

pub use self::{
    dataset::DatasetSettings,
    files::FileSettings,
    source::{PythonName, Source},
};
use self::{
    file::ConfigFile,
    units::{Size, Time, parsed, strings},
};
use crate::Host;

pub const DEFAULT_GRACE: Duration = Duration::from_secs(5);

#[derive(Args, Debug)]
pub struct Flags {
    /// A file, folder, glob, brace range or s3:// URL. Or python:path/to/file.py:name or
    /// python:package.module:name: a dataset, or a callable that returns one. It is served under the
    /// folder's, file's or object's name, unless NAME gives another
    #[arg(value_name = "[NAME=]SOURCE")]
    sources: Vec<String>,

    /// A TOML file with these options as keys, and a [datasets.NAME] table for each dataset
    #[arg(long, env = "SHARDFEED_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    #[command(flatten)]
    server: ServerSettings,

    #[command(flatten)]
    dataset: DatasetSettings,
}

#[derive(Args, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ServerSettings {
    /// HOST:PORT or unix:PATH; may be repeated; port 0 picks one [default: 127.0.0.1:7461]
    #[arg(long, env = "SHARDFEED_LISTEN", value_name = "ADDRESS", value_delimiter = ',')]
    #[serde(deserialize_with = "strings")]
    listen: Vec<String>,

    /// Listen beyond loopback, though anyone who can connect can then read the data
    #[arg(long, env = "SHARDFEED_INSECURE", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    insecure: Option<bool>,

    /// Memory for finished batches, over all trainers [default: a quarter of the memory allowed]
    #[arg(long, env = "SHARDFEED_BUFFER", value_name = "SIZE")]
    #[serde(deserialize_with = "parsed")]
    buffer: Option<Size>,

    /// Time between SIGTERM and SIGKILL when workers are ended [default: 5s]
    #[arg(long, env = "SHARDFEED_GRACE", value_name = "TIME")]
    #[serde(deserialize_with = "parsed")]
    grace: Option<Time>,

    /// The interpreter for Python sources; it must have shardfeed installed [default: the one
    /// that runs this command, else python3]
    #[arg(long, env = "SHARDFEED_PYTHON", value_name = "PATH")]
    python: Option<PathBuf>,
}

impl ServerSettings {
    /// Makes its relative paths start from `folder`. A bare program name is no path.
    fn anchor(&mut self, folder: &Path) {
        if let Some(python) = self.python.as_mut().filter(|path| path.components().count() > 1) {
            *python = folder.join(&python);
        }
        for address in &mut self.listen {
            if let Some(path) = address.strip_prefix("unix:").filter(|path| !path.is_empty()) {
                *address = format!("unix:{}", folder.join(path).display());
            }
        }
    }
}

/// The settings with every default filled in.
pub struct Settings {
    pub listen: Vec<Address>,
    pub buffer: u64,
    pub grace: Duration,
    pub datasets: Vec<DatasetConfig>,
}

pub fn default_buffer() -> anyhow::Result<u64> {
    Ok(memory_allowed().context("cannot tell how much memory there is")? / 4)
}

impl Flags {
    pub fn resolve(self, host: &Host) -> anyhow::Result<Settings> {
        let read =
            |path: &PathBuf| ConfigFile::read(path).with_context(|| path.display().to_string());
        let ConfigFile { server: file, mut datasets } =
            self.config.as_ref().map(read).transpose()?.unwrap_or_default();

        let mut named = BTreeSet::new();
        for argument in &self.sources {
            let (name, source) = match argument.split_once('=') {
                // A partition's folder is called like `year=2026`.
                Some((name, source))
                    if !name.contains([':', '/']) && !Path::new(argument).exists() =>
                {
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
        ensure!(
            !datasets.is_empty(),
            "there is nothing to serve; give a source such as data/ or python:data.py:train, or --config"
        );
        let python = self.server.python.or(file.python).map_or(host.python.clone(), Into::into);
        let any_files = datasets.values().any(DatasetSettings::is_of_files);
        let datasets = datasets.into_iter().map(|(name, own)| {
            let mut given = self.dataset.clone();
            if any_files && !own.is_of_files() {
                given.files = FileSettings::default();
            }
            let context = format!("dataset {name:?}");
            given.or(own).into_config(name, &python, host).context(context)
        });

        let insecure = self.server.insecure.or(file.insecure).unwrap_or(false);
        let listen = [self.server.listen, file.listen].into_iter().find(|list| !list.is_empty());
        let listen = listen.unwrap_or_else(|| vec![DEFAULT_ADDRESS.to_owned()]);
        let listen = listen.iter().map(|text| {
            address(text, insecure).with_context(|| format!("cannot listen on {text}"))
        });
        Ok(Settings {
            datasets: datasets.collect::<Result<_, _>>()?,
            listen: listen.collect::<Result<_, _>>()?,
            buffer: self
                .server
                .buffer
                .or(file.buffer)
                .map_or_else(default_buffer, |size| Ok(size.0))?,
            grace: self.server.grace.or(file.grace).map_or(DEFAULT_GRACE, |time| time.0),
        })
    }
}

fn address(text: &str, insecure: bool) -> anyhow::Result<Address> {
    if let Some(path) = text.strip_prefix("unix:") {
        return Ok(Address::Unix(path::absolute(path)?));
    }
    let mut resolved = text.to_socket_addrs().context("an address is HOST:PORT or unix:PATH")?;
    let address = resolved.next().context("the name has no address")?;
    ensure!(
        insecure || address.ip().to_canonical().is_loopback(),
        "anyone who can reach it could read the data; pass --insecure if the network is trusted"
    );
    Ok(Address::Tcp(address))
}
