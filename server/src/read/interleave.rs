//! The batches of a read that has lanes, taken from the lanes in turn.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use shardfeed_proto::{Pacing, channel::Keys, v1::read_response::Kind};

use super::{
    bookmark::Positions,
    planning::check_build,
    repetition::Repetition,
    source::{Event, Source},
    spec::{Batches, Origin, ReadSpec},
    stream::Stream,
};
use crate::{engine::Engine, plan::LanePosition, refusal::Refusal};

/// Each client may have this many lane workers of a dataset, or twice its lanes, or its `workers`.
const LANE_WORKERS: usize = 64;

pub struct Interleave {
    engine: Arc<Engine>,
    spec: ReadSpec,
    /// After the batches that it has given.
    positions: Positions,
    first_turn: u32,
    /// Once it is wound down: how many more batches each lane may give.
    left: Option<Vec<u64>>,
    /// One for each lane that has not ended. Empty until it is polled, and while it is suspended.
    streams: Vec<Option<Stream>>,
    /// As the reader has last asked for, in each lane.
    ahead: u64,
    repetition: Repetition,
}

impl Interleave {
    pub fn new(engine: &Arc<Engine>, spec: ReadSpec) -> Self {
        let positions = spec.start().expect("the read has lanes").clone();
        Self {
            engine: engine.clone(),
            spec,
            first_turn: positions.turn,
            positions,
            left: None,
            streams: Vec::new(),
            ahead: 0,
            repetition: Repetition::default(),
        }
    }

    /// All lanes get their workers, or none does.
    fn open(&mut self) -> Result<(), Refusal> {
        let Self { engine, spec, positions, .. } = self;
        let wanted = positions.lanes.iter().filter(|lane| !lane.ended).count();
        self.streams = engine.with(|state, now| {
            check_build(engine, state, spec)?;
            let dataset = &state.datasets[spec.dataset.0];
            let workers = dataset.config.options.workers.get();
            let most = LANE_WORKERS.max(2 * positions.lanes.len()).max(workers);
            let taken = dataset.lane_workers.get(&spec.caller.client.id()).copied().unwrap_or(0);
            if spec.origin == Origin::Remote && taken + wanted > most {
                return Err(Refusal::TooManyLanes(most));
            }
            let lanes = (0..).zip(positions.lanes.iter().map(Arc::as_ref));
            let open = |lane: (u32, &LanePosition)| {
                (!lane.1.ended).then(|| Stream::open_lane(engine, state, spec, lane, now))
            };
            Ok(lanes.map(open).collect())
        })?;
        Ok(())
    }

    /// `None` if the lane has nothing now, or nothing more.
    fn poll_lane(&mut self, lane: usize, cx: &mut Context<'_>) -> Result<Option<Event>, Refusal> {
        let count = self.streams.len();
        if self.left.as_ref().is_some_and(|left| left[lane] == 0) {
            self.streams[lane] = None;
        }
        let Some(stream) = &mut self.streams[lane] else { return Ok(None) };
        let mut batch = match stream.poll(cx)? {
            Poll::Ready(Event::Batch(batch)) => batch,
            Poll::Ready(Event::End(_)) => {
                self.positions.lanes[lane] = Arc::new(stream.position.clone());
                self.streams[lane] = None;
                self.compare(lane);
                return Ok(None);
            }
            Poll::Ready(event) => return Ok(Some(event)),
            Poll::Pending => return Ok(None),
        };
        // A short batch is its lane's last, and the lane's end is there to be seen.
        let is_short = matches!(&self.spec.batches, Batches::Lanes(lanes) if batch.header.samples < lanes.batch_size);
        match (&mut self.left, self.spec.origin) {
            (Some(left), _) => left[lane] -= u64::from(!is_short),
            (None, Origin::InProcess(Pacing::Ahead(least))) => {
                stream.allow_ahead(self.ahead.max(least))
            }
            (None, _) => {}
        }
        // Keys were dealt to the lanes in turn. Items are numbered by whoever deals them to ranks.
        if let Batches::Supplied(_) = self.spec.batches {
            let offset = (lane + count - self.first_turn as usize) % count;
            batch.header.index = batch.header.index * count as u64 + offset as u64;
        }
        self.positions.lanes[lane] = Arc::new(stream.position.clone());
        self.positions.turn = ((lane + 1) % count) as u32;
        batch.lanes = Some(Arc::new(self.positions.clone()));
        self.compare(lane);
        Ok(Some(Event::Batch(batch)))
    }

    fn compare(&mut self, lane: usize) {
        if let Batches::Lanes(_) = self.spec.batches {
            self.repetition.note(lane, &self.positions.lanes[lane]);
        }
    }

    fn warning(&mut self) -> Option<Event> {
        let text = self.repetition.warning(&self.spec.build.name, self.positions.lanes.len())?;
        Some(Event::Notice(Kind::Warning(text)))
    }
}

impl Source for Interleave {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Refusal>> {
        if self.streams.is_empty() {
            self.open()?;
        }
        if let Some(warning) = self.warning() {
            return Poll::Ready(Ok(warning));
        }
        let (count, turn) = (self.streams.len(), self.positions.turn as usize);
        for lane in (turn..count).chain(0..turn) {
            if let Some(event) = self.poll_lane(lane, cx)? {
                return Poll::Ready(Ok(event));
            }
            if self.spec.in_order && self.streams[lane].is_some() {
                break;
            }
        }
        if let Some(warning) = self.warning() {
            return Poll::Ready(Ok(warning));
        }
        if self.streams.iter().any(Option::is_some) {
            return Poll::Pending;
        }
        Poll::Ready(Ok(Event::End(Some(Arc::new(self.positions.clone())))))
    }

    fn suspend(&mut self) {
        self.streams.clear();
    }

    fn is_restorable(&self) -> bool {
        self.positions.lanes.iter().all(|lane| lane.is_restorable())
    }

    fn wind_down(&mut self, batches: u64) {
        self.left = Some(vec![batches; self.positions.lanes.len()]);
    }

    fn run_ahead(&mut self, batches: u64) {
        self.ahead = batches / self.positions.lanes.len() as u64;
    }

    fn supply(&mut self, keys: Vec<Keys>) {
        let mut dealt = vec![Vec::new(); self.streams.len()];
        for keys in keys {
            dealt[keys.step as usize % self.streams.len()].push(keys);
        }
        for (stream, keys) in self.streams.iter_mut().flatten().zip(dealt) {
            if !keys.is_empty() {
                stream.supply(keys);
            }
        }
    }

    /// Keys are dealt to the lanes in turn, so the hungriest decides for all.
    fn appetite(&self) -> u64 {
        let most = self.streams.iter().flatten().map(Stream::appetite).max();
        most.unwrap_or(0) * self.streams.len() as u64
    }
}
