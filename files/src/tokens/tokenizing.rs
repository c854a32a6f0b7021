//! Tokenises segments into the cache, in supervised processes.

use std::{
    cell::RefCell,
    ops::Range,
    process,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use bytesize::ByteSize;
use shardfeed_order::Selection;

use super::{
    Length, Place, Segment,
    encoder::Encoder,
    segment::{BODY, Builder, SUMMARY, Summary},
};
use crate::{
    Block, Index, Options, activity,
    cache::{Key, Kind, Lookup, Writer},
    error::{Error, Result, usage},
    index::{
        file,
        processes::{self, Supervision},
        progress::{Progress, Report, Stage},
    },
};

/// A segment closes at this many bytes of rows. It is what a kill can cost, and callables are slow.
const SEGMENT_BYTES: u64 = 8 << 20;
const CALLABLE_SEGMENT_BYTES: u64 = 1 << 20;
/// A callable's results on so many rows go into the key of its tokens.
const PROBED_ROWS: u64 = 64;

/// How the rows of an index become tokens.
pub struct Tokenizing {
    pub index: Arc<Index>,
    pub encoder: Encoder,
    /// All that the tokens depend on besides the file.
    facts: String,
    /// Stands in for the identity of a file that has none, so that its tokens serve only this index.
    nonce: String,
}

/// Segments that one process does in one pass over a file.
type Task = Vec<Range<usize>>;

/// Whether a segment of these blocks is needed.
pub type Wanted<'a> = &'a dyn Fn(&[Block]) -> bool;

impl Tokenizing {
    /// The index has rows.
    pub fn new(index: Arc<Index>, supervision: &Supervision, report: Report<'_>) -> Result<Self> {
        let encoder = Encoder::of(&index, supervision.callable.clone())?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let nonce = format!("{:?}", (process::id(), now));
        let mut this = Self { index, encoder, facts: String::new(), nonce };
        let own = this.encoder.facts().map_or_else(|| this.probe(supervision, report), Ok)?;
        // The rows are the same however they are cut into blocks.
        let Options { shuffle_window, block_bytes, .. } = Options::default();
        let options = Options { shuffle_window, block_bytes, ..this.index.options.clone() };
        this.facts = own + &file::shaping(&options, this.index.format);
        Ok(this)
    }

    /// Tries a callable in a fork, and returns what tells it from any other.
    fn probe(&self, supervision: &Supervision, report: Report<'_>) -> Result<String> {
        let (Encoder::Callable(callable), index) = (&self.encoder, &*self.index) else {
            unreachable!("others know their facts")
        };
        // Those of the oldest file, so that a new shard leaves the key as it is.
        let modified =
            |number: &usize| index.files[index.blocks[*number].file as usize].0.modified();
        let first = (0..index.blocks.len()).min_by_key(modified).expect("it has rows");
        let job = |_, _| {
            callable.watch().map_err(Error::Usage)?;
            let (mut builder, rows) =
                (Builder::default(), index.blocks[first].rows().min(PROBED_ROWS));
            index.each_block(first..first + 1, &mut |_| true, &mut |_, block| {
                self.encoder.encode((index, block), 0..rows, &mut builder, &|_, _| Ok(()))
            })?;
            Ok(Some((builder.end_block(), callable.identify().map_err(Error::Usage)?)))
        };
        let mut found = None;
        let take = &mut |_, result: Result<_>| {
            found = Some(result.map_err(|error| error.at(index.name(index.blocks[first].file)))?);
            Ok(())
        };
        processes::run((Stage::Tokenizing, &[(0, 0)]), supervision, &job, take, report)?;
        Ok(format!("{:?}", (found, &index.options.version, index.fields())))
    }

    fn key(&self, blocks: &Range<usize>) -> Key {
        let (index, own) = (&self.index, &self.index.blocks[blocks.clone()]);
        let file = &index.files[own[0].file as usize].0;
        let identity = index.store.identity(file);
        let identity = identity.unwrap_or_else(|| format!("{} {}", self.nonce, own[0].file));
        let rows = Vec::from_iter(own.iter().map(Block::rows));
        // The names of its folders may be fields.
        let path = (!index.partitions.is_empty()).then(|| file.path.to_string_lossy());
        Key::new(
            Kind::Tokens,
            &(identity, path, index.row_in_file(own[0].first), rows, &self.facts),
        )
    }

    fn weight(&self, blocks: &Range<usize>) -> u64 {
        self.index.blocks[blocks.clone()].iter().map(Block::weight).sum()
    }

    /// Which blocks make a segment does not depend on what is `wanted`, so splits share their tokens.
    fn plan(&self, wanted: Wanted<'_>, processes: usize) -> Vec<Task> {
        let (blocks, mut end) = (&self.index.blocks, 0);
        let is_slow = matches!(self.encoder, Encoder::Callable(_));
        let most = if is_slow { CALLABLE_SEGMENT_BYTES } else { SEGMENT_BYTES };
        let is_plain = |block: &Block| block.cut.piece.is_none();
        let mut stretches = Vec::new();
        for stretch in
            blocks.chunk_by(|a, b| b.follows() || (a.file == b.file && is_plain(a) && is_plain(b)))
        {
            let (mut segments, mut weight) = (Task::new(), most);
            for block in stretch {
                if weight >= most {
                    segments.push(end..end);
                    weight = 0;
                }
                (end, weight) = (end + 1, weight + block.weight());
                segments.last_mut().expect("there is one").end = end;
            }
            segments.retain(|segment| wanted(&blocks[segment.clone()]));
            stretches.push((is_plain(&stretch[0]), segments));
        }
        // Each task in a run has to decompress all of it, so a run is divided only to keep all busy.
        let weight = |segments: &Task| segments.iter().map(|it| self.weight(it)).sum::<u64>();
        let all: u64 = stretches.iter().map(|(_, segments)| weight(segments)).sum();
        let share = all.div_ceil(processes as u64 * if is_slow { 4 } else { 1 }).max(1);
        let divide = |(is_plain, segments): (bool, Task)| {
            let count = if is_plain { u64::MAX } else { weight(&segments).div_ceil(share).max(1) };
            let count = segments.len().min(count as usize);
            (0..count).map(move |first| segments[first..].iter().step_by(count).cloned().collect())
        };
        stretches.into_iter().flat_map(divide).collect()
    }

    /// Has the cache hold the `wanted` segments, and gives them to `take` in no particular order. It is
    /// an error if one of the `required` rows cannot be tokenised.
    pub fn run(
        &self,
        (wanted, required): (Wanted<'_>, &Selection),
        supervision: &Supervision,
        take: &mut dyn FnMut(Segment),
        report: Report<'_>,
    ) -> Result<()> {
        let (index, tasks) = (&self.index, self.plan(wanted, supervision.processes));
        let file = |task: &Task| index.blocks[task[0].start].file;
        let weights = tasks.iter().map(|task| task.iter().map(|it| self.weight(it)).sum());
        let sizes: Vec<(usize, u64)> = weights.enumerate().collect();
        let (all, capacity) = (sizes.iter().map(|it| it.1).sum::<u64>(), index.cache.capacity());
        let (mut done, mut needed) = (0, 0);
        let job = |number: usize, waits| self.obtain(&tasks[number], required, waits);
        let take = &mut |number: usize, summaries: Result<Vec<(Summary, bool)>>| {
            let task = &tasks[number];
            let summaries = summaries.map_err(|error| error.at(index.name(file(task))))?;
            for (blocks, (summary, is_kept)) in task.iter().zip(summaries) {
                (done, needed) = (done + self.weight(blocks), needed + summary.bytes());
                if !is_kept || capacity.is_some_and(|capacity| needed > capacity) {
                    let estimate = needed as f64 * all as f64 / done.max(1) as f64;
                    return Err(index.no_room_for_tokens(estimate as u64));
                }
                take(Segment::new(blocks.clone(), Place::Cache(self.key(blocks)), summary));
            }
            Ok(())
        };
        let files = tasks.chunk_by(|a, b| file(a) == file(b)).count() as u64;
        processes::run((Stage::Tokenizing, &sizes), supervision, &job, take, &mut |progress| {
            let files_done = progress.files_done * files / progress.files.max(1);
            report(Progress { files, files_done, ..progress })
        })
    }

    /// The summaries of a task's segments, and whether the cache has each. They end at the first that
    /// it has refused. `None` if another process is at one of them, unless this `waits`.
    fn obtain(
        &self,
        task: &Task,
        required: &Selection,
        waits: bool,
    ) -> Result<Option<Vec<(Summary, bool)>>> {
        let (index, cache) = (&*self.index, &self.index.cache);
        let known = |blocks: &Range<usize>, bytes: Vec<u8>| {
            let summary: Summary = postcard::from_bytes(&bytes).expect("this code wrote it");
            // It is made again for the sake of the error.
            let rows = summary.lengths.iter().zip(index.blocks[blocks.start].first..);
            if rows.into_iter().any(|(it, row)| it == Length::Failed && required.contains(row)) {
                cache.remove(&self.key(blocks));
                return None;
            }
            Some((summary, true))
        };
        let stored =
            |blocks| cache.read(&self.key(blocks), SUMMARY).and_then(|it| known(blocks, it));
        let found = RefCell::new(Vec::from_iter(task.iter().map(stored)));
        let Some(last) = found.borrow().iter().rposition(Option::is_none) else {
            return Ok(found.take().into_iter().collect());
        };
        let first = found.borrow().iter().position(Option::is_none).expect("there is a last");
        if cache.capacity().is_none() {
            return Err(index.no_room_for_tokens(0));
        }

        // The segment that is being made, with the claim to it.
        let making = RefCell::new(None::<(usize, Option<Writer>, Builder)>);
        let is_refused = || found.borrow().iter().flatten().any(|(_, is_kept)| !is_kept);
        let wanted = &mut |block: usize| {
            let starting = task.binary_search_by_key(&block, |blocks| blocks.start).ok();
            if let Some(place) =
                starting.filter(|&it| found.borrow()[it].is_none() && !is_refused())
            {
                let key = self.key(&task[place]);
                match if waits {
                    Some(cache.wait_for(&key, SUMMARY))
                } else {
                    cache.look_up(&key, SUMMARY)
                } {
                    Some(Lookup::Found(bytes)) => {
                        found.borrow_mut()[place] = known(&task[place], bytes)
                    }
                    Some(Lookup::Missing(writer)) => {
                        making.replace(Some((place, writer, Builder::default())));
                    }
                    None => {}
                }
            }
            making.borrow().is_some()
        };
        index.each_block(task[first].start..task[last].end, wanted, &mut |number, block| {
            let (place, writer, mut builder) = making.take().expect("the block was wanted");
            self.add(number, block, &mut builder, required)?;
            activity::scanned(index.blocks[number].weight());
            if number + 1 < task[place].end {
                making.replace(Some((place, writer, builder)));
                return Ok(());
            }
            index.store.check_unchanged(&index.files[index.blocks[number].file as usize].0)?;
            let (summary, body) = builder.finish();
            let is_kept = store(writer, &summary, &body);
            found.borrow_mut()[place] = Some((summary, is_kept));
            Ok(())
        })?;
        let end = found.borrow().iter().position(|it| matches!(it, Some((_, false))));
        let wanted = found.take().into_iter().take(end.map_or(usize::MAX, |end| end + 1));
        Ok(wanted.collect())
    }

    fn add(
        &self,
        number: usize,
        block: &[u8],
        into: &mut Builder,
        required: &Selection,
    ) -> Result<()> {
        let (index, own) = (&*self.index, &self.index.blocks[number]);
        let first = index.row_in_file(own.first);
        let on_fault = |row: u64, fault: Error| match required.contains(own.first + row - first) {
            true => Err(fault.at(format!("row {row}"))),
            false => Ok(()),
        };
        self.encoder.encode((index, block), first..first + own.rows(), into, &on_fault)?;
        into.end_block();
        Ok(())
    }

    /// The body of a segment whose entry is gone or damaged. It goes into the cache again if it can.
    pub fn restore(&self, segment: &Segment) -> Result<Vec<u8>> {
        let (index, key) = (&*self.index, self.key(&segment.blocks));
        let writer = match index.cache.wait_for(&key, BODY) {
            Lookup::Found(body) if super::frames::are_sealed(&body, segment.seal) => {
                return Ok(body);
            }
            Lookup::Found(_) => None,
            Lookup::Missing(writer) => writer,
        };
        activity::warn(
            "tokens are gone from the cache or damaged, and are being made again".into(),
        );
        let (mut builder, none) = (Builder::default(), Selection::new(index.samples(), 0..0, None));
        index.each_block(segment.blocks.clone(), &mut |_| true, &mut |number, block| {
            self.add(number, block, &mut builder, &none)
        })?;
        let (summary, body) = builder.finish();
        if summary.digests != segment.summary.digests {
            return Err(Error::Unreachable(
                "its tokens are gone from the cache, and the tokenizer now gives different ones; start \
                 again, and make the tokenizer give the same ids for the same sample"
                    .into(),
            ));
        }
        store(writer, &summary, &body);
        Ok(body)
    }
}

fn store(writer: Option<Writer>, summary: &Summary, body: &[u8]) -> bool {
    let summary = postcard::to_stdvec(summary).expect("it is plain data");
    writer.is_some_and(|mut it| {
        it.add(body).and_then(|()| it.add(&summary)).and_then(|()| it.finish()).is_ok()
    })
}

impl Index {
    pub(crate) fn no_room_for_tokens(&self, needed: u64) -> Error {
        match (self.cache.capacity(), self.cache.folder()) {
            (Some(capacity), Some(folder)) => usage!(
                "the tokens need about {} in the cache, and {folder:?} has room for {}; raise \
                 cache_size, free its disk, or choose another cache_dir",
                ByteSize(needed),
                ByteSize(capacity)
            ),
            (None, Some(folder)) => {
                usage!("tokens are kept in the cache, but cache_dir {folder:?} cannot be written")
            }
            (_, None) => usage!("tokens are kept in the cache; name a folder with cache_dir"),
        }
    }
}
