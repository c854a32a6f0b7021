//! The TOML file of `shardfeed serve --config`.

use std::{collections::BTreeMap, fs::File, io::Read, path::Path};

use anyhow::{Context, bail, ensure};
use clap::{Args, Command};
use serde::Deserialize;
use toml::{Table, Value};

use super::{
    CacheSettings, DatasetSettings, ServerSettings,
    clients::{self, ClientSettings},
};

const CONFIG_VERSION: i64 = 1;
const MAX_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct ConfigFile {
    pub server: ServerSettings,
    pub cache: CacheSettings,
    pub datasets: BTreeMap<String, DatasetSettings>,
    pub clients: BTreeMap<String, ClientSettings>,
}

/// Read apart from the server's keys, since serde's `flatten` would lose the line of an error.
#[derive(Deserialize)]
struct Tables {
    #[serde(default)]
    clients: BTreeMap<String, ClientSettings>,
    #[serde(default)]
    datasets: BTreeMap<String, DatasetSettings>,
}

impl ConfigFile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than the limit of 1 MiB");
        let text = String::from_utf8(bytes).context("TOML must be saved as UTF-8")?;
        check_keys(&text.parse()?)?;

        let mut server: ServerSettings = toml::from_str(&text)?;
        let Tables { mut datasets, mut clients } = toml::from_str(&text)?;
        let folder = path.parent().unwrap_or(Path::new("."));
        server.anchor(folder);
        let mut cache: CacheSettings = toml::from_str(&text)?;
        cache.anchor(folder)?;
        for (name, dataset) in &mut datasets {
            dataset.anchor(folder).with_context(|| format!("dataset {name:?}"))?;
        }
        for file in clients.values_mut().filter_map(|client| client.token_file.as_mut()) {
            *file = folder.join(&file);
        }
        Ok(Self { server, cache, datasets, clients })
    }
}

/// The flags' names, so that the two cannot drift apart, and some more.
fn keys<T: Args>(more: &[&str]) -> Vec<String> {
    let flags = T::augment_args(Command::new(""));
    let names = flags.get_arguments().map(|flag| flag.get_id().as_str());
    names.chain(more.iter().copied()).map(str::to_owned).collect()
}

fn check_keys(table: &Table) -> anyhow::Result<()> {
    match table.get("config_version") {
        None | Some(Value::Integer(CONFIG_VERSION)) => {}
        // As any number in the file, it may be written as a string.
        Some(Value::String(text)) if text.parse() == Ok(CONFIG_VERSION) => {}
        Some(other) => {
            bail!("config_version is {other}, and this shardfeed reads {CONFIG_VERSION}")
        }
    }
    let server = [
        keys::<ServerSettings>(&["config_version", "datasets", "clients"]),
        keys::<CacheSettings>(&[]),
    ]
    .concat();
    let dataset = keys::<DatasetSettings>(&["source", "parts"]);
    check_table(table, &server, (&dataset, "under [datasets.NAME]"))?;
    for (name, options) in table.get("datasets").and_then(Value::as_table).into_iter().flatten() {
        let options = options.as_table().with_context(|| {
            format!("datasets.{name} is not a table; each dataset has its own [datasets.NAME]")
        })?;
        check_table(options, &dataset, (&server, "at the top, before any table"))
            .with_context(|| format!("dataset {name:?}"))?;
    }
    for (name, keys) in table.get("clients").and_then(Value::as_table).into_iter().flatten() {
        let keys = keys.as_table().with_context(|| {
            format!("clients.{name} is not a table; each client has its own [clients.NAME]")
        })?;
        check_table(
            keys,
            &clients::KEYS.map(String::from),
            (&server, "at the top, before any table"),
        )
        .with_context(|| format!("client {name:?}"))?;
    }
    Ok(())
}

fn check_table(
    table: &Table,
    known: &[String],
    (others, place): (&[String], &str),
) -> anyhow::Result<()> {
    let Some(key) = table.keys().find(|key| !known.contains(key)) else { return Ok(()) };
    ensure!(!others.contains(key), "the key {key:?} belongs {place}");
    let likeness = |known: &String| strsim::jaro_winkler(known, &key.to_lowercase());
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(best) if likeness(best) > 0.7 => bail!("unknown key {key:?}; did you mean {best:?}?"),
        _ => bail!("unknown key {key:?}; the keys here are {}", known.join(", ")),
    }
}
