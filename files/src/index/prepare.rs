//! Fills the cache before anybody reads.

use std::sync::Arc;

use bytesize::ByteSize;

use super::{
    Block, FileSource, Index,
    processes::{self, Supervision},
    progress::{Progress, Report, Stage},
};
use crate::{
    cache::Cache,
    error::{Result, usage},
};

/// One of several commands that divide the files among them.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// From 0.
    pub number: usize,
    pub count: usize,
}

impl Index {
    /// Indexes a share of the files. If the cache can hold all files, it also recodes their runs and
    /// copies what is read of remote ones. Of documents it keeps the tokens instead, and returns their
    /// number.
    pub fn prepare(
        source: &FileSource,
        share: Share,
        supervision: &Supervision,
        report: Report<'_>,
    ) -> Result<(Arc<Self>, Option<u64>)> {
        let cache = Cache::new(&source.cache);
        let capacity = cache.capacity().ok_or_else(|| match cache.folder() {
            Some(folder) => usage!("cache_dir {folder:?} cannot be written"),
            None => usage!("there is no cache to fill; name a folder with cache_dir"),
        })?;
        let processes = supervision.processes;
        let chosen = |number| number % share.count == share.number;
        // A callable has to get the fields of all files, as it will when they are read.
        let is_indexed = |number| supervision.callable.is_some() || chosen(number);
        let index = Arc::new(Self::of_some(source, &is_indexed, processes, report)?);
        index.verdict()?;
        if index.is_of_documents() {
            let tokens = index.keep_tokens(&chosen, supervision, report)?;
            return Ok((index, Some(tokens)));
        }

        let is_kept = |own: &&[Block]| {
            !index.store.is_local() || own.iter().any(|block| block.cut.piece.is_some())
        };
        let files: Vec<_> =
            index.blocks.chunk_by(|a, b| a.file == b.file).filter(is_kept).collect();
        let size = |own: &[Block]| index.files[own[0].file as usize].0.size;
        let copies = |own: &&[Block]| {
            let whole = own.iter().filter(|it| it.cut.piece.is_none() && !index.store.is_local());
            whole.map(Block::weight).sum::<u64>().min(size(own))
        };
        let needed = index.room.all_runs + files.iter().map(copies).sum::<u64>();
        let needed = needed.saturating_mul(share.count as u64);
        if needed > capacity {
            let warning = format!(
                "only the index is kept: the data needs about {} in the cache, and cache_size is {}",
                ByteSize(needed),
                ByteSize(capacity)
            );
            report(Progress { warnings: vec![warning], ..Progress::default() })?;
            return Ok((index, None));
        }

        let sizes: Vec<_> = files.iter().map(|own| size(own)).enumerate().collect();
        let job = |number: usize, _| index.keep(files[number]).map(Some);
        let take = &mut |number: usize, done: Result<()>| {
            done.map_err(|error| error.at(index.name(files[number][0].file)))
        };
        let processes = if index.store.is_local() { processes } else { processes.max(16) };
        processes::run((Stage::Filling, &sizes), &Supervision::of(processes), &job, take, report)?;
        // Tables may take far more than was estimated.
        let runs = index.blocks.iter().filter(|block| block.cut.piece == Some(0));
        let lost =
            runs.filter_map(|first| index.run_key(first)).filter(|key| !cache.has(key)).count();
        if lost > 0 {
            let warning = format!(
                "{lost} of the recoded files or row groups were removed from the cache again, because \
                 cache_size is {}",
                ByteSize(capacity)
            );
            report(Progress { warnings: vec![warning], ..Progress::default() })?;
        }
        Ok((index, None))
    }
}
