//! Where the cache is, and how large.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::Args;
use serde::Deserialize;
use shardfeed_files::CacheOptions;

use super::{
    source::absolute,
    units::{Size, parsed},
};

#[derive(Args, Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct CacheSettings {
    /// The folder for indexes, tokens, recoded blocks and copies of remote objects; none turns the
    /// cache off [default: shardfeed in the user's cache folder]
    #[arg(long, env = "SHARDFEED_CACHE_DIR", value_name = "FOLDER")]
    cache_dir: Option<String>,

    /// The limit on the cache's size [default: half of the disk space available to it]
    #[arg(long, env = "SHARDFEED_CACHE_SIZE", value_name = "SIZE")]
    #[serde(deserialize_with = "parsed")]
    cache_size: Option<Size>,
}

impl CacheSettings {
    /// What the variables say, for a loader that has no command line.
    pub fn from_env() -> anyhow::Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let size = variable("SHARDFEED_CACHE_SIZE").map(|text| text.parse()).transpose();
        let cache_size = size.map_err(|error| anyhow::anyhow!("SHARDFEED_CACHE_SIZE: {error}"))?;
        Ok(Self { cache_dir: variable("SHARDFEED_CACHE_DIR"), cache_size })
    }

    /// Takes what is not set here from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            cache_dir: self.cache_dir.or(other.cache_dir),
            cache_size: self.cache_size.or(other.cache_size),
        }
    }

    /// Makes a relative path start from `folder`.
    pub fn anchor(&mut self, folder: &Path) -> anyhow::Result<()> {
        if let Some(dir) = self.cache_dir.as_mut().filter(|dir| *dir != CacheOptions::OFF) {
            ensure!(!dir.is_empty(), "cache_dir is empty; \"none\" turns the cache off");
            ensure!(!dir.contains("://"), "cache_dir is a folder, and cannot be a URL");
            *dir = absolute(folder, dir)?;
        }
        Ok(())
    }

    pub fn into_options(mut self) -> anyhow::Result<CacheOptions> {
        self.anchor(Path::new("."))?;
        let size = self.cache_size.map(|Size(bytes)| bytes);
        Ok(CacheOptions { dir: self.cache_dir.map(PathBuf::from), size })
    }
}
