//! The files in which a folder lists its splits: what `save_to_disk` writes, and a dataset card.

use std::path::{Path, PathBuf};

use serde::{Deserialize, de::DeserializeOwned};

use super::{
    names,
    splits::{self, Split},
};
use crate::{
    error::{Result, usage},
    options::Format,
    pattern,
    store::{Listed, Store},
};

/// No more of a manifest is read.
const MOST_BYTES: u64 = 4 << 20;

/// `dataset_dict.json`
#[derive(Deserialize)]
struct DatasetDict {
    splits: Vec<String>,
}

/// `state.json`
#[derive(Deserialize)]
struct State {
    #[serde(rename = "_data_files")]
    files: Vec<SavedFile>,
    #[serde(rename = "_split")]
    split: Option<String>,
}

#[derive(Deserialize)]
struct SavedFile {
    filename: PathBuf,
}

/// The YAML at the top of `README.md`.
#[derive(Deserialize)]
struct Card {
    configs: Option<Vec<Config>>,
}

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    config_name: String,
    #[serde(default)]
    default: bool,
    #[serde(default)]
    data_dir: String,
    data_files: Option<DataFiles>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum DataFiles {
    Train(Globs),
    Splits(Vec<SplitFiles>),
}

#[derive(Deserialize)]
struct SplitFiles {
    split: String,
    path: Globs,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Globs {
    One(String),
    Many(Vec<String>),
}

/// `None` if there is no manifest. `all` is sorted.
pub fn splits(
    store: &Store,
    all: &[&Listed],
    is_folder: bool,
    format: Option<Format>,
) -> Result<Option<Vec<Split>>> {
    let folder = Folder { store, all, format };
    if let Some(DatasetDict { splits }) = folder.json("dataset_dict.json".as_ref())? {
        let split = |name: String| {
            let files = match folder.saved(name.as_ref())? {
                Some((files, _)) => files,
                None => {
                    folder.data().filter(|file| file.path.starts_with(&name)).cloned().collect()
                }
            };
            Ok(Split { name, files })
        };
        return splits.into_iter().map(split).collect::<Result<_>>().map(Some);
    }
    if let Some((files, own)) = folder.saved("".as_ref())? {
        return Ok(Some(vec![Split { name: own.unwrap_or("train".into()), files }]));
    }
    let Some(card) = folder.file("README.md".as_ref()).filter(|_| is_folder) else {
        return Ok(None);
    };
    let splits = parse_card(&folder.read(card)?)
        .and_then(|it| it.map(|it| folder.configured(it)).transpose());
    splits.map_err(|error| error.at(format_args!("{:?}", store.name(&card.path))))
}

/// The config that `datasets` takes when none is named.
fn parse_card(readme: &[u8]) -> Result<Option<Config>> {
    let text = String::from_utf8_lossy(readme);
    let yaml = text.trim_start_matches(['\u{feff}', '\r', '\n']).strip_prefix("---");
    let Some((yaml, _)) = yaml.and_then(|rest| rest.split_once("\n---")) else { return Ok(None) };
    if !yaml.contains("configs:") {
        return Ok(None);
    }
    let Card { configs } = serde_saphyr::from_str(yaml).map_err(|error| {
        usage!(
            "its configs cannot be read: {}",
            error.to_string().lines().next().unwrap_or_default()
        )
    })?;
    let mut configs = configs.unwrap_or_default();
    match configs.iter().position(|config| config.default || config.config_name == "default") {
        Some(index) => Ok(Some(configs.swap_remove(index))),
        None if configs.len() < 2 => Ok(configs.pop()),
        None => {
            let names: Vec<_> = configs.iter().take(10).map(|config| &config.config_name).collect();
            Err(usage!(
                "it lists several configs, such as {names:?}; give the folder or a glob of one as the source"
            ))
        }
    }
}

struct Folder<'a> {
    store: &'a Store,
    all: &'a [&'a Listed],
    format: Option<Format>,
}

impl Folder<'_> {
    fn file(&self, path: &Path) -> Option<&Listed> {
        let place = self.all.binary_search_by_key(&super::bytes(path), |it| super::bytes(&it.path));
        place.ok().map(|index| self.all[index]).filter(|file| !file.is_absent())
    }

    fn data(&self) -> impl Iterator<Item = &Listed> {
        self.all.iter().copied().filter(|file| splits::is_data(&file.path))
    }

    fn read(&self, file: &Listed) -> Result<Vec<u8>> {
        let bytes = self.store.open(file).and_then(|object| object.head(MOST_BYTES));
        bytes.map_err(|error| error.at(format_args!("{:?}", self.store.name(&file.path))))
    }

    /// A file of that name and of another form is somebody else's.
    fn json<T: DeserializeOwned>(&self, path: &Path) -> Result<Option<T>> {
        let Some(file) = self.file(path) else { return Ok(None) };
        match serde_json::from_slice(&self.read(file)?) {
            Err(error) if !error.is_data() => {
                Err(usage!("{:?} is malformed: {error}", self.store.name(path)))
            }
            parsed => Ok(parsed.ok()),
        }
    }

    /// The files and the split's name, if `save_to_disk` has written this folder.
    fn saved(&self, folder: &Path) -> Result<Option<(Vec<Listed>, Option<String>)>> {
        let manifest = folder.join("state.json");
        let Some(State { files, split }) = self.json(&manifest)? else { return Ok(None) };
        let find = |SavedFile { filename }| {
            self.file(&folder.join(&filename)).cloned().ok_or_else(|| {
                usage!("{:?} lists {filename:?}, which is not there", self.store.name(&manifest))
            })
        };
        Ok(Some((files.into_iter().map(find).collect::<Result<_>>()?, split)))
    }

    fn configured(&self, Config { data_dir, data_files, .. }: Config) -> Result<Vec<Split>> {
        let within = Path::new(data_dir.trim_start_matches("./"));
        let split = |SplitFiles { split, path }| {
            Ok(Split { name: split, files: self.matching(within, path)? })
        };
        match data_files {
            Some(DataFiles::Train(path)) => {
                Ok(vec![split(SplitFiles { split: "train".into(), path })?])
            }
            Some(DataFiles::Splits(all)) => all.into_iter().map(split).collect(),
            None => Ok(splits::by_names(self.all, within, self.format)),
        }
    }

    fn matching(&self, within: &Path, globs: Globs) -> Result<Vec<Listed>> {
        let globs = match globs {
            Globs::One(glob) => vec![glob],
            Globs::Many(globs) => globs,
        };
        let mut files = Vec::new();
        for text in &globs {
            let glob = pattern::glob_set([text.trim_start_matches("./").to_owned()])?;
            let matches = |file: &&Listed| {
                file.path.strip_prefix(within).is_ok_and(|path| glob.is_match(path))
                    && (splits::is_data(&file.path) || text.ends_with(names::file_name(&file.path)))
            };
            let before = files.len();
            files.extend(self.all.iter().copied().filter(matches).cloned());
            if files.len() == before && !pattern::is_glob(text) {
                return Err(usage!("it lists {text:?}, which is not there"));
            }
        }
        Ok(files)
    }
}

/// For the fuzzer.
pub fn read_card(readme: &[u8]) -> Result<()> {
    let folder = Folder {
        store: &Store::Local(PathBuf::new()),
        all: &[&Listed::absent("data/a.csv".into())],
        format: None,
    };
    parse_card(readme)?.map(|config| folder.configured(config)).transpose().map(drop)
}
