//! What a seed decides before the run starts.

use std::{collections::BTreeMap, num::NonZero, ops::Range, time::Duration};

use shardfeed_server::scheduler::{Account, Cohort, Coupling, Extent, StreamSpec};

use crate::random::Random;

/// More batches than any run gets through.
pub const ENDLESS: u64 = 1 << 40;
/// A budget that no run can fill.
pub const BOUNDLESS: u64 = 1 << 60;

#[derive(Debug, Default)]
pub struct Scenario {
    pub seed: u64,
    pub budget: u64,
    pub pools: Vec<Pool>,
    pub jobs: Vec<Job>,
    /// The chances, in percent, that a worker is killed during a shard or a wait for one, and that
    /// it stops after a batch, splits its output there, or holds more memory than it has filled.
    pub kills: u64,
    pub whims: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Pool {
    pub workers: usize,
    pub retries: u32,
    /// It is added when its one job arrives, and removed after that has left.
    pub is_lane: bool,
    /// What it takes a worker to go to another epoch.
    pub switch_time: Duration,
}

/// A dataset and its trainer. Sample `n` is at position `n`.
#[derive(Clone, Debug)]
pub struct Job {
    pub pool: usize,
    pub spec: StreamSpec,
    /// Jobs with the same track read the same dataset in the same order, each from its `first` batch.
    pub track: Option<u8>,
    pub first: u64,
    /// The batches that the dataset has. A worker that looks for another reports the end.
    pub length: u64,
    /// The batches that its trainer will ask for, at the start or by extending its stream.
    pub wanted: u64,
    pub batch_time: Duration,
    pub batch_bytes: u64,
    /// The chance, in percent, that a batch is far slower or larger than that.
    pub outliers: u64,
    /// It loads a batch's samples in one call.
    pub together: bool,
    pub bad_samples: BTreeMap<u64, Flaw>,
    /// Those that cannot be collated.
    pub bad_batches: BTreeMap<u64, Flaw>,

    pub arrival: Duration,
    pub chunks: u64,
    pub chunk_time: Duration,
    pub step_time: Duration,
    /// The chance, in percent, of a long pause before it asks.
    pub pauses: u64,
    /// The chance, in percent, that its stream is suspended soon after it asks.
    pub suspensions: u64,
    /// The job whose batch it must have before it takes its own next one, as under `zip`.
    pub partner: Option<usize>,
    /// After so many requests.
    pub fate: Option<(u64, Fate)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    Raises,
    Crashes,
    Hangs,
    /// Each death looks like an accident.
    KillsTheTemplate,
}

#[derive(Clone, Copy, Debug)]
pub enum Fate {
    Vanishes,
    PausesForGood,
}

impl Scenario {
    pub fn of(seed: u64) -> Self {
        let random = &mut Random::new(!seed);
        let mut pools: Vec<_> = (0..random.scale(3)).map(|_| Pool::any(random)).collect();
        let mut jobs: Vec<_> =
            (0..=random.below(5)).map(|_| Job::any(random, pools.len())).collect();
        let (in_cohort, in_lane) = random.pick(&[(0, 0), (30, 30), (90, 0), (0, 70)]);
        let slack = random.scale(32);
        for job in &mut jobs {
            if random.percent(in_cohort) {
                let (id, origin, stride) = (job.spec.epoch, random.scale(256), random.scale(4));
                job.spec.coupling = Coupling::Cohort(Cohort { id, origin, stride, slack });
            } else if random.percent(in_lane) {
                job.spec.coupling = Coupling::Sequential;
                // A pool of one worker may have several lanes, as with persistent workers.
                if pools[job.pool].workers > 1 || random.percent(50) {
                    pools.push(Pool { workers: 1, is_lane: true, ..pools[job.pool] });
                    job.pool = pools.len() - 1;
                }
            }
        }
        for job in &mut jobs {
            let (client, job_id) = (random.below(3), random.below(2));
            let weight = NonZero::new(client as u32 + 1).expect("not 0");
            job.spec.account = Account { client, job: job_id, weight };
        }
        if random.percent(35) {
            add_twins(random, &mut jobs);
        }
        let batch = jobs[random.below(jobs.len() as u64) as usize].batch_bytes;
        let budget = (batch / 4 * random.scale(4096)).max(1);
        let budget = if random.percent(15) { BOUNDLESS } else { budget };
        let (kills, whims) = (random.pick(&[0, 0, 2, 25]), random.pick(&[0, 5, 40]));
        Self { seed, budget, pools, jobs, kills, whims }
    }
}

impl Pool {
    fn any(random: &mut Random) -> Self {
        let longest_switch = Duration::from_millis(random.pick(&[0, 1, 50, 1000]));
        Self {
            workers: random.scale(8) as usize,
            retries: random.below(4) as u32,
            is_lane: false,
            switch_time: random.time(longest_switch),
        }
    }
}

impl Job {
    /// Nothing goes wrong, and the trainer takes no time.
    pub fn steady(batches: u64, batch_time: Duration, batch_bytes: u64) -> Self {
        Self {
            pool: 0,
            spec: StreamSpec {
                batches,
                batch_size: 1,
                in_order: true,
                max_skipped: 0,
                ..StreamSpec::default()
            },
            track: None,
            first: 0,
            length: batches,
            wanted: batches,
            batch_time,
            batch_bytes,
            outliers: 0,
            together: false,
            bad_samples: BTreeMap::new(),
            bad_batches: BTreeMap::new(),
            arrival: Duration::ZERO,
            chunks: 1,
            chunk_time: Duration::ZERO,
            step_time: Duration::ZERO,
            pauses: 0,
            suspensions: 0,
            partner: None,
            fate: None,
        }
    }

