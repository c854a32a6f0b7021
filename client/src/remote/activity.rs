//! How a trainer spends its time. Only it can know that: a server sees just the batches fetched ahead.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use shardfeed_proto::v1::{PassSettings, ReportRequest, Trainer, TrainerTime};
use tokio::sync::Notify;

/// The age at which a second counts for 1/e of the latest, in rates and shares.
const WINDOW_SECONDS: f64 = 3.0;

#[derive(Debug)]
pub struct Activity {
    state: Mutex<State>,
    /// Fires when a pass begins, and when its settings are to be compared.
    pub changed: Notify,
}

#[derive(Clone, Copy, Debug, Default)]
struct Sums {
    seconds: f64,
    waited: f64,
    samples: f64,
}

#[derive(Debug)]
struct State {
    /// Passes that are open, and calls that are waiting for a batch.
    passes: u32,
    blocked: u32,
    counted: Instant,
    /// Since the last report, and faded over those before.
    new: Sums,
    lately: Sums,
    progress: Trainer,
    settings: Option<PassSettings>,
    has_new_settings: bool,
    warning: Option<String>,
}

impl State {
    fn count(&mut self) -> &mut Self {
        let now = Instant::now();
        let seconds = (now - std::mem::replace(&mut self.counted, now)).as_secs_f64();
        self.new.seconds += if self.passes > 0 { seconds } else { 0.0 };
        self.new.waited += if self.blocked > 0 { seconds } else { 0.0 };
        self
    }
}

impl Activity {
    pub fn new() -> Self {
        let state = State {
            passes: 0,
            blocked: 0,
            counted: Instant::now(),
            new: Sums::default(),
            lately: Sums::default(),
            progress: Trainer::default(),
            settings: None,
            has_new_settings: false,
            warning: None,
        };
        Self { state: state.into(), changed: Notify::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn has_news(&self) -> bool {
        let state = self.state();
        state.passes > 0 || state.new.seconds > 0.0 || state.has_new_settings
    }

    pub fn has_new_settings(&self) -> bool {
        self.state().has_new_settings
    }

    /// For a wait that no pass has seen.
    pub fn note_wait(&self, time: Duration) {
        self.state().new.waited += time.as_secs_f64();
    }

    pub fn warn(&self, warning: String) {
        self.state().warning = Some(warning);
    }

    /// The time since the last call.
    pub fn take_time(&self) -> TrainerTime {
        let mut state = self.state();
        let (new, old) = (std::mem::take(&mut state.count().new), state.lately);
        let kept = (-new.seconds / WINDOW_SECONDS).exp();
        state.lately = Sums {
            seconds: old.seconds * kept + new.seconds,
            waited: old.waited * kept + new.waited,
            samples: old.samples * kept + new.samples,
        };
        TrainerTime { seconds: new.seconds, waited_seconds: new.waited }
    }

    pub fn take_report(&self, valid: Duration) -> ReportRequest {
        let (time, mut state) = (self.take_time(), self.state());
        state.has_new_settings = false;
        let Sums { seconds, waited, samples } = state.lately;
        let progress = (state.passes > 0).then(|| Trainer {
            samples_per_second: samples / seconds,
            waiting_share: waited / seconds,
            ..state.progress.clone()
        });
        let (time, valid_seconds) = (Some(time), valid.as_secs_f64());
        ReportRequest { time, progress, valid_seconds, pass: state.settings, ..Default::default() }
    }
}

/// A pass, for as long as it is open.
#[derive(Debug)]
pub struct OpenPass(Arc<Activity>);

impl OpenPass {
    pub fn new(activity: Arc<Activity>, epoch: u64, batches: Option<u64>) -> Self {
        let mut state = activity.state();
        state.count().passes += 1;
        state.progress = Trainer { epoch, batches, ..Trainer::default() };
        drop(state);
        activity.changed.notify_one();
        Self(activity)
    }

    /// Runs something that keeps the trainer waiting.
    pub fn blocked<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.0.state().count().blocked += 1;
        let result = wait();
        self.0.state().count().blocked -= 1;
        result
    }

    pub fn note_batch(&self, samples: u64) {
        let mut state = self.0.state();
        state.new.samples += samples as f64;
        state.progress.batches_sent += 1;
    }

    pub fn compare(&self, settings: PassSettings) {
        let mut state = self.0.state();
        (state.settings, state.has_new_settings) = (Some(settings), true);
        self.0.changed.notify_one();
    }

    pub fn take_warning(&self) -> Option<String> {
        self.0.state().warning.take()
    }
}

impl Drop for OpenPass {
    fn drop(&mut self) {
        self.0.state().count().passes -= 1;
    }
}
