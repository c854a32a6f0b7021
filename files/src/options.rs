//! How files are to be read.

use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardfeed_proto::DType;

use crate::{
    Format,
    error::{Result, usage},
    number,
};

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Rows {
    #[default]
    All,
    Last,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BadFiles {
    #[default]
    Raise,
    Skip,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Options {
    pub format: Option<Format>,
    /// Empty for all.
    pub columns: Vec<String>,
    /// A key, or an index in decimal.
    pub select: Option<String>,
    pub rows: Rows,
    pub dtype: Option<DType>,
    pub header_bytes: u64,
    pub seq_len: Option<u64>,
    pub stride: Option<u64>,
    pub cast: Option<DType>,
    pub delimiter: Option<u8>,
    pub encoding: Option<String>,
    pub shuffle_window: Option<u64>,
    pub bad_files: BadFiles,
}

impl Options {
    pub fn window(&self) -> u64 {
        self.shuffle_window.unwrap_or(256 << 20)
    }

    /// The size of a block, where a file can be cut anywhere.
    pub(crate) fn block_bytes(&self) -> u64 {
        (self.window() / 256).max(1 << 10)
    }

    pub(crate) fn wants(&self, field: &str) -> bool {
        self.columns.is_empty() || self.columns.iter().any(|column| is_within(field, column))
    }

    pub(crate) fn text_encoding(&self) -> Result<&'static Encoding> {
        let label = self.encoding.as_deref().unwrap_or("utf-8");
        // Python's spellings have a hyphen or an underscore more.
        [label.to_owned(), label.replace('_', "-"), label.replace(['-', '_'], "")]
            .iter()
            .find_map(|label| Encoding::for_label_no_replacement(label.as_bytes()))
            .ok_or_else(|| usage!("{label:?} is no encoding, such as utf-16le or windows-1252"))
    }

    /// What can be told without the files.
    pub fn check(&self) -> Result<()> {
        if let Some(cast) = self.cast.filter(|&cast| number::Class::of(cast).is_none()) {
            return Err(usage!("cast cannot convert to {}", cast.name()));
        }
        self.text_encoding().map(drop)
    }

    pub(crate) fn check_for(&self, format: Format) -> Result<()> {
        use Format::{Csv, Jsonl, Npy, Npz, Pt, Safetensors, Tar, Tokens};
        let tensors = matches!(format, Pt | Npy | Npz | Safetensors);
        let (tokens, text) = (format == Tokens, matches!(format, Csv | Jsonl));
        let misplaced = [
            ("columns", !self.columns.is_empty() && matches!(format, Npy | Tokens)),
            ("select", self.select.is_some() && !tensors),
            ("rows", self.rows != Rows::All && !tensors),
            ("dtype", self.dtype.is_some() && !tokens),
            ("header_bytes", self.header_bytes > 0 && !tokens && !text),
            ("seq_len", self.seq_len.is_some() && !tokens),
            ("stride", self.stride.is_some() && !tokens),
            ("cast", self.cast.is_some() && format == Tar),
            ("delimiter", self.delimiter.is_some() && format != Csv),
            ("encoding", self.encoding.is_some() && !text),
        ];
        match misplaced.iter().find(|(_, wrong)| *wrong) {
            Some(("dtype", _)) => Err(usage!(
                "dtype is for raw token files, and {format} files state their own; cast converts"
            )),
            Some((name, _)) => Err(usage!("{name} does not apply to {format} files")),
            None => Ok(()),
        }
    }

    /// Those that change order or content, for the fingerprint. One at its default leaves no trace.
    pub(crate) fn facts(&self, format: Format) -> Value {
        let encoding = self.text_encoding().ok().map(Encoding::name);
        let mut facts = json!({
            "cast": self.cast,
            "columns": Some(&self.columns).filter(|columns| !columns.is_empty()),
            "delimiter": self.delimiter,
            "dtype": self.dtype,
            "encoding": encoding.filter(|&name| name != "UTF-8"),
            "format": format,
            "header_bytes": Some(self.header_bytes).filter(|&bytes| bytes > 0),
            "rows": Some(self.rows).filter(|&rows| rows != Rows::All),
            "select": self.select,
            "seq_len": self.seq_len,
            "shuffle_window": self.window(),
            "stride": self.stride.filter(|_| self.stride != self.seq_len),
        });
        facts.as_object_mut().expect("it was just written").retain(|_, value| !value.is_null());
        facts.sort_all_objects();
        facts
    }
}

/// Whether a field is this column or, as `column.part`, a part of it.
pub fn is_within(field: &str, column: &str) -> bool {
    field.strip_prefix(column).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
