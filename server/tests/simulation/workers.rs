//! Workers: they make batches, meet bad samples, and are killed.

use std::time::Duration;

use shardfeed_proto::mix::mix;
use shardfeed_server::scheduler::{Blame, Outcome, Parcel, Shard, Suspect, WorkerId};

use crate::{
    memory::Call,
    scenario::{Flaw, Job},
    trainers::State,
    world::{Event, World},
};

const SAMPLE_TIMEOUT: Duration = Duration::from_secs(4);
const ROUND_TRIP: Duration = Duration::from_micros(50);

pub struct Worker {
    pub pool: usize,
    pub work: Option<Work>,
    pub offered: Duration,
    /// The epoch that it is in, and since when.
    pub epoch: Option<(u64, Duration)>,
}

pub struct Work {
    pub shard: Shard,
    pub since: Duration,
    switch: Duration,
    /// The samples and bytes of each batch that it will make.
    made: Vec<(Vec<u64>, u64)>,
    /// What it will meet in the batch after them.
    flaw: Option<(Suspect, Flaw)>,
    /// There is no batch after them.
    ended: bool,
}

fn samples(job: &Job, shard: &Shard, batch: u64) -> Vec<u64> {
    job.samples(batch).filter(|sample| !shard.retry.leave_out.contains(sample)).collect()
}

/// What a supervisor can tell of a worker that died in this sample.
fn suspect(job: &Job, shard: &Shard, sample: u64) -> Suspect {
    if job.together && !shard.retry.probe { Suspect::Samples } else { Suspect::Sample(sample) }
}

fn first_flaw(job: &Job, shard: &Shard, batch: u64, samples: &[u64]) -> Option<(Suspect, Flaw)> {
    let in_sample = samples.iter().find_map(|&sample| match *job.bad_samples.get(&sample)? {
        Flaw::Raises => Some((Suspect::Sample(sample), Flaw::Raises)),
        flaw => Some((suspect(job, shard, sample), flaw)),
    });
    in_sample.or_else(|| Some((Suspect::Batch, *job.bad_batches.get(&(job.first + batch))?)))
}

impl World {
    pub fn spawn(&mut self, pool: usize) {
        if !self.pools.contains_key(&pool) {
            return;
        }
        let id = WorkerId(self.serial());
        self.workers.insert(id, Worker { pool, work: None, offered: self.time, epoch: None });
        self.offer(id);
    }

    fn offer(&mut self, id: WorkerId) {
        self.workers.entry(id).and_modify(|worker| worker.offered = self.time);
        self.scheduler.offer(id, self.pools[&self.workers[&id].pool], self.now());
        self.act(Call::Other);
        if self.workers[&id].work.is_none() {
            self.endanger(id, Duration::from_secs(1));
        }
    }

    fn endanger(&mut self, id: WorkerId, within: Duration) {
        if self.random.percent(self.scenario.kills) {
            let delay = self.random.time(within);
            self.after(delay, Event::Kill(id));
        }
    }

    pub fn start(&mut self, id: WorkerId, shard: Shard) {
        let index = shard.stream.0 as usize;
        assert!(!self.trainers[index].is_suspended, "{shard:?} is of a suspended stream");
        self.audit_share(&shard);
        self.audit_cohort(&shard);
        self.deliveries[index].started(&shard);
        self.shards.push(shard.clone());

        let switch = self.switch(id, index);
        let job = &self.scenario.jobs[index];
        let mut work =
            Work { shard, since: self.time, switch, made: Vec::new(), flaw: None, ended: false };
        let mut time = ROUND_TRIP + switch;
        for batch in work.shard.batches.clone() {
            if batch >= job.length {
                work.ended = true;
                break;
            }
            // A batch is the same each time that it is made.
            let luck = |salt| mix(mix(self.scenario.seed, salt), job.first + batch);
            let factor = |luck: u64| if luck % 100 < job.outliers { 2 << (luck >> 62) } else { 1 };
            time += job.batch_time * factor(luck(0));
            let samples = samples(job, &work.shard, batch);
            work.flaw = first_flaw(job, &work.shard, batch, &samples);
            if work.flaw.is_some() {
                break;
            }
            work.made.push((samples, job.batch_bytes * u64::from(factor(luck(1))).pow(2)));
            if self.random.percent(self.scenario.whims) {
                break;
            }
        }
        if matches!(work.flaw, Some((_, Flaw::Hangs))) {
            time += SAMPLE_TIMEOUT;
        }
        let worker = self.workers.get_mut(&id).expect("a shard for a dead worker");
        assert_eq!(worker.pool, job.pool, "a shard for a worker of another pool");
        assert!(worker.work.replace(work).is_none(), "a shard for a busy worker");
        self.endanger(id, time);
        self.after(time, Event::Report(id));
    }

