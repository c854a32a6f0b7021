//! A source made of files.

use std::{
    fs::File,
    sync::Arc,
    time::{Duration, Instant},
};

use shardfeed_files::{
    Callable, Error, FileSource, Form, Format, Index, Misread, Picked, Picker, Reader, Row, Stage,
    Supervision, catching_bugs,
};
use shardfeed_order::{Blocks, Selection};
use shardfeed_proto::{
    channel::{Catalog, Description, Indexing, Setup, Shard},
    text::clip,
    v1::{Node, SampleError, Span},
};
use shardfeed_sys::slot::Activity;

use crate::{
    Choice, Fault, Loaded, Location, Output, Progress, Source, Task, shared_blocks::SharedBlocks,
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const FEW_FILES: u64 = 1000;
const BAD_FILES_LISTED: usize = 1000;
/// A message may quote a name from a file, which may be of any length.
const MESSAGE_BYTES: usize = 1000;

pub struct Files {
    pub(crate) index: Arc<Index>,
    description: Description,
    blocks: Arc<Blocks>,
    reader: Reader,
    picker: Picker,
    /// The blocks of the rows that were last read straight from the files.
    collected: Vec<Vec<u8>>,
    /// `None` if rows are read straight from the files.
    shared: Option<SharedBlocks>,
}

impl Files {
    pub(crate) fn index(
        source: &FileSource,
        setup: &Setup,
        report: &mut dyn FnMut(Indexing),
    ) -> Result<Index, Error> {
        shardfeed_sys::heap::share_among_threads();
        let index = Index::build(source, setup.workers as usize, &mut reporting(report))?;
        index.verdict().map(|()| index)
    }

    /// The samples that the selected rows make, if they are documents. Among its warnings is the
    /// selection's.
    pub(crate) fn pack(
        &self,
        (choice, selection): (Choice, &Selection),
        (setup, callable): (&Setup, Option<Arc<dyn Callable>>),
        report: &mut dyn FnMut(Indexing),
    ) -> Result<Index, String> {
        let supervision = Supervision {
            processes: setup.workers as usize,
            tries: setup.retries + 1,
            callable,
            timeout: setup.sample_timeout_ms.map(Duration::from_millis),
        };
        let packed = self.index.pack(selection, &supervision, &mut reporting(report));
        let mut packed = packed.map_err(|error| error.to_string())?;
        let labels = |samples: &[u64]| self.index.labels(samples);
        packed.warnings.extend(choice.warning((self.samples(), selection), labels));
        Ok(packed)
    }

    /// `memory` is where the workers share decoded blocks. It is this part of so many.
    pub(crate) fn new(index: Index, memory: &Arc<File>, (part, parts): (usize, usize)) -> Self {
        let shared = SharedBlocks::new(memory.clone(), part as u32, index.blocks.len());
        let shared = Some(shared).filter(|_| !index.is_direct());
        let blocks = Arc::new(index.order_blocks());
        let description = Description {
            length: Some(index.samples()),
            revision: index.revision(),
            details: index.stamps(),
            native: true,
            ..Description::default()
        };
        let index = Arc::new(index);
        Self {
            collected: Vec::new(),
            reader: Reader::new(index.clone()).among(parts),
            picker: Picker::new(index.clone()).in_order(),
            index,
            description,
            blocks,
            shared,
        }
    }

    /// Without the rows and weights of its blocks, which [`with_rows`] adds.
    pub(crate) fn catalog(&self) -> Catalog {
        let Index { blocks, bad_files, .. } = &*self.index;
        let bad_files = bad_files.iter().take(BAD_FILES_LISTED).map(|bad| SampleError {
            file: Some(bad.file.clone()),
            ..report(&Error::Bad(bad.message.clone()))
        });
        Catalog {
            files: self.index.names().collect(),
            // A group of documents may span files, so its errors name their own.
            block_files: blocks.iter().filter(|_| !self.is_packed()).map(|it| it.file).collect(),
            block_rows: Vec::new(),
            block_weights: Vec::new(),
            block_follows: blocks.iter().map(|block| block.follows()).collect(),
            remote: self.index.is_remote(),
            shuffle_window: self.index.window(),
            direct: self.shared.is_none(),
            digest: self.index.digest(),
            bad_files: bad_files.collect(),
            warnings: self.index.warnings.iter().map(short).collect(),
            remarks: self.index.remarks().iter().map(short).collect(),
            order_warning: self.index.order_warning.iter().map(short).collect(),
            shuffle_warning: self.index.shuffle_warning().unwrap_or_default(),
        }
    }

    pub fn samples(&self) -> u64 {
        self.index.samples()
    }

    fn is_packed(&self) -> bool {
        self.index.counts().is_some()
    }

    /// Writes a task's packs into the payload of a plan, each at its offset in the batch.
    pub(crate) fn fill_packs(
        &mut self,
        (task, offsets): (&Task, &[usize]),
        planned: (&mut [u8], &[Span]),
        progress: Progress<'_>,
    ) -> Result<(), Fault> {
        progress.about_to(Activity::Samples);
        let listener = &mut |heartbeat| progress.pass_on(heartbeat);
        let filled = self.reader.fill_packs((&task.samples, offsets), planned, listener);
        filled.map_err(|misread| self.with_file(fault(task, &misread)))
    }

    /// A task's samples one by one: a list, and the bytes that its spans refer to.
    pub fn listed(
        &mut self,
        task: &Task,
        progress: Progress<'_>,
    ) -> Result<(Node, Vec<u8>), Fault> {
        let index = self.index.clone();
        let rows = self.rows(task, progress)?;
        progress.about_to(Activity::Collate);
        let place = |row: usize| progress.offsets.map_or(row, |all| all[row]);
        let about_to = |row| progress.about_to_decode_image(row);
        let listed = index.list(&rows, Some((task.seed, &place)), &about_to);
        listed.map_err(|misread| {
            fault(task, &index.place_image(task.samples[misread.offset], misread))
        })
    }

    /// The same for a process that belongs to no pool, and decodes its own blocks. The samples rise.
    /// Images stay as they are stored, unless it `decodes` them.
    pub fn picked(
        &mut self,
        task: &Task,
        decodes: bool,
        progress: Progress<'_>,
    ) -> Result<Vec<Picked>, Fault> {
        let mut beats = 0..;
        progress.about_to(Activity::Samples);
        let picked =
            self.picker.pick((&task.samples, decodes.then_some(task.seed)), &mut |heartbeat| {
                heartbeat.warnings.iter().for_each(|text| eprintln!("shardfeed: {text}"));
                progress.about_to(Activity::Replay(beats.next().expect("it has no end")));
                Ok(())
            });
        picked.map_err(|misread| self.with_file(fault(task, &misread)))
    }

    /// Names the file of the sample, where no coordinator will.
    pub fn with_file(&self, mut fault: Fault) -> Fault {
        if let Fault::Sample { error, .. } = &mut fault {
            error.file = error.sample.map(|sample| self.index.origin(sample).0);
        }
        fault
    }

    pub(crate) fn rows(
        &mut self,
        task: &Task,
        progress: Progress<'_>,
    ) -> Result<Vec<Row<'_>>, Fault> {
        if self.is_packed() {
            progress.about_to(Activity::Samples);
            let block = self.reader.collect_packs(&task.samples, &mut |it| progress.pass_on(it));
            self.collected = vec![block.map_err(|misread| self.with_file(fault(task, &misread)))?];
            let block = &self.collected[0];
            return Ok((0..task.samples.len()).map(|index| Row { block, index }).collect());
        }
        let Some(shared) = &mut self.shared else {
            let about_to = |offset| progress.about_to(Activity::Sample(offset as u32));
            if self.index.format == Format::Images {
                let blocks = self.reader.decode_images(&task.samples, &about_to);
                self.collected = blocks.map_err(|misread| fault(task, &misread))?;
                return Ok(self.collected.iter().map(|block| Row { block, index: 0 }).collect());
            }
            let (block, places) =
                self.reader.collect(&task.samples, &about_to).map_err(|e| fault(task, &e))?;
            self.collected = vec![block];
            return Ok(places
                .into_iter()
                .map(|index| Row { block: &self.collected[0], index })
                .collect());
        };
        let located: Vec<_> = task.samples.iter().map(|&s| self.index.locate(s)).collect();
        shared.rows(&located, &mut self.reader, progress)?.map_err(|misread| fault(task, &misread))
    }
}

