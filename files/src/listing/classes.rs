//! The images of a folder, with the classes and the order that torchvision's `ImageFolder` gives them.
//!
//! A folder may have millions, so each step here goes over the files once.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use super::{Listing, Search, bytes, doubts::name_some, is_prose, splits};
use crate::{
    error::{Result, usage},
    format,
    images::folder::Images,
    options::{Format, Options},
    outline::FormatReader,
    store::{Listed, Store},
};

/// The first of [`Images::EXTENSIONS`].
const DECODED: usize = 4;

#[derive(Default)]
pub struct Classes {
    pub names: Vec<String>,
    /// For each file, unless there are no classes.
    pub labels: Vec<u32>,
    /// Where the labels may not be those of a split beside this one. Sources that are joined have none.
    pub doubt: Option<String>,
}

impl Classes {
    /// For the files of several sources in turn.
    pub fn join(all: &[Self]) -> Result<Self> {
        if all.iter().any(|it| it.labels.is_empty() != all[0].labels.is_empty()) {
            return Err(usage!(
                "some sources of the list have class folders, and others have none"
            ));
        }
        let names = Vec::from_iter(BTreeSet::from_iter(all.iter().flat_map(|it| it.names.clone())));
        let each = all.iter().flat_map(|own| own.labels.iter().map(|&it| &own.names[it as usize]));
        Ok(Self {
            labels: each.map(|name| names.partition_point(|it| it < name) as u32).collect(),
            names,
            doubt: None,
        })
    }
}

fn has_extension(path: &Path, all: &[&str]) -> bool {
    path.extension().is_some_and(|own| all.iter().any(|it| own.eq_ignore_ascii_case(it)))
}

fn is_image(file: &Listed) -> bool {
    has_extension(&file.path, Images::EXTENSIONS)
}

/// Without the option `image`, images are read only where there is nothing else to read.
pub fn are_wanted(store: &Store, search: &Search, options: &Options) -> bool {
    if let Some(format) = options.format {
        return format == Format::Images;
    }
    let is_rival = |file: &Listed| match format::detect(&file.path) {
        Some((Format::Tar | Format::Parquet | Format::Arrow, _)) => true,
        Some(_) => options.image.is_none() && !is_prose(store, file),
        None => false,
    };
    let found = || search.named.iter().chain(&search.found);
    options.dtype.is_none()
        && options.seq_len.is_none()
        && !found().filter(|file| !is_image(file)).any(is_rival)
        && found().chain(&search.passed_over).any(is_image)
}

/// The folder at this depth of a file's path.
fn folder(file: &Listed, depth: usize) -> Option<&[u8]> {
    let mut names = bytes(&file.path).split(|&byte| byte == b'/').skip(depth);
    names.next().filter(|_| names.next().is_some())
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}

/// Whether the folders at the top are splits. A class may be named `train` too.
fn has_splits(files: &[Listed]) -> bool {
    let tops = files.chunk_by(|a, b| folder(a, 0) == folder(b, 0));
    let tops = Vec::from_iter(tops.filter_map(|own| Some((text(folder(&own[0], 0)?), own))));
    let named = Vec::from_iter(tops.iter().filter(|(name, _)| splits::of_folder(name).is_some()));
    let has_classes = |own: &[Listed]| own.iter().any(|file| folder(file, 1).is_some());
    let kinds = BTreeSet::from_iter(tops.iter().map(|(name, _)| splits::of_folder(name)));
    let are_all_splits = kinds.len() > 1 && !kinds.contains(&None);
    are_all_splits || (2 * named.len() >= tops.len() && named.iter().any(|it| has_classes(it.1)))
}

/// That of a folder at the top.
fn split_of(name: &str) -> String {
    splits::of_folder(name).unwrap_or(name).to_owned()
}

