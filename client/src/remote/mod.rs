//! Calls to servers, made on the background thread and tried again while they are away.

mod describe;
mod fleet;
mod preference;
mod read;
mod reorder;
mod responses;
pub(crate) mod room;
mod span;
mod spread;
mod supplied;
mod view;
mod windows;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use shardfeed_proto::v1::{
    DescribeResponse, StatusRequest, StatusResponse, feed_service_client::FeedServiceClient,
};
use tonic::{Response, Status, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_check_response, health_client::HealthClient};

pub(crate) use self::supplied::Supplied;
use self::{
    describe::{gather, vote},
    fleet::Fleet,
    view::ReplicaView,
};
use crate::{
    Connection, Error, Watch,
    background::{Background, ProcessLocal, Reporter, Task, closed},
    dial::Failed,
    intake::{Arrival, Wanted},
};

/// A server, or several replicas.
#[derive(Debug)]
pub struct Remote {
    connection: Connection,
    /// `None` once closed.
    live: Mutex<Option<Live>>,
}

type Live = ProcessLocal<(Background, Arc<Fleet>)>;

impl Remote {
    /// Nothing is connected until the first call.
    pub fn new(connection: Connection) -> Result<Self, Error> {
        connection.check()?;
        Ok(Self { live: Mutex::new(Some(start(&connection)?)), connection })
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Ends its thread and connections. Calls that are waiting fail.
    pub fn close(&self) {
        self.live.lock().unwrap().take();
    }

    /// Of the first address, which is tried once.
    pub fn status(&self, watch: Watch<'_>) -> Result<StatusResponse, Error> {
        let request = self.connection.request(StatusRequest {})?;
        self.once(|channel| async { FeedServiceClient::new(channel).status(request).await }, watch)
    }

    /// Asks `grpc.health.v1` about a dataset or, with an empty name, about the server.
    pub fn is_serving(&self, dataset: &str, watch: Watch<'_>) -> Result<bool, Error> {
        let request = HealthCheckRequest { service: dataset.into() };
        let answer =
            self.once(|channel| async { HealthClient::new(channel).check(request).await }, watch)?;
        Ok(answer.status() == health_check_response::ServingStatus::Serving)
    }

    /// The workers of all replicas as they are now, and the deaths that are news. Unless `patient`, each
    /// is tried only once.
    pub(crate) fn describe(
        &self,
        dataset: &str,
        fingerprint: &str,
        patient: bool,
        watch: Watch<'_>,
    ) -> Result<DescribeResponse, Error> {
        let timeout = if patient { self.connection.reconnect_timeout } else { Duration::ZERO };
        let task = self.spawn(|fleet, reporter| {
            let mut view = ReplicaView::new(fleet, dataset, fingerprint, timeout);
            async move { gather(&mut view, &reporter).await.map(|all| reporter.send(all)) }
        });
        task?.next(watch)
    }

    /// Describes a dataset once it is ready, as most of the replicas have it, and counts those.
    pub(crate) fn ready(
        &self,
        dataset: &str,
        watch: Watch<'_>,
    ) -> Result<(DescribeResponse, usize), Error> {
        let task = self.spawn(|fleet, reporter| {
            let mut view = ReplicaView::new(fleet, dataset, "", self.connection.reconnect_timeout);
            async move { vote(&mut view, &reporter).await.map(|elected| reporter.send(elected)) }
        });
        task?.next(watch)
    }

    pub(crate) fn read(&self, wanted: Wanted) -> Result<Task<Arrival>, Error> {
        self.spawn(|fleet, reporter| read::read(fleet, wanted, reporter))
    }

    fn once<T: Send + 'static, F>(
        &self,
        call: impl FnOnce(Channel) -> F + Send + 'static,
        watch: Watch<'_>,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>> + Send,
    {
        let task = self.spawn(|fleet, reporter| async move {
            let address = &fleet.connection.addresses[0];
            let attempt = async {
                let channel = fleet.connection.dial(address, address).await?;
                fleet.answer(address, address, call(channel)).await
            };
            attempt.await.map(|answer| reporter.send(answer)).map_err(|failed| match failed {
                Failed::ForNow(cause) => {
                    view::unavailable(&format!("cannot reach {address}: {cause}"), Duration::ZERO)
                }
                Failed::ForGood(error) => error,
            })
        });
        task?.next(watch)
    }

    fn spawn<T: Send + 'static, F>(
        &self,
        work: impl FnOnce(Arc<Fleet>, Reporter<T>) -> F,
    ) -> Result<Task<T>, Error>
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let mut live = self.live.lock().unwrap();
        let live = live.as_mut().ok_or_else(closed)?;
        if live.get().is_none() {
            *live = start(&self.connection)?;
        }
        let (background, fleet) = live.get().expect("it was started in this process");
        Ok(background.spawn(|reporter| work(fleet.clone(), reporter)))
    }
}

fn start(connection: &Connection) -> Result<Live, Error> {
    let background = Background::start()
        .map_err(|error| Error::Other(format!("cannot start a thread for the network: {error}")))?;
    Ok(ProcessLocal::new((background, Arc::new(Fleet::new(connection.clone())))))
}
