//! How a dataset's source is written: as files, or as the name of a Python object.

use std::path::{self, Path};

use anyhow::{Context, ensure};
use shardfeed_files::is_model_name;

pub const MAX_NAME: usize = 64;

pub enum Source<'a> {
    Python(PythonName<'a>),
    /// A path or URL, which may be a pattern.
    Files(&'a str),
}

/// `python:package.module:name` or `python:path/to/file.py:name`.
pub struct PythonName<'a> {
    place: &'a str,
    attribute: &'a str,
}

fn is_allowed(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '_' | '-' | '.')
}

pub fn is_name(text: &str) -> bool {
    (1..=MAX_NAME).contains(&text.chars().count()) && text.chars().all(is_allowed)
}

pub fn absolute(folder: &Path, path: &str) -> anyhow::Result<String> {
    // A quoted pattern has had no help from a shell.
    let home = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    let path = path::absolute(home.unwrap_or_else(|| folder.join(path)))?;
    path.into_os_string().into_string().ok().context("its folder's name is not UTF-8")
}

/// A tokeniser with its path made absolute. What is not there may be a model's name on the hub.
pub fn anchor_tokenizer(name: &str, folder: &Path) -> anyhow::Result<String> {
    match Source::parse(name).context("tokenizer")? {
        Source::Files(model) if is_model_name(model) && !folder.join(model).exists() => {
            Ok(model.into())
        }
        Source::Files(url) if url.contains("://") => {
            anyhow::bail!(
                "tokenizer is a local path or a model's name on the hub, and cannot be a URL"
            )
        }
        source => source.anchored(folder),
    }
}

impl<'a> Source<'a> {
    pub fn parse(text: &'a str) -> anyhow::Result<Self> {
        ensure!(!text.is_empty(), "a source cannot be empty");
        match text.starts_with("python:") || text.contains(".py:") {
            true => PythonName::parse(text).map(Self::Python),
            false => Ok(Self::Files(text)),
        }
    }

    /// The same source, with its path made absolute.
    pub fn anchored(&self, folder: &Path) -> anyhow::Result<String> {
        match self {
            Self::Python(name) => name.anchored(folder),
            Self::Files(url) if url.contains("://") => Ok((*url).to_owned()),
            Self::Files(path) => absolute(folder, path),
        }
    }

    /// What it is served as, unless the user says: the object's name, or that of the last folder or
    /// file before any pattern.
    pub fn name(&self) -> String {
        let path = match self {
            Self::Python(name) => return name.attribute.to_owned(),
            Self::Files(_) => self.anchored(Path::new(".")).unwrap_or_default(),
        };
        let plain = path.split('/').take_while(|part| !part.contains(['*', '?', '[', '{']));
        let last = plain.filter(|part| !part.is_empty()).last().unwrap_or_default();
        let stem = last.split('.').next().filter(|stem| !stem.is_empty()).unwrap_or("data");
        stem.chars().take(MAX_NAME).map(|c| if is_allowed(c) { c } else { '_' }).collect()
    }
}

impl<'a> PythonName<'a> {
    pub fn parse(text: &'a str) -> anyhow::Result<Self> {
        let parts = text.strip_prefix("python:").and_then(|rest| rest.rsplit_once(':'));
        let (place, attribute) = parts
            .filter(|(place, attribute)| !place.is_empty() && !attribute.is_empty())
            .with_context(|| {
                format!(
                    "{text:?} is neither python:path/to/file.py:name nor python:package.module:name"
                )
            })?;
        Ok(Self { place, attribute })
    }

    fn is_file(&self) -> bool {
        self.place.ends_with(".py") || self.place.contains('/')
    }

    /// The same name, with its file's path made absolute.
    pub fn anchored(&self, folder: &Path) -> anyhow::Result<String> {
        let place = if self.is_file() { absolute(folder, self.place)? } else { self.place.into() };
        Ok(format!("python:{place}:{}", self.attribute))
    }

    pub fn check_file(&self) -> anyhow::Result<()> {
        ensure!(
            !self.is_file() || Path::new(self.place).is_file(),
            "there is no file {}",
            self.place
        );
        Ok(())
    }
}
