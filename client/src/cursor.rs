//! Where a loader is, and where its next pass starts.

use std::sync::{Arc, Mutex, Weak};

use serde::{Deserialize, Serialize};
use shardfeed_proto::v1::Bookmark;

use crate::{Mix, State};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum EpochPosition {
    #[default]
    Start,
    At(u64),
    /// A number of steps, which becomes a position once the ranks are known.
    Step(u64),
    /// Some batches have been handed over, out of order.
    Scattered,
    End,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Point {
    pub epoch: u64,
    pub position: EpochPosition,
    /// For an iterable dataset: where its lanes were, at or before the position.
    #[serde(skip)]
    pub bookmark: Option<Arc<Bookmark>>,
}

impl Point {
    fn new(epoch: u64, position: EpochPosition) -> Self {
        Self { epoch, position, bookmark: None }
    }
}

/// What the next pass makes of the cursor's point.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Intent {
    /// A pass has left it there: start that epoch over, or the next one if it is at the end.
    #[default]
    Restart,
    /// It was loaded: carry on from there, into the next epoch if it is at the end.
    Resume,
    /// It was asked for: start exactly there, even at the end.
    Exact,
}

/// The epoch rules.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Cursor {
    point: Point,
    intent: Intent,
    /// Counts the user's moves. A pass from before the last one has no say in where the next starts.
    generation: u64,
    /// The pass that has last handed over a batch.
    #[serde(skip)]
    latest: Option<Latest>,
    pub warned: bool,
    /// For the next pass to give.
    pub warning: Option<String>,
    /// The epoch and the position of a loaded state, from which steps have been cut anew.
    pub resumed: Option<(u64, u64)>,
    /// With the size of an epoch. A state that is loaded changes both.
    pub mix: Option<(Mix, u64)>,
}

#[derive(Clone, Debug)]
struct Latest {
    point: Point,
    /// It lives until the pass ends or is dropped.
    running: Weak<()>,
    /// Whether the pass has gone on since the user's last move.
    went_on: bool,
}

impl Cursor {
    fn put(&mut self, point: Point, intent: Intent) {
        self.point = point;
        self.intent = intent;
        self.generation += 1;
    }

    pub fn set_epoch(&mut self, epoch: u64, step: Option<u64>) {
        // Frameworks set the epoch before each pass, also the one that resumes.
        let is_pending = epoch == self.point.epoch && self.intent != Intent::Restart;
        let point = match step {
            Some(step) => Point::new(epoch, EpochPosition::Step(step)),
            None if is_pending => self.point.clone(),
            None => Point::new(epoch, EpochPosition::Start),
        };
        self.resumed.take_if(|(resumed, _)| *resumed == epoch && (step.is_some() || !is_pending));
        self.put(point, Intent::Exact);
        if let Some(latest) = &mut self.latest {
            latest.went_on = false;
        }
    }

    pub fn load(&mut self, state: &State, bookmark: Option<Bookmark>) {
        let position = match state.position {
            Some(0) => EpochPosition::Start,
            Some(position) if state.position != state.samples => EpochPosition::At(position),
            _ => EpochPosition::End,
        };
        self.put(
            Point { epoch: state.epoch, position, bookmark: bookmark.map(Arc::new) },
            Intent::Resume,
        );
        self.latest = None;
        self.resumed =
            if let EpochPosition::At(at) = position { Some((state.epoch, at)) } else { None };
    }

    /// What a saved state is to hold. `set_epoch` chooses the next pass, so it does not count while
    /// another is running, nor after that has gone on.
    pub fn current(&self) -> &Point {
        let followed = |latest: &&Latest| latest.went_on || latest.running.strong_count() > 0;
        self.latest.as_ref().filter(followed).map_or(&self.point, |latest| &latest.point)
    }

    /// Where a pass would start now.
    pub fn upcoming(&self) -> Point {
        match (self.intent, self.point.position) {
            (Intent::Restart | Intent::Resume, EpochPosition::End) => {
                Point::new(self.point.epoch.wrapping_add(1), EpochPosition::Start)
            }
            (Intent::Restart, _) => Point::new(self.point.epoch, EpochPosition::Start),
            _ => self.point.clone(),
        }
    }

    /// Whether a pass would now repeat batches that an earlier one has handed over.
    pub fn would_repeat(&self) -> bool {
        self.intent == Intent::Restart
            && !matches!(self.point.position, EpochPosition::Start | EpochPosition::End)
    }
}

/// A pass's hold on its loader's cursor.
pub(crate) struct Tracker {
    cursor: Arc<Mutex<Cursor>>,
    generation: u64,
    /// `None` once the pass has ended.
    running: Option<Arc<()>>,
}

impl Tracker {
    /// With the point at which the pass starts.
    pub fn start(cursor: &Arc<Mutex<Cursor>>) -> (Self, Point) {
        let own = cursor.lock().unwrap();
        let running = Some(Arc::new(()));
        (Self { cursor: cursor.clone(), generation: own.generation, running }, own.upcoming())
    }

    pub fn reach(&self, point: Point) {
        let mut cursor = self.cursor.lock().unwrap();
        if self.generation == cursor.generation {
            cursor.point = point.clone();
            cursor.intent = Intent::Restart;
        }
        let running = self.running.as_ref().map_or(Weak::new(), Arc::downgrade);
        cursor.latest = Some(Latest { point, running, went_on: true });
    }

    /// The pass has told its caller that it is over.
    pub fn end(&mut self) {
        let Some(running) = self.running.take() else { return };
        let mut cursor = self.cursor.lock().unwrap();
        let is_own = |latest: &&mut Latest| latest.running.ptr_eq(&Arc::downgrade(&running));
        if let Some(latest) = cursor.latest.as_mut().filter(is_own) {
            latest.went_on = true;
        }
    }
}
