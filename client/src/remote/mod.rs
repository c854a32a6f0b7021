//! Calls to a server, made on the background thread and tried again while it is away.

mod read;
mod retry;

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use shardfeed_proto::v1::{
    DatasetState, DescribeRequest, DescribeResponse, StatusRequest, StatusResponse,
    feed_service_client::FeedServiceClient,
};
use tonic::{Response, Status, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_check_response, health_client::HealthClient};

use self::retry::Retry;
use crate::{
    Connection, Error, Warning, Watch,
    background::{Background, ProcessLocal, Reporter, Task, closed},
    dial::Failed,
    intake::{Arrival, Wanted},
    memory::Recycler,
};

/// How long a dataset may be building before the user is told what the wait is for.
const SLOW_BUILD: Duration = Duration::from_secs(10);

/// A server, or several that stand in for each other.
#[derive(Debug)]
pub struct Remote {
    connection: Connection,
    /// `None` once closed.
    live: Mutex<Option<Live>>,
}

type Live = ProcessLocal<(Background, Arc<Link>)>;

/// What the background tasks of one process share.
#[derive(Debug)]
struct Link {
    connection: Connection,
    /// Which address is in use, and the connection for calls other than reads.
    current: Mutex<(usize, Option<Channel>)>,
    recycler: Arc<Recycler>,
}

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

    pub fn status(&self, watch: Watch<'_>) -> Result<StatusResponse, Error> {
        let call =
            |channel| async { FeedServiceClient::new(channel).status(StatusRequest {}).await };
        self.call(self.connection.reconnect_timeout, call, watch)
    }

    /// Asks `grpc.health.v1` about a dataset or, with an empty name, about the server.
    pub fn is_serving(&self, dataset: &str, watch: Watch<'_>) -> Result<bool, Error> {
        let request = HealthCheckRequest { service: dataset.into() };
        let call = move |channel| {
            let request = request.clone();
            async { HealthClient::new(channel).check(request).await }
        };
        let answer = self.call(self.connection.reconnect_timeout, call, watch)?;
        Ok(answer.status() == health_check_response::ServingStatus::Serving)
    }

    /// Describes a dataset as it is now. Unless `patient`, the server is tried only once.
    pub(crate) fn describe(
        &self,
        request: DescribeRequest,
        patient: bool,
        watch: Watch<'_>,
    ) -> Result<DescribeResponse, Error> {
        let timeout = if patient { self.connection.reconnect_timeout } else { Duration::ZERO };
        self.call(timeout, move |channel| describe(channel, request.clone()), watch)
    }

    /// Describes a dataset once it is ready.
    pub(crate) fn ready(&self, dataset: &str, watch: Watch<'_>) -> Result<DescribeResponse, Error> {
        let dataset = dataset.to_owned();
        let task = self.spawn(|link, reporter| async move {
            let mut retry = Retry::new(link.connection.reconnect_timeout);
            link.ready(&dataset, &mut retry, &reporter).await.map(|ready| reporter.send(ready))
        });
        task?.next(watch)
    }

    pub(crate) fn read(&self, wanted: Wanted) -> Result<Task<Arrival>, Error> {
        self.spawn(|link, reporter| read::read(link, wanted, reporter))
    }

    fn call<T: Send + 'static, F>(
        &self,
        timeout: Duration,
        call: impl Fn(Channel) -> F + Send + Sync + 'static,
        watch: Watch<'_>,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>> + Send,
    {
        let task = self.spawn(|link, reporter| async move {
            let answer = link.call(&call, &mut Retry::new(timeout), &reporter).await;
            answer.map(|answer| reporter.send(answer))
        });
        task?.next(watch)
    }

    fn spawn<T: Send + 'static, F>(
        &self,
        work: impl FnOnce(Arc<Link>, Reporter<T>) -> F,
    ) -> Result<Task<T>, Error>
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let mut live = self.live.lock().unwrap();
        let live = live.as_mut().ok_or_else(closed)?;
        if live.get().is_none() {
            *live = start(&self.connection)?;
        }
        let (background, link) = live.get().expect("it was started in this process");
        Ok(background.spawn(|reporter| work(link.clone(), reporter)))
    }
}

