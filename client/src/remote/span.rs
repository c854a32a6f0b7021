//! One `Read` call, for some of the steps of a pass.

use std::{sync::Arc, time::Instant};

use shardfeed_proto::v1::read_response::Kind;
use tonic::Status;

use super::{
    gathering::Gathering,
    responses::Responses,
    room::Place,
    spread::{ReplicaId, SpanId},
    survey::Replica,
};
use crate::{
    Warning,
    dial::Failed,
    intake::{Intake, Intaken, Wanted},
};

pub struct Span {
    pub id: SpanId,
    pub replica: Replica,
    pub wanted: Wanted,
    pub gathering: Arc<Gathering>,
}

pub struct Ended {
    pub span: SpanId,
    pub replica: ReplicaId,
    /// The first that it has not brought.
    pub step: Option<u64>,
    pub result: Result<(), Failed>,
}

impl Span {
    pub async fn run(mut self) -> Ended {
        let result = self.read().await;
        Ended { span: self.id, replica: self.replica.id, step: self.wanted.missing.first(), result }
    }

    async fn read(&mut self) -> Result<(), Failed> {
        let (gathering, replica) = (self.gathering.clone(), self.replica.id);
        let fleet = &gathering.fleet;
        fleet.with(replica, |member| self.wanted.request.deaths_after = member.last_death);
        let (mut intake, request) = Intake::start(&self.wanted, fleet.recycler.clone());
        let request = fleet.connection.request(request)?;
        let mut responses = match Responses::call(self.replica.channel.clone(), request).await {
            Ok(responses) => responses,
            Err(status) => return Err(self.judge(status).await),
        };
        gathering.state().spread.accepted(self.id);

        let (mut place, mut last, mut heard) = (None, None, false);
        loop {
            let response = match responses.next().await {
                Ok(Some(response)) => response,
                _ if self.wanted.missing.is_empty() => break,
                Ok(None) => return Err(Failed::ForNow("the stream was cut short".into())),
                Err(status) => return Err(self.judge(status).await),
            };
            let Some(response) = response.kind else { continue };
            if let Kind::Batch(header) = &response {
                if !std::mem::replace(&mut heard, true) {
                    fleet.with(replica, |member| member.trouble = None);
                }
                drop(place.take());
                place = Some(self.wait_for_room(header.size).await);
            }
            match intake.take(response, &mut self.wanted)? {
                Intaken::Nothing | Intaken::Done => {}
                Intaken::Warning(warning) => {
                    if let Warning::Death(death) = &warning {
                        fleet.with(replica, |member| member.last_death = death.id);
                    }
                    gathering.reporter.warn(warning);
                }
                // Whoever gets it drops this task. If that reset each of a queue's calls, the server
                // would take it for an attack.
                Intaken::Arrival(arrival)
                    if self.wanted.course.is_queue() || arrival.step.is_none() =>
                {
                    last = Some(arrival);
                }
                Intaken::Arrival(arrival) => gathering.arrive(self.id, arrival, place.take()),
            }
        }
        last.into_iter().for_each(|arrival| gathering.finish(arrival));
        Ok(())
    }

    async fn wait_for_room(&self, size: u64) -> Place {
        let (gathering, mut blocked) = (&self.gathering, false);
        loop {
            let changed = gathering.room.changed.notified();
            let place = {
                let spread = &mut gathering.state().spread;
                let due =
                    self.wanted.request.unordered || self.wanted.missing.first() <= spread.head();
                let place = gathering.room.take(size, due);
                if blocked != place.is_none() {
                    blocked = place.is_none();
                    spread.set_blocked(self.id, blocked, Instant::now());
                }
                place
            };
            match place {
                Some(place) => return place,
                None => changed.await,
            }
        }
    }

    async fn judge(&self, status: Status) -> Failed {
        let fleet = &self.gathering.fleet;
        let Some((address, target)) = fleet.place(self.replica.id) else {
            return Failed::ForNow(status.message().into());
        };
        fleet.connection.judge(&address, &target, status).await
    }
}
