//! What a user has written of one dataset: its source and its options.

use std::{ffi::OsStr, fmt, num::NonZero, path::Path};

use anyhow::{Context, bail, ensure};
use clap::{Args, builder::BoolishValueParser};
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor},
};
use serde_json::{Map, Value, json};
use shardfeed_files::FileSource;
use shardfeed_options::{DatasetOptions, FileSettings, GeneralSettings, SelectionSettings};
use shardfeed_server::{DatasetConfig, Template};

use super::{
    CacheSettings, parts,
    source::{MAX_NAME, PythonName, Source, anchor_tokenizer, is_name},
};
use crate::Host;

const MAX_WORKERS: usize = 4096;

#[derive(Args, Clone, Debug, Default)]
pub struct DatasetSettings {
    #[arg(skip)]
    pub source: Option<String>,
    /// Those that follow `source`, of a Python `Files`.
    #[arg(skip)]
    pub(super) further_sources: Vec<String>,
    /// In place of a source. A loader gives an empty list, and has the parts as objects.
    #[arg(skip)]
    pub(super) parts: Option<parts::Written>,
    #[command(flatten)]
    pub(super) general: GeneralSettings,
    /// The server is not ready until this dataset is. A dataset's own key wins over this flag
    #[arg(long, env = "SHARDFEED_REQUIRED", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    pub(super) required: Option<bool>,
    #[command(flatten)]
    pub selection: SelectionSettings,
    #[command(flatten)]
    pub files: FileSettings,
    /// It is the server's, or that of a loader with workers of its own.
    #[arg(skip)]
    pub cache: CacheSettings,
}

/// It is written out, since serde's `flatten` would lose the line of an error.
impl<'de> Deserialize<'de> for DatasetSettings {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for DatasetSettings {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of a dataset's options")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut table: A) -> Result<Self, A::Error> {
        while let Some(key) = table.next_key::<String>()? {
            if key == "source" {
                self.source = table.next_value()?;
            } else if key == "required" {
                self.required = table.next_value()?;
            } else if key == "parts" {
                let written = table.next_value()?;
                parts::check(&written).map_err(|error| de::Error::custom(format!("{error:#}")))?;
                self.parts = Some(written);
            } else if !self.general.read_key(&key, &mut table)?
                && !self.selection.read_key(&key, &mut table)?
                && !self.files.read_key(&key, &mut table)?
            {
                return Err(de::Error::custom("it is not an option of a dataset"));
            }
        }
        Ok(self)
    }
}

impl DatasetSettings {
    pub fn of_source(source: String) -> Self {
        Self { source: Some(source), ..Self::default() }
    }

    /// Takes this `version`, if there is one.
    pub fn set_version(&mut self, version: Option<String>) {
        self.general.version = version.or(self.general.version.take());
    }

    /// From an object with the file's keys, in which null counts as not set. An error names the key.
    /// `source` may be a list.
    pub fn from_json(text: &str) -> anyhow::Result<Self> {
        let mut all: Map<String, Value> = serde_json::from_str(text)?;
        let mut settings = Self::default();
        if let Some(list) = all.get_mut("source").filter(|source| source.is_array()) {
            let mut sources = Vec::deserialize(list.take())?.into_iter();
            (settings.source, settings.further_sources) = (sources.next(), sources.collect());
        }
        for (key, value) in all.into_iter().filter(|(_, value)| !value.is_null()) {
            let one = json!({&key: value});
            let own = match key.starts_with("cache_") {
                true => {
                    CacheSettings::deserialize(one).map(|cache| Self { cache, ..Self::default() })
                }
                false => Self::deserialize(one),
            };
            settings = settings.or(own.context(key)?);
        }
        settings.cache = settings.cache.or(CacheSettings::from_env()?);
        Ok(settings)
    }

