//! Lists a source's files, has each indexed, and joins what is found.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{
    Index,
    file::Indexed,
    processes,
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
}

impl FileSource {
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
        options::check_for(options, listing.format)?;
        let is_scanned = format::access(listing.format) == Access::Stream;
        let scanned = is_scanned.then(|| listing.files.iter().map(|file| file.size).sum());
        listing.store.keep_copies(&cache, scanned);
        let Listing { store, files, format, .. } = &listing;
        let job = |number, waits| {
            let outline = |input: &Input<'_>| format::outline(*format, input);
            Indexed::obtain(&listing, number, (options, &cache), waits, &outline)
        };
        let mut sum = Sum::new(store, options);
        let name = |number: usize| store.name(&files[number].path);
        let take = &mut |number, indexed| {
            catching_bugs(|| sum.add(*format, number, indexed, &name))
                .map_err(|bug| bug.at(name(number)))?
        };
        let sizes = files.iter().map(|file| file.size).enumerate();
        let sizes: Vec<_> = sizes.filter(|&(number, _)| chosen(number)).collect();
        let processes = indexers(&listing, processes);
        processes::run((Stage::Indexing, &sizes), processes, &job, take, report)?;
        sum.finish(listing, options, cache)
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
