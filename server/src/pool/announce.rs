//! Turns a worker's description of the dataset into the dataset's condition.

use std::num::NonZero;

use shardfeed_proto::channel::Description;

use super::seat::{INFANCY, Seat};
use crate::Condition;

/// For an iterable dataset that splits itself. It is part of the order, so it is not the CPU count.
const DEFAULT_LANES: u32 = 8;

impl Seat {
    /// Makes known what a worker that is ready says of the dataset, or tells what is wrong with it.
    ///
    /// A new pool counts as ready once it is `complete`, so that the first list of workers is whole,
    /// or after a while with the workers that it has.
    pub fn announce(&self, dataset: Description, complete: bool) -> Result<(), String> {
        let Description { length, iterable, splits } = dataset;
        let options = &self.pool.config().options;
        let lanes = match options.lanes.map(NonZero::get) {
            _ if self.until.is_some() => return Ok(()),
            _ if !iterable => None,
            _ if self.has_lane() => Some(options.workers.get() as u32),
            _ if self.index > 0 => return Ok(()),
            Some(lanes @ 2..) if !splits => {
                return Err(format!(
                    "lanes is {lanes}, but the dataset does not ask get_worker_info which worker it \
                     is in, so each lane would give the same items"
                ));
            }
            Some(lanes) => Some(lanes),
            None => Some(if splits { DEFAULT_LANES } else { 1 }),
        };
        if let (false, Some(length)) = (iterable, length) {
            let agreed = *self.seating.length.get_or_init(|| length);
            if agreed != length {
                return Err(format!(
                    "it has {agreed} samples in one worker and {length} in another"
                ));
            }
        }
        let files = self.files().cloned();
        let digest = files.as_ref().map(|files| files.catalog.digest.as_str());
        let ready = Condition::Ready {
            length,
            lanes,
            fingerprint: options.fingerprint(length, lanes, digest),
        };
        let (pool, end) = (self.pool.clone(), self.seating.end.subscribe());
        let publish = move || {
            if end.borrow().is_some() {
                return;
            }
            pool.engine.with(|state, _| state.datasets[pool.id.0].files = files);
            if pool.engine.set_condition(pool.id, ready) {
                let (count, what) =
                    lanes.map_or((length.unwrap_or(0), "samples"), |n| (n.into(), "lanes"));
                tracing::info!("{:?} is ready, with {count} {what}", pool.config().name);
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
}
