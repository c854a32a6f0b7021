//! A dataset of named parts, whose samples are numbered one part after the other.

mod fields;

use std::{collections::BTreeMap, fs::File, sync::Arc};

use shardfeed_files::{FileSource, Index, Misread, Picked, Row};
use shardfeed_order::{self as order, Blocks, Selection};
use shardfeed_proto::channel::{self, Description, Indexing, Setup, Shard};

use crate::{
    Choice, Factory, Fault, Files, Loaded, Location, Output, Progress, Source, Task, files,
    filtering, source::PartsOf,
};

/// A part as the user has described it.
#[derive(Clone)]
pub struct PartPlan {
    pub name: String,
    pub contents: Contents,
    pub choice: Choice,
    pub has_filter: bool,
    pub has_transform: bool,
    /// What else tells its samples from others, such as the name of its transform.
    pub identity: String,
}

impl PartPlan {
    /// Its length before the split and the filter.
    fn stored(&self, files: Option<&Files>) -> u64 {
        match &self.contents {
            Contents::Dataset(length) => *length,
            Contents::Files(_) => files.map_or(0, Files::samples),
        }
    }
}

#[derive(Clone)]
pub enum Contents {
    Files(Box<FileSource>),
    /// A Python dataset of this length.
    Dataset(u64),
}

/// The samples of a batch, for the user's code to finish.
pub struct Drawn {
    /// Each one's part, and its stored index there.
    pub samples: Vec<(usize, u64)>,
    /// Those that are rows of files.
    pub rows: Vec<Picked>,
}

struct Part {
    files: Option<Files>,
    selection: Selection,
}

pub(crate) struct Parts {
    inner: Box<dyn Source>,
    parts: Vec<Part>,
    /// The same as orders see them.
    list: Arc<[order::Part]>,
    /// No batch needs the user's code, and one schema holds all rows.
    is_native: bool,
    /// If besides all samples are packs: an index that plans their batches.
    of_packs: Option<Arc<Index>>,
    description: Description,
}

fn own(source: &mut Box<dyn Source>) -> &mut dyn PartsOf {
    source.as_parts().expect("it is a dict of parts")
}

fn of_part(name: &str, text: impl std::fmt::Display) -> String {
    format!("part {name:?}: {text}")
}

impl Parts {
    /// Indexes and filters the parts of a source. Also returns what the coordinator needs of each.
    pub fn new(
        mut inner: Box<dyn Source>,
        (setup, memory): (&Setup, &Arc<File>),
        factory: &mut dyn Factory,
        report: &mut dyn FnMut(Indexing),
    ) -> Result<(Self, Vec<channel::Part>), String> {
        let (mut plans, collates) = (own(&mut inner).plans().to_vec(), own(&mut inner).collates());
        let index = |(number, plan): (usize, &mut PartPlan)| {
            let user = (own(&mut inner), number);
            index(plan, user, (setup, memory), factory, report)
                .map_err(|it| of_part(&plan.name, it))
        };
        let mut indexes = plans.iter_mut().enumerate().map(index).collect::<Result<Vec<_>, _>>()?;
        Index::check_room_for_tokens(indexes.iter().flatten()).map_err(|it| it.to_string())?;
        let plain = plans.iter().zip(&indexes).filter(|(plan, _)| !plan.has_transform && !collates);
        let plain: Vec<_> =
            plain.filter_map(|(plan, it)| Some((&*plan.name, it.as_ref()?))).collect();
        let named =
            plans.iter().zip(&indexes).filter_map(|(plan, it)| Some((&*plan.name, it.as_ref()?)));
        let of_classes = fields::compare_classes(named);
        let is_plain = plain.len() == plans.len();
        let of_types = fields::compare_stored(&plain)?;
        let is_native =
            is_plain && Index::unify(&mut indexes.iter_mut().flatten().collect::<Vec<_>>());

        let mut description = inner.describe(false);
        description.warnings.extend(of_types.into_iter().chain(of_classes));
        let (mut parts, mut told, mut list) = (Vec::new(), Vec::new(), Vec::new());
        for (number, (plan, index)) in plans.iter().zip(indexes).enumerate() {
            let mut files = index.map(|index| Files::new(index, memory, (number, plans.len())));
            let user = (own(&mut inner), number);
            let selection = select(plan, &mut files, user, (setup, factory))
                .map_err(|reason| of_part(&plan.name, reason))?;
            let stored = plan.stored(files.as_ref());
            let warning = plan.choice.warning((stored, &selection), |samples| match &mut files {
                Some(files) => files.labels(samples),
                None => own(&mut inner).labels(number, samples),
            });
            let blocks =
                files.as_ref().and_then(Files::blocks).map(|it| Arc::new(it.selected(&selection)));
            let catalog = files.as_ref().zip(blocks.as_ref());
            let catalog = catalog.map(|(files, blocks)| files::with_rows(files.catalog(), blocks));
            if let Some(own) = files.as_mut().map(|files| files.describe(false)) {
                description.revision += &own.revision;
                description.details += &own.details;
            }
            description.warnings.extend(warning.map(|text| of_part(&plan.name, text)));
            let digest = catalog.as_ref().map_or("", |catalog| &catalog.digest);
            let identity =
                format!("{digest} {} {}", selection.digest().unwrap_or_default(), plan.identity);
            told.push(channel::Part {
                name: plan.name.clone(),
                samples: selection.length(),
                identity,
                catalog,
            });
            list.push((plan.name.clone(), selection.length(), blocks));
            parts.push(Part { files, selection });
        }
        if !is_plain && !collates && parts.len() > 1 {
            fields::compare_loaded(&mut parts, own(&mut inner), factory)?;
        }
        description.native = is_native;
        description.length = Some(told.iter().map(|part| part.samples).sum());
        description.revision = short_digest(&description.revision);
        description.details = short_digest(&description.details);
        let mut indexes = parts.iter().filter_map(|part| Some(&part.files.as_ref()?.index));
        let are_packs = is_native && indexes.clone().all(|index| index.seq_len().is_some());
        let of_packs = indexes.find(|index| are_packs && index.samples() > 0).cloned();
        let list = order::Part::list(list);
        Ok((Self { inner, parts, list, is_native, of_packs, description }, told))
    }

