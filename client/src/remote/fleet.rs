//! The replicas behind a loader's addresses, and how each was when it was last asked.
//!
//! Nothing runs by itself: whoever waits calls [`Fleet::tend`], which starts the lookups and probes
//! that are due.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
    mem::Discriminant,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use shardfeed_proto::v1::{
    DatasetState, DeathId, DescribeRequest, DescribeResponse, WorkerDied,
    feed_service_client::FeedServiceClient,
};
use tokio::sync::Notify;
use tonic::{Response, Status};

use super::{
    ClientOptions,
    activity::Activity,
    claims::Claims,
    proxy,
    spread::{Paces, ReplicaId},
};
use crate::{
    Connection, Error, Warning,
    background::Reporter,
    dial::{Channel, Failed},
    memory::Recycler,
};

pub const LOOKUP_INTERVAL: Duration = Duration::from_secs(5);
/// As many as a server remembers.
const DEATHS_KEPT: usize = 256;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Fleet {
    pub connection: Connection,
    tls_server_name: Option<String>,
    /// Another in each process.
    pub trainer_id: u64,
    pub activity: Arc<Activity>,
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
    /// The latest that reads have been told of. A read that is prefetched may never pass them on.
    pub deaths_told: VecDeque<WorkerDied>,
    pub paces: Paces,
    pub claims: Claims,
    pub job: String,
    /// When a replica has last said that another job reads the same batches.
    pub shared: Option<Instant>,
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
    /// With that, the answers of any other servers behind it.
    pub backends: Vec<Arc<DescribeResponse>>,
    last_death: Option<DeathId>,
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

/// Never 0.
pub fn random() -> u64 {
    // A forked child has its parent's keys.
    RandomState::new().hash_one((std::process::id(), Instant::now())).max(1)
}

fn instance(answer: &DescribeResponse) -> u64 {
    answer.last_death.unwrap_or_default().instance
}

impl Member {
    /// Behind a proxy there is no telling which server's list of deaths a call will meet.
    pub fn deaths_after(&self) -> Option<DeathId> {
        self.last_death.filter(|_| self.backends.len() <= 1)
    }

    /// A call to it was answered by this server.
    pub fn note_instance(&mut self, answering: u64) {
        if self.backends.iter().all(|known| instance(known) != answering) {
            self.due.get_or_insert_with(Instant::now);
        }
    }

    /// Takes in what a probe has found. Returns the deaths that are news.
    fn learn(&mut self, channel: Channel, mut answers: Vec<DescribeResponse>) -> Vec<WorkerDied> {
        let deaths = std::mem::take(&mut answers[0].deaths);
        let known =
            self.answer.iter().flat_map(|it| &it.dataset).map(|it| it.fingerprint.clone()).next();
        answers.sort_by_key(|answer| {
            let dataset = answer.dataset.as_ref().filter(|it| it.state() == DatasetState::Ready);
            (
                dataset.is_none(),
                dataset.map(|it| &it.fingerprint) != known.as_ref(),
                instance(answer),
            )
        });
        let dataset = answers[0].dataset.get_or_insert_default();
        self.set(match dataset.state() {
            DatasetState::Ready => Health::Up,
            DatasetState::Failed => {
                Health::Refusing(dataset.error.take().unwrap_or_default().into())
            }
            DatasetState::Starting | DatasetState::Unspecified => Health::Starting,
        });
        self.last_death = answers[0].last_death;
        self.backends = answers.into_iter().map(Arc::new).collect();
        (self.channel, self.answer) = (Some(channel), Some(self.backends[0].clone()));
        deaths
    }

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
    pub fn new(connection: Connection, options: &ClientOptions) -> Self {
        let names = connection.addresses.iter().map(|_| Name::default()).collect();
        let state = Mutex::new(State { names, job: options.job.clone(), ..State::default() });
        Self {
            connection,
            tls_server_name: options.tls_server_name.clone(),
            trainer_id: random(),
            activity: Activity::new().into(),
            recycler: Arc::default(),
            changed: Notify::new(),
            state,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Does nothing if the replica has left the list.
    pub fn with(&self, id: ReplicaId, change: impl FnOnce(&mut Member)) {
        if let Some(member) = self.state().members.iter_mut().find(|it| it.id == id.with_slot(0)) {
            change(member);
        }
    }

    /// Passes a read's warning on.
    pub fn warn<T>(&self, reporter: &Reporter<T>, warning: Warning) {
        if let Warning::Death(death) = &warning {
            let told = &mut self.state().deaths_told;
            if told.len() == DEATHS_KEPT {
                told.pop_front();
            }
            told.push_back((**death).clone());
        }
        reporter.warn(warning);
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
                deaths_after: member.deaths_after(),
                windows_of: None,
            };
            let (place, channel) = ((member.name, member.target.clone()), member.channel.clone());
            tokio::spawn(self.clone().probe(member.id, place, channel, request));
        }
    }

    async fn look_up(self: Arc<Self>, name: usize) {
        let address = &self.connection.addresses[name];
        let found = self.connection.resolve(address).await;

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
                paces.retain(|&id, _| members.iter().any(|member| member.id == id.with_slot(0)));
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
                    None => self.dial(address, &target).await?,
                };
                let describe = |request: &DescribeRequest| {
                    let (mut client, request) =
                        (FeedServiceClient::new(channel.clone()), connection.call(request.clone()));
                    async move { client.describe(request?).await }
                };
                let first =
                    self.answer(address, &target, proxy::persist(|| describe(&request))).await?;
                let (plain, mut known) =
                    (DescribeRequest { deaths_after: None, ..request.clone() }, 0);
                self.with(id, |member| known = member.backends.len());
                let answers = proxy::sample(first, known, instance, || describe(&plain)).await;
                Ok::<_, Failed>((channel, answers))
            };
            match attempt.await {
                Err(_) if reused => {}
                result => break result,
            }
        };

        let mut deaths = Vec::new();
        self.with(id, |member| {
            (member.busy, member.checked, member.channel) = (false, Some(began), None);
            match result {
                Ok((channel, answers)) => deaths = member.learn(channel, answers),
                Err(failed) => member.set(failed.into()),
            }
        });
        self.state().deaths.append(&mut deaths);
        self.changed.notify_waiters();
    }

    pub async fn dial(&self, address: &str, target: &str) -> Result<Channel, Failed> {
        self.connection.dial(address, target, self.tls_server_name.as_deref()).await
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
            Err(status) => {
                let has_answered = self
                    .state()
                    .members
                    .iter()
                    .any(|it| it.target == target && it.answer.is_some());
                Err(self.connection.judge(address, target, has_answered, status).await)
            }
        }
    }

    /// Where to reach a replica: its address as given, and what that was found to be.
    pub fn route(&self, id: ReplicaId) -> Option<(String, String)> {
        let state = self.state();
        let member = state.members.iter().find(|member| member.id == id.with_slot(0))?;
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
            backends: Vec::new(),
            last_death: None,
            trouble: None,
            warned_of_revision: false,
            due: Some(now),
            busy: false,
        });
    }
}
