//! Which batches of a read are the same as another read's.
//!
//! A batch's bytes depend only on the dataset's build, the epoch, the mix, its form and its positions.
//! A track's id is a digest of all of those but the batch's number.

use prost::Message;
use sha2::{Digest, Sha256};
use shardfeed_order::Epoch;
use shardfeed_proto::v1::Run;

use super::spec::{Batches, Origin, ReadSpec};
use crate::scheduler::{ReaderId, Sharing, Stretch, TrackId};

/// Each costs a little for each shard. A request with more runs shares only its first.
const MOST_STRETCHES: usize = 32;

/// `generation` tells the dataset's builds apart.
pub fn sharing(spec: &ReadSpec, generation: u64) -> Sharing {
    if spec.origin != Origin::Remote {
        return Sharing::default();
    }
    let Epoch { seed, number, shuffle } = spec.epoch;
    let mix = spec.mix.as_ref().map(|(mix, _)| mix.encode_length_delimited_to_vec());
    let flags = [shuffle, spec.uncollated, spec.locate, mix.is_some()].map(u8::from);
    let common = Sha256::new()
        .chain_update([generation, seed, number].map(u64::to_le_bytes).as_flattened())
        .chain_update(flags)
        .chain_update(mix.unwrap_or_default());
    let track = |kind: &str, own: &[u8]| {
        TrackId(common.clone().chain_update(kind).chain_update(own).finalize().into())
    };
    let of_run = |&(batch, Run { first, size, stride, count }): &(u64, Run)| {
        // With a stride of 0, all its batches are the same one.
        let (first, origin, count) = match stride {
            0 => (0, first, 1),
            _ => (first / stride, first % stride, count),
        };
        let shape = [size, stride, origin].map(u64::to_le_bytes);
        Stretch { batches: batch..batch + count, track: track("runs", shape.as_flattened()), first }
    };
    let stretches = match &spec.batches {
        Batches::Runs(runs) => runs.all().iter().take(MOST_STRETCHES).map(of_run).collect(),
        Batches::Indices(batches) => {
            let keys = batches.iter().flat_map(Message::encode_length_delimited_to_vec);
            let track = track("keys", &keys.collect::<Vec<_>>());
            vec![Stretch { batches: 0..batches.len() as u64, track, first: 0 }]
        }
        Batches::Supplied(_) | Batches::Lanes(_) => Vec::new(),
    };
    let is_part = spec.is_part && matches!(spec.batches, Batches::Runs(_));
    Sharing { reader: ReaderId(spec.caller.reader()), is_part, stretches }
}
