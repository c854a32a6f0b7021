//! A worker's place in a lane, and how a new worker gets to where its predecessor was.

use shardfeed_proto::{
    channel::{Checkpoint, Lane, Task},
    mix::mix,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Fault, Loaded, Output, Progress, Snapshot, Source, buffers::Buffers};

pub(crate) struct Place {
    lane: u64,
    batches: u64,
    /// Of all batches so far, while the source has given no snapshot to go on from.
    digest: u64,
}

impl Place {
    /// Brings the source to the shard's first batch. `None` if the batches on the way are not those
    /// that were made before.
    pub(crate) fn reach(
        current: Option<Self>,
        lane: &Lane,
        collate: bool,
        source: &mut dyn Source,
        progress: Progress<'_>,
    ) -> Result<Option<Self>, Fault> {
        if current
            .as_ref()
            .is_some_and(|place| (place.lane, place.batches) == (lane.id, lane.first))
        {
            return Ok(current);
        }
        let checkpoint = lane.checkpoint.as_ref();
        source.enter_lane(lane, checkpoint.map(|checkpoint| &checkpoint.state[..]))?;
        let (batches, digest) = checkpoint.map_or((0, 0), |point| (point.batches, point.digest));
        let mut place = Self { lane: lane.id, batches, digest };

        let mut buffers = Buffers::new(progress.pickles);
        while place.batches < lane.first {
            let first = place.batches * lane.batch_size;
            let task =
                Task { samples: (first..first + lane.batch_size).collect(), ..Task::default() };
            let progress = Progress { replaying: Some(first as u32), ..progress };
            let mut output = buffers.scratch();
            if source.load(&task, collate, progress, &mut output)? == Loaded::Nothing {
                return Ok(None);
            }
            place.count(&mut output, true);
        }
        Ok(lane.digest.is_none_or(|digest| digest == place.digest).then_some(place))
    }

    /// Counts the batch that was just written, and attaches what it takes to go on from there.
    pub(crate) fn note_batch(
        &mut self,
        source: &mut dyn Source,
        output: &mut Output<'_>,
    ) -> Result<(), Fault> {
        let snapshot = source.snapshot().inspect_err(|_| output.discard_latest())?;
        self.count(output, !matches!(snapshot, Some(Snapshot::Now(_))));
        let (batches, digest) = (self.batches, self.digest);
        if let Some((made, _)) = output.latest() {
            made.digest = digest;
            made.checkpoint = snapshot.map(|snapshot| match snapshot {
                Snapshot::Now(state) => Checkpoint { batches, digest, state: state.into() },
                Snapshot::Start(state) => Checkpoint { batches: 0, digest: 0, state: state.into() },
            });
        }
        Ok(())
    }

    fn count(&mut self, output: &mut Output<'_>, hash: bool) {
        self.batches += 1;
        if let Some((_, payload)) = output.latest().filter(|_| hash) {
            self.digest = mix(self.digest, xxh3_64(payload));
        }
    }
}
