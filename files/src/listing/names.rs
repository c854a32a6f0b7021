//! What a file's name tells, besides a format that we read.

use std::path::Path;

use crate::{
    error::{Error, usage},
    outline::extension,
};

/// Those that `datasets`, Croissant, Kaggle and Mosaic write beside the data.
const DESCRIPTIONS: &[&str] = &[
    "README.md",
    "config.json",
    "croissant.json",
    "dataset-metadata.json",
    "dataset_dict.json",
    "dataset_info.json",
    "dataset_infos.json",
    "dummy_data.zip",
    "index.json",
    "meta.pkl",
    "state.json",
];

/// Formats of data that cannot be read, with their extensions.
const FOREIGN: &[(&str, &[&str])] = &[
    ("7-Zip", &["7z"]),
    ("Avro", &["avro"]),
    ("bzip2", &["bz2"]),
    ("Brotli", &["br"]),
    ("Excel", &["xls", "xlsx"]),
    ("HDF5", &["h5", "hdf5"]),
    ("Lance", &["lance"]),
    ("LMDB", &["lmdb", "mdb"]),
    ("LZ4", &["lz4"]),
    ("MDS", &["mds"]),
    ("ORC", &["orc"]),
    ("pickle", &["pkl", "pickle"]),
    ("RAR", &["rar"]),
    ("SQLite", &["sqlite", "sqlite3"]),
    ("TFRecord", &["tfrecord", "tfrecords"]),
    ("xz", &["xz", "lzma"]),
    ("zip", &["zip"]),
];

/// What is kept beside a file, under that file's name.
const SIDECARS: &[&str] = &["crc", "idx", "index", "json", "lock", "md5", "sha1", "sha256", "txt"];

pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub fn is_description(path: &Path) -> bool {
    DESCRIPTIONS.contains(&file_name(path))
}

/// Among JSON data, a file of such a name may be data too.
pub fn is_ambiguous(path: &Path) -> bool {
    ["index.json", "state.json"].contains(&file_name(path))
}

/// `datasets` writes the results of `map` beside the data.
pub fn is_cache(path: &Path) -> bool {
    file_name(path).starts_with("cache-") && extension(path) == "arrow"
}

pub fn foreign_format(path: &Path) -> Option<&'static str> {
    let extension = extension(path);
    FOREIGN.iter().find(|(_, all)| all.contains(&extension.as_str())).map(|&(name, _)| name)
}

/// The name without a last extension such as `.xz`, `.1` or `.part`, behind which data may hide.
pub fn without_suffix(path: &Path) -> Option<&Path> {
    path.file_stem().map(Path::new).filter(|_| !SIDECARS.contains(&extension(path).as_str()))
}

/// The split, and the count of shards, in a name such as `train-00003-of-00016.parquet`.
pub fn shard(path: &Path) -> Option<(&str, &str)> {
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    let (before, after) = file_name(path).rsplit_once("-of-")?;
    let ((split, number), count) = (before.rsplit_once('-')?, after.get(..5)?);
    (is_number(number) && is_number(count)).then_some((split, count))
}

/// For files, at least one, of which none has a format that we know.
pub fn refuse<'a>(mut paths: impl Iterator<Item = &'a Path> + Clone) -> Error {
    if let Some((path, name)) = paths.clone().find_map(|path| Some((path, foreign_format(path)?))) {
        return usage!(
            "{} is in the {name} format, which cannot be read; unpack or convert it",
            path.display()
        );
    }
    if let Some(path) = paths.clone().find(|path| extension(path) == "txt") {
        return usage!(
            "{} is text; pass format=\"text\" to read each such file as one sample",
            path.display()
        );
    }
    let path = paths.next().expect("there are files");
    usage!("the format of {} cannot be inferred from its extension; pass format", path.display())
}
