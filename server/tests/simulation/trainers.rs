//! Trainers. One that was told to wait asks again only when it is woken.

use std::time::Duration;

use shardfeed_server::scheduler::{Next, StreamId};

use crate::{
    memory::Call,
    scenario::Fate,
    world::{Event, World},
};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Expected,
    Active,
    Waiting,
    Paused,
    Gone,
}

#[derive(Default)]
pub struct Trainer {
    pub state: State,
    /// Its last answer was to wait, even if it has been woken since.
    pub was_told_to_wait: bool,
    pub is_suspended: bool,
    pub suspensions: u64,
    requests: u64,
    /// The parcel and batch that it has a part of, and how many chunks.
    partial: Option<((u64, u64), u64)>,
}

impl Trainer {
    pub fn has_a_share(&self) -> bool {
        !matches!(self.state, State::Expected | State::Gone) && !self.is_suspended
    }
}

impl World {
    pub fn arrive(&mut self, job: usize) {
        let (pool, spec) = (self.scenario.jobs[job].pool, self.scenario.jobs[job].spec);
        if self.scenario.pools[pool].is_lane {
            self.add_pool(pool);
        }
        self.trainers[job].state = State::Active;
        let shared = (spec, self.sharing(job));
        self.scheduler.open_shared(StreamId(job as u64), self.pools[&pool], shared, self.now());
        self.act(Call::Other);
        if self.scenario.jobs[job].partner.is_none_or(|partner| job < partner) {
            self.ask_after(job, Duration::ZERO);
        }
    }

    pub fn wake(&mut self, job: usize) {
        let is_waiting = self.trainers[job].state == State::Waiting;
        // One that asks for a kept batch is woken by its own call.
        let may_be_awake = self.scenario.jobs[job].is_open() || self.shares();
        assert!(is_waiting || may_be_awake, "trainer {job} is woken");
        if self.trainers[job].was_told_to_wait {
            self.memory.attend(job, self.time);
        }
        if is_waiting {
            self.trainers[job].state = State::Active;
            self.ask_after(job, Duration::from_micros(20));
        }
    }

    pub fn waits_for_a_worker(&self, job: usize) -> bool {
        let has_a_shard = |other: usize| self.deliveries[other].has_a_shard();
        self.trainers[job].state == State::Waiting && !self.on_track_of(job).any(has_a_shard)
    }

    fn ask_after(&mut self, job: usize, mut delay: Duration) {
        if self.random.percent(self.scenario.jobs[job].pauses) {
            delay += LONGEST_PAUSE / self.random.scale(64) as u32;
        }
        self.after(delay, Event::Ask(job));
    }

    pub fn ask(&mut self, job: usize) {
        let trainer = &mut self.trainers[job];
        match self.scenario.jobs[job].fate.filter(|(after, _)| *after == trainer.requests) {
            Some((_, Fate::Vanishes)) => return self.leave(job),
            Some((_, Fate::PausesForGood)) => return trainer.state = State::Paused,
            None => trainer.requests += 1,
        }
        if self.has_all_that_it_wants(job) {
            return self.leave(job);
        }
        self.supply(job);
        self.plan_suspension(job);
        self.trainers[job].is_suspended = false;
        self.memory.attend(job, self.time);
        let next = self.scheduler.next(StreamId(job as u64), self.now());
        self.trainers[job].was_told_to_wait = matches!(next, Next::Wait);
        match next {
            Next::Batch { number, offset, payload } => {
                let (parcel, samples) = (payload.serial, payload.samples[offset as usize].clone());
                let maker = payload.job;
                assert!(self.on_track_of(job).any(|it| it == maker), "a batch of another dataset");
                self.act(Call::Other);
                self.take_chunk(job, parcel, number, &samples);
            }
            Next::Wait => {
                self.trainers[job].state = State::Waiting;
                self.act(Call::Other);
            }
            Next::Failed(failure) => {
                self.deliveries[job].failed(&failure);
                self.act(Call::Other);
                self.leave(job);
            }
            Next::End => {
                self.deliveries[job].ended();
                self.act(Call::Other);
                self.leave(job);
            }
        }
    }

    fn take_chunk(&mut self, job: usize, parcel: u64, batch: u64, samples: &[u64]) {
        let (id, spec) = (StreamId(job as u64), &self.scenario.jobs[job]);
        let (chunks, chunk_time, step_time) = (spec.chunks, spec.chunk_time, spec.step_time);
        self.deliveries[job].skipped(batch, &self.scheduler.take_skipped(id, batch));

        // A batch that was made again starts over.
        let partial = self.trainers[job].partial.take().filter(|(of, _)| *of == (parcel, batch));
        let taken = partial.map_or(0, |(_, taken)| taken) + 1;
        if taken < chunks {
            self.trainers[job].partial = Some(((parcel, batch), taken));
            return self.ask_after(job, chunk_time);
        }
        self.deliveries[job].delivered(batch, samples);
        self.memory.delivered(job);
        self.last_progress = self.time;
        self.scheduler.advance(id, self.now());
        self.act(Call::Other);
        self.ask_after(self.scenario.jobs[job].partner.unwrap_or(job), step_time);
    }

    pub fn leave(&mut self, job: usize) {
        if std::mem::replace(&mut self.trainers[job].state, State::Gone) != State::Gone {
            self.scheduler.close(StreamId(job as u64), self.now());
            self.act(Call::Other);
            self.release_lane(job);
        }
    }
}
