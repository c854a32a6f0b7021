//! Where a loader is, and where its next pass starts.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;

const STATE_VERSION: u64 = 1;

/// A saved position. It is a stored format: every later release must read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub version: u64,
    pub fingerprint: String,
    /// `None` for an iterable dataset.
    pub samples: Option<u64>,
    /// For an iterable dataset, whose batches depend on these.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batching: Option<Batching>,
    /// The version of the shuffle, or 0 for none.
    pub shuffle: u32,
    pub seed: u64,
    pub epoch: u64,
    /// How many of the epoch's positions the ranks together have been handed or, of an iterable
    /// dataset, how many batches. It equals `samples` when the epoch is over.
    pub position: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batching {
    pub lanes: u32,
    pub batch_size: Option<u64>,
    pub drop_last: bool,
}

impl State {
    pub(crate) fn at_start(
        fingerprint: String,
        samples: Option<u64>,
        batching: Option<Batching>,
        shuffle: u32,
        seed: u64,
    ) -> Self {
        Self {
            version: STATE_VERSION,
            fingerprint,
            samples,
            batching,
            shuffle,
            seed,
            epoch: 0,
            position: Some(0),
        }
    }

    pub fn from_json(json: &str) -> Result<Self, Error> {
        let invalid =
            |e| Error::StateMismatch(format!("this is not a shardfeed loader's state: {e}"));
        let value: Value = serde_json::from_str(json).map_err(invalid)?;
        match value.get("version").and_then(Value::as_u64) {
            Some(version) if version > STATE_VERSION => Err(Error::StateMismatch(format!(
                "the state has format version {version}, and this shardfeed reads up to \
                 {STATE_VERSION}; upgrade it"
            ))),
            _ => serde_json::from_value(value).map_err(invalid),
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it holds only numbers and text")
    }

    /// Checks that this saved state refers to the same order as `own`.
    pub(crate) fn check(&self, own: &Self) -> Result<(), Error> {
        let shuffle = |version| match version {
            0 => "shuffle=False".to_owned(),
            1 => "shuffle=True".to_owned(),
            _ => format!("version {version} of the shuffle"),
        };
        let extent = |state: &Self| match state.batching {
            None => format!("{} samples", state.samples.unwrap_or(0)),
            Some(Batching { lanes, batch_size, drop_last }) => {
                let (size, short) = (batch_size.unwrap_or(1), if drop_last { "no" } else { "a" });
                format!("{lanes} lanes in batches of {size}, with {short} short last one")
            }
        };
        let (saved, now) = if (self.samples, self.batching) != (own.samples, own.batching) {
            (extent(self), extent(own))
        } else if self.fingerprint != own.fingerprint {
            let saved = format!(
                "another version, or other files, args or options (fingerprint {})",
                self.fingerprint
            );
            (saved, format!("fingerprint {}", own.fingerprint))
        } else if self.seed != own.seed {
            (format!("seed={}", self.seed), format!("seed={}", own.seed))
        } else if self.shuffle != own.shuffle {
            (shuffle(self.shuffle), shuffle(own.shuffle))
        } else if own.samples.is_some() && (self.position.is_none() || self.position > own.samples)
        {
            (format!("position {}", self.position.unwrap_or(0)), extent(own))
        } else {
            return Ok(());
        };
        Err(Error::StateMismatch(format!(
            "the state was saved with {saved}, but this loader has {now}; restore that, or go on \
             without the state by calling set_epoch({})",
            self.epoch
        )))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Place {
    #[default]
    Start,
    Position(u64),
    /// A number of steps, which becomes a position once the ranks are known.
    Step(u64),
    /// Some batches have been handed over, out of order.
    Scattered,
    End,
}

/// What the next pass makes of the place.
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
    pub(crate) epoch: u64,
    pub(crate) place: Place,
    intent: Intent,
    /// Counts the user's moves. A pass from before the last one no longer moves the cursor.
    pub(crate) generation: u64,
    pub(crate) warned: bool,
}

impl Cursor {
    fn put(&mut self, epoch: u64, place: Place, intent: Intent) {
        (self.epoch, self.place, self.intent) = (epoch, place, intent);
        self.generation += 1;
    }

    pub(crate) fn set_epoch(&mut self, epoch: u64, step: Option<u64>) {
        // Frameworks set the epoch before each pass, also the one that resumes.
        let pending = epoch == self.epoch && self.intent != Intent::Restart;
        let place = step.map_or(if pending { self.place } else { Place::Start }, Place::Step);
        self.put(epoch, place, Intent::Exact);
    }

    pub(crate) fn load(&mut self, state: &State) {
        let place = match state.position {
            Some(0) => Place::Start,
            Some(position) if state.position != state.samples => Place::Position(position),
            _ => Place::End,
        };
        self.put(state.epoch, place, Intent::Resume);
    }

    /// Where a pass would start now.
    pub(crate) fn upcoming(&self) -> (u64, Place) {
        match (self.intent, self.place) {
            (Intent::Restart | Intent::Resume, Place::End) => {
                (self.epoch.wrapping_add(1), Place::Start)
            }
            (Intent::Restart, _) => (self.epoch, Place::Start),
            (_, place) => (self.epoch, place),
        }
    }

    /// Whether a pass would now repeat batches that an earlier one has handed over.
    pub(crate) fn would_repeat(&self) -> bool {
        self.intent == Intent::Restart && !matches!(self.place, Place::Start | Place::End)
    }

    /// A pass has got to `place`.
    pub(crate) fn reach(&mut self, generation: u64, epoch: u64, place: Place) {
        if generation == self.generation {
            (self.epoch, self.place, self.intent) = (epoch, place, Intent::Restart);
        }
    }
}
