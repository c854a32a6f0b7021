//! A source made of files.

use std::{
    fs::File,
    io,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use shardfeed_files::{
    Error, FileSource, Form, Gathered, Index, Misread, Picked, Picker, Reader, Row, catching_bugs,
};
use shardfeed_order::Blocks;
use shardfeed_proto::{
    channel::{Catalog, Description, Indexing, Setup, Shard},
    text::clip,
    v1::{Node, SampleError},
};
use shardfeed_sys::slot::Activity;

use crate::{Fault, Loaded, Output, Progress, Source, Task, shared_blocks::SharedBlocks};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const FEW_FILES: u64 = 1000;
const BAD_FILES_LISTED: usize = 1000;
/// A message may quote a name from a file, which may be of any length.
const MESSAGE_BYTES: usize = 1000;

pub struct Files {
    index: Arc<Index>,
    description: Description,
    blocks: Arc<Blocks>,
    reader: Reader,
    picker: Picker,
    /// `None` if rows are read straight from the files.
    shared: Option<SharedBlocks>,
}

impl Files {
    /// `memory` is where the workers share decoded blocks.
    pub(crate) fn index(
        setup: &Setup,
        memory: OwnedFd,
        report: &mut dyn FnMut(Indexing),
    ) -> Result<Self, Error> {
        let source: FileSource =
            serde_json::from_str(&setup.files).map_err(|error| Error::Usage(error.to_string()))?;
        shardfeed_sys::heap::share_among_threads();
        let mut next = Instant::now();
        let index = Index::build(&source, setup.workers as usize, &mut |progress| {
            let (done, files, warnings) = (progress.files_done, progress.files, progress.warnings);
            // Each of a few files may take long, and be the last news for a while.
            let is_news = files <= FEW_FILES || done == files || !warnings.is_empty();
            if is_news || Instant::now() >= next {
                next = Instant::now() + PROGRESS_INTERVAL;
                let (bytes_done, bytes) = (progress.bytes_done, progress.bytes);
                let seconds = progress.elapsed.as_secs_f64();
                report(Indexing { done, files, bytes_done, bytes, seconds, warnings });
            }
            Ok(())
        })?;
        index.verdict()?;
        let shared =
            (!index.is_direct()).then(|| SharedBlocks::new(File::from(memory), index.blocks.len()));
        let blocks = Arc::new(index.order_blocks());
        let description = Description {
            length: Some(index.samples()),
            revision: index.revision(),
            details: index.stamps(),
            ..Description::default()
        };
        let index = Arc::new(index);
        Ok(Self {
            reader: Reader::new(index.clone()),
            picker: Picker::new(index.clone()).in_order(),
            index,
            description,
            blocks,
            shared,
        })
    }

    pub(crate) fn catalog(&self) -> Catalog {
        let Index { blocks, bad_files, .. } = &*self.index;
        let bad_files = bad_files.iter().take(BAD_FILES_LISTED).map(|bad| SampleError {
            file: Some(bad.file.clone()),
            ..report(&Error::Bad(bad.message.clone()))
        });
        Catalog {
            files: self.index.names().collect(),
            block_files: blocks.iter().map(|block| block.file).collect(),
            // The template fills these in, once it knows which rows are selected.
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

    /// A task's samples one by one: a list, and the bytes that its spans refer to.
    pub fn listed(
        &mut self,
        task: &Task,
        progress: Progress<'_>,
    ) -> Result<(Node, Vec<u8>), Fault> {
        self.gather(task, Form::Listed, progress, |gathered| Ok(gathered.into_parts()))
    }

    /// The same for a process that belongs to no pool, and decodes its own blocks. The samples rise.
    pub fn picked(&mut self, task: &Task, progress: Progress<'_>) -> Result<Vec<Picked>, Fault> {
        let mut beats = 0..;
        progress.about_to(Activity::Samples);
        let picked = self.picker.pick(&task.samples, &mut |heartbeat| {
            heartbeat.warnings.iter().for_each(|text| eprintln!("shardfeed: {text}"));
            progress.about_to(Activity::Replay(beats.next().expect("it has no end")));
            Ok(())
        });
        picked.map_err(|misread| self.with_file(fault(task, &misread)))
    }

    /// Names the file of the sample, where no coordinator will.
    pub fn with_file(&self, mut fault: Fault) -> Fault {
        if let Fault::Sample { error, .. } = &mut fault {
            let block = error.sample.map(|sample| &self.index.blocks[self.index.locate(sample).0]);
            error.file = block.map(|block| self.index.name(block.file));
        }
        fault
    }

    fn gather<T>(
        &mut self,
        task: &Task,
        form: Form,
        progress: Progress<'_>,
        take: impl FnOnce(Gathered<'_>) -> io::Result<T>,
    ) -> Result<T, Fault> {
        let own;
        let rows: Vec<_> = match &mut self.shared {
            None => {
                let about_to = |offset| progress.about_to(Activity::Sample(offset as u32));
                own = self.reader.collect(&task.samples, &about_to).map_err(|e| fault(task, &e))?;
                own.1.iter().map(|&index| Row { block: &own.0, index }).collect()
            }
            Some(shared) => {
                let located: Vec<_> = task.samples.iter().map(|&s| self.index.locate(s)).collect();
                let rows = shared.rows(&located, &mut self.reader, progress)?;
                rows.map_err(|misread| fault(task, &misread))?
            }
        };
        progress.about_to(Activity::Collate);
        let gathered = catching_bugs(|| take(self.index.gather(&rows, form)));
        Ok(gathered.map_err(|error| fault(task, &Misread { offset: 0, error }))??)
    }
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

    fn labels(&mut self, samples: &[u64]) -> Option<Vec<Vec<u8>>> {
        self.index.labels(samples)
    }

    fn start_shard(&mut self, shard: &Shard, progress: Progress<'_>) {
        match &mut self.shared {
            Some(shared) => {
                shared.forget();
                shard.upcoming.iter().for_each(|&first| self.reader.recode_ahead(first as usize));
            }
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
        let count = task.samples.len();
        if self.shared.is_some() || !collate {
            let form = match (collate, task.listed) {
                (true, _) => Form::Collated,
                (false, true) => Form::Listed,
                (false, false) => Form::Single,
            };
            return self.gather(task, form, progress, |mut gathered| {
                gathered.root = output.envelop(std::mem::take(&mut gathered.root));
                let layout = gathered.layout();
                let payload = output.add(&layout, count)?;
                if let Err(error) = catching_bugs(|| gathered.write(payload)) {
                    output.discard_latest();
                    return Ok(Err(fault(task, &Misread { offset: 0, error })));
                }
                Ok(Ok(Loaded::Batch))
            })?;
        }
        let plan = catching_bugs(|| self.index.plan(count));
        let (root, planner, spans) =
            plan.map_err(|error| fault(task, &Misread { offset: 0, error }))?;
        let payload = output.add(&planner.finish(&output.envelop(root)), count)?;
        let about_to = |offset| progress.about_to(Activity::Sample(offset as u32));
        self.reader.fill(&task.samples, (payload, &spans), &about_to).map_err(|misread| {
            output.discard_latest();
            fault(task, &misread)
        })?;
        Ok(Loaded::Batch)
    }
}

/// For a pool with no Python.
pub struct Native;

impl crate::Factory for Native {
    fn build(&mut self, _: &Setup, files: Option<Files>) -> Result<Box<dyn Source>, String> {
        Ok(files.map_or(Box::new(crate::demo::Demo), |files| Box::new(files)))
    }
}
