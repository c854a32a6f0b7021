//! The replicas behind a loader's addresses, and how each was when it was last asked.
//!
//! Nothing runs by itself: whoever waits calls [`Fleet::tend`], which starts the lookups and probes
//! that are due.

use std::{
    mem::Discriminant,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use shardfeed_proto::v1::{
    DatasetState, DeathId, DescribeRequest, DescribeResponse, WorkerDied,
    feed_service_client::FeedServiceClient,
};
use tokio::sync::Notify;
use tonic::{Response, Status, transport::Channel};

use super::spread::{Paces, ReplicaId};
use crate::{Connection, Error, Warning, dial::Failed, memory::Recycler};

pub const LOOKUP_INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Fleet {
    pub connection: Connection,
    pub recycler: Arc<Recycler>,
    /// Fires when a lookup or a probe has ended.
    pub changed: Notify,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
pub struct State {
    /// One for each address.
    pub names: Vec<Name>,
    pub members: Vec<Member>,
    /// Those that probes have heard of, and nobody has been told of yet.
    pub deaths: Vec<WorkerDied>,
    pub paces: Paces,
    joined: u64,
}

#[derive(Debug, Default)]
pub struct Name {
    /// When its latest lookup ended.
    pub checked: Option<Instant>,
    pub error: Option<String>,
    busy: bool,
}

#[derive(Debug)]
pub struct Member {
    pub id: ReplicaId,
    /// Its place among the addresses, and which of that name's it is.
    pub name: usize,
    target: String,
    pub label: String,
    pub health: Health,
    /// When the probe began that has found that.
    pub checked: Option<Instant>,
    pub channel: Option<Channel>,
    /// Its latest, if it has ever answered.
    pub answer: Option<Arc<DescribeResponse>>,
    pub last_death: Option<DeathId>,
    /// Since when it has served nothing, and which kind of trouble was last warned of.
    pub trouble: Option<(Instant, Option<Discriminant<Health>>)>,
    pub warned_of_revision: bool,
    pub due: Option<Instant>,
    busy: bool,
}

#[derive(Clone, Debug)]
pub enum Health {
    Unknown,
    Up,
    Starting,
    /// Trying again may help. The text is the cause.
    Away(String),
    /// It answers, and will not serve this loader as it is now.
    Refusing(Error),
}

impl Member {
    pub fn is_ipv6(&self) -> bool {
        self.target.starts_with('[')
    }

    /// Something that one of its reads has told.
    pub fn hear(&mut self, warning: &Warning) {
        if let Warning::Death(death) = warning {
            self.last_death = death.id;
        }
        // Its pool may be down for a while, or its dataset may have another revision.
        let lost_its_pool = matches!(warning, Warning::Death(death) if death.worker.is_none());
        if lost_its_pool || matches!(warning, Warning::Dataset(_)) {
            self.due = Some(Instant::now());
        }
    }

    pub fn set(&mut self, health: Health) {
        let now = Instant::now();
        let share = if matches!(health, Health::Starting) { 20 } else { 4 };
        self.due = match (&health, self.trouble) {
            (Health::Up, _) => None,
            // Its connection may be from before a restart, which says nothing about now.
            (Health::Away(_), None) => Some(now),
            (_, trouble) => {
                let pause = trouble.map_or(Duration::ZERO, |(since, _)| (now - since) / share);
                Some(now + pause.clamp(Duration::from_millis(10), LONGEST_PAUSE))
            }
        };
        if !matches!(health, Health::Up) {
            self.trouble.get_or_insert((now, None));
        }
        self.health = health;
    }
}

impl Fleet {
    pub fn new(connection: Connection) -> Self {
        let names = connection.addresses.iter().map(|_| Name::default()).collect();
        let state = Mutex::new(State { names, ..State::default() });
        Self { connection, recycler: Arc::default(), changed: Notify::new(), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Does nothing if the replica has left the list.
    pub fn with(&self, id: ReplicaId, change: impl FnOnce(&mut Member)) {
        if let Some(member) = self.state().members.iter_mut().find(|member| member.id == id) {
            change(member);
        }
    }

    pub fn tend(self: &Arc<Self>, dataset: &str) {
        let (mut state, now) = (self.state(), Instant::now());
        let any_up = state.members.iter().any(|member| matches!(member.health, Health::Up));
        let interval = if any_up { LOOKUP_INTERVAL } else { LONGEST_PAUSE };
        for (index, name) in state.names.iter_mut().enumerate() {
            if !name.busy && name.checked.is_none_or(|at| now - at >= interval) {
                name.busy = true;
                tokio::spawn(self.clone().look_up(index));
            }
        }
        for member in
            state.members.iter_mut().filter(|m| !m.busy && m.due.is_some_and(|at| at <= now))
        {
            member.busy = true;
            let request = DescribeRequest {
                dataset: dataset.into(),
                deaths_after: member.last_death,
                windows_of: None,
            };
            let (place, channel) = ((member.name, member.target.clone()), member.channel.clone());
            tokio::spawn(self.clone().probe(member.id, place, channel, request));
        }
    }

    async fn look_up(self: Arc<Self>, name: usize) {
        let address = &self.connection.addresses[name];
        let find = async {
            if address.starts_with("unix:") || address.parse::<SocketAddr>().is_ok() {
                return Ok(vec![address.clone()]);
            }
            let found = tokio::net::lookup_host(address).await;
            let mut found: Vec<_> =
                found.map_err(|error| Failed::ForNow(error.to_string()))?.collect();
            found.sort_unstable();
            Ok(found.iter().map(SocketAddr::to_string).collect())
        };
        let found = self.connection.in_time(find).await;

        let (mut state, now) = (self.state(), Instant::now());
        let mut error = None;
        match found {
            // The name server may be what has failed, so those that are known stay.
            Err(failed) => error = Some(failed.to_string()),
            Ok(targets) => {
                state
                    .members
                    .retain(|member| member.name != name || targets.contains(&member.target));
                for target in targets {
                    state.join(name, address, target, now);
                }
                state.members.sort_by_key(|member| member.name);
                let State { paces, members, .. } = &mut *state;
                paces.retain(|&id, _| members.iter().any(|member| member.id == id));
            }
        }
        state.names[name] = Name { checked: Some(now), error, busy: false };
        self.changed.notify_waiters();
    }

    async fn probe(
        self: Arc<Self>,
        id: ReplicaId,
        (name, target): (usize, String),
        mut kept: Option<Channel>,
        request: DescribeRequest,
    ) {
        let (connection, began) = (&self.connection, Instant::now());
        let address = &connection.addresses[name];
        let result = loop {
            let reused = kept.is_some();
            let attempt = async {
                let channel = match kept.take() {
                    Some(channel) => channel,
                    None => connection.dial(address, &target).await?,
                };
                let (mut client, request) =
                    (FeedServiceClient::new(channel.clone()), connection.request(request.clone())?);
                let answer = self.answer(address, &target, client.describe(request)).await;
                answer.map(|answer| (channel, answer))
            };
            match attempt.await {
                Err(_) if reused => {}
                result => break result,
            }
        };

        let mut deaths = Vec::new();
        self.with(id, |member| {
            (member.busy, member.checked, member.channel) = (false, Some(began), None);
            let health = result.map_or_else(Health::from, |(channel, mut answer)| {
                (deaths, member.last_death) =
                    (std::mem::take(&mut answer.deaths), answer.last_death);
                let dataset = answer.dataset.get_or_insert_default();
                let health = match dataset.state() {
                    DatasetState::Ready => Health::Up,
                    DatasetState::Failed => {
                        Health::Refusing(dataset.error.take().unwrap_or_default().into())
                    }
                    DatasetState::Starting | DatasetState::Unspecified => Health::Starting,
                };
                (member.channel, member.answer) = (Some(channel), Some(answer.into()));
                health
            });
            member.set(health);
        });
        self.state().deaths.append(&mut deaths);
        self.changed.notify_waiters();
    }

    /// Waits for the answer to a call, for as long as is reasonable.
    pub async fn answer<T>(
        &self,
        address: &str,
        target: &str,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Failed> {
        match self.connection.in_time(async { Ok(call.await) }).await? {
            Ok(response) => Ok(response.into_inner()),
            Err(status) => Err(self.connection.judge(address, target, status).await),
        }
    }

    /// Where to reach a replica: its address as given, and what that was found to be.
    pub fn route(&self, id: ReplicaId) -> Option<(String, String)> {
        let state = self.state();
        let member = state.members.iter().find(|member| member.id == id)?;
        Some((self.connection.addresses[member.name].clone(), member.target.clone()))
    }
}

impl From<Failed> for Health {
    fn from(failed: Failed) -> Self {
        match failed {
            Failed::ForNow(cause) => Self::Away(cause),
            Failed::ForGood(error) => Self::Refusing(error),
        }
    }
}

impl State {
    fn join(&mut self, name: usize, address: &str, target: String, now: Instant) {
        if self.members.iter().any(|member| member.name == name && member.target == target) {
            return;
        }
        self.joined += 1;
        self.members.push(Member {
            id: ReplicaId(self.joined),
            name,
            label: if address == target { target.clone() } else { format!("{address} ({target})") },
            target,
            health: Health::Unknown,
            checked: None,
            channel: None,
            answer: None,
            last_death: None,
            trouble: None,
            warned_of_revision: false,
            due: Some(now),
            busy: false,
        });
    }
}
