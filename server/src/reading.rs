//! One open read, as the responses of the protocol.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use shardfeed_proto::{
    channel::{Checkpoint, Task},
    v1::{Batch, DeathId, End, Skipped, TrainerTime, read_response::Kind},
};
use tokio::sync::watch;

use crate::{
    engine::{Engine, Reader, State},
    ids::{PoolId, StreamId},
    lane::Lane,
    meter::{Rate, Share},
    plan::{Direct, Plan},
    pool::LaneSeat,
    positions::Positions,
    scheduler::{Coupling, Extent, Next, StreamSpec},
};

/// More batches than any lane will ever have.
const ENDLESS: u64 = 1 << 62;

/// The responses to one request.
pub trait Read: Send {
    /// The next response, with at most `chunk` bytes of payload. `End` and `Failure` are the last.
    fn poll(&mut self, cx: &mut Context<'_>, chunk: u64) -> Poll<Result<Kind, Stopping>>;
}

/// The coordinator is shutting down. Another, or its successor, can serve the rest.
#[derive(Debug, thiserror::Error)]
#[error("the server is shutting down")]
pub struct Stopping;

/// It holds no batch between polls, so a reader that stops polling pins no memory. Dropping it
/// ends the read.
pub struct Reading {
    engine: Arc<Engine>,
    id: StreamId,
    deaths_seen: DeathId,
    /// The parcel and batch that are partly sent, and how many bytes of it are.
    partial: Option<((u64, u64), u64)>,
    checkpoint: Option<Checkpoint>,
    /// A lane's worker stays for as long as this does.
    _seat: Option<watch::Sender<()>>,
}

impl Read for Reading {
    fn poll(&mut self, cx: &mut Context<'_>, chunk: u64) -> Poll<Result<Kind, Stopping>> {
        let engine = self.engine.clone();
        engine.with(|state, now| {
            if engine.is_stopping() {
                return Poll::Ready(Err(Stopping));
            }
            let response = self.notice(state).or_else(|| self.data(state, chunk, now));
            let reader = state.readers.get_mut(&self.id).expect("it is open");
            reader.waiting.set(response.is_none(), now);
            if response.is_none() {
                reader.waker = Some(cx.waker().clone());
            }
            response.map_or(Poll::Pending, |response| Poll::Ready(Ok(response)))
        })
    }
}

/// Who reads which dataset.
pub(crate) struct Opening<'a> {
    pub engine: &'a Arc<Engine>,
    pub pool: PoolId,
    pub label: String,
    pub deaths_after: Option<DeathId>,
    pub trainer: Option<TrainerTime>,
}

impl<'a> Opening<'a> {
    /// For a read that no request stands behind.
    pub fn new(engine: &'a Arc<Engine>, pool: PoolId, label: String) -> Self {
        Self { engine, pool, label, deaths_after: None, trainer: None }
    }

    pub fn planned(self, plan: Plan, unordered: bool, max_skipped: u64) -> Reading {
        let demand = StreamSpec {
            batches: plan.positions().map_or(0, |positions| positions.batches),
            in_order: !unordered,
            max_skipped,
            coupling: plan
                .positions()
                .and_then(Positions::cohort)
                .map_or(Coupling::Independent, Coupling::Cohort),
            ..StreamSpec::default()
        };
        self.open(plan, demand)
    }

    pub fn direct(self, read: &Direct) -> Reading {
        let plan = Plan::direct(read);
        let demand = StreamSpec {
            batches: if read.unmetered { ENDLESS } else { 0 },
            in_order: !read.unordered,
            // An iterator cannot be made to pass over an item.
            max_skipped: if plan.is_of_items() { 0 } else { read.max_skipped },
            extent: if read.unmetered { Extent::Fixed } else { Extent::Open },
            coupling: if read.lane.is_some() {
                Coupling::Sequential
            } else {
                Coupling::Independent
            },
            ..StreamSpec::default()
        };
        self.open(plan, demand)
    }

