//! One description of a dataset, out of those of all its replicas.

use std::time::{Duration, Instant};

use shardfeed_proto::v1::DescribeResponse;

use super::{
    fleet::Health,
    preference::choose_revision,
    view::{Replica, ReplicaView},
};
use crate::{Error, background::Reporter};

const POLL: Duration = Duration::from_millis(100);
/// How long the other replicas get to answer once one is ready, so that all have a vote.
const VOTING: Duration = Duration::from_secs(1);

/// Ranks that see the same replicas elect the same fingerprint.
pub async fn vote<T>(
    view: &mut ReplicaView,
    reporter: &Reporter<T>,
) -> Result<(DescribeResponse, usize), Error> {
    let mut opened = None;
    loop {
        let replicas = view.usable(reporter);
        let all_heard = {
            let state = view.fleet.state();
            state.names.iter().all(|name| name.checked.is_some())
                && state.members.iter().all(|m| m.checked.is_some())
        };
        let votes = |one: &&Replica| {
            replicas
                .iter()
                .filter(|other| other.dataset().fingerprint == one.dataset().fingerprint)
                .count()
        };
        // Of equals, this gives the last.
        match replicas.iter().rev().max_by_key(votes) {
            None => view.endure(reporter)?,
            Some(elected)
                if all_heard || opened.get_or_insert_with(Instant::now).elapsed() > VOTING =>
            {
                view.keep_to(&elected.dataset().fingerprint);
                let revision = choose_revision(&view.usable(reporter), "");
                let mut answer = (*elected.answer).clone();
                answer.dataset.get_or_insert_default().revision = revision;
                return Ok((answer, replicas.len()));
            }
            Some(_) => {}
        }
        view.pause(POLL).await;
    }
}

/// Asks the replicas afresh, and joins their workers and deaths.
pub async fn gather<T>(
    view: &mut ReplicaView,
    reporter: &Reporter<T>,
) -> Result<DescribeResponse, Error> {
    let (fleet, asked) = (view.fleet.clone(), Instant::now());
    for member in fleet.state().members.iter_mut().filter(|member| member.channel.is_some()) {
        member.due = Some(asked);
    }
    loop {
        view.pause(POLL).await;
        view.usable(reporter);
        {
            let mut state = fleet.state();
            let mut answered: Vec<_> =
                state.members.iter_mut().filter(|m| m.channel.is_some()).collect();
            // A probe that was under way may have missed what has just happened.
            let stale = answered.iter_mut().filter(|member| member.checked < Some(asked));
            if stale.map(|member| member.due = Some(asked)).count() > 0 {
                continue;
            }
            let serving = answered.iter().filter(|member| {
                !matches!(member.health, Health::Refusing(Error::StateMismatch(_)))
            });
            let mut answers: Vec<_> = serving.flat_map(|member| member.backends.clone()).collect();
            answers.sort_by_key(|answer| answer.last_death.map(|id| id.instance));
            answers.dedup_by_key(|answer| answer.last_death.map(|id| id.instance));
            if let Some(first) = answers.first() {
                let mut deaths = Vec::from(std::mem::take(&mut state.deaths_told));
                deaths.append(&mut state.deaths);
                let mut all = DescribeResponse { deaths, ..(**first).clone() };
                let workers = answers
                    .iter()
                    .flat_map(|answer| &answer.dataset)
                    .flat_map(|d| d.workers.clone());
                all.dataset.get_or_insert_default().workers = workers.collect();
                return Ok(all);
            }
        }
        view.endure(reporter)?;
    }
}
