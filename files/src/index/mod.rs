//! A source's files as one dataset: one schema, and a list of blocks.

mod build;
pub mod file;
pub mod partitions;
mod prepare;
pub mod processes;
pub mod progress;
mod room;
mod sum;
#[cfg(test)]
mod tests;
mod together;
mod warnings;

use std::{path::PathBuf, sync::Arc};

use sha2::{Digest, Sha256};
use shardfeed_order::Blocks;

use self::room::Room;
pub use self::{
    build::FileSource,
    prepare::Share,
    processes::Supervision,
    progress::{Progress, Stage},
};
use crate::{
    cache::{self, Cache, Key},
    error::{Error, Result},
    images::ImageField,
    options::{BadFiles, Format, Options},
    outline::{Contents, Cut},
    schema::{Kind, Summary, Type},
    store::{Listed, Revision, Store},
    tensors,
    tokens::{Counts, Packed, Tokenizer},
};

/// With fewer blocks to a window, sorted files mix poorly.
const FEW_BLOCKS: u64 = 8;
/// The bytes of a digest that is only compared, and never stored.
const SHORT_DIGEST: usize = 8;

/// With no contents if it is bad.
type File = (Listed, Option<Box<dyn Contents>>);

#[derive(Clone)]
pub struct Index {
    pub format: Format,
    pub blocks: Vec<Block>,
    pub bad_files: Vec<BadFile>,
    /// Files that are there, but of another kind.
    pub ignored: Vec<PathBuf>,
    /// What is read in a way that may not be meant.
    pub warnings: Vec<String>,
    /// For a read that is not shuffled.
    pub order_warning: Option<String>,
    /// The fields that come from the names of folders, by their places.
    pub(crate) partitions: Vec<usize>,
    pub(crate) options: Options,
    pub(crate) store: Arc<Store>,
    pub(crate) files: Arc<[File]>,
    pub(crate) schema: Type,
    /// Of the good files together.
    revision: Revision,
    pub(crate) cache: Cache,
    pub(crate) room: Room,
    /// The `tokenizer.json`, if there is one.
    pub(crate) tokenizer: Option<Arc<Tokenizer>>,
    /// If the samples are not the files' rows, but are made of their tokens. A block is then a group
    /// of documents.
    pub(crate) packed: Option<Arc<Packed>>,
    /// Of a folder of images, in the order of their labels.
    pub classes: Vec<String>,
    pub(crate) image: Option<ImageField>,
}

#[derive(Clone, Debug)]
pub struct Block {
    pub file: u32,
    /// The index in the dataset of its first row.
    pub first: u64,
    pub(crate) cut: Cut,
}

impl Block {
    pub fn rows(&self) -> u64 {
        self.cut.rows
    }

    /// About the bytes that it decodes to.
    pub fn weight(&self) -> u64 {
        self.cut.weight
    }

    /// Whether it is recoded together with the block before it.
    pub fn follows(&self) -> bool {
        self.cut.follows()
    }
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct BadFile {
    pub file: String,
    pub message: String,
}

impl Index {
    /// Whether it may be served.
    pub fn verdict(&self) -> Result<()> {
        let all_bad = self.bad_files.len() == self.files.len();
        if self.bad_files.is_empty() || (self.options.bad_files == BadFiles::Skip && !all_bad) {
            return Ok(());
        }
        let (count, shown) = (self.bad_files.len(), self.bad_files.iter().take(10));
        let lines: String =
            shown.map(|bad| format!("\n  {:?}: {}", bad.file, bad.message)).collect();
        let hint =
            if all_bad { "" } else { "\nhint: fix or remove them, or pass bad_files=\"skip\"" };
        Err(Error::Bad(format!("bad files, {count} of {}:{lines}{hint}", self.files.len())))
    }

    pub fn samples(&self) -> u64 {
        self.blocks.last().map_or(0, |last| last.first + last.rows())
    }

    /// Whether its rows are documents, of which [`pack`](Self::pack) has yet to make the samples.
    pub fn is_of_documents(&self) -> bool {
        self.options.are_of_documents() && self.packed.is_none()
    }

    /// The tokens in each sample, if the samples are packs.
    pub fn seq_len(&self) -> Option<u64> {
        self.packed.as_ref()?.packing.seq_len()
    }

    /// The same files, as a dataset of other samples.
    pub(crate) fn with_blocks(&self, blocks: Vec<Block>, schema: Type) -> Self {
        Self { blocks, schema, partitions: Vec::new(), room: Room::default(), ..self.clone() }
    }

    /// What has come of the documents, once they are packed.
    pub fn counts(&self) -> Option<&Counts> {
        Some(&self.packed.as_ref()?.counts)
    }

    /// The name of the tokeniser, if that is Python code.
    pub fn callable(&self) -> Option<&str> {
        self.options.callable()
    }

    pub fn window(&self) -> u64 {
        self.options.shuffle_window
    }

    /// The blocks as an order sees them.
    pub fn order_blocks(&self) -> Blocks {
        let rows: Vec<_> = self.blocks.iter().map(Block::rows).collect();
        let follows: Vec<_> = self.blocks.iter().map(Block::follows).collect();
        let weights = self.blocks.iter().map(Block::weight).collect();
        Blocks::new(&rows, weights, self.window()).with_runs(&follows)
    }