    fn open(self, plan: Plan, demand: StreamSpec) -> Reading {
        let Self { engine, pool, label, deaths_after, trainer } = self;
        engine.with(|state, now| {
            let id = StreamId(state.new_id());
            let dataset = &mut state.datasets[pool.0];
            trainer.into_iter().for_each(|time| dataset.note_trainer(time, now));
            let (mut crew, mut seat) = (pool, None);
            if let Some(index) = plan.lane().map(Lane::index) {
                crew = dataset.crews.get(index as usize).copied().unwrap_or_else(|| {
                    let crew =
                        state.scheduler.add_pool(1, engine.config.datasets[pool.0].options.retries);
                    let (wanted, until) = watch::channel(());
                    let request = LaneSeat { stream: id, crew, index, until };
                    // It fails only when the coordinator is stopping.
                    let _ = dataset.lanes.as_ref().map(|lanes| lanes.send(request));
                    seat = Some(wanted);
                    crew
                });
            }
            let deaths_seen = deaths_after.unwrap_or(dataset.deaths.last());
            state.scheduler.open(
                id,
                crew,
                StreamSpec { batch_size: plan.batch_size(), epoch: plan.epoch_seed(), ..demand },
                now,
            );
            let reader = Reader {
                pool,
                crew,
                plan: Arc::new(plan),
                label,
                notices: VecDeque::new(),
                waker: None,
                sent: 0,
                samples: Rate::new(now),
                waiting: Share::new(now),
                is_part: trainer.is_some(),
            };
            state.readers.insert(id, reader);
            Reading {
                engine: engine.clone(),
                id,
                deaths_seen,
                partial: None,
                checkpoint: None,
                _seat: seat,
            }
        })
    }
}

impl Reading {
    /// Adds `count` batches to a [`Direct`] read, with a task for each unless they are a lane's
    /// items. A task's `seed` is to hold its place in the epoch.
    pub fn supply(&self, tasks: Vec<Task>, count: u64) {
        self.engine.with(|state, now| {
            let first = state.scheduler.extend(self.id, count, now);
            state.readers[&self.id].plan.supply(first, tasks);
        });
    }

    /// How many batches it should be supplied with now. A waiting reader is woken when there are some.
    pub fn appetite(&self) -> u64 {
        self.engine.with(|state, _| state.scheduler.appetite(self.id))
    }

    /// In a lane: the latest checkpoint from which the batches after those delivered can be made.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref()
    }

    fn notice(&mut self, state: &mut State) -> Option<Kind> {
        let death = state.next_death(state.readers.get(&self.id)?.pool, &mut self.deaths_seen);
        death.or_else(|| state.readers.get_mut(&self.id)?.notices.pop_front())
    }

    fn data(&mut self, state: &mut State, chunk: u64, now: Instant) -> Option<Kind> {
        let reader = state.readers.get_mut(&self.id)?;
        let (index, made, payload) = match state.scheduler.next(self.id, now) {
            Next::Wait => return None,
            Next::End => return Some(Kind::End(End { batches: reader.sent })),
            Next::Failed(failure) => return Some(Kind::Failure(failure)),
            Next::Batch { number, offset, payload } => {
                (number, payload.index[offset as usize].clone(), payload)
            }
        };
        // A batch that was dropped and made again starts over. Its bytes should be the same, but
        // if the dataset hides randomness from us, half of each would be silently wrong.
        let identity = (payload.serial, index);
        let start = self.partial.filter(|(of, _)| *of == identity).map_or(0, |(_, sent)| sent);
        let end = made.size.min(start.saturating_add(chunk));
        let data =
            payload.data((made.offset + start) as usize..(made.offset + end) as usize).into();

        for failure in state.scheduler.take_skipped(self.id, index) {
            reader
                .notices
                .push_back(Kind::Skipped(Box::new(Skipped { index, failure: Some(failure) })));
        }
        if let Some(skipped) = reader.notices.pop_front() {
            return Some(skipped);
        }

        self.partial = (end < made.size).then_some((identity, end));
        if self.partial.is_none() {
            state.scheduler.advance(self.id, now);
            let dataset = &mut state.datasets[reader.pool.0];
            dataset.samples.add(made.samples as f64, now);
            dataset.batches += 1;
            dataset.bytes.add(made.size as f64, now);
            reader.samples.add(made.samples as f64, now);
            reader.sent += 1;
            reader.plan.forget(index);
            self.checkpoint = made.checkpoint.or(self.checkpoint.take());
        }
        Some(if start > 0 {
            Kind::Chunk(data)
        } else {
            let (samples, size, layout_offset) = (made.samples, made.size, made.layout_offset);
            Kind::Batch(Batch { index, samples, size, layout_offset, data })
        })
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.engine.with(|state, now| {
            state.scheduler.close(self.id, now);
            if let Some(reader) = state.readers.remove(&self.id) {
                let dataset = &mut state.datasets[reader.pool.0];
                dataset.trainers = dataset.trainers + reader.time(now);
            }
        });
    }
}
