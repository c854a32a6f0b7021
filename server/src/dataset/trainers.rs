//! What the trainers of one dataset have said of themselves.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use shardfeed_proto::v1::{PassSettings, ReportRequest, Trainer, TrainerTime};

use crate::{client::Caller, meter::Rate};

const LONGEST_REPORT: f64 = 86_400.0;
const LONGEST_VALIDITY: Duration = Duration::from_secs(600);
/// Of each client. Further ones are served, but not listed.
const MOST_TRAINERS: usize = 8192;
/// Ranks may be this many passes apart and still be compared.
const PASSES_REMEMBERED: usize = 4;

/// Trainers' time in a pass, and the part of it in which they waited for a batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waiting {
    pub seconds: f64,
    pub waited: f64,
}

impl std::ops::Add for Waiting {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { seconds: self.seconds + other.seconds, waited: self.waited + other.waited }
    }
}

#[derive(Debug)]
struct Known {
    caller: Caller,
    /// `None` between passes.
    progress: Option<Trainer>,
    passes: VecDeque<PassSettings>,
    first_heard: Instant,
    heard: Instant,
    valid: Duration,
}

impl Known {
    fn is_live(&self, now: Instant) -> bool {
        self.caller.is_connected() && now.saturating_duration_since(self.heard) < self.valid
    }
}

#[derive(Debug)]
pub struct Trainers {
    /// Of the reads that have closed, and of the trainers that report.
    pub time: Waiting,
    /// The seconds that have lately been reported, and the part of them in which trainers waited.
    lately: [Rate; 2],
    /// By client, and then by job and trainer.
    known: BTreeMap<u64, BTreeMap<(u64, u64), Known>>,
}

impl Trainers {
    pub fn new(now: Instant) -> Self {
        Self { time: Waiting::default(), lately: [Rate::new(now); 2], known: BTreeMap::new() }
    }

    /// The numbers are a client's, and may be anything.
    pub fn note_time(&mut self, time: TrainerTime, now: Instant) {
        let TrainerTime { seconds, waited_seconds: waited } = time;
        if (0.0..=LONGEST_REPORT).contains(&seconds) && waited >= 0.0 {
            let waited = waited.min(seconds);
            self.time = self.time + Waiting { seconds, waited };
            self.lately[0].add(seconds, now);
            self.lately[1].add(waited, now);
        }
    }

    pub fn waiting_share(&self, now: Instant) -> f64 {
        let [seconds, waited] = self.lately.map(|rate| rate.get(now));
        waited / seconds.max(f64::MIN_POSITIVE)
    }

    /// Returns a warning if the trainer's pass does not go with that of another rank of its job.
    pub fn note(&mut self, caller: Caller, report: ReportRequest, now: Instant) -> Option<String> {
        self.note_time(report.time.unwrap_or_default(), now);
        let (job, id) = (caller.job_id(), caller.trainer_id);
        let known = self.known.entry(caller.client.id()).or_default();
        let own = known.remove(&(job, id));
        let (mut passes, first_heard) =
            own.map_or((VecDeque::new(), now), |own| (own.passes, own.first_heard));
        if known.len() >= MOST_TRAINERS {
            return None;
        }
        let others = known.range((job, 0)..=(job, u64::MAX)).map(|(_, other)| other);
        // A proxy's connection outlasts an earlier run of the same name, which then still seems live.
        let is_present = |other: &&Known| other.is_live(now) && other.heard >= first_heard;
        let mut theirs = others.filter(is_present).flat_map(|other| &other.passes);
        let warning = report.pass.and_then(|own| theirs.find_map(|other| own.disagreement(other)));

        passes.extend(report.pass.filter(|pass| passes.back() != Some(pass)));
        passes.drain(..passes.len().saturating_sub(PASSES_REMEMBERED));
        let valid = Duration::try_from_secs_f64(report.valid_seconds).unwrap_or_default();
        let valid = valid.min(LONGEST_VALIDITY);
        known.insert(
            (job, id),
            Known { caller, progress: report.progress, passes, first_heard, heard: now, valid },
        );
        warning
    }

    pub fn expire(&mut self, now: Instant) {
        self.known.retain(|_, known| {
            known.retain(|_, trainer| trainer.is_live(now));
            !known.is_empty()
        });
    }

    /// Those that are in a pass.
    pub fn list(&self, now: Instant) -> impl Iterator<Item = Trainer> {
        let live = self.known.values().flat_map(BTreeMap::values).filter(move |it| it.is_live(now));
        let within = |value: f64, most: f64| if value > 0.0 { value.min(most) } else { 0.0 };
        live.filter_map(move |Known { caller, progress, heard, .. }| {
            let progress = progress.as_ref()?;
            Some(Trainer {
                peer: caller.peer.clone(),
                id: caller.trainer_id,
                job: caller.job.clone(),
                client: caller.client.name.clone(),
                age_seconds: now.saturating_duration_since(*heard).as_secs_f64(),
                samples_per_second: within(progress.samples_per_second, u64::MAX as f64),
                waiting_share: within(progress.waiting_share, 1.0),
                ..*progress
            })
        })
    }
}