    /// Of the entry that holds the run which starts with this block.
    pub(crate) fn run_key(&self, first: &Block) -> Option<Key> {
        let identity = self.store.identity(&self.files[first.file as usize].0)?;
        let shaping = file::shaping(&self.options, self.format);
        Some(Key::new(cache::Kind::Blocks, &(identity, shaping, &first.cut.range)))
    }

    pub fn is_remote(&self) -> bool {
        !self.store.is_local()
    }

    pub fn windows(&self) -> u64 {
        self.blocks
            .iter()
            .map(Block::weight)
            .sum::<u64>()
            .div_ceil(self.window())
            .min(self.blocks.len() as u64)
    }

    /// The path or URL of each file, the bad ones included.
    pub fn names(&self) -> impl Iterator<Item = String> {
        (0..self.files.len()).map(|file| self.name(file as u32))
    }

    pub fn name(&self, file: u32) -> String {
        self.store.name(&self.files[file as usize].0.path)
    }

    fn good_files(&self) -> impl Iterator<Item = &Listed> {
        self.files.iter().filter(|(_, contents)| contents.is_some()).map(|(file, _)| file)
    }

    /// How many files are read, and their bytes.
    pub fn extent(&self) -> (usize, u64) {
        (self.good_files().count(), self.good_files().map(|file| file.size).sum())
    }

    pub fn fields(&self) -> Vec<Summary> {
        let mut fields = Vec::new();
        if !self.blocks.is_empty() {
            let decoded = self.image.as_ref().map(|image| image.delivered(&self.schema));
            decoded.as_ref().unwrap_or(&self.schema).summarize(String::new(), &mut fields);
        }
        fields
    }

    /// Whether rows are best read one by one from the files, and not by decoding blocks.
    pub fn is_direct(&self) -> bool {
        let fixed = |of: &Type| matches!(of.kind, Kind::Number(_));
        let flat = |(_, contents): &File| match contents {
            Some(contents) => tensors::Contents::of(&**contents).is_some_and(|own| own.is_flat()),
            None => true,
        };
        if self.packed.is_some() || (self.format == Format::Images && self.store.is_local()) {
            return true;
        }
        self.store.is_local()
            && self.partitions.is_empty()
            && self.files.iter().all(flat)
            && (fixed(&self.schema) || self.schema.fields().iter().all(|(_, field)| fixed(field)))
            && !matches!(self.schema.kind, Kind::List(..))
    }

    /// Of the options, the files' relative paths and sizes, and any classes. It goes into the fingerprint, and so is
    /// a stored format.
    pub fn digest(&self) -> String {
        if let Some(packed) = &self.packed {
            return packed.digest.clone();
        }
        // It counts where it has cut something, whether it was given or is the default.
        let has_runs = self.blocks.iter().any(Block::follows);
        let block_bytes = has_runs.then(|| self.options.recoded_block_bytes());
        let options = Options { block_bytes, ..self.options.clone() };
        let mut digest = Sha256::new_with_prefix(options.facts(self.format));
        for file in self.good_files() {
            digest.update([b"\0", file.path.as_os_str().as_encoded_bytes(), b"\0"].concat());
            digest.update(file.size.to_le_bytes());
        }
        for class in &self.classes {
            digest.update(["\0", class].concat());
        }
        hex(&digest.finalize())
    }

    /// A short digest of the good files' contents, as far as indexing has seen them: a few ranges of
    /// each local file, or an object's ETag. Paths and times leave no trace in it.
    pub fn revision(&self) -> String {
        hex(&self.revision[..SHORT_DIGEST])
    }

    /// A short digest of the good files' sizes, and their modification times or ETags.
    pub fn stamps(&self) -> String {
        let mut digest = Sha256::new();
        for file in self.good_files() {
            digest.update(file.stamp());
        }
        hex(&digest.finalize()[..SHORT_DIGEST])
    }

    /// What the user should know, though the dataset can be served.
    pub fn remarks(&self) -> Vec<String> {
        let ignored = self.ignored.iter().min().map(|first| {
            let (count, format, first) = (self.ignored.len(), self.format, self.store.name(first));
            format!("left out {count} that are not {format} files, such as {first:?}")
        });
        ignored.into_iter().chain(self.all_warnings()).collect()
    }

    /// Those of any read, shuffled or not.
    pub fn all_warnings(&self) -> Vec<String> {
        self.warnings
            .iter()
            .chain(&self.order_warning)
            .cloned()
            .chain(self.shuffle_warning())
            .collect()
    }

    pub fn shuffle_warning(&self) -> Option<String> {
        self.group_warning().or_else(|| self.mixing_warning())
    }

    fn mixing_warning(&self) -> Option<String> {
        let each = (self.blocks.len() as u64 / self.windows().max(1)).max(1);
        (self.windows() > 1 && each < FEW_BLOCKS).then(|| {
            let remedy = match self.format {
                _ if self.packed.is_some() => {
                    "raise shuffle_window, which costs packs little".into()
                }
                Format::Csv | Format::Jsonl | Format::Tar | Format::Parquet => format!(
                    "pass block_bytes=\"{}KiB\", which changes the order, or raise shuffle_window",
                    ((self.window() / 64) >> 10).clamp(1, 4096)
                ),
                _ => "raise shuffle_window, or write smaller files or record batches".into(),
            };
            format!(
                "a shuffle window holds few blocks, about {each}, so sorted files mix poorly and \
                 large ones take much memory; {remedy}"
            )
        })
    }
}

pub(crate) fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}
