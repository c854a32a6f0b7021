//! Joins the outlines of files into an index.

use std::{collections::HashSet, sync::Arc};

use sha2::{Digest, Sha256};

use super::{BadFile, Block, Index, file::Indexed, partitions, room::Room, warnings::Warnings};
use crate::{
    cache::Cache,
    error::{Error, Result, usage},
    format,
    images::{ImageField, folder::Images},
    limits::{self, Allowance},
    listing::Listing,
    options::{BadFiles, Format, Options, is_within},
    outline::{Contents, Cut, Outline},
    schema::{self, Kind, Raw, Style, Type},
    store::{Listed, Store},
};

/// The outlines so far.
#[derive(Default)]
pub struct Sum {
    /// Runs stay cut into blocks. Otherwise each becomes one block, as it was in release 0.1, to whose
    /// order saved states refer.
    keeps_cuts: bool,
    options: Options,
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

fn runs(cuts: &[Cut]) -> impl Iterator<Item = Cut> {
    cuts.chunk_by(|_, next| next.follows()).map(|run| Cut::of_run(run.iter()))
}

impl Sum {
    pub fn new(store: &Store, options: &Options) -> Self {
        Self {
            keeps_cuts: options.are_new() || store.is_new(),
            options: options.clone(),
            ..Self::default()
        }
    }

    /// Release 0.1 refused the source for what has just been found, unless it left the file out.
    fn note_refusal(&mut self) {
        self.keeps_cuts |= self.options.bad_files != BadFiles::Skip;
    }

    fn check_runs(&mut self, indexed: Indexed) -> Result<Indexed> {
        let allowance = Allowance::of_any_block(self.options.shuffle_window);
        if runs(&indexed.outline.cuts).any(|run| allowance.check(run.weight).is_err()) {
            self.note_refusal();
            if !self.keeps_cuts {
                return Err(allowance.exceeded_by_run());
            }
        }
        Ok(indexed)
    }

    pub fn add(
        &mut self,
        format: Format,
        number: usize,
        indexed: Result<Indexed>,
        name: &dyn Fn(usize) -> String,
    ) -> Result<()> {
        // Other commands prepare the files that were passed over.
        self.contents.resize_with(number, || None);
        let Indexed { outline, revision } = match indexed.and_then(|it| self.check_runs(it)) {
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
        let mut contents = format::unpack(format, &self.options, &contents);
        if contents.is_new() {
            self.note_refusal();
        }
        if let Some(bytes) = contents.common() {
            self.common.insert(bytes.clone());
            *bytes = self.common.get(bytes).expect("it was just put there").clone();
        }
        self.contents.push(Some(contents));
        Ok(())
    }

    /// In place of [`add`](Self::add), for the `chosen` files of a folder of images.
    pub fn add_images(&mut self, listing: &Listing, chosen: &dyn Fn(usize) -> bool) {
        let labels = &listing.classes.labels;
        (self.schema, self.unwanted) = Images::schema(!labels.is_empty(), &self.options);
        for (number, file) in listing.files.iter().enumerate().filter(|(it, _)| chosen(*it)) {
            file.add_unread(&mut self.revisions);
            self.blocks.push(Block {
                file: number as u32,
                first: self.samples,
                cut: Images::cut(file.size),
            });
            self.samples += 1;
            self.contents.resize_with(number, || None);
            self.contents
                .push(Some(Box::new(Images { label: labels.get(number).copied().unwrap_or(0) })));
        }
    }

    /// Leaves runs only where they stay cut and have several blocks.
    fn join_runs(&mut self) {
        if self.schema.fields().iter().any(|(_, it)| matches!(it.kind, Kind::Json(Raw::Field))) {
            self.note_refusal();
        }
        let runs = self.blocks.chunk_by(|_, next| next.cut.follows());
        let join = |run: &[Block]| match self.keeps_cuts && run.len() > 1 {
            true => run.to_vec(),
            false => vec![Block { cut: Cut::of_run(run.iter().map(|it| &it.cut)), ..run[0] }],
        };
        self.blocks = runs.flat_map(join).collect();
    }

    pub fn finish(mut self, listing: Listing, options: &Options, cache: Cache) -> Result<Index> {
        let Listing { store, files, format, ignored, mut warnings, order_warning, classes } =
            listing;
        self.contents.resize_with(files.len(), || None);
        let keys = self.add_partitions(&files, options);
        self.check_named(options)?;
        self.join_runs();
        self.fit_records(options);
        self.note_doubts((&files, format), &store, options);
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
        let mut index = Index {
            format,
            blocks,
            bad_files,
            ignored,
            warnings,
            order_warning,
            partitions,
            options,
            store: store.into(),
            files,
            schema,
            revision,
            cache,
            room: Room::default(),
            tokenizer: None,
            packed: None,
            classes: classes.names,
            image: None,
        };
        index.image = ImageField::of(&index)?;
        index.measure_room();
        Ok(index)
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
        let room = |run: &[Block]| {
            // Of whole runs, so that `block_bytes` changes no row.
            let cut = Cut::of_run(run.iter().map(|block| &block.cut));
            (Allowance::usual(cut.weight, options.shuffle_window) + 8 * cut.weight)
                / cut.rows.max(1)
        };
        if let Kind::Struct(_, Style::Record) = self.schema.kind {
            self.schema.fit_records(
                self.blocks.chunk_by(|_, next| next.follows()).map(room).min().unwrap_or(u64::MAX),
            );
        }
    }

    /// Those that only all files together give.
    fn note_doubts(
        &mut self,
        (files, format): (&[Listed], Format),
        store: &Store,
        options: &Options,
    ) {
        for (origin, text) in self.schema.altered_fields() {
            self.warnings.add(|| store.name(&files[origin.file as usize].path), text);
        }
        let Some(first) =
            files.first().filter(|_| options.columns.is_empty() && format != Format::Images)
        else {
            return;
        };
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
