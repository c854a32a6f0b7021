//! The streams of one pool that want a shard, in the order in which they are to get one.
//!
//! Worker time is shared between clients by weight, then equally between a client's jobs, and then
//! between a job's streams. At each level the next turn goes to the member that has had least. One
//! that was idle starts level with that level's clock, so it cannot save up.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{Account, StreamId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Its reader is short of batches.
    Short,
    /// Its reader is the slower side, or it leads its cohort.
    Ahead,
    /// It has so many batches that a switch of epoch for its sake would not pay.
    Stocked,
}

/// Within a job, the least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub tier: Tier,
    pub served: Duration,
    pub stream: StreamId,
    pub epoch: u64,
    pub account: Account,
}

/// The worker time of whoever had the last turn.
#[derive(Clone, Copy, Debug, Default)]
struct Clock(Duration);

impl Clock {
    /// Returns where a turn starts for a member that has had `served`. The clock waits for the
    /// `first` in line if that is passed over, which so keeps what it is owed.
    fn start(&mut self, first: Option<(Tier, Duration)>, served: Duration) -> Duration {
        let first = first.filter(|(tier, _)| *tier == Tier::Short);
        self.0 = self.0.max(first.map_or(served, |(_, served)| served));
        served.max(self.0)
    }

    fn lead(self, served: Duration, other: Duration) -> Duration {
        served.saturating_sub(other.max(self.0))
    }
}

#[derive(Debug, Default)]
struct Member<T> {
    /// The best of its streams', if any wants a shard.
    tier: Option<Tier>,
    served: Duration,
    inner: T,
}

/// The clients of a pool, or the jobs of a client.
#[derive(Debug, Default)]
struct Level<T> {
    members: BTreeMap<u64, Member<T>>,
    order: BTreeSet<(Tier, Duration, u64)>,
    clock: Clock,
}

impl<T: Default> Level<T> {
    fn change<R>(&mut self, id: u64, change: impl FnOnce(&mut Member<T>) -> R) -> R {
        let member = self.members.entry(id).or_default();
        let place = |member: &Member<T>| member.tier.map(|tier| (tier, member.served, id));
        let old = place(member);
        let result = change(member);
        if old != place(member) {
            if let Some(old) = old {
                self.order.remove(&old);
            }
            self.order.extend(place(member));
        }
        result
    }

    fn first(&self) -> Option<(Tier, Duration)> {
        self.order.first().map(|&(tier, served, _)| (tier, served))
    }

    fn in_turn(&self) -> impl Iterator<Item = &T> {
        self.order.iter().map(|(.., id)| &self.members[id].inner)
    }

    fn start_turn(&mut self, id: u64, time: Duration) {
        let start = self.clock.start(self.first(), self.members[&id].served);
        self.change(id, |member| member.served = start + time);
    }

    fn lead(&self, id: u64, other: u64) -> Duration {
        self.clock.lead(self.members[&id].served, self.members[&other].served)
    }
}

#[derive(Debug, Default)]
struct Job {
    all: BTreeSet<Rank>,
    by_epoch: BTreeSet<(u64, Rank)>,
    clock: Clock,
    /// Its streams, whether or not they want a shard.
    open: u64,
}

impl Job {
    fn first_in(&self, epoch: u64) -> Option<Rank> {
        let (tier, account) = (Tier::Short, Account::default());
        let least = Rank { tier, served: Duration::ZERO, stream: StreamId(0), epoch, account };
        let (_, first) = self.by_epoch.range((epoch, least)..).next()?;
        Some(*first).filter(|first| first.epoch == epoch)
    }
}

#[derive(Debug, Default)]
pub struct Queue(Level<Level<Job>>);

impl Queue {
    fn change<R>(&mut self, account: Account, change: impl FnOnce(&mut Job) -> R) -> R {
        self.0.change(account.client, |client| {
            let result = client.inner.change(account.job, |job| {
                let result = change(&mut job.inner);
                job.tier = job.inner.all.first().map(|first| first.tier);
                result
            });
            client.tier = client.inner.first().map(|(tier, _)| tier);
            result
        })
    }

    pub fn open(&mut self, account: Account) {
        self.change(account, |job| job.open += 1);
    }

    pub fn close(&mut self, account: Account) {
        self.change(account, |job| job.open -= 1);
    }

    /// Not at once when a job's last stream closes, since its next may be about to open.
    pub fn forget_ended_jobs(&mut self) {
        self.0.members.retain(|_, client| {
            client.inner.members.retain(|_, job| job.inner.open > 0);
            !client.inner.members.is_empty()
        });
    }

    pub fn replace(&mut self, old: Option<Rank>, new: Option<Rank>) {
        let Some(Rank { account, .. }) = old.or(new).filter(|_| old != new) else { return };
        self.change(account, |job| {
            if let Some(old) = old {
                job.all.remove(&old);
                job.by_epoch.remove(&(old.epoch, old));
            }
            if let Some(new) = new {
                job.all.insert(new);
                job.by_epoch.insert((new.epoch, new));
            }
        });
    }

    /// Charges a shard to the job and the client of a stream that has had `served`, and returns what
    /// that stream has had with it.
    pub fn charge(&mut self, account: Account, served: Duration, time: Duration) -> Duration {
        self.0.start_turn(account.client, time / account.weight.get());
        self.0.change(account.client, |client| client.inner.start_turn(account.job, time));
        self.change(account, |job| {
            let first = job.all.first().map(|first| (first.tier, first.served));
            job.clock.start(first, served) + time
        })
    }

    /// A shard that was `charged` in advance has turned out to take another time.
    pub fn correct(&mut self, account: Account, charged: Duration, took: Duration) {
        let weight = account.weight.get();
        self.0.change(account.client, |client| {
            client.served = (client.served + took / weight).saturating_sub(charged / weight);
            client.inner.change(account.job, |job| {
                job.served = (job.served + took).saturating_sub(charged);
            });
        });
    }

    fn jobs_in_turn(&self) -> impl Iterator<Item = &Job> {
        self.0.in_turn().flat_map(Level::in_turn)
    }

    pub fn first(&self) -> Option<Rank> {
        self.jobs_in_turn().next()?.all.first().copied()
    }

    pub fn first_in(&self, epoch: u64) -> Option<Rank> {
        self.jobs_in_turn().filter_map(|job| job.first_in(epoch)).min_by_key(|rank| rank.tier)
    }

    /// How much more worker time one stream has had than another, at the level where they part.
    pub fn lead(&self, rank: Rank, other: Rank) -> Duration {
        let (own, theirs) = (rank.account, other.account);
        let jobs = &self.0.members[&own.client].inner;
        if own.client != theirs.client {
            self.0.lead(own.client, theirs.client)
        } else if own.job != theirs.job {
            jobs.lead(own.job, theirs.job)
        } else {
            jobs.members[&own.job].inner.clock.lead(rank.served, other.served)
        }
    }
}
