//! The options of a source made of files.

use std::num::NonZero;

use clap::ValueEnum;
use encoding_rs::{Encoding, UTF_8};
use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;

use crate::{
    Fingerprint, Format,
    Format::{Arrow, Csv, Images, Jsonl, Npy, Npz, Parquet, Pt, Safetensors, Tar, Tokens},
    Formats, Image,
    declaration::Chosen,
    kinds::{
        Count, Delimiter, Dimensions, Names, Selector, Switch, Text, Token, Tokenizer, Whole, Word,
    },
    table::table,
    units::Size,
};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Rows {
    All,
    Last,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum BadFiles {
    Raise,
    Skip,
}

/// How a CSV file writes a quote within a cell.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Quote {
    Double,
    Backslash,
    None,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize, ValueEnum)]
pub enum Decimal {
    #[serde(rename = ".")]
    #[value(name = ".")]
    Point,
    #[serde(rename = ",")]
    #[value(name = ",")]
    Comma,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Pack {
    Cut,
    Fit,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum TooLong {
    Raise,
    Chunk,
    Truncate,
    Drop,
}

const TENSOR_FORMATS: Formats = Formats::Only(&[Pt, Safetensors, Npy, Npz]);

table! {
    heading: "File options",
    /// What a user has written of how files are to be read.
    settings: FileSettings,
    options: FileOptions {
        /// The name of the split whose files are read.
        split: Option<String>,
        /// A split or a filter is given, or the files are a part of a dataset.
        has_selection: bool,
        has_filter: bool,
        /// The dataset's label, which a callable's tokens are kept under.
        version: Option<String>,
    },

    /// {words}
    format: Word<Format>,
        if_unset: "by extension",
        // The fingerprint takes the format that the files turn out to have.
        fingerprint: Fingerprint::Never,
        python_type: "str",
        python_help: "The files' format. By default it goes by their extension.";

    /// The fields to read, separated by commas
    columns: Names => Vec::new(),
        if_unset: "all",
        formats: Formats::Except(&[Npy, Tokens, Format::Text]),
        python_help: "The fields to read. By default, all.";

    /// Fields of JSON records to deliver unconverted, separated by commas
    raw: Names => Vec::new(),
        formats: Formats::Only(&[Jsonl]),
        python_help: "Fields of JSON records that arrive as `json.loads` gives them.";

    /// The key of a JSON file's records, or an index or key to apply to each element of a tensor file's list
    select: Selector,
        formats: Formats::Only(&[Pt, Safetensors, Npy, Npz, Jsonl]);

    /// Which rows of each selected tensor are samples: {words}
    rows: Word<Rows> = "all",
        formats: TENSOR_FORMATS,
        python_help: "Which rows of each selected tensor are samples.";

    /// How many of a tensor's last dimensions make one row, or all
    row_dims: Dimensions,
        if_unset: "all but the first",
        formats: TENSOR_FORMATS,
        python_help: "How many of a tensor's last dimensions make one row, or \"all\". By default, all but the first.";

    /// The stored type of a raw token file, such as uint16
    dtype: DType,
        formats: Formats::Only(&[Tokens]),
        python_help: "The stored type of a raw token file, such as \"uint16\".";

    /// Bytes to skip at the start of a token, CSV or JSON file
    header_bytes: Whole<u64> = "0",
        formats: Formats::Only(&[Tokens, Csv, Jsonl]);

    /// Tokens in each pack, or in each window of a raw token file
    seq_len: Count<NonZero<u64>>;

    /// Tokens from the start of one window to the next
    stride: Count<NonZero<u64>>,
        if_unset: "seq_len",
        formats: Formats::Only(&[Tokens]),
        python_help: "Tokens from the start of one window to the next. By default, `seq_len`.";

    /// A tokenizer.json, its folder, a model's name on the Hugging Face hub, or a Python callable
    tokenizer: Tokenizer,
        formats: Formats::Except(&[Pt, Safetensors, Npy, Npz, Images]),
        // The fingerprint takes the tokens that this and the next two turn out to give.
        fingerprint: Fingerprint::Never,
        python_help: "A tokenizer.json, its folder, or a model's name on the Hugging Face hub. Or a \
            callable from a sample to a list of ids, to a dict with `input_ids` and `labels`, or to \
            None.";

    /// A token or its id, to put before each document that a tokenizer.json encodes
    bos: Token,
        formats: Formats::Except(&[Tokens]),
        fingerprint: Fingerprint::Never;

    /// A token or its id, to put after each document. It is also the padding, and marks where a token file's documents end
    eos: Token,
        fingerprint: Fingerprint::Never;

    /// Joins documents into samples of seq_len tokens, by cutting them or by fitting whole ones: {words}
    pack: Word<Pack>,
        formats: Formats::Except(&[Npy, Images]),
        python_help: "Joins documents into samples of `seq_len` tokens. \"cut\" cuts them where a \
            sample is full, and \"fit\" places whole ones and pads.";

    /// What fit does with a document of more than seq_len tokens: {words}
    too_long: Word<TooLong> = "raise",
        python_help: "What \"fit\" does with a document of more than `seq_len` tokens.";

    /// Decodes images, as in '{"size": 224, "crop": "random", "flip": true}'
    image: Image,
        formats: Formats::Only(&[Images, Tar, Parquet, Arrow]),
        python_help: "Decodes images. Its keys are `field`, `size`, `crop`, `scale`, `ratio`, \
            `resize`, `flip`, `mean` and `std`.";

    /// The type to deliver, such as int64
    cast: DType,
        formats: Formats::Except(&[Tar, Format::Text, Images]),
        python_help: "The type to deliver, such as \"int64\".";

    /// What separates a CSV file's cells; \t is a tab
    delimiter: Delimiter,
        if_unset: "from the header",
        formats: Formats::Only(&[Csv]),
        python_help: "What separates a CSV file's cells. By default it is found from the header.";

    /// Whether a CSV file's first row names the columns
    header: Switch,
        if_unset: "true",
        formats: Formats::Only(&[Csv]),
        python_help: "Whether a CSV file's first row names the columns. By default it does.";

    /// How a CSV file writes a quote within quotes: {words}
    quote: Word<Quote>,
        if_unset: "double",
        formats: Formats::Only(&[Csv]),
        python_help: "How a CSV file writes a quote within quotes. By default \"double\".";

    /// A CSV file's decimal mark, a point or a comma
    decimal: Word<Decimal>,
        if_unset: "from the cells",
        value_name: "MARK",
        formats: Formats::Only(&[Csv]),
        python_help: "A CSV file's decimal mark. By default it is found from the cells.";

    /// The encoding of a text file; a byte-order mark overrides it
    encoding: Text,
        if_unset: "UTF-8",
        value_name: "NAME",
        formats: Formats::Only(&[Csv, Jsonl, Format::Text]),
        fingerprint: Fingerprint::As(name_unless_utf8),
        python_help: "The encoding of a text file, by default UTF-8. A byte-order mark overrides it.";

    /// How much decoded data is shuffled together
    shuffle_window: Size = "256MiB",
        fingerprint: Fingerprint::Always,
        python_default: "None",
        python_help: "How much decoded data is shuffled together. By default \"256MiB\".";

    /// Cuts compressed files and large row groups into blocks of about this size
    block_bytes: Size,
        if_unset: "4MiB, but files that release 0.1 could read stay whole",
        formats: Formats::Only(&[Csv, Jsonl, Tar, Format::Parquet]),
        python_help: "Cuts compressed files and large row groups into blocks of about this size, such as \"4MiB\".";

    /// What to do with a file that is found to be bad during indexing: {words}
    bad_files: Word<BadFiles> = "raise",
        fingerprint: Fingerprint::Never,
        python_help: "\"skip\" leaves out the files that are found to be bad during indexing.";
}

impl FileOptions {
    /// The size of a block, where a file can be entered anywhere.
    pub fn plain_block_bytes(&self) -> u64 {
        (self.shuffle_window / 256).max(1 << 10)
    }

    /// The size of a block, where a file has to be recoded to have any.
    pub fn recoded_block_bytes(&self) -> u64 {
        self.block_bytes.unwrap_or(4 << 20).max(1 << 10)
    }

    /// Whether release 0.1 could not be asked for this, and so has left no order to keep.
    pub fn are_new(&self) -> bool {
        self.block_bytes.is_some()
            || self.has_selection
            || self.are_of_documents()
            || self.image.is_some()
            || !self.raw.is_empty()
            || self.header == Some(false)
            || self.quote.is_some_and(|quote| quote != Quote::Double)
            || self.decimal.is_some()
    }

    /// Whether rows are documents, whose tokens make the samples.
    pub fn are_of_documents(&self) -> bool {
        self.tokenizer.is_some() || self.pack.is_some()
    }

    /// The name of the tokeniser, if that is Python code.
    pub fn callable(&self) -> Option<&str> {
        self.tokenizer.as_deref().filter(|name| name.starts_with("python:"))
    }

    pub fn wants(&self, field: &str) -> bool {
        self.columns.is_empty() || self.columns.iter().any(|column| is_within(field, column))
    }

    pub fn is_raw(&self, field: &str) -> bool {
        self.raw.iter().any(|name| name == field)
    }

    pub fn text_encoding(&self) -> Result<&'static Encoding, String> {
        let Some(label) = &self.encoding else { return Ok(UTF_8) };
        find_encoding(label).ok_or_else(|| {
            format!("{label:?} is not an encoding, such as utf-16le or windows-1252")
        })
    }

    /// The first option that is set, although it can have no effect on files of this format. With
    /// it comes the condition under which that is so, if there is one.
    pub fn misplaced(&self, format: Format) -> Option<(&'static str, &'static str)> {
        let all = Chosen::all(self, FileSettings::declarations());
        let set = all.into_iter().filter(|option| !option.is_default);
        let (packs, is_callable) = (self.pack.is_some(), self.callable().is_some());
        let encodes = self.tokenizer.is_some() && !is_callable;
        set.map(|option| option.declaration).find_map(|option| {
            let condition = match option.name {
                _ if !option.formats.contains(format) => "",
                "seq_len" if !packs && format != Tokens => " without pack",
                "stride" if packs => " with pack",
                "tokenizer" if format == Tokens && is_callable => " if it is a callable",
                "tokenizer" if format == Tokens && !packs => " without pack",
                "bos" if !encodes => " unless a tokenizer.json encodes them",
                "eos" if !encodes && !packs => " without pack or a tokenizer.json",
                "too_long" if self.pack != Some(Pack::Fit) => " without pack=\"fit\"",
                "cast" if self.are_of_documents() => " with tokenizer or pack, which give int64",
                "image" if self.are_of_documents() => " with tokenizer or pack",
                _ => return None,
            };
            Some((option.name, condition))
        })
    }
}

/// Whether a field is this column or, as `column.part`, a part of it.
pub fn is_within(field: &str, column: &str) -> bool {
    field.strip_prefix(column).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn find_encoding(label: &str) -> Option<&'static Encoding> {
    // Python's spellings have a hyphen or an underscore more.
    [label.to_owned(), label.replace('_', "-"), label.replace(['-', '_'], "")]
        .iter()
        .find_map(|label| Encoding::for_label_no_replacement(label.as_bytes()))
}

fn name_unless_utf8(label: &str) -> Option<&str> {
    find_encoding(label).filter(|&encoding| encoding != UTF_8).map(Encoding::name)
}
