//! One stream of the scheduler, from its reader's side.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use shardfeed_proto::{
    channel::{Keys, Made},
    v1::{Batch, End, Failure, read_response::Kind},
};
use tokio::sync::watch;

use super::{
    Response,
    planning::{check_build, plan, stream_spec},
    source::{Event, Source, WholeBatch},
    spec::ReadSpec,
    tracks::sharing,
};
use crate::{
    buffers::Data,
    dataset::{LaneRequest, Pools},
    engine::{Engine, Reader, State},
    ids::StreamId,
    meter::{Rate, Share},
    plan::{Lane, LanePosition, Plan},
    refusal::Refusal,
    scheduler::Next,
};

/// Dropping it closes the stream, which takes the engine's lock.
pub struct Stream {
    engine: Arc<Engine>,
    id: StreamId,
    /// The parcel and batch that are partly sent, and how many bytes of it are.
    partial: Option<((u64, u64), u64)>,
    /// In a lane: after the batches that have been delivered.
    pub position: LanePosition,
    /// How many batches it may still make, if its reader allows them one by one.
    ahead: u64,
    /// A lane's own worker stays for as long as this does.
    worker: Option<watch::Sender<()>>,
    /// Those that have come with other streams' batches, and have been told.
    borrowed_warnings: Vec<String>,
}

enum Piece {
    /// The first bytes of a batch, and the failures of the samples that it lacks.
    First(Batch, Data, Vec<Failure>),
    Later(Data),
    Notice(Kind),
    End {
        batches: u64,
    },
}

impl Stream {
    /// The only stream of a read that has no lanes.
    pub fn open(engine: &Arc<Engine>, spec: &ReadSpec, label: String) -> Result<Self, Refusal> {
        let plan = plan(spec, None);
        engine.with(|state, now| {
            check_build(engine, state, spec)?;
            Ok(Self::enter(engine, state, spec, plan, label, now))
        })
    }

    /// One of the streams of a read that has lanes. The build must have been checked.
    pub fn open_lane(
        engine: &Arc<Engine>,
        state: &mut State,
        spec: &ReadSpec,
        (index, start): (u32, &LanePosition),
        now: Instant,
    ) -> Self {
        let label = format!("lane {index}");
        Self::enter(engine, state, spec, plan(spec, Some((index, start))), label, now)
    }

    fn enter(
        engine: &Arc<Engine>,
        state: &mut State,
        spec: &ReadSpec,
        plan: Plan,
        label: String,
        now: Instant,
    ) -> Self {
        let id = StreamId(state.new_id());
        let dataset = &mut state.datasets[spec.dataset.0];
        let sharing = sharing(spec, dataset.generation);
        let (pool, worker) = match (&dataset.pools, plan.lane().map(Lane::index)) {
            (Pools::Pinned(pools), index) => (pools[index.unwrap_or(0) as usize], None),
            (Pools::Shared(pool), None) => (*pool, None),
            (Pools::Shared(_), Some(index)) => {
                let retries = dataset.config.options.retries;
                let pool = state.scheduler.add_pool(1, retries);
                let (wanted, until) = watch::channel(());
                if let Some(requests) = &dataset.lane_requests {
                    // It fails only when the coordinator is stopping.
                    let _ = requests.send(LaneRequest { stream: id, pool, index, until });
                }
                *dataset.lane_workers.entry(spec.caller.client.id()).or_default() += 1;
                (pool, Some(wanted))
            }
        };
        let position = plan.lane().map(Lane::position).unwrap_or_default();
        let stream_spec = stream_spec(spec, &plan);
        let ahead = stream_spec.batches;
        state.scheduler.open_shared(id, pool, (stream_spec, sharing), now);
        let reader = Reader {
            dataset: spec.dataset,
            pool,
            plan: Arc::new(plan),
            label,
            caller: spec.caller.clone(),
            notices: VecDeque::new(),
            warned: String::new(),
            waker: None,
            sent: 0,
            samples: Rate::new(now),
            waiting: Share::new(now),
            is_part: spec.is_part,
        };
        state.readers.insert(id, reader);
        Self {
            engine: engine.clone(),
            id,
            partial: None,
            position,
            ahead,
            worker,
            borrowed_warnings: Vec::new(),
        }
    }

    /// Lets a lane with [`Pacing::Ahead`](shardfeed_proto::Pacing) that has just given a batch make so
    /// many more.
    pub fn allow_ahead(&mut self, batches: u64) {
        self.ahead -= 1;
        if batches > self.ahead {
            self.engine
                .with(|state, now| state.scheduler.extend(self.id, batches - self.ahead, now));
            self.ahead = batches;
        }
    }

    /// Adds the next responses to `outbox`, with at most `chunk` bytes of payload, if there are any.
    pub fn fill(
        &mut self,
        cx: &Context<'_>,
        chunk: u64,
        outbox: &mut VecDeque<Response>,
    ) -> Result<(), Refusal> {
        let response = match self.next(cx, chunk)? {
            None => return Ok(()),
            Some(Piece::First(header, data, skipped)) => {
                outbox.extend(Response::skipped(header.index, skipped));
                Response::Batch(header, data)
            }
            Some(Piece::Later(data)) => Response::Chunk(data),
            Some(Piece::Notice(notice)) => Response::Other(notice),
            Some(Piece::End { batches }) => {
                Response::Other(Kind::End(End { batches, bookmark: None }))
            }
        };
        outbox.push_back(response);
        Ok(())
    }

