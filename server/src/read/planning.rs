//! What the pool and the scheduler are told of a read.

use std::sync::Mutex;

use shardfeed_order::Order;
use shardfeed_proto::{Pacing, channel};

use super::spec::{Batches, Origin, ReadSpec};
use crate::{
    dataset::Condition,
    engine::{Engine, State},
    plan::{Lane, LanePosition, Plan, Work},
    refusal::Refusal,
    scheduler::{Account, Cohort, Coupling, Extent, StreamSpec},
};

/// More batches than any lane will ever have.
const ENDLESS: u64 = 1 << 62;

/// How far, in decoded bytes, a rank may get ahead of one that is short of batches.
const COHORT_SLACK: u64 = 16 << 20;

/// The dataset may have been built again since the request was checked. Once a stream is open, it is
/// told of that.
pub fn check_build(engine: &Engine, state: &State, spec: &ReadSpec) -> Result<(), Refusal> {
    let dataset = &state.datasets[spec.dataset.0];
    engine.check_dataset(dataset)?;
    match &dataset.condition {
        Condition::Ready(build) => build.continues(&spec.build).map_err(Refusal::Failed),
        Condition::Failed(reason) => Err(dataset.config.failure(reason).into()),
        Condition::Starting => unreachable!("it has been ready"),
    }
}

/// Of the whole read, or of the lane with this index and start.
pub fn plan(spec: &ReadSpec, lane: Option<(u32, &LanePosition)>) -> Plan {
    let count = spec.start().map_or(0, |start| start.lanes.len() as u32);
    let lane = |batch_size, drop_last| {
        let (index, start) = lane?;
        let shape = channel::Lane { index, count, batch_size, drop_last, ..Default::default() };
        Some(Lane::new(shape, start.clone()))
    };
    let work = match &spec.batches {
        Batches::Runs(runs) => {
            let (mix, mixed) = spec.mix.clone().unzip();
            let order = mixed.map_or_else(|| spec.build.kind.order(spec.epoch), Order::Mixed);
            Work::Positions { runs: runs.clone(), order, mix }
        }
        Batches::Indices(batches) => {
            Work::Indices { batches: batches.clone(), parts: spec.build.parts.clone() }
        }
        Batches::Supplied(_) => Work::Supplied { keys: Mutex::default(), lane: lane(0, false) },
        Batches::Lanes(lanes) => {
            Work::Items(lane(lanes.batch_size, lanes.drops_last()).expect("items come in lanes"))
        }
    };
    Plan { epoch: spec.epoch, uncollated: spec.uncollated, locate: spec.locate, work }
}

pub fn stream_spec(spec: &ReadSpec, plan: &Plan) -> StreamSpec {
    let (batches, extent) = match (&spec.batches, spec.origin) {
        (Batches::Runs(runs), _) => (runs.batches, Extent::Fixed),
        (Batches::Indices(batches), _) => (batches.len() as u64, Extent::Fixed),
        (Batches::Supplied(_), _) => (0, Extent::Open),
        (Batches::Lanes(_), Origin::InProcess(Pacing::Ahead(batches))) => (batches, Extent::Open),
        (Batches::Lanes(_), _) => (ENDLESS, Extent::Fixed),
    };
    let (batch_size, max_skipped) = match &spec.batches {
        Batches::Runs(runs) => (runs.batch_size, spec.max_skipped),
        Batches::Indices(batches) => (
            batches.iter().map(|keys| keys.samples.len() as u64).fold(1, u64::max),
            spec.max_skipped,
        ),
        Batches::Supplied(_) => (1, spec.max_skipped),
        // An iterator cannot be made to pass over an item.
        Batches::Lanes(lanes) => (lanes.batch_size, 0),
    };
    let coupling = match plan.lane() {
        Some(_) => Coupling::Sequential,
        None => cohort(spec).map_or(Coupling::Independent, Coupling::Cohort),
    };
    let in_order = spec.in_order || plan.lane().is_some();
    let (epoch, client) = (spec.epoch.set_epoch_seed(), &spec.caller.client);
    let account = Account { client: client.id(), job: spec.caller.job_id(), weight: client.weight };
    StreamSpec { batches, batch_size, in_order, max_skipped, extent, coupling, epoch, account }
}

/// For files whose workers share decoded blocks.
fn cohort(spec: &ReadSpec) -> Option<Cohort> {
    let Batches::Runs(runs) = &spec.batches else { return None };
    let files = (0..spec.build.parts.len()).filter_map(|part| spec.build.kind.files(part));
    let decoded = files.filter(|files| !files.catalog.direct && files.blocks.length() > 0);
    let (run, slack) = (runs.first()?, decoded.map(|it| it.blocks.samples_in(COHORT_SLACK)).min()?);
    let slack = slack.max(run.stride.saturating_mul(2)).max(1);
    Some(Cohort { id: spec.epoch.id(), origin: run.first, stride: run.stride, slack })
}
