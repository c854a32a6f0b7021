//! Where the lanes of a read are, and how a client is told that and tells it back.

use std::sync::Arc;

use shardfeed_proto::{
    channel::Checkpoint,
    v1::{self, Bookmark},
};

use crate::plan::{Digest, LanePosition};

/// So that the sum over all lanes, and the number of any item, fit in 64 bits.
const MAX_LANE_BATCHES: u64 = 1 << 40;

/// The form of the states that a reader is given, and gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Portable,
    /// Only for a trainer in this process.
    Pickled,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Positions {
    /// The lane that is next, unless it has ended.
    pub turn: u32,
    /// A lane that has not moved keeps its `Arc`.
    pub lanes: Vec<Arc<LanePosition>>,
    form: Form,
}

impl Positions {
    pub fn new(bookmark: Option<&Bookmark>, count: u32, form: Form) -> Result<Self, String> {
        let mut positions = Self::at_start(count as usize, form);
        let Some(bookmark) = bookmark else { return Ok(positions) };
        let fits = |lane: &v1::LanePosition| {
            lane.lane < count
                && lane.state_batches <= lane.batches
                && lane.batches < MAX_LANE_BATCHES
        };
        if bookmark.turn >= count || !bookmark.lanes.iter().all(fits) {
            return Err(format!("the bookmark is not one of a dataset with {count} lanes"));
        }
        positions.turn = bookmark.turn;
        for lane in &bookmark.lanes {
            positions.lanes[lane.lane as usize] = Arc::new(import(lane, form));
        }
        Ok(positions)
    }

    fn at_start(count: usize, form: Form) -> Self {
        Self { turn: 0, lanes: vec![Arc::default(); count], form }
    }

    pub fn rewound(&self) -> Self {
        Self::at_start(self.lanes.len(), self.form)
    }

    pub fn is_at_start(&self) -> bool {
        *self == self.rewound()
    }

    /// Of all lanes together.
    pub fn batches(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.batches).sum()
    }

    /// About the bytes that it holds beyond those of the position one batch before.
    pub fn cost(&self) -> u64 {
        let moved = &self.lanes[(self.turn as usize + self.lanes.len() - 1) % self.lanes.len()];
        let states = [&moved.pickled, &moved.next_portable].into_iter().flatten();
        (size_of_val(&self.lanes[..]) + states.map(|point| point.state.len()).sum::<usize>()) as u64
    }
}

fn import(lane: &v1::LanePosition, form: Form) -> LanePosition {
    let checkpoint = Checkpoint {
        batches: lane.state_batches,
        digest: lane.state_digest,
        state: lane.state.clone(),
        portable: form == Form::Portable,
    };
    let checkpoint = Some(checkpoint).filter(|point| !point.state.is_empty());
    let (pickled, portable) = match form {
        Form::Pickled => (checkpoint, None),
        Form::Portable => (None, checkpoint),
    };
    LanePosition {
        batches: lane.batches,
        ended: lane.ended,
        digest: lane.digest.map_or(Digest::Unknown, Digest::Claimed),
        pickled,
        portable,
        next_portable: None,
    }
}

fn export(lane: u32, position: &LanePosition, form: Form) -> v1::LanePosition {
    let LanePosition { batches, ended, digest, pickled, portable, .. } = position;
    let checkpoint = if form == Form::Pickled { pickled } else { portable };
    let Checkpoint { batches: state_batches, digest: state_digest, state, .. } =
        checkpoint.clone().unwrap_or_default();
    v1::LanePosition {
        lane,
        batches: *batches,
        ended: *ended,
        digest: digest.get(),
        state,
        state_batches,
        state_digest,
    }
}

/// What one reader has been told.
pub struct Bookmarks(Arc<Positions>);

impl Bookmarks {
    pub fn new(start: &Positions) -> Self {
        Self(Arc::new(start.clone()))
    }

    pub fn since_last(&mut self, now: Arc<Positions>) -> Bookmark {
        let before = std::mem::replace(&mut self.0, now.clone());
        let lanes = (0..).zip(now.lanes.iter().zip(&before.lanes));
        let moved = lanes.filter(|(_, (now, before))| !Arc::ptr_eq(now, before));
        let lanes =
            moved.map(|(lane, (position, _))| export(lane, position, before.form)).collect();
        Bookmark { turn: now.turn, lanes }
    }
}
