//! A loader's saved state.

use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardfeed_proto::v1::Bookmark;

use crate::{Error, Mix};

const STATE_VERSION: u64 = 1;
/// Of a state that has a mix.
const MIX_STATE_VERSION: u64 = 2;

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
    /// For an iterable dataset with a state of its own: a [`Bookmark`] in Base64. It only saves time,
    /// so a release that does not know it still resumes rightly.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bookmark: Option<String>,
    /// For a dataset of parts, or with an `epoch_size`. `samples` is then the size of an epoch, and the
    /// parts have the fingerprints.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mix: Option<Mix>,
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
            bookmark: None,
            mix: None,
        }
    }

    pub(crate) fn with_mix(self, (mix, epoch_size): (Mix, u64)) -> Self {
        let (version, fingerprint) = (MIX_STATE_VERSION, String::new());
        Self { version, fingerprint, samples: Some(epoch_size), mix: Some(mix), ..self }
    }

    pub(crate) fn with_bookmark(self, bookmark: Option<&Bookmark>) -> Self {
        let mut bookmark = bookmark.cloned().unwrap_or_default();
        // A replay from a saved state is not checked: `load` and `connect` lay a batch out differently.
        for lane in bookmark.lanes.iter_mut().filter(|lane| lane.state.is_empty()) {
            lane.digest = None;
        }
        let is_useful = bookmark.lanes.iter().any(|lane| !lane.state.is_empty());
        Self {
            bookmark: is_useful.then(|| BASE64_STANDARD.encode(bookmark.encode_to_vec())),
            ..self
        }
    }

    /// `None` also if the position has been moved back before it.
    pub(crate) fn decode_bookmark(&self) -> Result<Option<Bookmark>, Error> {
        let Some(text) = &self.bookmark else { return Ok(None) };
        let bytes = BASE64_STANDARD.decode(text).ok();
        let bookmark =
            bytes.and_then(|bytes| Bookmark::decode(&bytes[..]).ok()).ok_or_else(|| {
                Error::StateMismatch(
                    "the state's bookmark is damaged; it still loads without that key".into(),
                )
            })?;
        let batches =
            bookmark.lanes.iter().fold(0, |sum: u64, lane| sum.saturating_add(lane.batches));
        Ok((Some(batches) <= self.position).then_some(bookmark))
    }

    pub fn from_json(json: &str) -> Result<Self, Error> {
        let invalid =
            |e| Error::StateMismatch(format!("this is not a shardfeed loader's state: {e}"));
        let value: Value = serde_json::from_str(json).map_err(invalid)?;
        match value.get("version").and_then(Value::as_u64) {
            Some(version) if version > MIX_STATE_VERSION => Err(Error::StateMismatch(format!(
                "the state has format version {version}, and this shardfeed reads up to \
                 {MIX_STATE_VERSION}; upgrade it"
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
        let kind = |state: &Self| {
            if state.mix.is_some() {
                "parts or an epoch_size"
            } else {
                "no parts and no epoch_size"
            }
        };
        let (saved, now) = if self.mix.is_some() != own.mix.is_some() {
            (kind(self).into(), kind(own).into())
        } else if self.mix.is_some() && self.samples != own.samples {
            let size = |state: &Self| format!("epoch_size={}", state.samples.unwrap_or(0));
            (size(self), size(own))
        } else if (self.samples, self.batching) != (own.samples, own.batching) {
            (extent(self), extent(own))
        } else if self.fingerprint != own.fingerprint {
            let saved = format!(
                "another version, or other files, args, options, split or filter (fingerprint {})",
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
