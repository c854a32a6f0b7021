//! Which positions of an epoch each rank takes at each step.
//!
//! Saved states rely on this arithmetic, and golden vectors pin it.

use std::{ops::Range, str::FromStr};

use serde::{Deserialize, Serialize};
use shardfeed_proto::v1::Run;

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranks {
    rank: u64,
    world_size: u64,
}

impl Ranks {
    pub const ALONE: Self = Self { rank: 0, world_size: 1 };

    pub fn new(rank: u32, world_size: u32) -> Result<Self, Error> {
        if rank >= world_size {
            return Err(Error::Invalid(format!(
                "there is no rank {rank} in a world of {world_size}"
            )));
        }
        Ok(Self { rank: rank.into(), world_size: world_size.into() })
    }

    pub(crate) fn get(self) -> (u32, u32) {
        (self.rank as u32, self.world_size as u32)
    }

    pub(crate) fn first(self) -> Self {
        Self { rank: 0, ..self }
    }
}

/// What becomes of the samples that do not fill a last step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tail {
    /// They are shared out evenly. Every rank takes as many steps, and every sample comes once.
    #[default]
    Spread,
    /// They are left out.
    Drop,
    /// The step is filled up with the epoch's first samples.
    Pad,
    /// They go to the lowest ranks in whole batches, and the other ranks take one step less.
    Uneven,
}

impl FromStr for Tail {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "spread" => Ok(Self::Spread),
            "drop" => Ok(Self::Drop),
            "pad" => Ok(Self::Pad),
            "uneven" => Ok(Self::Uneven),
            _ => Err(Error::Invalid(format!(
                "tail must be \"spread\", \"drop\", \"pad\" or \"uneven\", not {name:?}"
            ))),
        }
    }
}

/// One rank's steps, from some position to the end of the epoch.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    start: u64,
    length: u64,
    /// The steps in which every rank takes a whole batch.
    regular: Run,
    /// The up to two after those: this rank's positions, and where the step ends for all ranks.
    last: Vec<(Range<u64>, u64)>,
    /// Whether the ranks count on each other to take equally many steps.
    pub lockstep: bool,
    pub ranks: Ranks,
}

impl Schedule {
    pub fn new(
        positions: Range<u64>,
        batch_size: u64,
        ranks: Ranks,
        tail: Tail,
    ) -> Result<Self, Error> {
        let (Range { start, end: length }, Ranks { rank, world_size }) = (positions, ranks);
        let step = world_size * batch_size;
        let (mut count, rest) = ((length - start) / step, (length - start) % step);
        let rest_start = length - rest;

        // Equal slices of a step's positions, the lower ranks taking one more if some are over.
        let share = |from: u64, to: u64| {
            let (each, over) = ((to - from) / world_size, (to - from) % world_size);
            let first = from + rank * each + rank.min(over);
            (first..first + each + u64::from(rank < over), to)
        };
        let mut last = Vec::new();
        match tail {
            _ if rest == 0 => {}
            Tail::Drop => {}
            Tail::Pad => count += 1,
            Tail::Uneven if rank * batch_size >= rest => {}
            Tail::Uneven => {
                let first = rest_start + rank * batch_size;
                last.push((first..first + batch_size.min(length - first), length));
            }
            Tail::Spread if rest >= world_size => last.push(share(rest_start, length)),
            Tail::Spread if count > 0 && batch_size > 1 => {
                count -= 1;
                let border = length - world_size;
                last.extend([share(rest_start - step, border), share(border, length)]);
            }
            Tail::Spread => {
                return Err(Error::Invalid(format!(
                    "{} samples in batches of {batch_size} cannot give each of {world_size} ranks \
                     the same number of steps; pass tail=\"drop\" to leave out the last {rest}, \
                     tail=\"pad\" to repeat some, or tail=\"uneven\" to let ranks differ by a step",
                    length - start
                )));
            }
        }
        let first = start.saturating_add(rank * batch_size);
        let regular = Run { first, size: batch_size, stride: step, count };
        Ok(Self {
            start,
            length,
            regular,
            last,
            ranks,
            lockstep: world_size > 1 && tail != Tail::Uneven,
        })
    }

    pub fn steps(&self) -> u64 {
        self.regular.count + self.last.len() as u64
    }

    /// How many steps of this size the epoch has before the first.
    pub fn steps_behind(&self) -> u64 {
        self.start / self.regular.stride
    }

    pub fn start(&self) -> u64 {
        self.start
    }

    /// The position that all ranks together have reached after this many steps.
    pub fn position_after(&self, steps: u64) -> u64 {
        match steps.checked_sub(self.regular.count + 1) {
            _ if steps >= self.steps() => self.length,
            Some(index) => self.last[index as usize].1,
            None => self.start + steps * self.regular.stride,
        }
    }

    /// How many of this rank's batches lie wholly before a position.
    pub fn steps_before(&self, position: u64) -> u64 {
        let Run { first, size, stride, count } = self.regular;
        let regular = position.checked_sub(first + size).map_or(0, |room| room / stride + 1);
        regular.min(count) + self.last.iter().filter(|(own, _)| own.end <= position).count() as u64
    }

    /// The given steps, as the server is asked for them.
    pub fn runs(&self, steps: Range<u64>) -> impl Iterator<Item = Run> {
        let count = steps.end.min(self.regular.count).saturating_sub(steps.start);
        let regular = (count > 0).then(|| Run {
            first: self.regular.first + steps.start * self.regular.stride,
            count,
            ..self.regular
        });
        let last = self.last.iter().zip(self.regular.count..);
        regular.into_iter().chain(last.filter(move |(_, step)| steps.contains(step)).map(
            |((own, _), _)| Run {
                first: own.start,
                size: own.end - own.start,
                stride: 0,
                count: 1,
            },
        ))
    }
}

#[cfg(test)]
mod tests;
