//! Where the streams of each cohort are, so that one that leads can let the others catch up.
//!
//! Only a stream that is short of batches and could use a worker is a member here. So a stalled
//! one is not waited for.

use std::collections::BTreeSet;

use super::{PoolId, StreamId};

/// In multiples of the slack. A stream that is further behind is another job, and is not waited
/// for.
const REACH: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub cohort: (PoolId, u64),
    /// Of its next shard.
    pub position: u64,
    pub stream: StreamId,
}

impl Member {
    /// Sorts before all of its cohort that are at `position`.
    fn first_at(self, position: u64) -> Self {
        Self { position, stream: StreamId(0), ..self }
    }
}

#[derive(Debug, Default)]
pub struct Cohorts {
    members: BTreeSet<Member>,
    /// Those that led when they were last ranked.
    leaders: BTreeSet<Member>,
}

impl Cohorts {
    /// Returns whether it leads.
    pub fn add(&mut self, member: Member, slack: u64) -> bool {
        let position_after = |lead: u64| member.position.saturating_add(1).saturating_sub(lead);
        let from = member.first_at(position_after(slack.saturating_mul(REACH)));
        let to = member.first_at(position_after(slack));
        let leads = self.members.range(from..to).next().is_some();
        self.members.insert(member);
        if leads {
            self.leaders.insert(member);
        }
        leads
    }

    pub fn remove(&mut self, member: Member) {
        self.members.remove(&member);
        self.leaders.remove(&member);
    }

    /// The leader that is first to go on when this member has left its position.
    pub fn leader_after(&self, member: Member) -> Option<StreamId> {
        let leader = self.leaders.range(member.first_at(member.position)..).next()?;
        (leader.cohort == member.cohort).then_some(leader.stream)
    }
}
