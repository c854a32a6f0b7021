//! Lists a source's files, has each indexed, and joins what is found.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{
    Index,
    file::Indexed,
    processes::{self, Supervision},
    progress::{Progress, Report, Stage},
    sum::Sum,
};
use crate::{
    activity::{Heartbeat, Running},
    cache::{Cache, CacheOptions},
    error::Result,
    format,
    listing::{self, Listing},
    options::{self, Format, Options},
    outline::{Access, Input},
    panics::catching_bugs,
    store::{Listed, Object, Store},
    tokens::Tokenizer,
};

/// Indexing an object mostly waits for the network.
const REMOTE_INDEXERS: usize = 48;
/// The scan of a larger one has many requests in flight by itself, and a buffer for them.
const LARGE_OBJECT: u64 = 4 << 20;
const REMOTE_SCANNERS: usize = 8;

/// Files, and how to read them.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct FileSource {
    pub paths: Vec<String>,
    pub options: Options,
    pub cache: CacheOptions,
    /// Of a part: the options that are only its dataset's. They are dropped where they do not apply.
    pub inherited: Vec<String>,
}

/// `options`, with those that are `chosen` by name as they are in `other`.
fn take_options(options: &Options, other: &Options, chosen: impl Fn(&str) -> bool) -> Options {
    let [mut own, other] =
        [options, other].map(|it| serde_json::to_value(it).expect("it is plain"));
    for (name, value) in other.as_object().into_iter().flatten().filter(|(name, _)| chosen(name)) {
        own[name] = value.clone();
    }
    serde_json::from_value(own).expect("each value is of its own option")
}

impl FileSource {
    /// As a part of a dataset. It keeps the options that are `own`, and takes the others.
    pub fn within(self, dataset: &Self, own: &[&str]) -> Self {
        let is_inherited = |name: &str| !own.contains(&name) && name != "split";
        let options = take_options(&self.options, &dataset.options, is_inherited);
        let names = shardfeed_options::FileSettings::declarations().into_iter().map(|it| it.name);
        Self {
            options: Options {
                has_selection: true,
                has_filter: self.options.has_filter || dataset.options.has_filter,
                ..options
            },
            cache: if own.iter().any(|it| it.starts_with("cache_")) {
                self.cache
            } else {
                dataset.cache.clone()
            },
            inherited: names.filter(|name| is_inherited(name)).map(Into::into).collect(),
            paths: self.paths,
        }
    }

    fn options_for(&self, format: Format) -> Options {
        let mut options = self.options.clone();
        while let Some((name, _)) =
            options.misplaced(format).filter(|(it, _)| self.inherited.iter().any(|own| own == it))
        {
            options = take_options(&options, &Options::default(), |it| it == name);
        }
        options
    }

    fn list(&self, report: Report<'_>) -> Result<Listing> {
        if !self.paths.iter().any(|path| path.contains("://")) {
            return listing::list(&self.paths, &self.options);
        }
        let Self { paths, options, .. } = self.clone();
        let listing = Running::start(move || listing::list(&paths, &options))?;
        listing.wait(&mut |Heartbeat { warnings, .. }| {
            report(Progress { warnings, ..Progress::default() })
        })
    }
}

fn indexers(Listing { store, files, format, .. }: &Listing, processes: usize) -> usize {
    let usual = files.iter().map(|file| file.size).sum::<u64>() / files.len().max(1) as u64;
    match format::access(*format) {
        _ if store.is_local() => processes,
        Access::Stream if usual > LARGE_OBJECT => processes.max(REMOTE_SCANNERS),
        _ => processes.max(REMOTE_INDEXERS),
    }
}

impl Index {
    /// Reads what it must of every file that the cache does not know, in so many processes. Bad files
    /// are only listed; [`verdict`](Self::verdict) holds them against the options.
    pub fn build(source: &FileSource, processes: usize, report: Report<'_>) -> Result<Self> {
        Self::of_some(source, &|_| true, processes, report)
    }

    /// Of the files whose places in the list are `chosen`.
    pub(super) fn of_some(
        source: &FileSource,
        chosen: &dyn Fn(usize) -> bool,
        processes: usize,
        report: Report<'_>,
    ) -> Result<Self> {
        catching_bugs(|| Self::build_unguarded(source, chosen, processes, report))
            .map_err(|bug| bug.at(source.paths.first().map_or("", String::as_str)))?
    }

    fn build_unguarded(
        source: &FileSource,
        chosen: &dyn Fn(usize) -> bool,
        processes: usize,
        report: Report<'_>,
    ) -> Result<Self> {
        let (options, cache) = (&source.options, Cache::new(&source.cache));
        options::check_options(options)?;
        let mut listing = source.list(report)?;
        let mut options = source.options_for(listing.format);
        options::check_for(&options, listing.format)?;
        let tokenizer = Tokenizer::of(&mut options, &cache, report)?;
        let options = &options;
        let is_scanned = format::access(listing.format) == Access::Stream;
        let scanned = is_scanned.then(|| listing.files.iter().map(|file| file.size).sum());
        listing.store.keep_copies(&cache, scanned);
        let Listing { store, files, format, .. } = &listing;
        let job = |number, waits| {
            let outline = |input: &Input<'_>| format::outline(*format, input);
            Indexed::obtain(&listing, number, (options, &cache), waits, &outline)
        };
        let mut sum = Sum::new(store, options);
        if *format == Format::Images {
            sum.add_images(&listing, chosen);
            let (files, bytes) = (files.len() as u64, files.iter().map(|file| file.size).sum());
            report(Progress {
                files,
                files_done: files,
                bytes,
                bytes_done: bytes,
                ..Progress::default()
            })?;
            return sum.finish(listing, options, cache);
        }
        let name = |number: usize| store.name(&files[number].path);
        let take = &mut |number, indexed| {
            catching_bugs(|| sum.add(*format, number, indexed, &name))
                .map_err(|bug| bug.at(name(number)))?
        };
        let sizes = files.iter().map(|file| file.size).enumerate();
        let sizes: Vec<_> = sizes.filter(|&(number, _)| chosen(number)).collect();
        let supervision = Supervision::of(indexers(&listing, processes));
        processes::run((Stage::Indexing, &sizes), &supervision, &job, take, report)?;
        Ok(Self { tokenizer, ..sum.finish(listing, options, cache)? })
    }

    /// Of one file that is in memory, in this process.
    pub(crate) fn of_bytes(format: Format, object: &Object, options: &Options) -> Result<Self> {
        let input =
            Input { object, path: "".as_ref(), number: 0, is_alone: true, options, store: None };
        let (file, store) = (Listed::absent(PathBuf::new()), Store::Local(PathBuf::new()));
        let indexed = Indexed::new(&file, &input, &|input| format::outline(format, input))?;
        let mut sum = Sum::new(&store, options);
        sum.add(format, 0, Ok(indexed), &|_| String::new())?;
        sum.finish(Listing::new(store, vec![file], format, Vec::new()), options, Cache::default())
    }
}