    pub fn report(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        let work = worker.work.as_ref().expect("it was given a shard");
        let batch = work.shard.batches.start + work.made.len() as u64;
        if let Some((suspect, flaw)) = work.flaw.filter(|(_, flaw)| *flaw != Flaw::Raises) {
            let excused = flaw == Flaw::KillsTheTemplate;
            return self.die(id, Some(Blame { batch, suspect, excused }));
        }
        let Work { shard, made, flaw, ended, switch, .. } =
            worker.work.take().expect("it was given a shard");
        if !switch.is_zero() {
            self.switches.reported.insert(worker.pool);
        }
        let (job, mut first) = (shard.stream.0 as usize, shard.batches.start);
        let mut parcels = Vec::new();
        for run in made.chunk_by(|_, _| !self.random.percent(self.scenario.whims)) {
            parcels.push((first, run));
            first += run.len() as u64;
        }
        let parcels = parcels.into_iter().map(|(first, run)| {
            let content = run.iter().map(|(_, bytes)| bytes).sum::<u64>();
            let bytes = content << u8::from(self.random.percent(self.scenario.whims));
            let samples = run.iter().map(|(samples, _)| samples.clone()).collect();
            let serial = self.serial();
            let payload = self.memory.allocate(serial, job, first, samples, bytes);
            Parcel { batches: run.len() as u64, content, bytes, payload }
        });
        let parcels = parcels.collect();
        let sample = flaw.map(|(suspect, _)| suspect.sample());
        let failure = sample.map(|sample| (self.deliveries[job].condemn(batch, sample), sample));
        self.deliveries[job].returned(&shard, made.len() as u64);
        if ended {
            self.deliveries[job].truncated(batch);
            self.scheduler.truncate(shard.stream, batch);
        }
        self.scheduler.finished(id, Outcome { parcels, failure, switch }, self.now());
        self.act(Call::Finished);
        self.offer(id);
    }

    pub fn kill(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.get(&id) else { return };
        let blame = worker.work.as_ref().filter(|_| self.random.percent(85)).map(|work| {
            let (job, shard) = (&self.scenario.jobs[work.shard.stream.0 as usize], &work.shard);
            let batch = shard.batches.start + self.random.below(work.made.len().max(1) as u64);
            let loads = samples(job, shard, batch).into_iter().map(|n| suspect(job, shard, n));
            let suspects: Vec<_> = loads.chain([Suspect::Batch]).collect();
            Blame { batch, suspect: self.random.pick(&suspects), excused: self.random.percent(40) }
        });
        self.die(id, blame);
    }

    pub fn die(&mut self, id: WorkerId, blame: Option<Blame>) {
        let Worker { pool, work, .. } = self.workers.remove(&id).expect("it was alive");
        let mut expected = work.and_then(|Work { shard, .. }| {
            let delivery = &mut self.deliveries[shard.stream.0 as usize];
            delivery.returned(&shard, 0);
            let open = self.trainers[shard.stream.0 as usize].state != State::Gone;
            delivery.charge(blame.filter(|_| open)?)
        });
        let report = |attempt| {
            let (due, failure) = expected.take().expect("this death should not count");
            assert_eq!(attempt, due);
            failure
        };
        self.scheduler.lost(id, blame, report, self.now());
        assert!(expected.is_none(), "this death should count: {blame:?}");
        self.act(Call::Other);
        let delay = self.random.time(Duration::from_secs(2));
        self.after(delay, Event::Spawn(pool));
    }
}
