//! Fetches the steps of a pass ahead of the trainer, from as many replicas as there are, and puts them
//! back in order.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use shardfeed_proto::v1::{
    DescribeRequest, Epoch, ReadRequest, epoch, feed_service_client::FeedServiceClient,
    read_request::Order,
};
use tokio::task::{AbortHandle, JoinSet};

use super::{
    fleet::{Fleet, Health},
    room::{Place, Room},
    span::{Ended, Span},
    spread::{Action, Candidate, ReplicaId, SpanId, Spread},
    survey::{Replica, Survey},
};
use crate::{
    Error, Warning,
    background::Reporter,
    course::Course,
    dial::Failed,
    intake::{Arrival, Wanted},
};

/// How often overdue steps are looked for, and how often a lone replica's name.
const TICK: Duration = Duration::from_millis(20);
const LONE_TICK: Duration = Duration::from_millis(500);

/// Servers that come back in time would otherwise be asked for ever for a batch that ends them.
const MAX_BREAKS: u32 = 12;

/// What the spans of a pass share.
pub struct Gathering {
    pub fleet: Arc<Fleet>,
    pub reporter: Reporter<Arrival>,
    pub room: Arc<Room>,
    in_order: bool,
    state: Mutex<State>,
}

pub struct State {
    pub spread: Spread,
    early: BTreeMap<u64, (Arrival, Option<Place>)>,
    /// How many more samples the pass may leave out.
    allowance: u64,
    /// Whether a batch has come since the last look.
    heard: bool,
    outcome: Option<Result<(), Error>>,
}

impl Gathering {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn arrive(&self, span: SpanId, arrival: Arrival, place: Option<Place>) {
        let (mut state, Some((step, delivery))) = (self.state(), &arrival.step) else { return };
        let bytes = delivery.batch.as_ref().map_or(0, |batch| batch.payload().len() as u64);
        state.heard = true;
        if state.spread.arrived(span, *step, bytes, Instant::now()) {
            state.early.insert(*step, (arrival, place));
        }
        let due = state.spread.head().filter(|_| self.in_order).unwrap_or(u64::MAX);
        while state.outcome.is_none()
            && let Some(entry) = state.early.first_entry().filter(|entry| *entry.key() < due)
        {
            let (arrival, place) = entry.remove();
            let skipped = arrival.step.as_ref().map_or(&[][..], |(_, delivery)| &delivery.skipped);
            // Each replica counts only those of its own span.
            if let Some(failure) = skipped.get(state.allowance as usize) {
                state.outcome = Some(Err(failure.clone().one_too_many().into()));
                break;
            }
            state.allowance -= skipped.len() as u64;
            self.reporter.send(Arrival { place: place.map(Place::ready), ..arrival });
        }
        // Another span may have the step that is due now.
        self.room.changed.notify_waiters();
    }

    /// With a queue's item, or with the end of a pass whose length was not known.
    pub fn finish(&self, arrival: Arrival) {
        self.reporter.send(arrival);
        self.state().outcome = Some(Ok(()));
    }
}

impl Drop for Gathering {
    fn drop(&mut self) {
        self.fleet.state().paces.extend(&self.state().spread.paces);
    }
}

struct Pass {
    gathering: Arc<Gathering>,
    wanted: Wanted,
    survey: Survey,
    calls: JoinSet<Ended>,
    handles: BTreeMap<SpanId, AbortHandle>,
    /// The errors of steps whose turn has not come.
    failures: BTreeMap<SpanId, Error>,
    setbacks: Setbacks,
    knows_windows: bool,
}

/// What has gone wrong since a batch last came.
#[derive(Default)]
struct Setbacks {
    breaks: u32,
    refusals: HashMap<ReplicaId, u32>,
}

impl Setbacks {
    /// Returns whether it may yet be that replica's fault alone. All its open calls may end so at once.
    fn note_refusal(&mut self, replica: ReplicaId) -> bool {
        let count = self.refusals.entry(replica).or_default();
        *count += 1;
        *count <= MAX_BREAKS
    }
}

pub async fn read(
    fleet: Arc<Fleet>,
    wanted: Wanted,
    reporter: Reporter<Arrival>,
) -> Result<(), Error> {
    let ReadRequest { dataset, fingerprint, unordered, max_skipped, .. } = &wanted.request;
    let survey =
        Survey::new(fleet.clone(), dataset, fingerprint, fleet.connection.reconnect_timeout);
    let (divisible, paces) = (wanted.course.steps().is_some(), fleet.state().paces.clone());
    let mut spread = Spread::new(wanted.missing.clone(), divisible, paces, Instant::now());
    if let Course::Positions(schedule) = &wanted.course {
        spread.ranks = schedule.ranks;
    }
    let state = State {
        spread,
        early: BTreeMap::new(),
        allowance: *max_skipped,
        heard: false,
        outcome: None,
    };
    let (room, in_order, state) = (Room::new(), !unordered, state.into());
    let gathering = Arc::new(Gathering { fleet, reporter, room, in_order, state });
    let (calls, handles, failures, setbacks) = Default::default();
    Pass { gathering, wanted, survey, calls, handles, failures, setbacks, knows_windows: false }
        .run()
        .await
}

