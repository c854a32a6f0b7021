//! Gives steps a home replica that does not depend on any pace, so that all who read them ask the same
//! one. That replica then decodes a window once for all ranks, or makes a batch once for all jobs.

use std::ops::Range;

use super::{Candidate, ReplicaId, Spread};
use crate::missing::Missing;

/// A span of shared batches has at most so many runs of steps.
const MOST_RUNS: usize = 16;

/// Of a window, or of a run of shared batches, by its number. Those of a replica that is resting go
/// to the others in turn.
pub(super) fn home(number: u64, awake: &[Candidate], all: &[Candidate]) -> ReplicaId {
    let nth = |of: &[Candidate], number: u64| of[(number % of.len() as u64) as usize].id;
    let own = nth(all, number);
    if awake.iter().any(|one| one.id == own) { own } else { nth(awake, number / all.len() as u64) }
}

impl Spread {
    /// The first of the steps within `bounds` that are to do and whose home is this replica.
    pub(super) fn homed(
        &self,
        replica: ReplicaId,
        mut bounds: Range<u64>,
        (awake, all): (&[Candidate], &[Candidate]),
    ) -> Missing {
        // Enough for a replica's workers. Rounded, so that jobs agree though one has seen a worker less.
        let workers = all.iter().map(|one| one.workers).max().unwrap_or(0).next_power_of_two();
        let length = 2 * self.share_of(workers);
        let (mut steps, mut runs) = (Missing::default(), 0);
        while runs < MOST_RUNS
            && let Some(todo) = self.todo.first_within(bounds.clone())
        {
            let place = self.steps_behind + todo.start;
            bounds.start = todo.end.min(todo.start + (length - place % length));
            if home(place / length, awake, all) == replica {
                steps.insert(todo.start..bounds.start);
                runs += 1;
            }
        }
        steps
    }
}