fn start(connection: &Connection) -> Result<Live, Error> {
    let background = Background::start()
        .map_err(|error| Error::Other(format!("cannot start a thread for the network: {error}")))?;
    let (current, recycler) = Default::default();
    let link = Link { connection: connection.clone(), current, recycler };
    Ok(ProcessLocal::new((background, Arc::new(link))))
}

async fn describe(
    channel: Channel,
    request: DescribeRequest,
) -> Result<Response<DescribeResponse>, Status> {
    FeedServiceClient::new(channel).describe(request).await
}

impl Link {
    fn address(&self) -> &str {
        &self.connection.addresses[self.current.lock().unwrap().0]
    }

    /// Moves on to the next address, and waits as `retry` says.
    async fn recover<T>(
        &self,
        failed: Failed,
        retry: &mut Retry,
        reporter: &Reporter<T>,
    ) -> Result<(), Error> {
        let cause = match failed {
            Failed::ForGood(error) => return Err(error),
            Failed::ForNow(cause) => format!("cannot reach {}: {cause}", self.address()),
        };
        let addresses = self.connection.addresses.len();
        {
            let mut current = self.current.lock().unwrap();
            *current = ((current.0 + 1) % addresses, None);
        }
        retry.wait(&cause, addresses, reporter).await
    }

    async fn call<T, U, F>(
        &self,
        call: &impl Fn(Channel) -> F,
        retry: &mut Retry,
        reporter: &Reporter<U>,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        loop {
            let kept = self.current.lock().unwrap().1.take();
            let (reused, start) = (kept.is_some(), Instant::now());
            match self.call_once(kept, call).await {
                Ok(answer) => return Ok(answer),
                // The connection may be from before a restart, which says nothing about now.
                Err(Failed::ForNow(_)) if reused => {}
                Err(failed) => {
                    retry.away_since(start);
                    self.recover(failed, retry, reporter).await?;
                }
            }
        }
    }

    async fn call_once<T, F>(
        &self,
        kept: Option<Channel>,
        call: &impl Fn(Channel) -> F,
    ) -> Result<T, Failed>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (connection, address) = (&self.connection, self.address());
        let channel = match kept {
            Some(channel) => channel,
            None => connection.dial(address).await?,
        };
        match connection.in_time(async { Ok(call(channel.clone()).await) }).await? {
            Ok(response) => {
                self.current.lock().unwrap().1 = Some(channel);
                Ok(response.into_inner())
            }
            Err(status) => Err(connection.judge(address, status).await),
        }
    }

    /// A server that answers is not away, so a build may take any time.
    async fn ready<T>(
        &self,
        name: &str,
        retry: &mut Retry,
        reporter: &Reporter<T>,
    ) -> Result<DescribeResponse, Error> {
        let request = DescribeRequest { dataset: name.into(), deaths_after: None };
        let (start, mut warned) = (Instant::now(), false);
        loop {
            let answer =
                self.call(&|channel| describe(channel, request.clone()), retry, reporter).await?;
            let dataset = answer.dataset.clone().unwrap_or_default();
            match dataset.state() {
                DatasetState::Ready => return Ok(answer),
                DatasetState::Failed => return Err(dataset.error.unwrap_or_default().into()),
                DatasetState::Starting | DatasetState::Unspecified => retry.reset(),
            }
            if start.elapsed() > SLOW_BUILD && !std::mem::replace(&mut warned, true) {
                let text = format!("waiting for {} to build {:?}", self.address(), dataset.name);
                reporter.warn(Warning::Other(text));
            }
            let pause =
                (start.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_secs(1));
            tokio::time::sleep(pause).await;
        }
    }
}
