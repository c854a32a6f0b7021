//! Which files of a source make each split, by the rules of Hugging Face's `datasets`.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};

use super::{doubts::name_some, manifests, names};
use crate::{
    error::{Result, usage},
    format,
    options::Format,
    store::{Listed, Store},
};

const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];

pub struct Split {
    pub name: String,
    pub files: Vec<Listed>,
}

pub struct Splits {
    /// It is an error only where a split is asked for.
    splits: Result<Vec<Split>>,
    /// A manifest has listed them, so that other files belong to none.
    are_listed: bool,
    /// The files that could be read.
    readable: Vec<Listed>,
}

impl Splits {
    /// `is_folder` if these are all the files of a folder, so that its dataset card applies.
    pub fn of(
        store: &Store,
        mut all: Vec<&Listed>,
        is_folder: bool,
        format: Option<Format>,
    ) -> Self {
        all.sort_by_key(|file| super::bytes(&file.path));
        let readable =
            all.iter().copied().filter(|it| is_data(&it.path) && is_readable(&it.path, format));
        let listed = manifests::splits(store, &all, is_folder, format).transpose();
        Self {
            are_listed: listed.is_some(),
            splits: listed.unwrap_or_else(|| Ok(by_names(&all, "".as_ref(), format))),
            readable: readable.cloned().collect(),
        }
    }

    /// For `all`, where the names of some files put them in no split.
    pub fn doubt_of_all(&self, store: &Store) -> Option<String> {
        let splits = self.splits.as_ref().ok().filter(|_| !self.are_listed)?;
        let taken: HashSet<_> = splits.iter().flat_map(|it| &it.files).map(|it| &it.path).collect();
        let others = name_some(store, self.readable.iter().filter(|it| !taken.contains(&it.path)))?;
        Some(format!(
            "{others}: it is in no split, and is left out; name the files to read with Files([...])"
        ))
    }

    /// Of a name, of several with `+` between them, or of `all`.
    pub fn files(self, wanted: &str) -> Result<Vec<Listed>> {
        let splits = self.splits?;
        let named = |name: &str| {
            splits.iter().find(|split| split.name == name.trim()).ok_or_else(|| {
                let names: Vec<_> = splits.iter().map(|split| &split.name).collect();
                usage!("it has no split {name:?}; its splits are {names:?}")
            })
        };
        let chosen: Vec<_> = match wanted {
            "all" => splits.iter().collect(),
            _ => wanted.split('+').map(named).collect::<Result<_>>()?,
        };
        let mut seen = HashSet::new();
        let files = chosen.iter().flat_map(|split| &split.files).filter(|it| seen.insert(&it.path));
        let files: Vec<_> = files.cloned().collect();
        if files.is_empty() { Err(usage!("the split {wanted:?} has no files")) } else { Ok(files) }
    }

    /// For a source that is read without `split`, of which a search has found these files.
    pub fn doubt(&self, store: &Store, taken: &[Listed]) -> Option<String> {
        let splits = match &self.splits {
            Ok(splits) => splits,
            Err(error) => return Some(format!("all files are read, although {error}")),
        };
        let paths: HashSet<_> = taken.iter().map(|file| &file.path).collect();
        let parts = splits.iter().map(|split| {
            (
                &split.name,
                split.files.iter().filter(|it| paths.contains(&it.path)).collect::<Vec<_>>(),
            )
        });
        let parts: Vec<_> = parts.filter(|(_, files)| !files.is_empty()).collect();
        let (name, first) = parts.first()?;
        let differ = |files: &[&Listed]| {
            !files.iter().map(|it| &it.path).eq(first.iter().map(|it| &it.path))
        };
        if let Some((other, second)) = parts.iter().find(|(_, files)| differ(files)) {
            let [first, second] = [first, second].map(|files| store.name(&files[0].path));
            return Some(format!(
                "{first:?} of the split {name:?} and {second:?} of {other:?} are read as one dataset; \
                 pass split={name:?}, or split=\"all\" if you intend that"
            ));
        }
        let listed: HashSet<_> = first.iter().map(|file| &file.path).collect();
        let unlisted = taken.iter().filter(|file| self.are_listed && !listed.contains(&file.path));
        Some(format!(
            "{}: it is read, although the folder's manifest does not list it; pass split={name:?}",
            name_some(store, unlisted)?
        ))
    }
}

