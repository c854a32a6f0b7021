//! The options of a source made of files.

use std::num::NonZero;

use clap::Args;
use serde::{Deserialize, de::DeserializeOwned};
use shardfeed_files::{BadFiles, Format, Options, Rows};
use shardfeed_proto::DType;

use super::units::{Size, count, parsed, positive, strings};

#[derive(Args, Clone, Debug, Default, Deserialize, PartialEq)]
#[command(next_help_heading = "File options")]
#[serde(default)]
pub struct FileSettings {
    /// pt, safetensors, npy, npz, tokens, parquet, arrow, jsonl, csv or tar [default: by extension]
    #[arg(long, env = "SHARDFEED_FORMAT", value_parser = word::<Format>)]
    format: Option<Format>,
    /// The fields to read, separated by commas [default: all]
    #[arg(long, env = "SHARDFEED_COLUMNS", value_name = "NAMES", value_delimiter = ',')]
    #[serde(deserialize_with = "strings")]
    columns: Vec<String>,
    /// An index or key to apply to each element of a tensor file's list, such as a layer
    #[arg(long, env = "SHARDFEED_SELECT", value_name = "KEY", allow_negative_numbers = true)]
    #[serde(deserialize_with = "parsed")]
    select: Option<String>,
    /// Which rows of each selected tensor are samples: all or last [default: all]
    #[arg(long, env = "SHARDFEED_ROWS", value_parser = word::<Rows>)]
    rows: Option<Rows>,
    /// The stored type of a raw token file, such as uint16
    #[arg(long, env = "SHARDFEED_DTYPE", value_name = "TYPE")]
    dtype: Option<DType>,
    /// Bytes to pass over at the start of a token, CSV or JSON Lines file [default: 0]
    #[arg(long, env = "SHARDFEED_HEADER_BYTES", value_name = "N")]
    #[serde(deserialize_with = "parsed")]
    header_bytes: Option<u64>,
    /// Tokens in each window of a raw token file
    #[arg(long, env = "SHARDFEED_SEQ_LEN", value_name = "N", value_parser = positive::<NonZero<u64>>)]
    #[serde(deserialize_with = "count")]
    seq_len: Option<NonZero<u64>>,
    /// Tokens from the start of one window to the next [default: seq_len]
    #[arg(long, env = "SHARDFEED_STRIDE", value_name = "N", value_parser = positive::<NonZero<u64>>)]
    #[serde(deserialize_with = "count")]
    stride: Option<NonZero<u64>>,
    /// The type to deliver, such as int64
    #[arg(long, env = "SHARDFEED_CAST", value_name = "TYPE")]
    cast: Option<DType>,
    /// What separates a CSV file's cells; \t is a tab [default: from the header]
    #[arg(long, env = "SHARDFEED_DELIMITER", value_name = "CHARACTER")]
    #[serde(deserialize_with = "parsed")]
    delimiter: Option<Delimiter>,
    /// Of a text file; a byte-order mark wins [default: UTF-8]
    #[arg(long, env = "SHARDFEED_ENCODING", value_name = "NAME")]
    encoding: Option<String>,
    /// Decoded bytes among which rows are shuffled [default: 256MiB]
    #[arg(long, env = "SHARDFEED_SHUFFLE_WINDOW", value_name = "SIZE")]
    #[serde(deserialize_with = "parsed")]
    shuffle_window: Option<Size>,
    /// What a file that is found bad at indexing does: raise or skip [default: raise]
    #[arg(long, env = "SHARDFEED_BAD_FILES", value_parser = word::<BadFiles>)]
    bad_files: Option<BadFiles>,
}

/// A flag takes the same words as the file.
fn word<T: DeserializeOwned>(text: &str) -> Result<T, serde_json::Error> {
    serde_json::from_value(text.into())
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Delimiter(u8);

impl std::str::FromStr for Delimiter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.as_bytes() {
            b"\\t" => Ok(Self(b'\t')),
            &[byte] if !b"\"\r\n".contains(&byte) => Ok(Self(byte)),
            _ => Err(format!(
                "a delimiter is one ASCII character, and no quote or line break, not {text:?}"
            )),
        }
    }
}

impl FileSettings {
    /// Takes what is not set here from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            format: self.format.or(other.format),
            columns: if self.columns.is_empty() { other.columns } else { self.columns },
            select: self.select.or(other.select),
            rows: self.rows.or(other.rows),
            dtype: self.dtype.or(other.dtype),
            header_bytes: self.header_bytes.or(other.header_bytes),
            seq_len: self.seq_len.or(other.seq_len),
            stride: self.stride.or(other.stride),
            cast: self.cast.or(other.cast),
            delimiter: self.delimiter.or(other.delimiter),
            encoding: self.encoding.or(other.encoding),
            shuffle_window: self.shuffle_window.or(other.shuffle_window),
            bad_files: self.bad_files.or(other.bad_files),
        }
    }

    pub fn into_options(self) -> anyhow::Result<Options> {
        let options = Options {
            format: self.format,
            columns: self.columns,
            select: self.select,
            rows: self.rows.unwrap_or_default(),
            dtype: self.dtype,
            header_bytes: self.header_bytes.unwrap_or(0),
            seq_len: self.seq_len.map(NonZero::get),
            stride: self.stride.map(NonZero::get),
            cast: self.cast,
            delimiter: self.delimiter.map(|delimiter| delimiter.0),
            encoding: self.encoding,
            shuffle_window: self.shuffle_window.map(|size| size.0),
            bad_files: self.bad_files.unwrap_or_default(),
        };
        options.check()?;
        Ok(options)
    }
}
