//! What a template does before it forks workers: it indexes files, builds the dataset, applies
//! splits and filters, and packs documents.

use std::{fs::File, io, sync::Arc};

use shardfeed_files::{FileSource, Index};
use shardfeed_order::{Blocks, Selection};
use shardfeed_proto::{
    VERSION,
    channel::{Indexing, Setup, Start, template_event::Kind},
};
use shardfeed_sys::channel::Channel;

use crate::{
    Choice, Factory, Files, Source, files, filtering,
    parts::Parts,
    selected::{Selected, length_of},
    template::{clipped, tell},
};

const PARTS_NEED_FORK: &str = "a dataset of parts is built once and forked, but start is \"spawn\", or \
    building it starts threads or CUDA; pass start=\"fork\" if its workers can do without those";

/// What workers are forked with.
pub enum Dataset {
    Built(Box<dyn Source>),
    /// Each builds its own. Files are indexed, and the filter is run, only once all the same.
    ToBuild {
        files: Option<Box<Files>>,
        choice: Choice,
        /// The dataset's length, and what the filter has left of it.
        filtered: Option<(u64, Selection)>,
    },
}

impl Dataset {
    pub fn take(self, setup: &Setup, factory: &mut dyn Factory) -> Result<Box<dyn Source>, String> {
        match self {
            Self::Built(source) => Ok(source),
            Self::ToBuild { files, choice, filtered } => {
                select(build_anew(setup, files, factory)?, choice, filtered)
            }
        }
    }
}

/// In a process other than the template.
fn build_anew(
    setup: &Setup,
    files: Option<Box<Files>>,
    factory: &mut dyn Factory,
) -> Result<Box<dyn Source>, String> {
    let mut source = factory.build(setup, files.map(|files| *files)).map_err(clipped)?;
    if source.as_parts().is_some() { Err(PARTS_NEED_FORK.into()) } else { Ok(source) }
}

fn select(
    source: Box<dyn Source>,
    choice: Choice,
    filtered: Option<(u64, Selection)>,
) -> Result<Box<dyn Source>, String> {
    if !choice.is_slice() && filtered.is_none() {
        return Ok(source);
    }
    Ok(Box::new(Selected::new(source, choice, filtered.as_ref())?))
}

enum Refusal {
    Failed(String),
    Unforkable(String),
}

impl From<String> for Refusal {
    fn from(reason: String) -> Self {
        Self::Failed(reason)
    }
}

/// The inner error is for the owner.
pub fn prepare(
    setup: &Setup,
    control: &mut Channel,
    factory: &mut dyn Factory,
) -> io::Result<Result<Dataset, Kind>> {
    if setup.version != VERSION {
        return Ok(Err(Kind::BuildFailed(format!(
            "the server is shardfeed {}, but its workers have {VERSION} installed",
            setup.version
        ))));
    }
    let memory = Arc::new(File::from(control.descriptor()?));
    // If the owner has gone, the keeper is about to end us.
    let report = &mut |progress| drop(tell(control, Kind::Indexing(progress), Vec::new()));
    Ok(match build(setup, &memory, factory, report) {
        Ok((dataset, news)) => {
            news.into_iter().try_for_each(|kind| tell(control, kind, Vec::new()))?;
            Ok(dataset)
        }
        Err(Refusal::Failed(reason)) => Err(Kind::BuildFailed(clipped(reason))),
        Err(Refusal::Unforkable(hazard)) => Err(Kind::Unforkable(hazard)),
    })
}

/// With what the owner has to be told of it.
fn build(
    setup: &Setup,
    memory: &Arc<File>,
    factory: &mut dyn Factory,
    report: &mut dyn FnMut(Indexing),
) -> Result<(Dataset, Vec<Kind>), Refusal> {
    let mut files = None;
    if !setup.files.is_empty() {
        let source: FileSource = serde_json::from_str(&setup.files).map_err(|it| it.to_string())?;
        let index = Files::index(&source, setup, report).map_err(|error| error.to_string())?;
        files = Some(Box::new(Files::new(index, memory, (0, 1))));
    }
    let (mut choice, mut is_filtered) = (Choice::of_setup(setup)?, !setup.filter.is_empty());
    if let Some(documents) = files.take_if(|files| files.index.is_of_documents()) {
        let index = pack(documents, (setup, choice), factory, report)?;
        files = Some(Box::new(Files::new(index, memory, (0, 1))));
        (choice, is_filtered) = (Choice::default(), false);
    }
    let stored = files.as_ref().and_then(|files| Some((files.catalog(), files.blocks()?)));
    let mut built = None;
    if setup.start() != Start::Spawn {
        let mut source = factory.build(setup, files.take().map(|files| *files))?;
        if let Some(hazard) = factory.fork_hazard().filter(|_| setup.start() != Start::Fork) {
            return Err(Refusal::Unforkable(hazard));
        }
        if source.as_parts().is_some() {
            let (parts, told) = Parts::new(source, (setup, memory), factory, report)?;
            return Ok((
                Dataset::Built(Box::new(parts)),
                told.into_iter().map(Kind::Part).collect(),
            ));
        }
        built = Some(source);
    }

    let blocks = stored.as_ref().map(|(_, blocks)| &**blocks);
    let filter = || filter((&mut built, &mut files), (setup, choice), blocks, factory);
    let filtered = is_filtered.then(filter).transpose()?;
    let selected = |blocks: &Blocks| match &filtered {
        Some((_, selection)) => Ok(blocks.selected(selection)),
        None => choice.of(blocks.length()).map(|slice| blocks.selected(&slice)),
    };
    let selected = blocks.map(selected).transpose()?;
    let catalog =
        stored.zip(selected).map(|((catalog, _), blocks)| files::with_rows(catalog, &blocks));
    let dataset = match built {
        Some(source) => Dataset::Built(select(source, choice, filtered)?),
        None => Dataset::ToBuild { files, choice, filtered },
    };
    Ok((dataset, catalog.map(Kind::Catalog).into_iter().collect()))
}

/// Returns the dataset's length, and what is left of it. Only forks take from `built` and `files`, so
/// the template keeps them.
fn filter(
    (built, files): (&mut Option<Box<dyn Source>>, &mut Option<Box<Files>>),
    (setup, choice): (&Setup, Choice),
    blocks: Option<&Blocks>,
    factory: &mut dyn Factory,
) -> Result<(u64, Selection), String> {
    filtering::run((setup, choice), blocks, factory, &mut |factory, serve| {
        let source = built.take().map_or_else(|| build_anew(setup, files.take(), factory), Ok);
        match source.and_then(|mut source| Ok((length_of(&mut *source)?, source))) {
            Ok((length, mut source)) => {
                serve(factory, length, Box::new(|task, progress| source.filter(task, progress)))
            }
            Err(reason) => reason,
        }
    })
}

/// The split and the filter choose among the documents, and not among the samples that those make.
fn pack(
    documents: Box<Files>,
    (setup, choice): (&Setup, Choice),
    factory: &mut dyn Factory,
    report: &mut dyn FnMut(Indexing),
) -> Result<Index, String> {
    let (mut selection, blocks) = (choice.of(documents.samples())?, documents.blocks());
    let callable = documents.index.callable().and_then(|name| factory.tokenizer(setup, name));
    let mut files = Some(documents);
    if !setup.filter.is_empty() {
        (_, selection) =
            filter((&mut None, &mut files), (setup, choice), blocks.as_deref(), factory)?;
    }
    files.expect("only forks take them").pack((choice, &selection), (setup, callable), report)
}
