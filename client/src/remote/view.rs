//! Which replicas a call can use, what the user is told of the others, and when to give up.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use shardfeed_proto::v1::{
    Dataset, DescribeResponse, Failure, Feature, FingerprintMismatch, failure,
};

use super::{
    fleet::{Fleet, Health, Member, State},
    spread::ReplicaId,
};
use crate::{
    Error, Warning,
    background::Reporter,
    dial::{Channel, unavailable},
};

/// A restart that is over sooner is not worth a warning.
const WARN_AFTER: Duration = Duration::from_secs(1);
/// How long a dataset may be building before the user is told what the wait is for.
const SLOW_BUILD: Duration = Duration::from_secs(10);

/// One that is up, and has the right dataset.
#[derive(Clone)]
pub struct Replica {
    pub id: ReplicaId,
    pub channel: Channel,
    pub answer: Arc<DescribeResponse>,
}

impl Replica {
    /// One for each server behind the member, if it has answered. Which of them a call reaches is up to
    /// its proxy.
    pub fn all_of(member: &Member) -> impl Iterator<Item = Self> {
        (0..member.backends.len() as u64).filter_map(|slot| {
            let (channel, answer) = (member.channel.clone()?, member.answer.clone()?);
            Some(Self { id: member.id.with_slot(slot), channel, answer })
        })
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.dataset().features().any(|own| own == feature)
    }

    pub fn dataset(&self) -> &Dataset {
        self.answer.dataset.as_ref().expect("a probe fills it in")
    }

    /// Tells servers apart, under whichever addresses they are reached.
    pub fn instance(&self) -> u64 {
        self.answer.last_death.unwrap_or_default().instance ^ self.id.slot()
    }
}

/// One call's view of the fleet.
pub struct ReplicaView {
    pub fleet: Arc<Fleet>,
    dataset: String,
    /// Empty while any will do.
    fingerprint: String,
    timeout: Duration,
    /// Since when nothing has been heard, and whether that has been warned of.
    outage: Option<(Instant, bool)>,
    building: Option<(Instant, bool)>,
}

impl ReplicaView {
    pub fn new(fleet: Arc<Fleet>, dataset: &str, fingerprint: &str, timeout: Duration) -> Self {
        let (dataset, fingerprint) = (dataset.into(), fingerprint.into());
        Self { fleet, dataset, fingerprint, timeout, outage: None, building: None }
    }

    pub fn keep_to(&mut self, fingerprint: &str) {
        self.fingerprint = fingerprint.into();
    }

    /// In the order of the addresses, and each server once. Warns of those that are left out.
    pub fn usable<T>(&self, reporter: &Reporter<T>) -> Vec<Replica> {
        self.fleet.tend(&self.dataset);
        let (mut state, mut usable) = (self.fleet.state(), Vec::<Replica>::new());
        for member in &mut state.members {
            let (Health::Up, Some(replica)) = (&member.health, Replica::all_of(member).next())
            else {
                continue;
            };
            let Dataset { name, fingerprint, .. } = replica.dataset();
            if !self.fingerprint.is_empty() && *fingerprint != self.fingerprint {
                let (dataset, expected, actual) =
                    (name.clone(), self.fingerprint.clone(), fingerprint.clone());
                let mismatch = failure::Kind::FingerprintMismatch(FingerprintMismatch {
                    dataset,
                    expected,
                    actual,
                });
                member.set(Health::Refusing(Failure::from(mismatch).into()));
            } else if usable.iter().all(|known| known.instance() != replica.instance()) {
                usable.extend(Replica::all_of(member));
            }
        }
        if !usable.is_empty() {
            warn_of_the_rest(&mut state, reporter);
        }
        usable
    }

    /// A replica has been heard from, or a call to one is open.
    pub fn reset(&mut self) {
        (self.outage, self.building) = (None, None);
    }