fn reporting(
    report: &mut dyn FnMut(Indexing),
) -> impl FnMut(shardfeed_files::Progress) -> Result<(), Error> {
    let mut next = Instant::now();
    move |progress| {
        let (done, files, warnings) = (progress.files_done, progress.files, progress.warnings);
        // Each of a few files may take long, and be the last news for a while.
        let is_news = files <= FEW_FILES || done == files || !warnings.is_empty();
        if is_news || Instant::now() >= next {
            next = Instant::now() + PROGRESS_INTERVAL;
            let (bytes_done, bytes) = (progress.bytes_done, progress.bytes);
            let seconds = progress.elapsed.as_secs_f64();
            let tokenizing = progress.stage == Stage::Tokenizing;
            report(Indexing { done, files, bytes_done, bytes, seconds, warnings, tokenizing });
        }
        Ok(())
    }
}

/// Adds a task's batch to the output, as an index plans it, and has `fill` write its numbers.
pub(crate) fn write_planned(
    (index, task): (&Index, &Task),
    output: &mut Output<'_>,
    fill: impl FnOnce((&mut [u8], &[Span])) -> Result<(), Fault>,
) -> Result<Loaded, Fault> {
    let count = task.samples.len();
    let plan = catching_bugs(|| index.plan(count));
    let (root, planner, spans) =
        plan.map_err(|error| fault(task, &Misread { offset: 0, error }))?;
    let payload = output.add(&planner.finish(&output.envelop(root)), count)?;
    fill((payload, &spans)).map(|()| Loaded::Batch).inspect_err(|_| output.discard_latest())
}