impl Pass {
    async fn run(mut self) -> Result<(), Error> {
        let gathering = self.gathering.clone();
        loop {
            let mut replicas = self.survey.usable(&gathering.reporter);
            replicas.sort_by_key(Replica::instance);
            let deaths = std::mem::take(&mut gathering.fleet.state().deaths);
            deaths
                .into_iter()
                .for_each(|death| gathering.reporter.warn(Warning::Death(death.into())));
            if replicas.len() > 1 && !std::mem::replace(&mut self.knows_windows, true) {
                let windows = self.windows(&replicas).await;
                gathering.state().spread.windows = windows;
            }
            if let Some(outcome) = self.outcome() {
                return outcome;
            }
            self.plan(&replicas);
            let progress = std::mem::take(&mut gathering.state().heard);
            if progress {
                self.setbacks = Setbacks::default();
            }
            if progress || gathering.state().spread.serving().next().is_some() {
                self.survey.reset();
            } else if replicas.is_empty() {
                self.survey.endure(&gathering.reporter)?;
            }

            let tick = if replicas.len() == 1 && self.calls.len() == 1 { LONE_TICK } else { TICK };
            tokio::select! {
                Some(ended) = self.calls.join_next() => match ended {
                    Ok(ended) => self.ended(ended, replicas.len())?,
                    Err(error) if error.is_panic() => return Err(Error::Other(error.to_string())),
                    Err(_) => {}
                },
                () = self.survey.pause(tick) => {}
            }
        }
    }

    fn outcome(&mut self) -> Option<Result<(), Error>> {
        let state = self.gathering.state();
        let failure =
            || state.spread.failure().and_then(|span| self.failures.remove(&span)).map(Err);
        state.outcome.clone().or_else(failure).or(state.spread.head().is_none().then_some(Ok(())))
    }

    fn plan(&mut self, replicas: &[Replica]) {
        let candidate =
            |one: &Replica| Candidate { id: one.id, workers: one.dataset().workers.len() as u64 };
        let candidates: Vec<_> = replicas.iter().map(candidate).collect();
        let mut state = self.gathering.state();
        state.spread.starving = self.gathering.room.is_empty();
        for action in state.spread.plan(&candidates, Instant::now()) {
            match action {
                Action::Cancel(span) => self.handles.remove(&span).map_or((), |call| call.abort()),
                Action::Start { span: id, replica, steps, part } => {
                    let mut wanted = Wanted { missing: steps, ..self.wanted.clone() };
                    wanted.request.max_skipped = state.allowance;
                    wanted.request.trainer =
                        Some(self.gathering.room.trainer_time()).filter(|_| part);
                    let asked =
                        replicas.iter().find(|one| one.id == replica).expect("it was a candidate");
                    let span = Span {
                        id,
                        replica: asked.clone(),
                        wanted,
                        gathering: self.gathering.clone(),
                    };
                    self.handles.insert(id, self.calls.spawn(span.run()));
                }
            }
        }
    }

    fn ended(
        &mut self,
        Ended { span, replica, step, result }: Ended,
        replicas: usize,
    ) -> Result<(), Error> {
        self.handles.remove(&span);
        let spread = &mut self.gathering.state().spread;
        let health = match result {
            Ok(()) => None,
            Err(Failed::ForNow(cause)) => {
                self.setbacks.breaks += u32::from(spread.serving().any(|serving| serving == span));
                if self.setbacks.breaks > MAX_BREAKS {
                    return Err(Error::Unavailable(format!(
                        "{MAX_BREAKS} calls in a row broke off at step {}, the last with: {cause}; \
                         if that batch brings servers down, their logs tell why",
                        step.unwrap_or(0)
                    )));
                }
                Some(Health::Away(cause))
            }
            // Another replica may not have this fault. But it could not tell whether an iterable
            // dataset has repeated itself.
            Err(Failed::ForGood(
                error @ (Error::Dataset(_) | Error::StateMismatch(_) | Error::Unauthenticated(_)),
            )) if replicas > 1
                && self.wanted.course.steps().is_some()
                && self.setbacks.note_refusal(replica) =>
            {
                Some(Health::Refusing(error))
            }
            Err(Failed::ForGood(error)) if spread.failed(span, step) => {
                self.failures.insert(span, error);
                return Ok(());
            }
            Err(Failed::ForGood(_)) => None,
        };
        spread.ended(span, Instant::now());
        if let Some(health) = health {
            self.gathering.fleet.with(replica, |member| member.set(health));
        }
        Ok(())
    }

    /// The first step of each shuffle window, from whichever replica answers first. Empty unless the
    /// dataset is of files, and a window lasts several steps.
    async fn windows(&self, replicas: &[Replica]) -> Vec<u64> {
        let (Course::Positions(schedule), Some(_)) =
            (&self.wanted.course, &replicas[0].dataset().files)
        else {
            return Vec::new();
        };
        let ReadRequest { dataset, seed, epoch, order, .. } = self.wanted.request.clone();
        let order = order.map(|order| match order {
            Order::Sequential(order) => epoch::Order::Sequential(order),
            Order::Shuffled(order) => epoch::Order::Shuffled(order),
        });
        let request = DescribeRequest {
            dataset,
            deaths_after: None,
            windows_of: Some(Epoch { seed, epoch, order }),
        };
        let (connection, mut answers) = (&self.gathering.fleet.connection, JoinSet::new());
        for replica in replicas {
            let (mut client, Ok(request)) = (
                FeedServiceClient::new(replica.channel.clone()),
                connection.request(request.clone()),
            ) else {
                break;
            };
            answers.spawn(tokio::time::timeout(connection.patience(), async move {
                client.describe(request).await
            }));
        }
        while let Some(answer) = answers.join_next().await {
            if let Ok(Ok(Ok(answer))) = answer {
                let starts = answer.into_inner().window_starts;
                let steps: Vec<_> =
                    starts.iter().map(|&position| schedule.steps_before(position)).collect();
                let ahead = steps.iter().filter(|&&step| step > 0).count() as u64 + 1;
                return if ahead > 1 && schedule.steps() >= 2 * ahead { steps } else { Vec::new() };
            }
        }
        Vec::new()
    }
}
