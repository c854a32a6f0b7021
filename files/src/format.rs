//! The formats, and the two things that each does: outline a file, and decode one of its blocks.

use std::{fmt, ops::Range, path::Path, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    Options,
    column::Column,
    error::{Result, bad},
    schema::Type,
    store::Object,
    stream::Compression,
    tables::{ipc, parquet},
    tar, tensors, text,
};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Pt,
    Safetensors,
    Npy,
    Npz,
    Tokens,
    Parquet,
    Arrow,
    Jsonl,
    Csv,
    Tar,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// In lower case, and without that of the compression.
pub fn extension(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name =
        [".gz", ".zst", ".zstd"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, extension)| extension).to_owned()
}

/// A file that is being read.
pub struct Input<'a> {
    pub object: &'a Object,
    pub path: &'a Path,
    /// Its place in the list.
    pub number: u32,
    pub options: &'a Options,
}

/// What indexing finds in a file.
#[derive(Deserialize, Serialize)]
pub struct Outline {
    pub schema: Type,
    /// The fields that `columns` leaves out.
    pub unwanted: Vec<String>,
    /// What is read in a way that may not be meant.
    pub warnings: Vec<String>,
    pub cuts: Vec<Cut>,
    pub contents: Contents,
}

/// A block within its file.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Cut {
    pub rows: u64,
    /// About the size that it decodes to.
    pub weight: u64,
    /// Where it is: in bytes, rows or column chunks, as its format likes.
    pub range: Range<u64>,
}

/// What decoding needs to know of a file. Many files have the same `Arc`s.
#[derive(Deserialize, Serialize)]
pub enum Contents {
    Tensors(tensors::Contents),
    Parquet { footer: Arc<[u8]>, chunks: Vec<parquet::Chunk> },
    Arrow { schema: Arc<[u8]>, dictionaries: Vec<ipc::Dictionary> },
    Csv { header: Arc<[u8]> },
    Jsonl,
    Tar,
}

impl Contents {
    pub fn common(&mut self) -> Option<&mut Arc<[u8]>> {
        match self {
            Self::Parquet { footer: bytes, .. }
            | Self::Arrow { schema: bytes, .. }
            | Self::Csv { header: bytes } => Some(bytes),
            Self::Tensors(_) | Self::Jsonl | Self::Tar => None,
        }
    }

    pub fn decode(&self, input: &Input<'_>, cut: &Cut, into: &mut Column<'_>) -> Result<()> {
        match self {
            Self::Tensors(contents) => contents.decode(input.object, cut.range.clone(), into),
            Self::Parquet { footer, chunks } => parquet::decode(input, footer, chunks, cut, into),
            Self::Arrow { schema, dictionaries } => {
                ipc::decode(input, schema, dictionaries, cut, into)
            }
            Self::Csv { header } => text::csv::decode(input, header, cut, into),
            Self::Jsonl => text::jsonl::decode(input, cut, into),
            Self::Tar => tar::decode(input, cut, into),
        }?;
        match into.rows() == cut.rows {
            true => Ok(()),
            false => Err(bad!("a block has {} rows in place of {}", into.rows(), cut.rows)),
        }
    }
}

impl Format {
    /// By a file's extension, and whether files of that name are as likely to be something else.
    pub(crate) fn of(path: &Path) -> Option<(Self, bool)> {
        let extension = extension(path);
        let format = match extension.as_str() {
            "pt" | "pth" => Self::Pt,
            "safetensors" => Self::Safetensors,
            "npy" => Self::Npy,
            "npz" => Self::Npz,
            "bin" => Self::Tokens,
            "parquet" | "pq" => Self::Parquet,
            "arrow" | "feather" | "ipc" => Self::Arrow,
            "jsonl" | "ndjson" | "json" => Self::Jsonl,
            "csv" | "tsv" => Self::Csv,
            "tar" | "tgz" => Self::Tar,
            _ => return None,
        };
        // Hugging Face's `map` leaves its results beside a saved dataset.
        let cached =
            format == Self::Arrow && path.file_name()?.as_encoded_bytes().starts_with(b"cache-");
        Some((format, cached || matches!(extension.as_str(), "bin" | "json")))
    }

    pub(crate) fn outline(self, input: &Input<'_>) -> Result<Outline> {
        let head = input.object.head(64)?;
        if head.is_empty() {
            return Err(bad!("it is empty"));
        }
        if head.starts_with(b"version https://git-lfs") {
            return Err(bad!("it is a Git LFS pointer, and not the data; run `git lfs pull`"));
        }
        let streams = matches!(self, Self::Csv | Self::Jsonl | Self::Tar);
        let named = input.path.extension().is_some_and(|end| end == "gz" || end == "zst");
        if !streams && named && Compression::of(&head).is_some() {
            return Err(bad!("it is compressed, and {self} files are read in place; unpack it"));
        }
        match self {
            Self::Pt => tensors::torch::outline(input),
            Self::Safetensors => tensors::safetensors::outline(input),
            Self::Npy => tensors::numpy::outline_array(input),
            Self::Npz => tensors::numpy::outline_archive(input),
            Self::Tokens => tensors::tokens::outline(input),
            Self::Parquet => parquet::outline(input),
            Self::Arrow => ipc::outline(input),
            Self::Jsonl => text::jsonl::outline(input),
            Self::Csv => text::csv::outline(input),
            Self::Tar => tar::outline(input),
        }
    }
}
