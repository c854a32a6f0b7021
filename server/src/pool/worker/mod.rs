//! One worker process: its fork, and the shards that it is given.

mod blocks;
mod ending;
mod stuck;

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use shardfeed_proto::{
    channel::{Description, Done, Fork, WorkerEvent, worker_event::Kind},
    v1::WorkerDied,
};
use shardfeed_sys::{channel::Channel, lines::printable, slot::Slot};
use tokio::{
    sync::{RwLockReadGuard, mpsc, oneshot, watch},
    time::{self, Instant, MissedTickBehavior, timeout},
};

use super::{
    Pool,
    assignment::Assignment,
    link::Link,
    memory,
    output::Tail,
    report::{Cause, Death, Doing},
    seat::Seat,
    stack::StackFile,
    tree::{Child, Request},
    watchdog::Watchdog,
};
use crate::{
    blocks::Lease,
    buffers::{Buffers, Origin},
    engine::{self, WorkerCommand},
    ids::{StreamId, WorkerId},
    meter::Share,
};

/// How long the template may take to fork a worker, or to report its end.
const TEMPLATE_PATIENCE: Duration = Duration::from_secs(15);

/// Measuring a worker's memory walks its page tables. It may take one part in this many of the time.
const MEASURING_SHARE: u32 = 20;

pub enum Fate {
    /// The tree has ended.
    Orphaned,
    /// One of its supervisors sent it SIGTERM, or its lane needs a fresh copy of the dataset.
    Dismissed,
    /// It has described an iterable dataset, whose lanes get workers of their own.
    Spent,
    NotStarted(String),
    /// It has built the dataset from other code or data than the rest of its pool.
    Revised,
    Outgrown {
        bytes: u64,
        limit: u64,
    },
    Died(Box<Death>, Box<WorkerDied>),
}

/// Why a worker stops being given work.
enum Exit {
    /// It has ended, or closed its channel.
    Gone,
    Kill(Cause),
    Retire(Fate),
    Orphaned(Option<Arc<Death>>),
}

pub struct Worker<'a> {
    seat: &'a Seat,
    pool: &'a Pool,
    id: WorkerId,
    child: Child,
    link: Link,
    slot: Arc<Slot>,
    stack: StackFile,
    stderr: Tail,
    buffers: Buffers,
    watchdog: Watchdog,
    ready: bool,
    assignment: Option<Assignment>,
    /// For each part whose blocks it has asked for in this shard.
    leases: HashMap<usize, Lease>,
    /// The part that it has asked for last.
    part: usize,
    /// Set while it waits for blocks that other workers are decoding.
    waiting: Option<watch::Receiver<()>>,
    shards: u64,
    next_measurement: Instant,
    /// At how many looks in a row it has seemed deadlocked.
    deadlocked: u32,
    _occupying: RwLockReadGuard<'a, ()>,
}

impl<'a> Worker<'a> {
    /// `None` if the tree has ended.
    pub async fn fork(seat: &'a Seat) -> io::Result<Option<Self>> {
        let pool = &seat.pool;
        let (channel, socket) = Channel::pair()?;
        let (slot, slot_file) = Slot::create()?;
        let (stack, stack_file) = StackFile::create()?;
        let ([stdout, stderr], tail) = pool.output.capture(&pool.label(&seat.index.to_string()))?;
        let link = Link::new(channel)?;

        let (reply, forked) = oneshot::channel();
        let descriptors = vec![socket, slot_file, stack_file, stdout, stderr];
        let fork = Fork { worker: seat.index, try_splitting: seat.tries_splitting() };
        let _ = seat.seating.template.send(Request::Fork { fork, descriptors, reply });
        let Ok(child) = from_template(seat, forked).await else { return Ok(None) };

        let (id, workers) = pool.engine.with(|state, _| {
            let workers =
                state.live().map(|id| state.datasets[id.0].config.options.workers.get()).sum();
            (WorkerId(state.new_id()), workers)
        });
        Ok(Some(Self {
            seat,
            pool,
            id,
            child: child?,
            link,
            slot: slot.into(),
            stack,
            stderr: tail,
            buffers: Buffers::new(id, pool.engine.spares.clone(), workers),
            watchdog: Watchdog::new(pool.config().options.sample_timeout),
            ready: false,
            assignment: None,
            leases: HashMap::new(),
            part: 0,
            waiting: None,
            shards: 0,
            next_measurement: Instant::now(),
            deadlocked: 0,
            _occupying: seat.seating.occupied.read().await,
        }))
    }