    /// The part, and the index in it.
    fn find(&self, sample: u64) -> (usize, u64) {
        let part = order::Part::of_sample(&self.list, sample);
        (part, sample - self.list[part].samples.start)
    }

    fn make(
        &mut self,
        (task, collate): (&Task, bool),
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<Loaded, Fault> {
        let stored =
            |(part, index): (usize, u64)| (part, self.parts[part].selection.stored_index(index));
        let samples: Vec<_> =
            task.samples.iter().map(|&sample| stored(self.find(sample))).collect();
        let mut offsets: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        samples
            .iter()
            .zip(0..)
            .for_each(|(&(part, _), offset)| offsets.entry(part).or_default().push(offset));

        let own_task = |offsets: &[usize]| Task {
            samples: offsets.iter().map(|&it| samples[it].1).collect(),
            seed: task.seed,
            ..Task::default()
        };
        let renumber = |mut fault: Fault, offsets: &[usize]| {
            if let Fault::Sample { error, .. } = &mut fault {
                let offset = offsets.iter().find(|&&it| Some(samples[it].1) == error.sample);
                error.sample = offset.map(|&offset| task.samples[offset]);
            }
            fault
        };
        if let Some(index) = self.of_packs.as_ref().filter(|_| collate) {
            return files::write_planned((index, task), output, |(payload, spans)| {
                offsets.iter().try_for_each(|(&number, offsets)| {
                    let files = self.parts[number].files.as_mut().expect("all are packs");
                    let filled =
                        files.fill_packs((&own_task(offsets), offsets), (payload, spans), progress);
                    filled.map_err(|fault| renumber(fault, offsets))
                })
            });
        }

        let (mut rows, mut picked) =
            (vec![Row { block: &[], index: 0 }; samples.len()], Vec::new());
        let (mut rest, mut passed, mut indexes) = (self.parts.iter_mut(), 0, BTreeMap::new());
        for (number, offsets) in offsets {
            let part = rest.nth(number - std::mem::replace(&mut passed, number + 1));
            let Some(files) = &mut part.expect("it is one of them").files else { continue };
            let own = own_task(&offsets);
            let progress = Progress { offsets: Some(&offsets), ..progress };
            let renumber = |fault| renumber(fault, &offsets);
            if self.is_native {
                indexes.insert(number, files.index.clone());
                let own = files.rows(&own, progress).map_err(renumber)?;
                offsets.iter().zip(own).for_each(|(&offset, row)| rows[offset] = row);
            } else {
                let (root, payload) = files.listed(&own, progress).map_err(renumber)?;
                picked.push(Picked { offsets, root, payload });
            }
        }
        match indexes.values().next() {
            Some(index) => {
                let place = |it: Misread| {
                    let (part, sample) = samples[it.offset];
                    indexes[&part].place_image(sample, it)
                };
                files::write((index, &rows), (task, collate), &place, progress, output)
            }
            None => own(&mut self.inner).load(
                (task, Drawn { samples, rows: picked }),
                collate,
                progress,
                output,
            ),
        }
    }
}

fn short_digest(text: &str) -> String {
    if text.is_empty() {
        String::new()
    } else {
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
    }
}

/// Of a part that is made of files. If its rows are documents, they are selected and packed, and the
/// plan is left with nothing more to select.
fn index(
    plan: &mut PartPlan,
    (user, number): (&mut dyn PartsOf, usize),
    (setup, memory): (&Setup, &Arc<File>),
    factory: &mut dyn Factory,
    report: &mut dyn FnMut(Indexing),
) -> Result<Option<Index>, String> {
    let Contents::Files(source) = &plan.contents else { return Ok(None) };
    let index = Files::index(source, setup, report).map_err(|error| error.to_string())?;
    if !index.is_of_documents() {
        return Ok(Some(index));
    }
    let callable = index.callable().map(|name| user.tokenizer(number, name));
    let mut files = Some(Files::new(index, memory, (number, 1)));
    let selection = select(plan, &mut files, (user, number), (setup, factory))?;
    let choice = std::mem::take(&mut plan.choice);
    plan.has_filter = false;
    files.map(|files| files.pack((choice, &selection), (setup, callable), report)).transpose()
}

/// Applies a part's split and its filter.
fn select(
    plan: &PartPlan,
    files: &mut Option<Files>,
    (user, number): (&mut dyn PartsOf, usize),
    (setup, factory): (&Setup, &mut dyn Factory),
) -> Result<Selection, String> {
    let blocks: Option<Arc<Blocks>> = files.as_ref().and_then(Files::blocks);
    let stored = plan.stored(files.as_ref());
    let mut selection = plan.choice.of(stored)?;
    if plan.has_filter {
        let mut filter = |task: &Task, progress: Progress<'_>| match files {
            None => user.filter(number, task, None, progress),
            Some(files) => {
                let rows = files.picked(task, false, progress)?;
                user.filter(number, task, Some(rows), progress).map_err(|it| files.with_file(it))
            }
        };
        let provide: filtering::Provider<'_> =
            &mut |factory, serve| serve(factory, stored, Box::new(&mut filter));
        (_, selection) = filtering::run((setup, plan.choice), blocks.as_deref(), factory, provide)?;
    }
    Ok(selection)
}