pub fn list(store: Store, search: Search, is_folder: bool, options: &Options) -> Result<Listing> {
    let Search { named, found, passed_over } = search;
    // Many cameras start a name with an underscore.
    let all = found.into_iter().chain(passed_over);
    let (mut files, mut ignored): (Vec<_>, Vec<_>) = all.partition(is_image);
    files.extend(named);
    files.sort_by(|a, b| place(a, 0).cmp(&place(b, 0)));
    files.dedup_by(|a, b| a.path == b.path);
    if files.is_empty() {
        return Err(usage!("it has no images, but files such as {:?}", ignored[0].path));
    }

    let (depth, mut warnings) = (usize::from(has_splits(&files)), Vec::new());
    if depth > 0 {
        files.sort_by(|a, b| place(a, depth).cmp(&place(b, depth)));
    }
    let mut splits = BTreeMap::<String, Vec<Listed>>::new();
    let (mut names, mut doubt) = (BTreeSet::new(), None);
    for own in
        files.chunk_by(|a, b| (folder(a, 0), folder(a, depth)) == (folder(b, 0), folder(b, depth)))
    {
        names.extend(folder(&own[0], depth).map(text));
    }
    if is_folder && !names.is_empty() {
        let tops = if depth == 0 { vec![String::new()] } else { store.folders("".as_ref()) };
        let paths = tops
            .iter()
            .flat_map(|top| store.folders(top.as_ref()).into_iter().map(move |it| (top, it)));
        names.extend(
            paths
                .filter(|(top, it)| store.is_empty_folder(&Path::new(top).join(it)))
                .map(|it| it.1),
        );
        doubt = (depth == 0).then(|| doubt_of_siblings(&store, &names)).flatten();
    }
    if depth == 0 {
        splits.insert("train".into(), files);
    } else {
        let mut rest = files.into_iter().peekable();
        while let Some(first) = rest.peek() {
            let top = folder(first, 0).map(<[u8]>::to_vec);
            let own = std::iter::from_fn(|| rest.next_if(|it| folder(it, 0) == top.as_deref()));
            match &top {
                Some(name) => splits.entry(split_of(&text(name))).or_default().extend(own),
                None => ignored.extend(own),
            }
        }
    }

    let known = Vec::from_iter(splits.keys().cloned());
    if options.split.is_none() && known.len() > 1 {
        warnings.push(format!(
            "the splits {known:?} are read as one dataset; pass split, or split=\"all\" if you intend that"
        ));
    }
    let mut files = Vec::new();
    match options.split.as_deref().filter(|wanted| *wanted != "all") {
        None => files.extend(splits.into_values().flatten()),
        Some(wanted) => {
            for name in wanted.split('+').map(str::trim) {
                let own = splits.get_mut(name);
                files.append(
                    own.ok_or_else(|| {
                        usage!("it has no split {name:?}; its splits are {known:?}")
                    })?,
                );
            }
        }
    }

    let mut classes = Classes { names: names.into_iter().collect(), labels: Vec::new(), doubt };
    if files.iter().any(|file| folder(file, depth).is_some()) {
        ignored.extend(files.extract_if(.., |file| folder(file, depth).is_none()));
        for own in files.chunk_by(|a, b| folder(a, depth) == folder(b, depth)) {
            let name = text(folder(&own[0], depth).expect("the others are gone"));
            let label = classes.names.partition_point(|it| *it < name) as u32;
            classes.labels.extend(own.iter().map(|_| label));
        }
    }
    let strays = name_some(&store, ignored.iter().filter(|file| is_image(file)));
    warnings.extend(strays.map(|it| format!("{it}: it is in no class folder, and is left out")));
    let foreign =
        files.iter().filter(|it| !has_extension(&it.path, &Images::EXTENSIONS[..DECODED]));
    if let Some(files) = name_some(&store, foreign).filter(|_| options.image.is_some()) {
        warnings.push(format!(
            "{files}: only JPEG, PNG and WebP can be decoded, so it will be an error"
        ));
    }
    store.disconnect();
    Ok(Listing { warnings, classes, ..Listing::new(store, files, Format::Images, ignored) })
}

/// `ImageFolder` sorts by class, then by folder, and then by name.
fn place(file: &Listed, depth: usize) -> impl Ord {
    let path = bytes(&file.path);
    let (folders, name) = path.split_at(path.iter().rposition(|&byte| byte == b'/').unwrap_or(0));
    (folder(file, 0), folder(file, depth), folders, name)
}

/// For the folder of one split, which is read by itself and lacks a class that another has.
fn doubt_of_siblings(store: &Store, classes: &BTreeSet<String>) -> Option<String> {
    let root = store.name("".as_ref());
    let own = splits::of_folder(Path::new(&root).file_name()?.to_str()?)?;
    let mut siblings = store
        .folders("..".as_ref())
        .into_iter()
        .filter(|it| splits::of_folder(it).is_some_and(|it| it != own));
    siblings.find_map(|sibling| {
        let lacking = store.folders(&Path::new("..").join(&sibling)).into_iter().find(|it| !classes.contains(it))?;
        Some(format!(
            "{root:?} lacks the class {lacking:?} of {sibling:?} beside it, so their labels may differ; \
             give the folder above as the source, and pass split"
        ))
    })
}
