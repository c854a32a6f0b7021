//! Turns a worker's description of the dataset into the dataset's condition.

use std::{num::NonZero, sync::Arc};

use shardfeed_proto::channel::Description;

use super::{
    seat::{INFANCY, Seat, Serves},
    worker::Fate,
};
use crate::dataset::{Build, Condition, Kind};

/// For an iterable dataset that splits itself. It is part of the order, so it is not the CPU count.
const DEFAULT_LANES: u32 = 8;

impl Seat {
    /// Makes known what a worker that is ready says of the dataset. The error is that worker's end.
    ///
    /// A new pool counts as ready once it is `complete`, so that the first list of workers is whole,
    /// or after a while with the workers that it has.
    pub fn announce(&self, dataset: Description, complete: bool) -> Result<(), Fate> {
        self.compare_with_first(&dataset)?;
        let Some(kind) = self.kind(&dataset).map_err(Fate::NotStarted)? else { return Ok(()) };
        let config = self.pool.config();
        let mut warnings = dataset.warnings.clone();
        let digest = match &kind {
            Kind::Files(files) => Some(files.catalog.digest.clone()),
            Kind::Parts(parts) => {
                warnings.extend(parts.warnings());
                Some(parts.digest())
            }
            Kind::Indexed { .. } | Kind::Iterable { .. } => None,
        };
        let (count, what) = match kind.lanes() {
            Some(lanes) => (lanes.into(), "lanes"),
            None => (dataset.length.unwrap_or(0), "samples"),
        };
        let ready = Condition::Ready(Arc::new(Build {
            name: config.name.clone(),
            fingerprint: config.options.fingerprint(
                dataset.length,
                kind.lanes(),
                [digest.as_deref(), dataset.selection.as_deref()],
            ),
            parts: kind.parts(),
            kind,
            warnings,
            is_native: dataset.native,
            revision: dataset.revision,
            // Workers that each build their own may differ in these for no reason.
            details: if self.seating.forks() { dataset.details } else { String::new() },
        }));
        let (pool, end) = (self.pool.clone(), self.seating.end.subscribe());
        let publish = move || {
            if end.borrow().is_none() && pool.engine.set_condition(pool.dataset, ready) {
                tracing::info!("{:?} is ready, with {count} {what}", pool.config().name);
                dataset
                    .warnings
                    .iter()
                    .for_each(|text| tracing::warn!("{:?}: {text}", pool.config().name));
            }
        };
        // Open reads must learn of a changed dataset before they get any of its batches.
        if complete || self.pool.is_ready() {
            publish();
        } else {
            let mut end = self.seating.end.subscribe();
            tokio::spawn(async move {
                let _ = tokio::time::timeout(INFANCY, end.changed()).await;
                publish();
            });
        }
        Ok(())
    }

    /// Workers that each build the dataset must all get the same.
    fn compare_with_first(&self, dataset: &Description) -> Result<(), Fate> {
        let first = self.seating.first.get_or_init(|| dataset.clone());
        if let (false, Some(agreed), Some(length)) =
            (dataset.iterable, first.length, dataset.length)
            && agreed != length
        {
            let reason = format!("it has {agreed} samples in one worker and {length} in another");
            return Err(Fate::NotStarted(reason));
        }
        // A lane's worker may be ready before the one that announces a new build.
        let known = match self.serves {
            Serves::Lane(_) => self.pool.build(),
            Serves::Any | Serves::PinnedLane => None,
        };
        let revisions = [Some(&first.revision), known.as_ref().map(|build| &build.revision)];
        match revisions.into_iter().flatten().all(|revision| *revision == dataset.revision) {
            true => Ok(()),
            false => Err(Fate::Revised),
        }
    }

    /// `None` if it is not for this seat to say.
    fn kind(&self, dataset: &Description) -> Result<Option<Kind>, String> {
        let options = &self.pool.config().options;
        let lanes = match (&self.serves, options.lanes.map(NonZero::get)) {
            (Serves::Lane(_), _) => return Ok(None),
            _ if !dataset.iterable => {
                let indexed = Kind::Indexed { length: dataset.length.unwrap_or(0) };
                return Ok(Some(self.indexed().cloned().unwrap_or(indexed)));
            }
            (Serves::PinnedLane, _) => options.workers.get() as u32,
            _ if self.index > 0 => return Ok(None),
            (_, Some(lanes @ 2..)) if !dataset.splits => {
                return Err(format!(
                    "lanes is {lanes}, but the dataset does not ask get_worker_info which worker it \
                     is in, so each lane would give the same items"
                ));
            }
            (_, Some(lanes)) => lanes,
            (_, None) if dataset.splits => DEFAULT_LANES,
            (_, None) => 1,
        };
        let read_once = options.lanes.is_some_and(|lanes| lanes.get() == 1);
        Ok(Some(Kind::Iterable { lanes, claimed_length: dataset.length, read_once }))
    }
}
