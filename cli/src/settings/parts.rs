//! The parts of a dataset, as a config file or Python has written them.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, ensure};
use serde_json::{Map, Value};
use shardfeed_files::FileSource;
use shardfeed_options::{FileSettings, SelectionOptions, SelectionSettings};

use super::{
    DatasetSettings, Source,
    source::{PythonName, anchor_tokenizer},
};

/// By name, each one's keys as they are written.
pub type Written = BTreeMap<String, Map<String, Value>>;

/// What a source that stands for a config file's parts starts with. JSON follows.
pub const PREFIX: &str = "parts:";

pub fn check(parts: &Written) -> anyhow::Result<()> {
    let options = SelectionSettings::declarations().into_iter().chain(FileSettings::declarations());
    let known: Vec<_> =
        ["source", "args", "transform"].into_iter().chain(options.map(|it| it.name)).collect();
    for (name, keys) in parts {
        let check = || {
            if let Some(key) = keys.keys().find(|key| !known.contains(&key.as_str())) {
                anyhow::bail!(
                    "{key} is not an option of a part; the options are {}",
                    known.join(", ")
                );
            }
            ensure!(keys.contains_key("source"), "it has no source");
            DatasetSettings::from_json(&Value::from(keys.clone()).to_string()).map(drop)
        };
        check().with_context(|| format!("part {name:?}"))?;
    }
    Ok(())
}

/// Makes their relative paths start from `folder`.
pub fn anchor(parts: &mut Written, folder: &Path) -> anyhow::Result<()> {
    for (key, value) in parts.values_mut().flatten() {
        *value = match (key.as_str(), value.as_str()) {
            ("source", Some(source)) => Source::parse(source)?.anchored(folder)?.into(),
            ("transform" | "filter", Some(name)) => {
                PythonName::parse(name)?.anchored(folder)?.into()
            }
            ("tokenizer", Some(name)) => anchor_tokenizer(name, folder)?.into(),
            _ => continue,
        };
    }
    Ok(())
}

/// A part's own keys, as JSON, with its dataset's options for the others. Returns its split, and how
/// to read it if it is made of files.
pub fn resolve(
    own: &str,
    dataset: (&SelectionOptions, &FileSource),
) -> anyhow::Result<(SelectionOptions, Option<FileSource>)> {
    let (SelectionOptions { split, split_seed, .. }, files_default) = dataset;
    let (keys, mut settings) =
        (serde_json::from_str::<Map<String, Value>>(own)?, DatasetSettings::from_json(own)?);
    let is_of_files = settings.is_of_files();
    if !is_of_files {
        // What applies only to files is an error if it is the part's own.
        DatasetSettings {
            selection: SelectionSettings { split_seed: None, ..settings.selection.clone() },
            ..settings.clone()
        }
        .into_options()?;
    }
    // A part's own name leaves the dataset's slice in force, and its own slice the dataset's name.
    let halves = |split: Option<&str>| {
        let text = split.unwrap_or_default();
        let (name, slice) = text.split_at(text.find('[').unwrap_or(text.len()));
        [name, slice].map(|half| Some(half.to_owned()).filter(|it| !it.is_empty()))
    };
    let ([name, slice], [its_name, its_slice]) =
        (halves(settings.selection.split.as_deref()), halves(split.as_deref()));
    let (name, slice) = (name.or(its_name.filter(|_| is_of_files)), slice.or(its_slice));
    settings.selection.split_seed =
        settings.selection.split_seed.or(split_seed.filter(|_| slice.is_some()));
    settings.selection.split =
        [name, slice].into_iter().flatten().reduce(|name, slice| name + &slice);
    let selection = settings.selection.clone().with_defaults();
    let keys: Vec<_> = keys.keys().map(String::as_str).collect();
    let files = is_of_files.then(|| settings.into_files()).transpose()?;
    Ok((selection, files.map(|files| files.within(files_default, &keys))))
}

/// The dataset's files, or those of each of its parts by name.
pub fn all_files(mut dataset: DatasetSettings) -> anyhow::Result<Vec<(String, FileSource)>> {
    dataset.anchor(Path::new("."))?;
    if dataset.is_of_files() {
        return Ok(vec![(String::new(), dataset.into_files()?)]);
    }
    let (parts, selection) = (dataset.parts.take(), dataset.selection.clone().with_defaults());
    let (defaults, mut all) = (dataset.into_files()?, Vec::new());
    for (name, keys) in parts.unwrap_or_default() {
        let own = resolve(&Value::from(keys).to_string(), (&selection, &defaults));
        all.extend(own.with_context(|| format!("part {name:?}"))?.1.map(|files| (name, files)));
    }
    Ok(all)
}