/// `selected` are the blocks with the rows that are read.
pub(crate) fn with_rows(mut catalog: Catalog, selected: &Blocks) -> Catalog {
    (catalog.block_rows, catalog.block_weights) =
        selected.each().map(|(samples, weight)| (samples.end - samples.start, weight)).unzip();
    catalog
}

/// Makes a task's batch of its rows. `place` says where a row is whose image cannot be decoded.
pub(crate) fn write(
    (index, rows): (&Index, &[Row<'_>]),
    (task, collate): (&Task, bool),
    place: &dyn Fn(Misread) -> Misread,
    progress: Progress<'_>,
    output: &mut Output<'_>,
) -> Result<Loaded, Fault> {
    let form = match (collate, task.listed) {
        (true, _) => Form::Collated,
        (false, true) => Form::Listed,
        (false, false) => Form::Single,
    };
    progress.about_to(Activity::Collate);
    let (bug, bad) =
        (|error| fault(task, &Misread { offset: 0, error }), |it| fault(task, &place(it)));
    let gathered = catching_bugs(|| index.gather(rows, form, Some((task.seed, &|row| row))));
    let mut gathered = gathered.map_err(bug)?.map_err(bad)?;
    gathered.root = output.envelop(std::mem::take(&mut gathered.root));
    let payload = output.add(&gathered.layout(), rows.len())?;
    let about_to = |row| progress.about_to_decode_image(row);
    let written = catching_bugs(|| gathered.write(payload, &about_to)).map_err(bug);
    let written = written.and_then(|it| it.map_err(bad));
    written.map(|()| Loaded::Batch).inspect_err(|_| output.discard_latest())
}

fn short(text: impl ToString) -> String {
    let mut text = text.to_string();
    clip(&mut text, MESSAGE_BYTES);
    text
}

fn report(error: &Error) -> SampleError {
    SampleError {
        r#type: error.type_name().into(),
        message: short(error),
        ..SampleError::default()
    }
}

/// The coordinator adds the file's name.
fn fault(task: &Task, Misread { offset, error }: &Misread) -> Fault {
    Fault::Sample {
        error: Box::new(SampleError { sample: Some(task.samples[*offset]), ..report(error) }),
        skippable: error.is_skippable(),
    }
}

impl Source for Files {
    fn describe(&mut self, _: bool) -> Description {
        self.description.clone()
    }

    fn blocks(&self) -> Option<Arc<Blocks>> {
        Some(self.blocks.clone())
    }

    fn locate(&self, sample: u64) -> Location {
        Location { part: None, index: sample, file: Some(self.index.origin(sample)) }
    }

    fn labels(&mut self, samples: &[u64]) -> Option<Vec<Vec<u8>>> {
        self.index.labels(samples)
    }

    fn start_shard(&mut self, shard: &Shard, progress: Progress<'_>) {
        match &mut self.shared {
            Some(shared) => shared.forget(),
            None => shard.upcoming.iter().for_each(|&block| {
                progress.about_to(Activity::Fetch(block));
                self.reader.fetch(block as usize);
            }),
        }
    }

    fn set_epoch(&mut self, _: u64, _: u64) -> Result<Option<String>, Fault> {
        self.reader.start_over();
        Ok(None)
    }

    fn load(
        &mut self,
        task: &Task,
        collate: bool,
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<Loaded, Fault> {
        let index = self.index.clone();
        if collate && index.seq_len().is_some() {
            let offsets = Vec::from_iter(0..task.samples.len());
            return write_planned((&index, task), output, |planned| {
                self.fill_packs((task, &offsets), planned, progress)
            });
        }
        if self.shared.is_some() || self.is_packed() || index.format == Format::Images || !collate {
            let place = |it: Misread| index.place_image(task.samples[it.offset], it);
            return write(
                (&index, &self.rows(task, progress)?),
                (task, collate),
                &place,
                progress,
                output,
            );
        }
        let about_to = |offset| progress.about_to(Activity::Sample(offset as u32));
        write_planned((&index, task), output, |planned| {
            let filled = self.reader.fill(&task.samples, planned, &about_to);
            filled.map_err(|misread| fault(task, &misread))
        })
    }
}

/// For a pool with no Python.
pub struct Native;

impl crate::Factory for Native {
    fn build(&mut self, _: &Setup, files: Option<Files>) -> Result<Box<dyn Source>, String> {
        Ok(files.map_or(Box::new(crate::demo::Demo), |files| Box::new(files)))
    }
}