    /// Returns how it ended, and how many shards it finished.
    pub async fn live(mut self) -> (Fate, u64) {
        let (sender, mut commands) = mpsc::unbounded_channel();
        let mut ticks = time::interval(self.watchdog.interval());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let exit = loop {
            let watched = self.assignment.is_some() || !self.ready;
            let step = tokio::select! {
                biased;
                Some(command) = commands.recv() => self.obey(command),
                event = self.link.receive() => self.hear(event, &sender).await,
                () = self.child.process.ended() => Err(Exit::Gone),
                death = self.seat.ended() => Err(Exit::Orphaned(death)),
                Some(_) = async { Some(self.waiting.as_mut()?.changed().await) } => {
                    self.grant();
                    Ok(())
                }
                _ = ticks.tick(), if watched && self.waiting.is_none() => self.check_progress().await,
            };
            if let Err(exit) = step {
                break exit;
            }
        };
        (self.end(exit).await, self.shards)
    }

    fn obey(&mut self, command: WorkerCommand) -> Result<(), Exit> {
        let WorkerCommand::Run(shard, plan) = command else {
            return Err(Exit::Kill(Cause::OutOfMemory { limit: self.pool.memory.limit() }));
        };
        let assignment = Assignment { shard, plan };
        let mut message = assignment.message();
        message.spare_buffer = self.buffers.offer(assignment.shard.bytes);
        if message.spare_buffer.is_none() {
            self.pool.engine.make_room_for_buffer();
        }
        message.dropped_buffers = self.buffers.take_dropped();
        message.upcoming = self.upcoming(&assignment);
        self.link.send(&message, Vec::new());
        self.assignment = Some(assignment);
        self.watchdog.reset();
        Ok(())
    }

    async fn hear(
        &mut self,
        event: io::Result<WorkerEvent>,
        commands: &mpsc::UnboundedSender<WorkerCommand>,
    ) -> Result<(), Exit> {
        let garbled = |error: io::Error| Exit::Kill(Cause::Garbled(error.to_string()));
        match event.map(|event| event.kind) {
            Ok(Some(Kind::Ready(dataset))) if !self.ready => {
                self.measure().await?;
                self.enlist(dataset, commands.clone())?;
            }
            Ok(Some(Kind::BuildFailed(reason))) => {
                return Err(Exit::Retire(Fate::NotStarted(reason)));
            }
            Ok(Some(Kind::Done(done))) if done.rejected => {
                if let Some(lane) = self.assignment.as_ref().and_then(|given| given.plan.lane()) {
                    lane.reject_portable();
                }
                return Err(Exit::Retire(Fate::Dismissed));
            }
            Ok(Some(Kind::Done(done))) => {
                self.finish(done).map_err(garbled)?;
                self.measure().await?;
            }
            Ok(Some(
                request @ (Kind::Need(_) | Kind::Decoded(_) | Kind::Stored(_) | Kind::Heartbeat(_)),
            )) => {
                return self.hear_of_blocks(request).map_err(garbled);
            }
            Ok(_) => return Err(garbled(io::Error::other("a message out of turn"))),
            Err(error) if Channel::is_hang_up(&error) => return Err(Exit::Gone),
            Err(error) => return Err(garbled(error)),
        }
        self.pool.engine.with(|state, now| state.scheduler.offer(self.id, self.seat.joins, now));
        Ok(())
    }

