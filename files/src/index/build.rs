//! Outlines each file of a source, and joins the outlines.

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{BadFile, Block, Index, partitions, processes, warnings::Warnings};
use crate::{
    error::{Error, Result, usage},
    format::{self, Packed},
    limits::{self, Allowance},
    listing::{self, Listing},
    options::{self, Format, Options, is_within},
    outline::{Contents, Input, Outline},
    panics::{catching_bugs, parsing},
    schema::{self, Kind, Style, Type},
    store::{Listed, Object, Revision, Store},
};

/// Indexing an object mostly waits for the network.
const REMOTE_INDEXERS: usize = 16;

/// Is told the files done, and their count. An error ends the indexing.
type Progress<'a> = &'a mut dyn FnMut(usize, usize) -> Result<()>;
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
                let (number, is_alone) = (number as u32, files.len() == 1);
                let input = Input {
                    object: &object,
                    path: &file.path,
                    number,
                    is_alone,
                    options,
                    store: Some(store),
                };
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
        sources: &[String],
        options: &Options,
        processes: usize,
        progress: Progress<'_>,
    ) -> Result<Self> {
        catching_bugs(|| Self::build_unguarded(sources, options, processes, progress))
            .map_err(|bug| bug.at(sources.first().map_or("", String::as_str)))?
    }

    fn build_unguarded(
        sources: &[String],
        options: &Options,
        processes: usize,
        progress: Progress<'_>,
    ) -> Result<Self> {
        options::check_options(options)?;
        let listing = listing::list(sources, options)?;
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
        progress(0, files.len())?;
        processes::run(files.len(), processes, &job, take, &mut |done| {
            progress(done, files.len())
        })?;
        sum.finish(listing, options)
    }

    /// Of one file that is in memory, in this process.
    pub(crate) fn of_bytes(format: Format, object: &Object, options: &Options) -> Result<Self> {
        let input =
            Input { object, path: "".as_ref(), number: 0, is_alone: true, options, store: None };
        let file = Listed::absent(PathBuf::new());
        let indexed = Indexed::new(&file, &input, &|input| format::outline(format, input))?;
        let mut sum = Sum::default();
        sum.add(format, 0, Ok(indexed), &|_| String::new())?;
        let store = Store::Local(PathBuf::new());
        sum.finish(Listing::new(store, vec![file], format, Vec::new()), options)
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
    warnings: Warnings,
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
        warnings.into_iter().for_each(|text| self.warnings.add(|| name(number), text));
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
        let Listing { store, files, format, ignored, mut warnings, order_warning } = listing;
        let keys = self.add_partitions(&files, options);
        self.check_named(options)?;
        self.fit_records(options);
        self.note_doubts(&files, &store, options);
        if let Kind::Struct(fields, _) = &mut self.schema.kind {
            let place = |name: &str| options.columns.iter().position(|it| is_within(name, it));
            fields.sort_by_key(|(name, _)| place(name));
        }
        self.schema.settle(options.cast, &mut 0);
        let Self { schema, blocks, bad_files, contents, revisions, .. } = self;
        warnings.extend(self.warnings.finish());
        let partitions =
            keys.iter().filter_map(|key| schema::position(schema.fields(), key, 0)).collect();
        let revision = revisions.finalize().into();
        let (options, files) = (options.clone(), files.into_iter().zip(contents).collect());
        Ok(Index {
            format,
            blocks,
            bad_files,
            ignored,
            warnings,
            order_warning,
            partitions,
            options,
            store,
            files,
            schema,
            revision,
        })
    }

    /// Makes fields of the keys in folders' names that `columns` asks for, and returns them.
    fn add_partitions<'a>(&mut self, files: &[Listed], options: &'a Options) -> Vec<&'a String> {
        let Kind::Struct(fields, _) = &mut self.schema.kind else { return Vec::new() };
        let mut keys = Vec::new();
        for key in &options.columns {
            if fields.iter().all(|(name, _)| !is_within(name, key))
                && let Some(field) = partitions::field(files.iter().map(|file| &*file.path), key)
            {
                fields.push((key.clone(), field));
                keys.push(key);
            }
        }
        keys
    }

    fn check_named(&self, options: &Options) -> Result<()> {
        let names = || self.schema.fields().iter().map(|(name, _)| name);
        let column = options.columns.iter().find(|column| !names().any(|it| is_within(it, column)));
        let raw =
            options.raw.iter().find(|&raw| options.wants(raw) && !names().any(|it| it == raw));
        let is_telling = !self.blocks.is_empty() || !self.unwanted.is_empty();
        match column.map(|name| ("columns", name)).or(raw.map(|name| ("raw", name))) {
            Some((option, name)) if is_telling => {
                let names: Vec<_> = names().chain(&self.unwanted).take(64).collect();
                Err(usage!("{option} names {name:?}, which no file has; there are {names:?}"))
            }
            _ => Ok(()),
        }
    }

    fn fit_records(&mut self, options: &Options) {
        let room = |Block { cut, .. }: &Block| {
            (Allowance::usual(cut.weight, options.shuffle_window) + 8 * cut.weight)
                / cut.rows.max(1)
        };
        if let Kind::Struct(_, Style::Record) = self.schema.kind {
            self.schema.fit_records(self.blocks.iter().map(room).min().unwrap_or(u64::MAX));
        }
    }

    /// Those that only all files together give.
    fn note_doubts(&mut self, files: &[Listed], store: &Store, options: &Options) {
        for (origin, text) in self.schema.altered_fields() {
            self.warnings.add(|| store.name(&files[origin.file as usize].path), text);
        }
        let Some(first) = files.first().filter(|_| options.columns.is_empty()) else { return };
        let is_field = |key: &&str| self.schema.fields().iter().any(|(name, _)| name == key);
        let keys: Vec<_> =
            partitions::of(&first.path).map(|(key, _)| key).filter(|key| !is_field(key)).collect();
        if !keys.is_empty() && !self.schema.fields().is_empty() {
            let text = format!(
                "{keys:?} are only in the folders' names, and are left out; name what to read with columns"
            );
            self.warnings.add(|| store.name(&first.path), text);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_panic_in_a_reader_stops_indexing_and_names_the_file() {
        let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
        let options = Options::default();
        let listing = listing::list(&[file.path().to_str().unwrap().into()], &options).unwrap();
        let indexed = Indexed::read(&listing, 0, &options, &|_| panic!("oops"));

        let mut sum = Sum::default();
        let error = sum.add(Format::Csv, 0, indexed, &|_| "a.csv".into()).unwrap_err().to_string();
        let start = "a.csv: a bug in shardfeed stopped the read at files/src/index/build.rs:";
        assert!(error.starts_with(start), "{error}");
        assert!(sum.bad_files.is_empty());
    }
}
