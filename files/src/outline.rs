//! What the reader of a format does: it outlines a file, and decodes one of its blocks.

use std::{any::Any, ops::Range, path::Path, sync::Arc};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    column::Column,
    error::Result,
    options::Options,
    schema::Type,
    store::{Object, Store},
};

/// `with_formats!` in the `options` crate lists the types that have this.
pub trait FormatReader {
    /// In lower case.
    const EXTENSIONS: &[&str];
    const ACCESS: Access;
    const WHEN_EMPTY: Empty = Empty::Bad;
    /// Otherwise only `format` chooses it.
    const IS_DETECTED: bool = true;
    type Contents: Contents + Serialize + DeserializeOwned;

    fn outline(input: &Input<'_>) -> Result<Outline<Self::Contents>>;

    /// Of a file that has one of the extensions.
    fn certainty(_: &Path) -> Certainty {
        Certainty::Sure
    }
}

pub type Pieces<'a> = &'a mut dyn FnMut(Vec<u8>) -> Result<bool>;

/// What decoding needs to know of a file.
pub trait Contents: Any + Send + Sync {
    fn decode(&self, input: &Input<'_>, cut: &Cut, into: &mut Column<'_>) -> Result<()>;

    /// Reads a run from its start, and gives `each` the bytes of its blocks for as long as that
    /// returns true.
    fn recode(&self, _input: &Input<'_>, _run: &[&Cut], _each: Pieces<'_>) -> Result<()> {
        unreachable!("this format has no runs")
    }

    /// Decodes what [`recode`](Self::recode) has given. Unless a format says otherwise, that is a
    /// stretch of a file that is not compressed.
    fn decode_piece(
        &self,
        input: &Input<'_>,
        cut: &Cut,
        piece: Vec<u8>,
        into: &mut Column<'_>,
    ) -> Result<()> {
        let object = &Object::from(piece);
        let cut = Cut::new(cut.rows, cut.weight, 0..object.size);
        self.decode(&Input { object, ..*input }, &cut, into)
    }

    /// Whether release 0.1 refused such a file.
    fn is_new(&self) -> bool {
        false
    }

    /// Bytes that many files have in common, which the index then keeps once.
    fn common(&mut self) -> Option<&mut Arc<[u8]>> {
        None
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Its parts are read where they lie.
    InPlace,
    /// It can be read from front to back, and so may be compressed as a whole.
    Stream,
}

/// What comes of a file with no bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Empty {
    Bad,
    /// As when a filter has left nothing of a shard.
    NoRows,
    Read,
}

/// How well a file's name tells its format.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    Sure,
    /// Files of that name are as likely to be something else.
    Doubtful,
}

/// A file that is being read.
pub struct Input<'a> {
    pub object: &'a Object,
    pub path: &'a Path,
    /// Its place in the list.
    pub number: u32,
    /// The source has no other file.
    pub is_alone: bool,
    pub options: &'a Options,
    /// `None` for bytes in memory.
    pub store: Option<&'a Store>,
}

impl Input<'_> {
    /// The file of the same name with this extension, if there is one.
    pub fn beside(&self, extension: &str) -> Result<Option<Object>> {
        let Some(store) = self.store else { return Ok(None) };
        store.beside(self.path, extension)?.map(|file| store.open(&file)).transpose()
    }
}

/// What indexing finds in a file.
#[derive(Deserialize, Serialize)]
pub struct Outline<C> {
    pub schema: Type,
    /// The fields that `columns` leaves out.
    pub unwanted: Vec<String>,
    /// What is read in a way that may not be meant.
    pub warnings: Vec<String>,
    pub cuts: Vec<Cut>,
    pub contents: C,
}

impl<C> Outline<C> {
    pub fn map_contents<D>(self, convert: impl FnOnce(C) -> D) -> Outline<D> {
        let Self { schema, unwanted, warnings, cuts, contents } = self;
        Outline { schema, unwanted, warnings, cuts, contents: convert(contents) }
    }
}

/// A block within its file.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Cut {
    pub rows: u64,
    /// About the size that it decodes to.
    pub weight: u64,
    /// Where it is: in bytes, rows or column chunks, as its format likes.
    pub range: Range<u64>,
    /// Its place in its *run*, if it cannot be read without the blocks before it.
    pub piece: Option<u32>,
}

impl Cut {
    pub fn new(rows: u64, weight: u64, range: Range<u64>) -> Self {
        Self { rows, weight, range, piece: None }
    }

    /// Whether it is in one run with the block before it.
    pub fn follows(&self) -> bool {
        self.piece.is_some_and(|piece| piece > 0)
    }

    /// A whole run as one block.
    pub fn of_run<'a>(mut run: impl Iterator<Item = &'a Self>) -> Self {
        let first = Self { piece: None, ..run.next().expect("a run has a block").clone() };
        run.fold(first, |sum, cut| Self {
            rows: sum.rows + cut.rows,
            weight: sum.weight + cut.weight,
            ..sum
        })
    }
}

/// In lower case, and without that of the compression.
pub fn extension(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name =
        [".gz", ".zst", ".zstd"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, extension)| extension).to_owned()
}
