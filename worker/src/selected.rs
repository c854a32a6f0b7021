//! A source of which only a split, or what a filter keeps, is read.

use std::sync::Arc;

use shardfeed_options::{SelectionOptions, Slice};
use shardfeed_order::{Blocks, Selection};
use shardfeed_proto::channel::{Description, Setup, Shard};

use crate::{Fault, Loaded, Location, Output, Progress, Source, Task};

/// At so many places, the labels of two neighbours are looked at.
const PROBES: u64 = 32;

/// What `split` and `split_seed` say.
#[derive(Clone, Copy, Default)]
pub struct Choice {
    slice: Option<Slice>,
    seed: Option<u64>,
}

impl Choice {
    pub fn new(options: &SelectionOptions) -> Result<Self, String> {
        Ok(Self { slice: options.split()?.slice, seed: options.split_seed })
    }

    pub(crate) fn of_setup(setup: &Setup) -> Result<Self, String> {
        let split = Some(setup.split.clone()).filter(|split| !split.is_empty());
        Self::new(&SelectionOptions { split, split_seed: setup.split_seed, filter: None })
    }

    pub(crate) fn is_slice(self) -> bool {
        self.slice.is_some()
    }

    pub fn of(self, stored: u64) -> Result<Selection, String> {
        let slice = self.slice.map_or(Ok(0..stored), |slice| slice.range(stored))?;
        Ok(Selection::new(stored, slice, self.seed))
    }

    /// `labels` gives those of some stored samples, if it can.
    pub fn warning(
        self,
        (stored, selection): (u64, &Selection),
        labels: impl FnOnce(&[u64]) -> Option<Vec<Vec<u8>>>,
    ) -> Option<String> {
        if selection.length() == 0 && stored > 0 {
            return Some(format!("split and filter leave none of its {stored} samples"));
        }
        let is_stretch = self.seed.is_none() && self.of(stored).is_ok_and(|it| !it.is_everything());
        let probes = PROBES.min(stored / 2);
        let firsts = (0..probes).map(|probe| (stored - 2) / (probes - 1).max(1) * probe);
        let samples: Vec<_> = firsts.flat_map(|first| [first, first + 1]).collect();
        (is_stretch && is_sorted(&labels(&samples)?)).then(|| {
            "its samples look sorted by class, so a slice has only some of the classes; pass \
             split_seed=0 for a random one"
                .into()
        })
    }
}

/// Neighbours mostly agree, there are several labels, and none comes back once it has ended.
fn is_sorted(labels: &[Vec<u8>]) -> bool {
    let agreeing = labels.chunks(2).filter(|pair| pair.first() == pair.last()).count();
    let mut stretches: Vec<_> = labels.chunk_by(|a, b| a == b).map(|same| &same[0]).collect();
    let count = stretches.len();
    stretches.sort_unstable();
    stretches.dedup();
    count > 1 && stretches.len() == count && 3 * agreeing > labels.len()
}

/// The length of a map-style source.
pub(crate) fn length_of(source: &mut dyn Source) -> Result<u64, String> {
    match source.describe(false) {
        Description { iterable: false, length: Some(length), .. } => Ok(length),
        _ => Err("split and filter need a dataset with indices, and this one is iterable".into()),
    }
}

/// Its samples are numbered from 0, also in errors.
pub(crate) struct Selected {
    inner: Box<dyn Source>,
    selection: Selection,
    description: Description,
}

impl Selected {
    /// `filtered` is what a filter has made of the slice.
    pub fn new(
        mut inner: Box<dyn Source>,
        choice: Choice,
        filtered: Option<&(u64, Selection)>,
    ) -> Result<Self, String> {
        let stored = length_of(&mut *inner)?;
        let selection = match filtered {
            None => choice.of(stored)?,
            Some((length, selection)) if *length == stored => selection.clone(),
            Some((length, _)) => {
                return Err(format!(
                    "it has {length} samples in one worker and {stored} in another"
                ));
            }
        };
        let warning = choice.warning((stored, &selection), |samples| inner.labels(samples));
        let description = Description {
            length: Some(selection.length()),
            selection: selection.digest(),
            warnings: warning.into_iter().collect(),
            ..inner.describe(false)
        };
        Ok(Self { inner, selection, description })
    }
}

impl Source for Selected {
    fn describe(&mut self, _: bool) -> Description {
        self.description.clone()
    }

    fn blocks(&self) -> Option<Arc<Blocks>> {
        Some(self.inner.blocks()?.selected(&self.selection).into())
    }

    fn locate(&self, sample: u64) -> Location {
        Location { index: sample, ..self.inner.locate(self.selection.stored_index(sample)) }
    }

    fn start_shard(&mut self, shard: &Shard, progress: Progress<'_>) {
        self.inner.start_shard(shard, progress);
    }

    fn set_epoch(&mut self, epoch: u64, seed: u64) -> Result<Option<String>, Fault> {
        self.inner.set_epoch(epoch, seed)
    }

    fn load(
        &mut self,
        task: &Task,
        collate: bool,
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<Loaded, Fault> {
        let samples = task.samples.iter().map(|&it| self.selection.stored_index(it)).collect();
        let stored = Task { samples, keys: Vec::new(), ..*task };
        self.inner.load(&stored, collate, progress, output).map_err(|mut fault| {
            if let Fault::Sample { error, .. } = &mut fault {
                error.sample = error.sample.map(|index| self.selection.count_before(index));
            }
            fault
        })
    }
}
