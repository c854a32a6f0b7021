//! What a pass asks the server for, for each kind of read.

use std::sync::Arc;

use shardfeed_proto::v1::{self, Deal, Indices, Queue, ReadRequest};

use crate::{Error, Ranks, Tail, cursor::EpochPosition, missing::Missing, ranks::Schedule};

#[derive(Clone, Debug)]
pub(crate) enum ReadKind {
    Positions(Schedule),
    /// This rank's turns at an iterable dataset's batches.
    Turns(Deal),
    /// Whatever a shared queue has next. The deal is for an iterable dataset.
    Queue(Queue, Box<ReadKind>),
    /// Batches whose keys the trainer supplies as it goes.
    Supplied,
    /// Some of those, from this step on, as a server is asked for them.
    Indices(u64, Arc<[Indices]>),
}

impl ReadKind {
    pub fn turns(first: u64, ranks: Ranks, tail: Tail) -> Result<Self, Error> {
        let (rank, world_size) = ranks.get();
        let tail = match tail {
            Tail::Spread if world_size > 1 => {
                return Err(Error::Invalid(format!(
                    "an iterable dataset's last batches cannot be spread over {world_size} ranks; \
                     pass tail=\"drop\" to leave them out, tail=\"pad\" to repeat some, or \
                     tail=\"uneven\" to let ranks differ by a step"
                )));
            }
            Tail::Spread | Tail::Uneven => v1::Tail::Uneven,
            Tail::Drop => v1::Tail::Drop,
            Tail::Pad => v1::Tail::Pad,
        };
        Ok(Self::Turns(Deal { first, rank, world_size, tail: tail.into() }))
    }

    /// `None` if only the server's `End` tells.
    pub fn steps(&self) -> Option<u64> {
        match self {
            Self::Positions(schedule) => Some(schedule.steps()),
            Self::Indices(first, batches) => Some(first + batches.len() as u64),
            Self::Turns(_) | Self::Queue(..) | Self::Supplied => None,
        }
    }

    pub fn all_steps(&self) -> Missing {
        Missing::all(self.steps().unwrap_or(u64::MAX))
    }

    /// Whether other ranks count on this one to take every step.
    pub fn is_lockstep(&self) -> bool {
        matches!(self, Self::Positions(schedule) if schedule.lockstep)
    }

    pub fn is_queue(&self) -> bool {
        matches!(self, Self::Queue(..))
    }

    /// Where the ranks are after this many steps, taken in order.
    pub fn position_after(&self, steps: u64) -> EpochPosition {
        match self {
            Self::Positions(schedule) => EpochPosition::At(schedule.position_after(steps)),
            Self::Turns(deal) => EpochPosition::At(deal.first + steps * u64::from(deal.world_size)),
            Self::Queue(..) | Self::Supplied | Self::Indices(..) => EpochPosition::Scattered,
        }
    }

    /// Completes a request so that it asks for the missing steps.
    pub fn ask(&self, base: &ReadRequest, missing: &Missing) -> ReadRequest {
        match self {
            Self::Positions(schedule) => {
                let runs = missing.ranges().flat_map(|steps| schedule.runs(steps)).collect();
                ReadRequest { runs, batch_size: 0, ..base.clone() }
            }
            Self::Turns(deal) => {
                let first = deal.first + missing.first().unwrap_or(0) * u64::from(deal.world_size);
                ReadRequest { deal: Some(Deal { first, ..*deal }), ..base.clone() }
            }
            Self::Queue(queue, whole) => {
                ReadRequest { queue: Some(queue.clone()), ..whole.ask(base, &whole.all_steps()) }
            }
            Self::Supplied => base.clone(),
            Self::Indices(first, batches) => {
                let batch = |step: u64| batches[(step - first) as usize].clone();
                ReadRequest {
                    indices: missing.ranges().flatten().map(batch).collect(),
                    ..base.clone()
                }
            }
        }
    }
}
