//! One `Read` call, for some of the steps of a pass.

use std::{sync::Arc, time::Instant};

use shardfeed_proto::v1::{Feature, ReadRequest, ReadResponse, read_response::Kind};
use tonic::{Code, Status};

use super::{
    claims::Claim,
    fleet::random,
    proxy,
    reorder::ReorderBuffer,
    report,
    responses::Responses,
    room::Reservation,
    spread::{ReplicaId, SpanId},
    view::Replica,
};
use crate::{
    dial::Failed,
    intake::{Arrival, Intake, Received, Response, Wanted},
    low_water::Waiter,
    read_kind::ReadKind,
};

pub struct Span {
    pub id: SpanId,
    pub replica: Replica,
    pub wanted: Wanted,
    pub buffer: Arc<ReorderBuffer>,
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
        let (buffer, replica) = (self.buffer.clone(), self.replica.id);
        let fleet = &buffer.fleet;
        let (mut intake, request) = Intake::start(&self.wanted, fleet.recycler.clone());
        let request = self.sign(request);
        let claim = request.queue.as_ref().map_or(0, |queue| queue.claim);
        let mut responses = self.call(&request).await?;
        buffer.state().spread.accepted(self.id);

        let is_short =
            matches!(self.wanted.kind, ReadKind::Indices(..)) || self.wanted.request.locate;
        let (mut reservation, mut last, mut heard) = (None, None, false);
        let mut waiter = Waiter::new(self.replica.channel.low_water.clone());
        loop {
            let next = waiter.wait(intake.bytes_to_come(), responses.next()).await;
            if !matches!(next, Ok(Some(ReadResponse { kind: Some(Kind::Chunk(_)) }))) {
                waiter.lower();
            }
            let response = match next {
                Ok(Some(response)) => response,
                _ if self.wanted.missing.is_empty() => break,
                Ok(None) => return Err(Failed::ForNow("the stream was cut short".into())),
                Err(status) => return Err(self.judge(status).await),
            };
            let Some(response) = response.kind else { continue };
            if let Kind::Batch(header) = &response {
                if !std::mem::replace(&mut heard, true) {
                    fleet.with(replica, |member| member.trouble = None);
                    if header.shared {
                        fleet.state().shared = Some(Instant::now());
                    }
                }
                drop(reservation.take());
                reservation = Some(self.wait_for_room(header.size).await);
            }
            match intake.take(Response::Message(response), &mut self.wanted)? {
                Received::Nothing | Received::Done => {}
                Received::Warning(warning) => {
                    fleet.with(replica, |member| member.hear(&warning));
                    fleet.warn(&buffer.reporter, warning);
                }
                Received::Arrival(arrival) if claim != 0 && arrival.step.is_some() => {
                    buffer.finish(Arrival { claim: Some(Claim::new(claim, responses)), ..arrival });
                    return Ok(());
                }
                // Whoever gets it drops this task. If that reset each of many short calls, the server
                // would take it for an attack.
                Received::Arrival(arrival)
                    if self.wanted.kind.is_queue() || arrival.step.is_none() =>
                {
                    last = Some(arrival);
                }
                Received::Arrival(arrival) if is_short && self.wanted.missing.is_empty() => {
                    last = Some(arrival);
                }
                Received::Arrival(arrival) => buffer.arrive(self.id, arrival, reservation.take()),
            }
        }
        match last {
            Some(arrival) if is_short => buffer.arrive(self.id, arrival, reservation),
            Some(arrival) => buffer.finish(arrival),
            None => {}
        }
        Ok(())
    }

    /// Adds who asks, and what it has heard and finished.
    fn sign(&self, mut request: ReadRequest) -> ReadRequest {
        let fleet = &self.buffer.fleet;
        fleet.with(self.replica.id, |member| request.deaths_after = member.deaths_after());
        if let Some(queue) = request.queue.as_mut().filter(|_| self.replica.has(Feature::Claims)) {
            queue.claim = random();
            queue.confirmed = self.wanted.finished.iter().map(|claim| claim.number).collect();
        }
        let job = fleet.state().job.clone();
        ReadRequest { job, trainer_id: fleet.trainer_id, ..request }
    }

    async fn call(&self, request: &ReadRequest) -> Result<Responses, Failed> {
        let call = || async {
            let request = self.buffer.fleet.connection.call(request.clone())?;
            Responses::call(self.replica.channel.clone(), request).await
        };
        match (proxy::persist(call).await, self.wanted.features().next()) {
            // Behind a proxy, it need not be the server that was asked for its features.
            (Ok(responses), Some((_, name))) if responses.is_old => {
                Err(Failed::ForNow(format!("a replica is too old for {name}; upgrade it")))
            }
            (Ok(responses), _) => Ok(responses),
            (Err(status), _) => {
                if status.code() == Code::ResourceExhausted {
                    self.confirm_apart(request).await;
                }
                Err(self.judge(status).await)
            }
        }
    }

    /// The calls of finished batches may be the very ones that leave no room for this.
    async fn confirm_apart(&self, request: &ReadRequest) {
        if let Some(queue) = request.queue.as_ref().filter(|queue| !queue.confirmed.is_empty()) {
            let (fleet, replica) = (self.buffer.fleet.clone(), self.replica.clone());
            report::confirm(fleet, replica, request.dataset.clone(), queue.confirmed.clone()).await;
        }
    }

    async fn wait_for_room(&self, size: u64) -> Reservation {
        let (buffer, mut blocked) = (&self.buffer, false);
        loop {
            let changed = buffer.room.changed.notified();
            let reservation = {
                let spread = &mut buffer.state().spread;
                let due =
                    self.wanted.request.unordered || self.wanted.missing.first() <= spread.head();
                let reservation = buffer.room.take(size, due);
                if blocked != reservation.is_none() {
                    blocked = reservation.is_none();
                    spread.set_blocked(self.id, blocked, Instant::now());
                }
                reservation
            };
            match reservation {
                Some(reservation) => return reservation,
                None => changed.await,
            }
        }
    }

    async fn judge(&self, status: Status) -> Failed {
        let fleet = &self.buffer.fleet;
        let Some((address, target)) = fleet.route(self.replica.id) else {
            return Failed::ForNow(status.message().into());
        };
        fleet.connection.judge(&address, &target, true, status).await
    }
}
