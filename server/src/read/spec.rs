//! What a read is of. Every request is checked here, once, and nothing later looks at it again.

use std::sync::Arc;

use shardfeed_order::{Epoch, Mixed};
use shardfeed_proto::{
    MAX_BATCH_SIZE, ORDER_VERSION, Pacing,
    channel::Keys,
    v1::{Deal, Mix, ReadRequest, Tail, read_request},
};

use super::bookmark::{Form, Positions};
use crate::{
    client::Caller,
    config::DatasetConfig,
    dataset::{Build, Kind},
    ids::DatasetId,
    plan::Runs,
    refusal::Refusal,
};

/// A shared iteration holds up to three batches for each.
const MAX_RANKS: u32 = 1 << 16;

#[derive(Clone, Debug)]
pub struct ReadSpec {
    pub dataset: DatasetId,
    /// The dataset as it was when the request was checked.
    pub build: Arc<Build>,
    pub origin: Origin,
    /// For a shared read, the first.
    pub caller: Caller,
    /// It is one of many that make up a pass.
    pub is_part: bool,
    pub epoch: Epoch,
    /// With its order, if the positions are those of a mix.
    pub mix: Option<(Mix, Arc<Mixed>)>,
    pub locate: bool,
    pub uncollated: bool,
    pub in_order: bool,
    pub max_skipped: u64,
    pub batches: Batches,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Remote,
    /// The trainer is this process. It may write to its batches, so it shares them with nobody.
    InProcess(Pacing),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Batches {
    /// Positions of the epoch.
    Runs(Runs),
    /// Samples that the request names.
    Indices(Arc<[Keys]>),
    /// Keys that the reader supplies as it goes. With lanes, each batch is for a certain worker.
    Supplied(Option<Positions>),
    /// The items of an iterable dataset.
    Lanes(Lanes),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lanes {
    pub batch_size: u64,
    /// Which of the batches are this reader's.
    pub deal: Deal,
    /// Not beyond the deal's first batch.
    pub start: Positions,
}

impl Lanes {
    pub fn drops_last(&self) -> bool {
        self.deal.tail() == Tail::Drop
    }
}

impl ReadSpec {
    pub fn new(
        request: &ReadRequest,
        (origin, caller): (Origin, Caller),
        (dataset, config): (DatasetId, &DatasetConfig),
        build: Arc<Build>,
    ) -> Result<Self, Refusal> {
        if !request.fingerprint.is_empty() {
            build.check_fingerprint(&request.fingerprint).map_err(Refusal::Failed)?;
        }
        let shuffle = shuffle(request).map_err(Refusal::BadRequest)?;
        let epoch = Epoch { seed: request.seed, number: request.epoch, shuffle };
        let mix = mix(request, &build, epoch).map_err(Refusal::BadRequest)?;
        // A DataLoader's saved state holds its workers' own snapshots.
        let form = match origin {
            Origin::InProcess(_) if config.pinned => Form::Pickled,
            _ => Form::Portable,
        };
        let start = |lanes| Positions::new(request.bookmark.as_ref(), lanes, form);
        let batches = match build.kind.lanes() {
            Some(_) if !request.indices.is_empty() => {
                Err("an iterable dataset has no indices".into())
            }
            None if !request.indices.is_empty() => {
                indices(request, shuffle, build.kind.length().unwrap_or(0)).map(Batches::Indices)
            }
            Some(count) => {
                start(count).and_then(|start| lanes(request, shuffle, start)).map(Batches::Lanes)
            }
            None if origin == Origin::InProcess(Pacing::Supplied) => {
                let pinned = config.pinned.then(|| start(config.options.workers.get() as u32));
                pinned.transpose().map(Batches::Supplied)
            }
            None => {
                let length = mix.as_ref().map(|(_, mixed)| mixed.length).or(build.kind.length());
                runs(request, length.unwrap_or(0)).map(Batches::Runs)
            }
        };
        Ok(Self {
            dataset,
            origin,
            caller,
            is_part: request.trainer.is_some(),
            epoch,
            mix,
            locate: request.locate,
            uncollated: request.uncollated,
            // The ranks of an iterable dataset could not be dealt batches that have no order.
            in_order: !request.unordered || (build.kind.lanes().is_some() && !config.pinned),
            max_skipped: request.max_skipped,
            batches: batches.map_err(Refusal::BadRequest)?,
            build,
        })
    }

    /// Where its lanes start, if it has any.
    pub fn start(&self) -> Option<&Positions> {
        match &self.batches {
            Batches::Runs(_) | Batches::Indices(_) => None,
            Batches::Supplied(start) => start.as_ref(),
            Batches::Lanes(lanes) => Some(&lanes.start),
        }
    }

    /// The same read of an iterable dataset, without what a bookmark has said.
    pub fn without_bookmark(mut self) -> Self {
        if let Batches::Lanes(lanes) = &mut self.batches {
            lanes.start = lanes.start.rewound();
        }
        self
    }

    /// Whether it asks for the same as another, of whichever build.
    pub fn asks_the_same(&self, other: &Self) -> bool {
        let own = |spec: &Self| (spec.epoch, spec.uncollated, spec.in_order, spec.max_skipped);
        let mix = |spec: &Self| (spec.locate, spec.mix.as_ref().map(|(mix, _)| mix.clone()));
        own(self) == own(other) && mix(self) == mix(other) && self.batches == other.batches
    }
}

fn shuffle(request: &ReadRequest) -> Result<bool, String> {
    match request.order {
        None | Some(read_request::Order::Sequential(_)) => Ok(false),
        Some(read_request::Order::Shuffled(order)) if order.version <= ORDER_VERSION => Ok(true),
        Some(read_request::Order::Shuffled(order)) => Err(format!(
            "this server knows shuffles up to version {ORDER_VERSION}, not {}; upgrade it",
            order.version
        )),
    }
}

fn mix(
    request: &ReadRequest,
    build: &Build,
    epoch: Epoch,
) -> Result<Option<(Mix, Arc<Mixed>)>, String> {
    let mix = match (&request.mix, &build.kind) {
        (_, Kind::Iterable { .. }) if request.mix.is_some() || request.locate => {
            return Err("an iterable dataset has no positions to mix or locate".into());
        }
        (Some(_), _) if !request.indices.is_empty() => {
            return Err("give either mix or indices".into());
        }
        (Some(mix), _) => mix.clone(),
        (None, Kind::Parts(_)) if request.indices.is_empty() && build.kind.length() > Some(0) => {
            Mixed::plain(&build.parts, epoch.shuffle)
        }
        (None, _) => return Ok(None),
    };
    let mixed = Mixed::new(build.parts.clone(), &mix, epoch)?;
    if let Kind::Parts(parts) = &build.kind {
        parts.check_memory(&mixed)?;
    }
    Ok(Some((mix, mixed.into())))
}

fn runs(request: &ReadRequest, length: u64) -> Result<Runs, String> {
    if request.deal.is_some() {
        return Err("deal is for an iterable dataset; split this one with runs".into());
    }
    let whole = Some(request.batch_size).filter(|&size| size > 0);
    for size in request.runs.iter().map(|run| run.size).chain(whole) {
        check_size(size, request.uncollated)?;
    }
    Runs::new(request, length)
}

fn indices(request: &ReadRequest, shuffle: bool, length: u64) -> Result<Arc<[Keys]>, String> {
    if shuffle || request.batch_size > 0 || !request.runs.is_empty() || request.deal.is_some() {
        return Err("indices take the place of batch_size, runs, deal and a shuffle".into());
    }
    let keys = request.indices.iter().map(|batch| {
        check_size(batch.samples.len() as u64, false)?;
        if let Some(index) = batch.samples.iter().find(|&&index| index >= length) {
            return Err(format!("index {index} is out of range for {length} samples"));
        }
        Ok(Keys { step: batch.position, samples: batch.samples.clone(), ..Keys::default() })
    });
    keys.collect()
}

fn lanes(request: &ReadRequest, shuffle: bool, start: Positions) -> Result<Lanes, String> {
    check_size(request.batch_size, request.uncollated)?;
    if !request.runs.is_empty() || shuffle {
        return Err("an iterable dataset has no positions to choose or shuffle".into());
    }
    let mut deal = request.deal.unwrap_or_default();
    deal.world_size = deal.world_size.max(1);
    if deal.rank >= deal.world_size || deal.world_size > MAX_RANKS || deal.first >= 1 << 62 {
        return Err("the deal's rank, world size or first batch is out of range".into());
    }
    if start.batches() > deal.first {
        return Err("the bookmark is beyond the deal's first batch".into());
    }
    Ok(Lanes { batch_size: request.batch_size, deal, start })
}

fn check_size(size: u64, uncollated: bool) -> Result<(), String> {
    if !(1..=MAX_BATCH_SIZE).contains(&size) {
        return Err(format!("a batch holds 1 to {MAX_BATCH_SIZE} samples, not {size}"));
    }
    if uncollated && size != 1 {
        return Err(format!("an uncollated batch holds 1 sample, not {size}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use shardfeed_proto::v1::{Bookmark, LanePosition, Run};

    use super::*;

    #[test]
    fn a_batch_of_an_absurd_size_is_refused() {
        let huge = ReadRequest { batch_size: u64::MAX, ..ReadRequest::default() };
        let empty = Run { first: 0, size: 0, stride: 1, count: 1 };
        let empty = ReadRequest { runs: vec![empty], ..ReadRequest::default() };
        for request in [huge, empty] {
            assert!(runs(&request, 10).unwrap_err().contains("a batch holds 1 to"));
        }
    }

    #[test]
    fn a_bookmark_must_fit_the_lanes_and_the_deal() {
        let check = |turn, lane, batches, state_batches| {
            let state = "s".into();
            let lane = LanePosition { lane, batches, state, state_batches, ..Default::default() };
            let bookmark = Bookmark { turn, lanes: vec![lane] };
            let deal = Some(Deal { first: 5, ..Deal::default() });
            let request = ReadRequest { batch_size: 1, deal, ..ReadRequest::default() };
            Positions::new(Some(&bookmark), 2, Form::Portable)
                .and_then(|start| lanes(&request, false, start))
        };
        assert!(check(1, 1, 5, 5).is_ok());
        for (turn, lane, batches, state) in
            [(2, 1, 5, 5), (1, 2, 5, 5), (1, 1, 6, 5), (1, 1, 4, 5), (0, 0, u64::MAX, 0)]
        {
            assert!(check(turn, lane, batches, state).unwrap_err().contains("bookmark"));
        }
    }
}
