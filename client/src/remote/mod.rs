//! Calls to servers, made on the background thread and tried again while they are away.

mod activity;
mod claims;
mod describe;
mod fleet;
mod preference;
mod profile;
pub(crate) mod proxy;
mod read;
mod reorder;
mod report;
mod responses;
pub(crate) mod room;
mod span;
mod spread;
mod status;
mod supplied;
mod view;
mod windows;

use std::{
    cell::OnceCell,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use shardfeed_proto::v1::{
    DescribeResponse, StatusRequest, StatusResponse, feed_service_client::FeedServiceClient,
};
use tonic::{Response, Status};
use tonic_health::pb::{HealthCheckRequest, health_check_response, health_client::HealthClient};

pub use self::status::ReplicaStatus;
pub(crate) use self::{
    activity::OpenPass,
    claims::{Claim, Holder},
    supplied::Supplied,
};
use self::{
    describe::{gather, vote},
    fleet::Fleet,
    report::Reporting,
    view::ReplicaView,
};
use crate::{
    Connection, Error, Watch,
    background::{Background, ProcessLocal, Reporter, Task, closed},
    dial::Channel,
    intake::{Arrival, Wanted},
    quiet,
};

/// Further options of a connection.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClientOptions {
    /// The name under which servers group this trainer with others. Empty, it is a job of its own.
    pub job: String,
    /// The name to expect in servers' certificates, if not that of the address.
    pub tls_server_name: Option<String>,
    /// For a queue: a batch goes to another consumer unless this one asks for the next, or is closed.
    pub ack: bool,
}

/// A server, or several replicas.
#[derive(Debug)]
pub struct Remote {
    connection: Connection,
    options: ClientOptions,
    /// `None` once closed.
    live: Mutex<Option<Live>>,
}

type Live = ProcessLocal<Running>;

#[derive(Debug)]
struct Running {
    /// It is dropped first, since its last report needs the thread.
    reporting: OnceCell<Reporting>,
    background: Background,
    fleet: Arc<Fleet>,
}

impl Remote {
    /// Nothing is connected until the first call.
    pub fn new(connection: Connection) -> Result<Self, Error> {
        Self::with_options(connection, ClientOptions::default())
    }

    pub fn with_options(connection: Connection, options: ClientOptions) -> Result<Self, Error> {
        connection.check()?;
        Ok(Self { live: Mutex::new(Some(start(&connection, &options)?)), connection, options })
    }

    pub(crate) fn options(&self) -> &ClientOptions {
        &self.options
    }

    /// From now on, and while the result lives, the servers hear how the trainer is doing.
    pub(crate) fn open_pass(
        &self,
        dataset: &str,
        epoch: u64,
        steps: Option<u64>,
    ) -> Result<OpenPass, Error> {
        self.running(|Running { background, fleet, reporting }| {
            reporting.get_or_init(|| Reporting::start(background, fleet.clone(), dataset.into()));
            OpenPass::new(fleet.activity.clone(), epoch, steps)
        })
    }

    pub(crate) fn note_wait(&self, time: Duration) {
        let _ = self.running(|running| running.fleet.activity.note_wait(time));
    }

    /// A queue's batch has been handed over.
    pub(crate) fn hold(&self, holder: &Holder, claim: Arc<Claim>) {
        let _ = self.running(|running| running.fleet.state().claims.hold(holder, claim));
    }

    /// What a pass confirms by asking for a batch. With `ack`, what other passes have left is given
    /// back: they may only have looked at it, or failed on it.
    pub(crate) fn take_finished(&self, holder: &Holder) -> Result<Vec<Arc<Claim>>, Error> {
        let (mut own, left) = self.running(|running| {
            let claims = &mut running.fleet.state().claims;
            (claims.take_own(holder), claims.take_left())
        })?;
        if !self.options.ack {
            own.extend(left);
        }
        Ok(own)
    }

    pub(crate) fn give_back(&self, holder: &Holder) {
        let _ = self.running(|running| running.fleet.state().claims.take_own(holder));
    }

    pub(crate) fn set_job(&self, name: String) {
        let _ = self.running(|running| running.fleet.state().job = name);
    }

    /// Confirms every batch that has been handed over. If that fails, they count as not finished.
    pub(crate) fn confirm_all(&self, dataset: &str) {
        let claims =
            self.running(|running| running.fleet.state().claims.take_all()).unwrap_or_default();
        if claims.is_empty() {
            return;
        }
        let (dataset, numbers) = (dataset.into(), claims.iter().map(|it| it.number).collect());
        let task = self.spawn(|fleet, reporter| async move {
            if let Some(replica) = report::listening(&fleet).pop() {
                report::confirm(fleet, replica, dataset, numbers).await;
            }
            reporter.send(());
            Ok(())
        });
        let _ = task.and_then(|task| task.next(&mut quiet));
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Ends its thread and connections. Calls that are waiting fail.
    pub fn close(&self) {
        // The last report may take a while, so the lock is released first.
        let live = self.live.lock().unwrap().take();
        drop(live);
    }

    /// Of the first address, which is tried once.
    pub fn status(&self, watch: Watch<'_>) -> Result<StatusResponse, Error> {
        let request = self.connection.request(StatusRequest {})?;
        self.once(|channel| async { FeedServiceClient::new(channel).status(request).await }, watch)
    }

    /// Of every replica that the addresses stand for, each tried once. There is at least one entry.
    pub fn statuses(&self, watch: Watch<'_>) -> Result<Vec<ReplicaStatus>, Error> {
        let task = self.spawn(|fleet, reporter| async move {
            reporter.send(status::of_all(fleet).await);
            Ok(())
        });
        task?.next(watch)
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
                let channel = fleet.dial(address, address).await?;
                fleet.answer(address, address, call(channel)).await
            };
            attempt.await.map(|answer| reporter.send(answer)).map_err(|failed| failed.at(address))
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
        self.running(|it| it.background.spawn(|reporter| work(it.fleet.clone(), reporter)))
    }

    /// After a fork, it starts anew.
    fn running<T>(&self, with: impl FnOnce(&Running) -> T) -> Result<T, Error> {
        let mut live = self.live.lock().unwrap();
        let live = live.as_mut().ok_or_else(closed)?;
        if live.get().is_none() {
            *live = start(&self.connection, &self.options)?;
        }
        Ok(with(live.get().expect("it was started in this process")))
    }
}

fn start(connection: &Connection, options: &ClientOptions) -> Result<Live, Error> {
    let background = Background::start()
        .map_err(|error| Error::Other(format!("cannot start a thread for the network: {error}")))?;
    let fleet = Arc::new(Fleet::new(connection.clone(), options));
    Ok(ProcessLocal::new(Running { background, fleet, reporting: OnceCell::new() }))
}