    /// With `None`, the context is woken when there is more.
    fn next(&mut self, cx: &Context<'_>, chunk: u64) -> Result<Option<Piece>, Refusal> {
        let engine = self.engine.clone();
        engine.with(|state, now| {
            let dataset = self.reader(state).dataset;
            engine.check_dataset(&state.datasets[dataset.0])?;
            let notice = self.reader(state).notices.pop_front().map(Piece::Notice);
            let piece = notice.or_else(|| self.data(state, chunk, now));
            let reader = self.reader(state);
            reader.waiting.set(piece.is_none(), now);
            if piece.is_none() {
                reader.waker = Some(cx.waker().clone());
            }
            Ok(piece)
        })
    }

    fn reader<'a>(&self, state: &'a mut State) -> &'a mut Reader {
        state.readers.get_mut(&self.id).expect("it is open")
    }

    fn data(&mut self, state: &mut State, chunk: u64, now: Instant) -> Option<Piece> {
        let reader = state.readers.get_mut(&self.id)?;
        let (index, made, contents) = match state.scheduler.next(self.id, now) {
            Next::Wait => return None,
            Next::Failed(failure) => return Some(Piece::Notice(Kind::Failure(failure))),
            Next::End => {
                self.position = reader.plan.lane().map(Lane::position).unwrap_or_default();
                return Some(Piece::End { batches: reader.sent });
            }
            Next::Batch { number, offset, payload } => {
                (number, payload.index[offset as usize].clone(), payload)
            }
        };
        // A batch that was dropped and made again starts over. Its bytes should be the same, but
        // if the dataset hides randomness from us, half of each would be silently wrong.
        let identity = (contents.serial, index);
        let start = self.partial.filter(|(of, _)| *of == identity).map_or(0, |(_, sent)| sent);
        let end = made.size.min(start.saturating_add(chunk));
        let data = contents.data((made.offset + start) as usize..(made.offset + end) as usize);
        let is_borrowed = contents.origin.stream != self.id;
        let mut warnings = contents.origin.warnings.iter().filter(|_| is_borrowed);
        if let Some(warning) = warnings.find(|warning| !self.borrowed_warnings.contains(warning)) {
            self.borrowed_warnings.push(warning.clone());
            return Some(Piece::Notice(Kind::Warning(warning.clone())));
        }
        let shared = start == 0 && reader.is_part && state.scheduler.has_company(self.id);
        let skipped = state.scheduler.take_skipped(self.id, index);

        self.partial = (end < made.size).then_some((identity, end));
        if self.partial.is_none() {
            state.scheduler.advance(self.id, now);
            let dataset = &mut state.datasets[reader.dataset.0];
            dataset.samples.add(made.samples as f64, now);
            dataset.counts.sent += 1;
            dataset.counts.shared += u64::from(is_borrowed);
            dataset.bytes.add(made.size as f64, now);
            reader.samples.add(made.samples as f64, now);
            reader.sent += 1;
            reader.plan.forget(index);
            self.position.pass(&made);
        }
        if start > 0 {
            return Some(Piece::Later(data));
        }
        let Made { samples, size, layout_offset, slowest, .. } = made;
        let header =
            Batch { index, samples, size, layout_offset, slowest, shared, ..Batch::default() };
        Some(Piece::First(header, data, skipped))
    }
}

impl Source for Stream {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Refusal>> {
        Poll::Ready(Ok(match self.next(cx, u64::MAX)? {
            None => return Poll::Pending,
            Some(Piece::First(header, data, skipped)) => {
                Event::Batch(WholeBatch { header, data, skipped, lanes: None })
            }
            Some(Piece::Later(_)) => unreachable!("it asks for whole batches"),
            Some(Piece::Notice(Kind::Failure(failure))) => Event::Failed(failure),
            Some(Piece::Notice(notice)) => Event::Notice(notice),
            Some(Piece::End { .. }) => Event::End(None),
        }))
    }

    fn suspend(&mut self) {
        self.engine.with(|state, now| state.scheduler.suspend(self.id, now));
    }

    fn supply(&mut self, keys: Vec<Keys>) {
        self.engine.with(|state, now| {
            let first = state.scheduler.extend(self.id, keys.len() as u64, now);
            self.reader(state).plan.supply(first, keys);
        });
    }

    fn appetite(&self) -> u64 {
        self.engine.with(|state, _| state.scheduler.appetite(self.id))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.engine.with(|state, now| {
            state.scheduler.close(self.id, now);
            if let Some(reader) = state.readers.remove(&self.id) {
                let dataset = &mut state.datasets[reader.dataset.0];
                dataset.trainers.time = dataset.trainers.time + reader.time(now);
                if self.worker.is_some() {
                    dataset.lane_workers.entry(reader.caller.client.id()).and_modify(|it| *it -= 1);
                }
            }
        });
    }
}