    fn enlist(
        &mut self,
        dataset: Description,
        commands: mpsc::UnboundedSender<WorkerCommand>,
    ) -> Result<(), Exit> {
        let (pool, seat) = (self.pool, self.seat);
        if dataset.iterable && !seat.has_lane() {
            seat.announce(dataset, true).map_err(Exit::Retire)?;
            return Err(Exit::Retire(Fate::Spent));
        }
        let (index, pid, slot) = (seat.index, self.child.pid, self.slot.clone());
        let workers = pool.engine.with(|state, now| {
            let busy = Share::new(now);
            let worker = engine::Worker {
                dataset: pool.dataset,
                index,
                pid,
                commands,
                busy,
                since: now,
                slot,
            };
            state.workers.insert(self.id, worker);
            state.workers.values().filter(|worker| worker.dataset == pool.dataset).count()
        });
        self.ready = true;
        seat.announce(dataset, workers == pool.config().options.workers.get()).map_err(Exit::Retire)
    }

    fn finish(&mut self, mut done: Done) -> io::Result<()> {
        let assignment =
            self.assignment.as_ref().ok_or_else(|| io::Error::other("no shard was given"))?;
        let (stream, ended) = (assignment.shard.stream, done.ended);
        let (name, files) = (&self.pool.config().name, self.seat.indexed());
        let warnings = done.warnings.iter().map(|text| format!("dataset {name:?}: {text}"));
        let origin = Origin { stream, warnings: warnings.collect() };
        let filled = std::mem::take(&mut done.buffers);
        let parcels = self.buffers.collect(filled, &origin, self.link.channel())?;
        for warning in &origin.warnings {
            self.pass_on(stream, warning);
        }
        let sample_times = done.sample_times.take().unwrap_or_default();
        let (end, outcome) = assignment.outcome(parcels, done, name, files)?;
        self.assignment = None;
        self.end_lease(Doing::Nothing, true);
        self.shards += 1;
        self.seat.note_work();
        self.pool.engine.with(|state, now| {
            state.workers.entry(self.id).and_modify(|worker| worker.busy.set(false, now));
            let times = &mut state.datasets[self.pool.dataset.0].times;
            times.add(&sample_times);
            let made = outcome.parcels.iter().flat_map(|parcel| &parcel.payload.index);
            for &time in made.flat_map(|made| &made.slowest) {
                times.note(time, now);
            }
            if ended {
                state.scheduler.truncate(stream, end);
            }
            state.scheduler.finished(self.id, outcome, now);
        });
        self.pool.engine.trim_spares();
        Ok(())
    }

    /// A worker's warning about the dataset.
    fn pass_on(&self, stream: StreamId, text: &str) {
        let is_new = self.pool.engine.with(|state, _| {
            state.readers.get_mut(&stream).is_some_and(|reader| reader.warn(text))
        });
        if is_new {
            tracing::warn!("{}", printable(text));
        }
    }

    async fn measure(&mut self) -> Result<(), Exit> {
        let start = Instant::now();
        let limit = self.pool.config().options.worker_memory;
        let Some(limit) = limit.filter(|_| start >= self.next_measurement || self.shards <= 1)
        else {
            return Ok(());
        };
        let beyond = memory::beyond(limit, self.child.pid).await;
        self.next_measurement = start + start.elapsed() * MEASURING_SHARE;
        beyond.map_or(Ok(()), |bytes| Err(Exit::Retire(Fate::Outgrown { bytes, limit })))
    }

    /// The batch that it is making, and what it is doing.
    fn whereabouts(&self) -> (Option<u64>, Doing) {
        if let Some(block) = self.leases.get(&self.part).and_then(Lease::reading_ahead) {
            return (None, Doing::ReadingAhead(block));
        }
        match &self.assignment {
            Some(assignment) => assignment.locate(self.slot.position()),
            None if self.ready => (None, Doing::Nothing),
            None if self.seat.seating.forks() => (None, Doing::Starting),
            None => (None, Doing::Building),
        }
    }
}

/// Waits for the template's answer. If the tree ends instead, gives the death that ended it.
async fn from_template<T>(
    seat: &Seat,
    answer: impl Future<Output = Result<T, oneshot::error::RecvError>>,
) -> Result<T, Option<Arc<Death>>> {
    let answered = async {
        match timeout(TEMPLATE_PATIENCE, answer).await {
            Ok(answer) => answer.ok(),
            Err(_) => seat.seating.template.send(Request::Unresponsive).ok().and(None),
        }
    };
    tokio::select! {
        biased;
        Some(answer) = answered => Ok(answer),
        death = seat.ended() => Err(death),
    }
}