/// `datasets` passes over folders such as `__pycache__`, and Spark's and Delta's are no data either.
pub fn is_data(path: &Path) -> bool {
    let folders = path.parent().into_iter().flatten().filter_map(|name| name.to_str());
    let is_private =
        |name: &str| name.starts_with("__") || ["_temporary", "_delta_log"].contains(&name);
    (!names::is_description(path) || names::is_ambiguous(path))
        && !names::is_cache(path)
        && !folders.into_iter().any(is_private)
}

fn is_readable(path: &Path, format: Option<Format>) -> bool {
    format.map_or(format::detect(path).is_some(), |format| format::of(path, format).is_some())
}

/// By the first rule that gives any files to read: the names of shards, of folders, and of files. Only
/// what is `within` a folder counts, and only its path from there.
pub fn by_names(all: &[&Listed], within: &Path, format: Option<Format>) -> Vec<Split> {
    let data =
        all.iter().filter(|file| is_data(&file.path)).filter_map(|file| file.seen_from(within));
    let data: Vec<_> = data.collect();
    let split = |name: &str, has: &dyn Fn(&Path) -> bool| {
        let files: Vec<_> = data.iter().filter(|file| has(&file.path)).cloned().collect();
        (!files.is_empty()).then(|| Split { name: name.to_owned(), files })
    };
    let by_keywords = |place: fn(&Path, &str) -> Option<u8>| -> Vec<_> {
        let one = |(name, keywords): &(&str, &[&str])| {
            let rank = |path: &Path| {
                keywords.iter().enumerate().find_map(|(nth, word)| Some((nth, place(path, word)?)))
            };
            let mut split = split(name, &|path| rank(path).is_some())?;
            split.files.sort_by_cached_key(|file| rank(&file.path));
            Some(split)
        };
        KEYWORDS.iter().filter_map(one).collect()
    };
    let rules: [&dyn Fn() -> Vec<Split>; 4] = [
        &|| by_shards(&data),
        &|| by_keywords(place_in_folders),
        &|| by_keywords(place_in_name),
        &|| split("train", &|_| true).into_iter().collect(),
    ];
    // Kaggle has `train.csv` beside a folder `train` of images.
    let can_read = |file: &Listed| is_readable(&file.path, format);
    let is_any_readable = data.iter().any(can_read);
    let counts = |split: &Split| !is_any_readable || split.files.iter().any(can_read);
    let mut splits =
        rules.iter().map(|rule| rule()).find(|all| all.iter().any(counts)).unwrap_or_default();
    for split in &mut splits {
        split.files = split.files.drain(..).map(|file| file.within(within)).collect();
    }
    splits
}

/// The split that a folder is named for.
pub fn of_folder(name: &str) -> Option<&'static str> {
    let is_named = |words: &[&str]| words.iter().any(|word| places(name, word).next().is_some());
    KEYWORDS.iter().find(|(_, words)| is_named(words)).map(|(split, _)| *split)
}

fn by_shards(data: &[Listed]) -> Vec<Split> {
    let mut splits = BTreeMap::<_, Vec<_>>::new();
    for file in data.iter().filter(|file| file.path.parent() == Some("data".as_ref())) {
        if let Some((name, _)) = names::shard(&file.path) {
            let rank = KEYWORDS.iter().position(|&(own, _)| own == name).unwrap_or(KEYWORDS.len());
            splits.entry((rank, name)).or_default().push(file.clone());
        }
    }
    splits.into_iter().map(|((_, name), files)| Split { name: name.to_owned(), files }).collect()
}

fn is_separator(char: char) -> bool {
    matches!(char, '-' | '.' | '_' | ' ' | '0'..='9')
}

/// Where a name has a word: 0 if it is all of it, 1 at its start, 2 at its end and 3 within. `datasets`
/// lists files in that order. Unlike it, this ignores case, or `Test.csv` would be trained on.
fn places(name: &str, word: &str) -> impl Iterator<Item = u8> {
    let last = name.matches(is_separator).count();
    let found =
        name.split(is_separator).enumerate().filter(move |(_, own)| own.eq_ignore_ascii_case(word));
    found.map(move |(nth, _)| 2 * u8::from(nth > 0) + u8::from(nth < last))
}

fn place_in_folders(path: &Path, word: &str) -> Option<u8> {
    path.parent()?.iter().filter_map(|name| places(name.to_str()?, word).min()).min()
}

/// In a file's name, a separator has to follow it.
fn place_in_name(path: &Path, word: &str) -> Option<u8> {
    places(names::file_name(path), word).find(|place| place % 2 == 1)
}
