//! The thread that looks at what a worker does, for as long as it is being profiled.
//!
//! It is a thread and not a signal handler, since a signal cuts a sleep or a read short, and not every
//! C library tries again. The worker starts it on its way to a sample.

use std::{
    process,
    sync::{
        OnceLock,
        atomic::{
            AtomicBool, AtomicI32,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::{SigSet, SigmaskHow};
use shardfeed_proto::{
    channel::Tick,
    mix::mix,
    v1::{ProfileFrame, ProfileStage},
};
use shardfeed_sys::{
    preempt,
    slot::{Activity, Slot},
    ticks::{SAMPLER, Ticks},
};

/// The microseconds between ticks are drawn from this range, so as not to fall in step with the samples.
const GAP: std::ops::Range<u64> = 2_000..18_000;

/// A source's runtime, which knows the line that a worker is at.
pub trait Interpreter: Send + Sync {
    /// Calls `sample`, with whatever has to be done before and after. Both calls are made on the
    /// sampler's thread.
    fn while_sampled(&self, sample: &mut (dyn FnMut() + Send));

    /// The worker's frames, outermost first. This may have to wait for the worker, and gives none
    /// unless they are then still `wanted`.
    fn frames(&self, wanted: &dyn Fn() -> bool) -> Vec<ProfileFrame>;
}

struct Sampler {
    ticks: &'static Ticks,
    interpreter: Option<Box<dyn Interpreter>>,
    pid: u32,
    running: AtomicBool,
}

static OWN: OnceLock<Sampler> = OnceLock::new();
/// A [`ProfileStage`], or [`IDLE`].
static STAGE: AtomicI32 = AtomicI32::new(IDLE as i32);
pub(crate) const IDLE: ProfileStage = ProfileStage::Unspecified;

/// Makes this worker one that can be profiled.
pub(crate) fn install(slot: &'static Slot, interpreter: Option<Box<dyn Interpreter>>) {
    let (ticks, pid) = (slot.ticks(), process::id());
    OWN.get_or_init(|| Sampler { ticks, interpreter, pid, running: false.into() });
}

#[inline]
pub(crate) fn about_to(activity: Activity) {
    enter(match activity {
        Activity::SetEpoch => ProfileStage::SetEpoch,
        Activity::Sample(_) | Activity::Samples => ProfileStage::Load,
        Activity::Collate => ProfileStage::Collate,
        Activity::Fetch(_) => ProfileStage::ReadAhead,
        Activity::Replay(_) => ProfileStage::Replay,
    });
    if let Some(sampler) = OWN.get().filter(|it| !it.running.load(Acquire) && it.ticks.are_wanted())
    {
        sampler.start();
    }
}

#[inline]
pub(crate) fn enter(stage: ProfileStage) {
    STAGE.store(stage as i32, Relaxed);
}

/// Does `work` in this stage, and then goes back to the one before.
pub(crate) fn within<T>(stage: ProfileStage, work: impl FnOnce() -> T) -> T {
    let before = STAGE.swap(stage as i32, Relaxed);
    let result = work();
    STAGE.store(before, Relaxed);
    result
}

impl Sampler {
    /// Without a thread to be had, the profile shows the time as not sampled.
    #[cold]
    fn start(&'static self) {
        // What a dataset has forked is not the worker.
        if process::id() != self.pid {
            return;
        }
        // The thread inherits the mask, so that each signal still goes where it would without it.
        let Ok(mask) = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK) else { return };
        self.running.store(true, Relaxed);
        let began = Instant::now();
        if thread::Builder::new().name(SAMPLER.into()).spawn(move || self.run(began)).is_err() {
            self.running.store(false, Relaxed);
        }
        let _ = mask.thread_set_mask();
    }

    fn run(&self, began: Instant) {
        if self.ticks.may_preempt() {
            preempt::ask();
        }
        match &self.interpreter {
            Some(interpreter) => interpreter.while_sampled(&mut || self.sample(began)),
            None => self.sample(began),
        }
        self.running.store(false, Release);
    }

    /// A look stands for all ticks that have come due by its end, as during a C call that keeps the
    /// interpreter lock. Later ticks keep their times, or that call would be blamed for what follows it.
    fn sample(&self, began: Instant) {
        let (mut due, mut random) = (began, u64::from(self.pid));
        let mut gap = || {
            random = mix(random, 1);
            Duration::from_micros(GAP.start + random % (GAP.end - GAP.start))
        };
        loop {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let stage = STAGE.load(Relaxed);
            let frames = match &self.interpreter {
                Some(interpreter) if stage != IDLE as i32 => {
                    interpreter.frames(&|| STAGE.load(Relaxed) == stage)
                }
                _ => Vec::new(),
            };
            let (first, now) = (due, Instant::now());
            while due <= now {
                due += gap();
            }
            self.ticks.write(&Tick { stage, frames, micros: (due - first).as_micros() as u64 });
            if !self.ticks.are_wanted() {
                return;
            }
        }
    }
}
