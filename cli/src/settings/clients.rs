//! A config file's `[clients.NAME]` tables.

use std::{collections::BTreeMap, num::NonZero, path::PathBuf};

use anyhow::{Context, ensure};
use serde::Deserialize;
use shardfeed_server::grpc::ClientConfig;

use super::{
    source::{MAX_NAME, is_name},
    units::{count, strings},
};

pub const KEYS: [&str; 4] = ["token_file", "datasets", "max_calls", "weight"];
const MAX_WEIGHT: u32 = 1000;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ClientSettings {
    pub token_file: Option<PathBuf>,
    #[serde(deserialize_with = "strings")]
    datasets: Vec<String>,
    #[serde(deserialize_with = "count")]
    max_calls: Option<NonZero<u32>>,
    #[serde(deserialize_with = "count")]
    weight: Option<NonZero<u32>>,
}

impl ClientSettings {
    fn into_config(self, name: String) -> anyhow::Result<ClientConfig> {
        ensure!(is_name(&name), "a name has 1 to {MAX_NAME} letters, digits, '_', '-' and '.'");
        let weight = self.weight.unwrap_or(NonZero::<u32>::MIN);
        ensure!(weight.get() <= MAX_WEIGHT, "weight is above the limit of {MAX_WEIGHT}");
        ensure!(!self.datasets.is_empty(), "it has no datasets; write datasets = [\"*\"] for all");
        Ok(ClientConfig {
            name,
            token_file: self.token_file.context("it has no token_file")?,
            datasets: self.datasets,
            max_calls: self.max_calls.map(NonZero::get),
            weight,
        })
    }
}

pub fn resolve(all: BTreeMap<String, ClientSettings>) -> anyhow::Result<Vec<ClientConfig>> {
    let one = |(name, client): (String, ClientSettings)| {
        client.into_config(name.clone()).with_context(|| format!("client {name:?}"))
    };
    all.into_iter().map(one).collect()
}
