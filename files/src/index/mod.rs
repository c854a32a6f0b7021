//! A source's files as one dataset: one schema, and a list of blocks.

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use sha2::{Digest, Sha256};

use crate::{
    error::{Error, Result, unwinding, usage},
    format::{self, Packed},
    indexers, limits,
    listing::{self, Listing},
    options::{self, BadFiles, Format, Options, is_within},
    outline::{Contents, Cut, Input, Outline},
    schema::{Kind, Summary, Type},
    store::{Listed, Object, Store},
    tensors,
};

/// Indexing an object mostly waits for the network.
const REMOTE_INDEXERS: usize = 16;
/// With fewer blocks to a window, sorted files mix poorly.
const FEW_BLOCKS: u64 = 8;
const WARNINGS: usize = 5;

pub struct Index {
    pub format: Format,
    pub blocks: Vec<Block>,
    pub bad_files: Vec<BadFile>,
    /// Files that are there, but of another kind.
    pub ignored: Vec<PathBuf>,
    /// What is read in a way that may not be meant, for the first few files.
    pub warnings: Vec<String>,
    pub(crate) options: Options,
    pub(crate) store: Store,
    /// With no contents if it is bad.
    pub(crate) files: Vec<(Listed, Option<Box<dyn Contents>>)>,
    pub(crate) schema: Type,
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
}

#[derive(Debug, serde::Serialize)]
pub struct BadFile {
    pub file: String,
    pub message: String,
}

impl Index {
    /// Reads what it must of every file, in so many processes, and reports the files done of all.
    /// Bad files are only listed; [`verdict`](Self::verdict) holds them against the options.
    pub fn build(
        source: &str,
        options: &Options,
        processes: usize,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        options::check_options(options)?;
        let Listing { store, files, format, ignored } = listing::list(source, options)?;
        options::check_for(options, format)?;
        let processes = if store.is_local() { processes } else { processes.max(REMOTE_INDEXERS) };
        let job = |number: usize| {
            let (file, number) = (&files[number], number as u32);
            let outline = store.open(file).and_then(|object| {
                unwinding(|| {
                    format::outline(
                        format,
                        &Input { object: &object, path: &file.path, number, options },
                    )
                })
            });
            store.check_unchanged(file).and(outline)
        };
        let mut sum = Sum::default();
        let name = |number: usize| store.name(&files[number].path);
        let take = &mut |number, outline| sum.add(format, number, outline, &name);
        progress(0, files.len());
        indexers::run(files.len(), processes, &job, take, &mut |done| progress(done, files.len()))?;
        sum.finish(Listing { store, files, format, ignored }, options)
    }

    /// Of one file that is in memory, in this process.
    pub(crate) fn of_bytes(format: Format, object: &Object, options: &Options) -> Result<Self> {
        let input = Input { object, path: "".as_ref(), number: 0, options };
        let mut sum = Sum::default();
        sum.add(format, 0, Ok(unwinding(|| format::outline(format, &input))?), &|_| String::new())?;
        let (store, files) = (Store::Local(PathBuf::new()), vec![Listed::absent(PathBuf::new())]);
        sum.finish(Listing { store, files, format, ignored: Vec::new() }, options)
    }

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
            if all_bad { "" } else { "\nhint: mend or remove them, or pass bad_files=\"skip\"" };
        Err(Error::Bad(format!("bad files, {count} of {}:{lines}{hint}", self.files.len())))
    }

    pub fn samples(&self) -> u64 {
        self.blocks.last().map_or(0, |last| last.first + last.rows())
    }

    pub fn window(&self) -> u64 {
        self.options.shuffle_window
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
            self.schema.summarize(String::new(), &mut fields);
        }
        fields
    }

    /// Whether rows are best read one by one from the files, and not by decoding blocks.
    pub fn is_direct(&self) -> bool {
        let fixed = |of: &Type| matches!(of.kind, Kind::Number(_));
        let flat = |(_, contents): &(_, Option<Box<dyn Contents>>)| match contents {
            Some(contents) => tensors::Contents::of(&**contents).is_some_and(|own| own.is_flat()),
            None => true,
        };
        self.store.is_local()
            && self.files.iter().all(flat)
            && (fixed(&self.schema) || self.schema.fields().iter().all(|(_, field)| fixed(field)))
            && !matches!(self.schema.kind, Kind::List(..))
    }

    /// Of the options, and the files' relative paths and sizes. It goes into the fingerprint, and so is
    /// a stored format.
    pub fn digest(&self) -> String {
        let mut digest = Sha256::new_with_prefix(self.options.facts(self.format));
        for file in self.good_files() {
            digest.update([b"\0", file.path.as_os_str().as_encoded_bytes(), b"\0"].concat());
            digest.update(file.size.to_le_bytes());
        }
        digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// What the user should know, though the dataset can be served.
    pub fn remarks(&self) -> Vec<String> {
        let ignored = self.ignored.iter().min().map(|first| {
            let (count, format, first) = (self.ignored.len(), self.format, self.store.name(first));
            format!("left out {count} that are no {format} files, such as {first:?}")
        });
        ignored.into_iter().chain(self.warnings.clone()).chain(self.shuffle_warning()).collect()
    }

    pub fn shuffle_warning(&self) -> Option<String> {
        let each = (self.blocks.len() as u64 / self.windows().max(1)).max(1);
        (self.windows() > 1 && each < FEW_BLOCKS).then(|| {
            format!(
                "a shuffle window holds few blocks, about {each}; if the files are \
                 sorted, raise shuffle_window, or write smaller row groups or compressed files"
            )
        })
    }
}

