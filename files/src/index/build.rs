//! Outlines each file of a source, and joins the outlines.

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{BadFile, Block, Index, processes};
use crate::{
    error::{Error, Result, usage},
    format::{self, Packed},
    limits,
    listing::{self, Listing},
    options::{self, Format, Options, is_within},
    outline::{Contents, Input, Outline},
    panics::{catching_bugs, parsing},
    schema::{Kind, Type},
    store::{Listed, Object, Revision, Store},
};

/// Indexing an object mostly waits for the network.
const REMOTE_INDEXERS: usize = 16;
const WARNINGS: usize = 5;

/// What a format's reader makes of a file.
type Outliner<'a> = &'a dyn Fn(&Input<'_>) -> Result<Outline<Packed>>;

/// What indexing learns of a good file.
#[derive(Deserialize, Serialize)]
struct Indexed {
    outline: Outline<Packed>,
    revision: Revision,
}

impl Indexed {
    /// Of the file at this place in the list.
    fn read(
        Listing { store, files, .. }: &Listing,
        number: usize,
        options: &Options,
        outline: Outliner<'_>,
    ) -> Result<Self> {
        let file = &files[number];
        catching_bugs(|| {
            let indexed = store.open(file).and_then(|object| {
                let input =
                    Input { object: &object, path: &file.path, number: number as u32, options };
                Self::new(file, &input, outline)
            });
            store.check_unchanged(file).and(indexed)
        })?
    }

    fn new(file: &Listed, input: &Input<'_>, outline: Outliner<'_>) -> Result<Self> {
        Ok(Self { outline: parsing(|| outline(input))?, revision: file.revision(input.object)? })
    }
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
        catching_bugs(|| Self::build_unguarded(source, options, processes, progress))
            .map_err(|bug| bug.at(source))?
    }

    fn build_unguarded(
        source: &str,
        options: &Options,
        processes: usize,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        options::check_options(options)?;
        let listing = listing::list(source, options)?;
        options::check_for(options, listing.format)?;
        let Listing { store, files, format, .. } = &listing;
        let processes = if store.is_local() { processes } else { processes.max(REMOTE_INDEXERS) };
        let job = |number| {
            Indexed::read(&listing, number, options, &|input| format::outline(*format, input))
        };
        let mut sum = Sum::default();
        let name = |number: usize| store.name(&files[number].path);
        let take = &mut |number, indexed| {
            catching_bugs(|| sum.add(*format, number, indexed, &name))
                .map_err(|bug| bug.at(name(number)))?
        };
        progress(0, files.len());
        processes::run(files.len(), processes, &job, take, &mut |done| {
            progress(done, files.len())
        })?;
        sum.finish(listing, options)
    }

    /// Of one file that is in memory, in this process.
    pub(crate) fn of_bytes(format: Format, object: &Object, options: &Options) -> Result<Self> {
        let input = Input { object, path: "".as_ref(), number: 0, options };
        let file = Listed::absent(PathBuf::new());
        let indexed = Indexed::new(&file, &input, &|input| format::outline(format, input))?;
        let mut sum = Sum::default();
        sum.add(format, 0, Ok(indexed), &|_| String::new())?;
        let store = Store::Local(PathBuf::new());
        sum.finish(Listing { store, files: vec![file], format, ignored: Vec::new() }, options)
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
    revisions: Sha256,
}

impl Sum {
    fn add(
        &mut self,
        format: Format,
        number: usize,
        indexed: Result<Indexed>,
        name: &dyn Fn(usize) -> String,
    ) -> Result<()> {
        let Indexed { outline, revision } = match indexed {
            Ok(indexed) => indexed,
            Err(Error::Bad(error)) => {
                self.bad_files.push(BadFile { file: name(number), message: error });
                self.contents.push(None);
                return Ok(());
            }
            Err(error) => return Err(error.at(name(number))),
        };
        self.revisions.update(revision);
        let Outline { schema, unwanted, warnings, cuts, contents } = outline;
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
        let Self { schema, blocks, bad_files, contents, warnings, revisions, .. } = self;
        let revision = revisions.finalize().into();
        let (options, files) = (options.clone(), files.into_iter().zip(contents).collect());
        Ok(Index {
            format,
            blocks,
            bad_files,
            ignored,
            warnings,
            options,
            store,
            files,
            schema,
            revision,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_panic_in_a_reader_stops_indexing_and_names_the_file() {
        let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
        let options = Options::default();
        let listing = listing::list(file.path().to_str().unwrap(), &options).unwrap();
        let indexed = Indexed::read(&listing, 0, &options, &|_| panic!("oops"));

        let mut sum = Sum::default();
        let error = sum.add(Format::Csv, 0, indexed, &|_| "a.csv".into()).unwrap_err().to_string();
        let start = "a.csv: a bug in shardfeed stopped the read at files/src/index/build.rs:";
        assert!(error.starts_with(start), "{error}");
        assert!(sum.bad_files.is_empty());
    }
}
