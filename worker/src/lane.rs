//! Where in a lane a worker is, and how a new worker gets to where its predecessor was.

use shardfeed_proto::{
    channel::{Checkpoint, Lane},
    mix::mix,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Fault, Loaded, Output, Progress, Snapshot, Source, Task, buffers::Buffers};

const NOT_REPEATED: &str = "it gave other items when it was iterated again up to where the trainer \
    was, so in this epoch some may come twice and others not at all; make it give the same items each time, or give \
    it state_dict and load_state_dict";

pub(crate) struct LaneCursor {
    lane: u64,
    batches: u64,
    /// Of all batches so far, if they are of an iterable dataset's items.
    digest: u64,
    is_hashed: bool,
}

pub(crate) enum Reached {
    There(LaneCursor),
    /// The batches on the way are not those that were made before.
    Diverged,
    /// A client's checkpoint does not lead to them.
    Rejected,
}

impl LaneCursor {
    /// Whether a shard of that lane starts here.
    pub(crate) fn is_at(&self, lane: &Lane) -> bool {
        (self.lane, self.batches) == (lane.id, lane.first)
    }

    /// Brings the source to the shard's first batch.
    pub(crate) fn reach(
        lane: &Lane,
        collate: bool,
        source: &mut dyn Source,
        progress: Progress<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<Reached, Fault> {
        let is_portable = lane.checkpoint.as_ref().is_some_and(|point| point.portable);
        let is_same = |cursor: &Self| {
            cursor.is_at(lane) && lane.digest.is_none_or(|all| all == cursor.digest)
        };
        Ok(match Self::replay(lane, collate, source, progress, warnings) {
            Ok(cursor) if is_same(&cursor) => Reached::There(cursor),
            Ok(_) | Err(Fault::Sample { .. }) if is_portable => Reached::Rejected,
            Ok(cursor) if lane.claimed => {
                warnings.push(NOT_REPEATED.into());
                Reached::There(Self { batches: lane.first, ..cursor })
            }
            Ok(_) => Reached::Diverged,
            Err(fault) => return Err(fault),
        })
    }

    /// Stops short if the lane ends too soon.
    fn replay(
        lane: &Lane,
        collate: bool,
        source: &mut dyn Source,
        progress: Progress<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Fault> {
        let entered = source.enter_lane(lane, lane.checkpoint.as_ref())?;
        warnings.extend(entered.warning);
        let from = lane.checkpoint.as_ref().filter(|_| entered.resumed);
        let (batches, digest) = from.map_or((0, 0), |point| (point.batches, point.digest));
        let mut cursor = Self { lane: lane.id, batches, digest, is_hashed: lane.batch_size > 0 };

        let mut buffers = Buffers::new(progress.pickles);
        while cursor.batches < lane.first {
            let task = Task::of_items(lane, cursor.batches);
            let progress = Progress {
                replaying: Some((cursor.batches * lane.batch_size) as u32),
                times: None,
                ..progress
            };
            let mut output = buffers.scratch();
            if source.load(&task, collate, progress, &mut output)? == Loaded::Nothing {
                break;
            }
            cursor.count(&mut output);
        }
        Ok(cursor)
    }

    /// Counts the batch that was just written, and attaches what it takes to go on from there.
    pub(crate) fn note_batch(
        &mut self,
        source: &mut dyn Source,
        output: &mut Output<'_>,
    ) -> Result<(), Fault> {
        let snapshot =
            source.snapshot(self.batches + 1).inspect_err(|_| output.discard_latest())?;
        self.count(output);
        let Some((made, _)) = output.latest() else { return Ok(()) };
        made.digest = self.digest;
        match snapshot {
            None => {}
            Some(Snapshot::Start(state)) => {
                made.checkpoint = Some(Checkpoint { state: state.into(), ..Checkpoint::default() });
            }
            Some(Snapshot::Now { pickled, portable }) => {
                made.checkpoint = Some(self.checkpoint(pickled));
                made.portable =
                    portable.map(|state| Checkpoint { portable: true, ..self.checkpoint(state) });
            }
        }
        Ok(())
    }

    pub(crate) fn checkpoint(&self, state: Vec<u8>) -> Checkpoint {
        Checkpoint {
            batches: self.batches,
            digest: self.digest,
            state: state.into(),
            portable: false,
        }
    }

    fn count(&mut self, output: &mut Output<'_>) {
        self.batches += 1;
        if let Some((_, payload)) = output.latest().filter(|_| self.is_hashed) {
            self.digest = mix(self.digest, xxh3_64(payload));
        }
    }
}