/// The outlines so far.
#[derive(Default)]
struct Sum {
    schema: Type,
    blocks: Vec<Block>,
    samples: u64,
    contents: Vec<Option<Box<dyn Contents>>>,
    bad_files: Vec<BadFile>,
    unwanted: Vec<String>,
    warnings: Vec<String>,
    common: HashSet<Arc<[u8]>>,
}

impl Sum {
    fn add(
        &mut self,
        format: Format,
        number: usize,
        outline: Result<Outline<Packed>>,
        name: &dyn Fn(usize) -> String,
    ) -> Result<()> {
        let Outline { schema, unwanted, warnings, cuts, contents } = match outline {
            Ok(outline) => outline,
            Err(Error::Bad(error)) => {
                self.bad_files.push(BadFile { file: name(number), message: error });
                self.contents.push(None);
                return Ok(());
            }
            Err(error) => return Err(error.at(name(number))),
        };
        if !cuts.is_empty() {
            let explain = |file| Some(name(file as usize));
            self.schema.join(schema).map_err(|conflict| conflict.explain(explain))?;
            limits::check_fields(self.schema.fields().len())
                .map_err(|error| error.at(name(number)))?;
        }
        if self.unwanted.is_empty() {
            self.unwanted = unwanted;
        }
        let room = WARNINGS - self.warnings.len();
        self.warnings
            .extend(warnings.iter().take(room).map(|text| format!("{:?}: {text}", name(number))));
        for cut in cuts {
            let first = self.samples;
            self.samples += cut.rows;
            self.blocks.push(Block { file: number as u32, first, cut });
        }
        let mut contents = format::unpack(format, &contents);
        if let Some(bytes) = contents.common() {
            self.common.insert(bytes.clone());
            *bytes = self.common.get(bytes).expect("it was just put there").clone();
        }
        self.contents.push(Some(contents));
        Ok(())
    }

    fn finish(mut self, listing: Listing, options: &Options) -> Result<Index> {
        let Listing { store, files, format, ignored } = listing;
        let columns = &options.columns;
        let place = |name: &str| columns.iter().position(|column| is_within(name, column));
        let lacks = |column: &&String| {
            !self.schema.fields().iter().any(|(name, _)| is_within(name, column))
        };
        let telling = !self.blocks.is_empty() || !self.unwanted.is_empty();
        if let Some(column) = columns.iter().find(lacks).filter(|_| telling) {
            let names = self.schema.fields().iter().map(|(name, _)| name).chain(&self.unwanted);
            let names: Vec<_> = names.take(64).collect();
            return Err(usage!("columns names {column:?}, which no file has; there are {names:?}"));
        }
        if let Kind::Struct(fields, _) = &mut self.schema.kind {
            fields.sort_by_key(|(name, _)| place(name));
        }
        self.schema.settle(options.cast, &mut 0);
        let folders = files.first().and_then(|file| file.path.parent()).into_iter().flatten();
        for (key, _) in folders.filter_map(|folder| folder.to_str()?.split_once('=')) {
            if columns.is_empty() && self.schema.fields().iter().all(|(name, _)| name != key) {
                self.warnings
                    .push(format!("{key:?} is only in the folders' names, and so is no field"));
            }
        }
        let Self { schema, blocks, bad_files, contents, warnings, .. } = self;
        let (options, files) = (options.clone(), files.into_iter().zip(contents).collect());
        Ok(Index { format, blocks, bad_files, ignored, warnings, options, store, files, schema })
    }
}