    fn any(random: &mut Random, pools: usize) -> Self {
        let longest = random.pick(&[4, 60, 60, 400]);
        let length = random.below(longest);
        let wanted = random.pick(&[length, length, length, length + 2, ENDLESS]);
        let extent = random.pick(&[Extent::Fixed, Extent::Fixed, Extent::Open]);
        let spec = StreamSpec {
            batches: if extent == Extent::Fixed { wanted } else { 0 },
            extent,
            batch_size: random.scale(16),
            in_order: random.percent(50),
            max_skipped: random.pick(&[0, 1, 2, 4, 8, u64::MAX, u64::MAX]),
            epoch: random.pick(&[0, 0, 0, 0, 1, 1, 2]),
            ..StreamSpec::default()
        };
        let (in_samples, in_batches) = (random.pick(&[0, 0, 1, 4, 16]), random.pick(&[0, 0, 0, 1]));
        // A link may be so slow that its trainer looks stalled after every chunk.
        let slowest = Duration::from_millis(random.pick(&[0, 0, 0, 0, 0, 1200]));
        let fate = (random.below(length + 1), Fate::Vanishes);
        Self {
            pool: random.below(pools as u64) as usize,
            spec,
            track: None,
            first: 0,
            length,
            wanted,
            batch_time: random.time(Duration::from_secs(2)),
            batch_bytes: 64 * random.scale(1 << 20),
            outliers: random.pick(&[0, 3, 30]),
            together: random.percent(30),
            bad_samples: flaws(random, in_samples, length * spec.batch_size),
            bad_batches: flaws(random, in_batches, length),
            arrival: random.time(Duration::from_secs(20)),
            chunks: random.scale(4),
            chunk_time: slowest + random.time(Duration::from_secs(5)),
            step_time: random.time(Duration::from_secs(2)),
            pauses: random.pick(&[0, 0, 1, 5]),
            suspensions: random.pick(&[0, 0, 2, 20]),
            partner: None,
            fate: random.pick(&[None, None, None, Some(fate), Some((fate.0, Fate::PausesForGood))]),
        }
    }

    pub fn is_sequential(&self) -> bool {
        matches!(self.spec.coupling, Coupling::Sequential)
    }

    pub fn is_open(&self) -> bool {
        self.spec.extent == Extent::Open
    }

    pub fn samples(&self, batch: u64) -> Range<u64> {
        let batch = self.first + batch;
        batch * self.spec.batch_size..(batch + 1) * self.spec.batch_size
    }
}

/// Gives some jobs others that read the same batches, with trainers and limits of their own.
fn add_twins(random: &mut Random, jobs: &mut Vec<Job>) {
    for index in 0..jobs.len() {
        if jobs[index].is_sequential()
            || jobs[index].is_open()
            || jobs[index].wanted != jobs[index].length
        {
            continue;
        }
        jobs[index].track = Some(index as u8);
        for _ in 0..random.below(4) {
            let (own, any) = (jobs[index].clone(), Job::any(random, 1));
            let anywhere = random.below(own.length + 1);
            let first = random.pick(&[0, 0, anywhere]);
            let length = own.length - first;
            let StreamSpec { in_order, max_skipped, .. } = any.spec;
            jobs.push(Job {
                spec: StreamSpec { batches: length, in_order, max_skipped, ..own.spec },
                first,
                length,
                wanted: length,
                arrival: random.pick(&[own.arrival, own.arrival, any.arrival]),
                step_time: random.pick(&[own.step_time, any.step_time]),
                pauses: any.pauses,
                fate: any.fate,
                ..own
            });
        }
    }
}

/// They tend to come in clusters, so that one batch has several.
fn flaws(random: &mut Random, count: u64, among: u64) -> BTreeMap<u64, Flaw> {
    let kinds = [Flaw::Raises, Flaw::Raises, Flaw::Crashes, Flaw::Hangs, Flaw::KillsTheTemplate];
    let mut place = 0;
    let flaw = |_| {
        place = (place + if random.percent(50) { 1 } else { random.below(among) }) % among;
        (place, random.pick(&kinds))
    };
    (0..count.min(among)).map(flaw).collect()
}