    /// Call while no replica serves. It fails once there is no more reason to wait.
    pub fn endure<T>(&mut self, reporter: &Reporter<T>) -> Result<(), Error> {
        let (mut state, now) = (self.fleet.state(), Instant::now());
        if self.outage.is_none() {
            let troubled = state.members.iter_mut().filter(|m| !matches!(m.health, Health::Up));
            troubled.for_each(|member| member.due = Some(now));
        }
        let (since, warned) = self.outage.get_or_insert((now, false));
        let members: Vec<_> = state.members.iter().filter(|m| matters(&state, m)).collect();
        if let Some(member) =
            members.iter().find(|member| matches!(member.health, Health::Starting))
        {
            // A server that answers is not away, so a build may take any time.
            *since = member.checked.unwrap_or(now).max(*since);
            let (began, warned) = self.building.get_or_insert((now, false));
            if now - *began > SLOW_BUILD && !std::mem::replace(warned, true) {
                let name =
                    member.answer.iter().flat_map(|answer| &answer.dataset).map(|d| &d.name).next();
                reporter.warn(Warning::Other(format!(
                    "waiting for {} to build {:?}",
                    member.label,
                    name.unwrap_or(&self.dataset)
                )));
            }
            return Ok(());
        }
        // What was found before the outage may be out of date. One that is up may yet refuse reads.
        let is_fresh = |m: &&Member| m.checked >= Some(*since) || matches!(m.health, Health::Up);
        if !members.iter().all(is_fresh) || state.names.iter().any(|name| name.checked.is_none()) {
            return Ok(());
        }
        let refusals = members.iter().filter_map(|member| match &member.health {
            Health::Refusing(error) => Some(error),
            _ => None,
        });
        let (refusals, over): (Vec<_>, _) = (refusals.collect(), now - *since >= self.timeout);
        let denied = refusals.iter().find(|error| matches!(error, Error::Unauthenticated(_)));
        let mismatch = refusals.iter().find(|error| matches!(error, Error::StateMismatch(_)));
        let final_word =
            mismatch.or(refusals.first()).filter(|_| over || refusals.len() == members.len());
        if let Some(&error) = denied.or(final_word) {
            return Err(error.clone());
        }

        let Some(causes) = causes(&self.fleet, &state, &members) else { return Ok(()) };
        if over {
            return Err(unavailable(&causes, self.timeout));
        }
        if now - *since >= WARN_AFTER && !std::mem::replace(warned, true) {
            reporter.warn(Warning::Other(format!("{causes}; trying for up to {:?}", self.timeout)));
        }
        Ok(())
    }

    /// Waits for news of a replica, or for the next probe to be due.
    pub async fn pause(&self, at_most: Duration) {
        let changed = self.fleet.changed.notified();
        let due = self
            .fleet
            .state()
            .members
            .iter()
            .filter_map(|member| member.due)
            .filter(|&at| at > Instant::now())
            .min();
        let until = due.into_iter().fold(Instant::now() + at_most, Instant::min);
        self.fleet.tend(&self.dataset);
        let _ = tokio::time::timeout_at(until.into(), changed).await;
    }
}

/// A name such as `localhost` has an address of each family, and a server may listen on only one.
fn matters(state: &State, member: &Member) -> bool {
    let answers = |m: &Member| m.answer.is_some() || matches!(m.health, Health::Refusing(_));
    let stands_in = |other: &Member| {
        other.name == member.name && other.is_ipv6() != member.is_ipv6() && answers(other)
    };
    answers(member) || member.checked.is_none() || !state.members.iter().any(stands_in)
}

fn causes(fleet: &Fleet, state: &State, members: &[&Member]) -> Option<String> {
    let names = state.names.iter().zip(&fleet.connection.addresses);
    let unknown = names.filter_map(|(name, address)| Some((address, name.error.as_ref()?)));
    let away = members.iter().filter_map(|member| match &member.health {
        Health::Away(cause) => Some((&member.label, cause)),
        _ => None,
    });
    let causes =
        away.chain(unknown).take(3).map(|(who, cause)| format!("cannot reach {who}: {cause}"));
    causes.reduce(|all, next| format!("{all}; {next}"))
}

fn warn_of_the_rest<T>(state: &mut State, reporter: &Reporter<T>) {
    for index in 0..state.members.len() {
        let member = &state.members[index];
        let kind = Some(std::mem::discriminant(&member.health));
        let news = member.trouble.filter(|(_, warned)| *warned != kind && matters(state, member));
        let Some((since, _)) = news else { continue };
        let label = &member.label;
        let text = match &member.health {
            // It has been tried afresh, and not only through a connection that may have been old.
            Health::Away(cause) if member.checked >= Some(since) => {
                format!("cannot reach {label}: {cause}; going on with the other replicas")
            }
            Health::Refusing(error) => {
                format!(
                    "leaving out the replica {label}: {}",
                    error.to_string().lines().next().unwrap_or_default()
                )
            }
            _ => continue,
        };
        state.members[index].trouble = Some((since, kind));
        reporter.warn(Warning::Other(text));
    }
}
