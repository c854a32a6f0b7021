//! Reading from a coordinator in this very process, with no connection.

use std::{fmt::Debug, sync::Arc, thread, time::Duration};

use shardfeed_proto::{
    Pacing,
    channel::Keys,
    v1::{DatasetState, DescribeRequest, DescribeResponse, ReadRequest},
};

use crate::{
    Error, Watch,
    background::Event,
    intake::{Arrival, Intake, Received, Wanted},
    watch::tell,
};
pub use crate::{
    background::{ProcessLocal, closed},
    endpoint::Endpoint,
    intake::Response,
    journal::Journal,
    memory::Recycler,
    pace::Pace,
    pass::{Polled, Upcoming},
    watch::SLICE,
};

/// The calls of the protocol, for whoever embeds a coordinator to provide.
pub trait Service: Debug + Send + Sync {
    fn describe(&self, request: &DescribeRequest) -> Result<DescribeResponse, Error>;

    fn read(&self, request: &ReadRequest, pacing: Pacing) -> Result<Box<dyn Responses>, Error>;

    /// The same for all its reads.
    fn recycler(&self) -> Arc<Recycler>;

    fn close(&self);
}

pub trait Responses: Send {
    /// Each batch comes whole. `None` after a wait of at most `timeout`.
    fn next(&mut self, timeout: Duration) -> Result<Option<Response>, Error>;

    /// Adds batches to a read with [`Pacing::Supplied`].
    fn supply(&mut self, keys: Vec<Keys>);

    /// How many it should be supplied with now. A wait ends when there are some.
    fn appetite(&self) -> u64;

    /// Has a read of an iterable dataset end after so many more batches of each lane.
    fn wind_down(&mut self, batches: u64);

    /// Lets the lanes of a read with [`Pacing::Ahead`] run so many batches ahead in all.
    fn run_ahead(&mut self, batches: u64);
}

/// Describes the dataset once it is ready.
pub fn ready(service: &dyn Service, watch: Watch<'_>) -> Result<DescribeResponse, Error> {
    loop {
        let answer = service.describe(&DescribeRequest::default())?;
        let dataset = answer.dataset.clone().unwrap_or_default();
        match dataset.state() {
            DatasetState::Ready => return Ok(answer),
            DatasetState::Failed => return Err(dataset.error.unwrap_or_default().into()),
            DatasetState::Starting | DatasetState::Unspecified => {
                thread::sleep(Duration::from_millis(1))
            }
        }
        tell(watch, None)?;
    }
}

pub(crate) struct Fetch {
    pub responses: Box<dyn Responses>,
    intake: Intake,
    wanted: Wanted,
}

impl Fetch {
    pub fn start(
        service: &dyn Service,
        wanted: Wanted,
        pacing: Pacing,
        watch: Watch<'_>,
    ) -> Result<Self, Error> {
        // After a fork, the service starts anew.
        ready(service, watch)?;
        let (intake, request) = Intake::start(&wanted, service.recycler());
        Ok(Self { responses: service.read(&request, pacing)?, intake, wanted })
    }

    pub fn next(&mut self, timeout: Duration) -> Result<Option<Event<Arrival>>, Error> {
        while let Some(response) = self.responses.next(timeout)? {
            match self.intake.take(response, &mut self.wanted)? {
                Received::Nothing => {}
                Received::Warning(warning) => return Ok(Some(Event::Warning(warning))),
                Received::Arrival(arrival) => return Ok(Some(Event::Item(arrival))),
                Received::Done => return Err(closed()),
            }
        }
        Ok(None)
    }
}