impl Source for Parts {
    fn describe(&mut self, _: bool) -> Description {
        self.description.clone()
    }

    fn parts(&mut self) -> Arc<[order::Part]> {
        self.list.clone()
    }

    fn locate(&self, sample: u64) -> Location {
        let (number, index) = self.find(sample);
        let Part { files, selection } = &self.parts[number];
        let file =
            files.as_ref().and_then(|files| files.locate(selection.stored_index(index)).file);
        Location { part: Some(self.list[number].name.clone()), index, file }
    }

    fn start_shard(&mut self, shard: &Shard, progress: Progress<'_>) {
        let files = self.parts.iter_mut().filter_map(|part| part.files.as_mut());
        files.for_each(|files| files.start_shard(shard, progress));
    }

    fn set_epoch(&mut self, epoch: u64, seed: u64) -> Result<Option<String>, Fault> {
        for files in self.parts.iter_mut().filter_map(|part| part.files.as_mut()) {
            files.set_epoch(epoch, seed)?;
        }
        self.inner.set_epoch(epoch, seed)
    }

    fn load(
        &mut self,
        task: &Task,
        collate: bool,
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<Loaded, Fault> {
        self.make((task, collate), progress, output).map_err(|mut fault| {
            if let Fault::Sample { error, .. } = &mut fault
                && let Some((part, index)) = error.sample.map(|sample| self.find(sample))
            {
                error.message +=
                    &format!(" (sample {index} of the part {:?})", self.list[part].name);
            }
            fault
        })
    }
}