    /// Takes what is not set here from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            further_sources: if self.source.is_some() {
                self.further_sources
            } else {
                other.further_sources
            },
            source: self.source.or(other.source),
            parts: self.parts.or(other.parts),
            // The flag is a default for all datasets, from which some may be excepted.
            required: other.required.or(self.required),
            general: self.general.or(other.general),
            selection: self.selection.or(other.selection),
            files: self.files.or(other.files),
            cache: self.cache.or(other.cache),
        }
    }

    /// Makes its relative paths start from `folder`.
    pub fn anchor(&mut self, folder: &Path) -> anyhow::Result<()> {
        self.parts.iter_mut().try_for_each(|parts| parts::anchor(parts, folder))?;
        if let Some(source) = &mut self.source {
            *source = Source::parse(source)?.anchored(folder)?;
        }
        for name in
            [&mut self.general.collate, &mut self.general.transform, &mut self.selection.filter]
                .into_iter()
                .flatten()
        {
            *name = PythonName::parse(name)?.anchored(folder)?;
        }
        if let Some(name) = &mut self.files.tokenizer {
            *name = anchor_tokenizer(name, folder)?;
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
        let source = match (&self.source, &self.parts) {
            (Some(source), None) => source.clone(),
            (None, Some(all)) if !all.is_empty() => {
                parts::PREFIX.to_owned() + &serde_json::to_string(all)?
            }
            (None, _) => bail!("it has no source"),
            (Some(_), Some(_)) => bail!("it has both a source and parts"),
        };
        let object = self.source.as_ref().filter(|_| !self.is_of_files());
        let names: Vec<_> = object
            .into_iter()
            .chain(&self.general.collate)
            .chain(&self.general.transform)
            .chain(&self.selection.filter)
            .chain(self.files.tokenizer.iter().filter(|name| name.starts_with("python:")))
            .collect();
        names.iter().try_for_each(|name| PythonName::parse(name)?.check_file())?;
        let template = Template::Command(match names[..] {
            [] if self.parts.is_none() => host.template(),
            _ => vec![python.into(), "-m".into(), "shardfeed._worker.template".into()],
        });
        Ok(DatasetConfig {
            name,
            source,
            template,
            required: self.required.unwrap_or(false),
            options: self.into_options()?,
            pinned: false,
            last_batch_time: Default::default(),
        })
    }

    /// The source must be of files.
    pub fn into_files(self) -> anyhow::Result<FileSource> {
        let (mut options, selection) = (self.files.with_defaults(), self.selection.with_defaults());
        options.split = selection.split().map_err(anyhow::Error::msg)?.name;
        options.has_selection = selection.is_set();
        (options.has_filter, options.version) = (selection.filter.is_some(), self.general.version);
        let anchor = |name: String| anchor_tokenizer(&name, Path::new("."));
        options.tokenizer = options.tokenizer.map(anchor).transpose()?;
        shardfeed_files::check_options(&options)?;
        let paths = self.source.into_iter().chain(self.further_sources).collect();
        Ok(FileSource { paths, options, cache: self.cache.into_options()?, inherited: Vec::new() })
    }

    pub fn into_options(self) -> anyhow::Result<DatasetOptions> {
        let mut options = self.general.clone().with_defaults();
        options.selection = self.selection.clone().with_defaults();
        let split = options.selection.split().map_err(anyhow::Error::msg)?;
        if self.is_of_files() {
            ensure!(options.args.is_empty(), "args are for a Python source, not for files");
            ensure!(options.lanes.is_none(), "lanes are for an iterable dataset, not for files");
            options.files = Some(serde_json::to_string(&self.into_files()?)?);
        } else {
            ensure!(
                self.files == FileSettings::default() || self.parts.is_some(),
                "options such as select and columns are for files, not for a Python source"
            );
            if let (Some(name), None) = (split.name, &self.parts) {
                bail!(
                    "a Python source has no split named {name:?}, but only slices such as \"[:90%]\"; \
                     if it is a callable that takes one, pass that in args"
                );
            }
            options.part_defaults =
                serde_json::to_string(&Self { source: None, ..self }.into_files()?)?;
        }
        ensure!(
            options.workers.get() <= MAX_WORKERS,
            "workers is above the limit of {MAX_WORKERS}"
        );
        let lanes = options.lanes.map_or(1, NonZero::get) as usize;
        ensure!(lanes <= MAX_WORKERS, "lanes is above the limit of {MAX_WORKERS}");
        Ok(options)
    }
}
