//! How a Python object is named: `python:package.module:name` or `python:path/to/file.py:name`.

use std::path::{self, Path};

use anyhow::{Context, ensure};

pub struct PythonName<'a> {
    place: &'a str,
    pub attribute: &'a str,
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

    fn file(&self) -> Option<&Path> {
        (self.place.ends_with(".py") || self.place.contains('/')).then(|| Path::new(self.place))
    }

    /// The same name, with its file's path made absolute.
    pub fn anchored(&self, folder: &Path) -> anyhow::Result<String> {
        let path = self.file().map(|file| path::absolute(folder.join(file))).transpose()?;
        let place = path.as_ref().map_or(Some(self.place), |path| path.to_str());
        Ok(format!(
            "python:{}:{}",
            place.context("its folder's name is not UTF-8")?,
            self.attribute
        ))
    }

    pub fn check_file(&self) -> anyhow::Result<()> {
        ensure!(self.file().is_none_or(Path::is_file), "there is no file {}", self.place);
        Ok(())
    }
}
