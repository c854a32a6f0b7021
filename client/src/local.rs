//! Reading from a coordinator in this very process, with no connection.

use std::{fmt::Debug, sync::Arc, thread, time::Duration};

use shardfeed_proto::v1::{
    DatasetState, DescribeRequest, DescribeResponse, ReadRequest, read_response::Kind,
};

use crate::{
    Error, Watch,
    intake::{Arrival, Intake, Intaken, Wanted},
    watch::tell,
};
pub use crate::{
    assemble::{Assembler, Delivery},
    background::{ProcessLocal, closed},
    memory::Recycler,
    watch::SLICE,
};

/// The calls of the protocol, for whoever embeds a coordinator to provide.
pub trait Service: Debug + Send + Sync {
    fn describe(&self, request: &DescribeRequest) -> Result<DescribeResponse, Error>;

    fn read(&self, request: &ReadRequest) -> Result<Box<dyn Responses>, Error>;

    /// One that [lends](Recycler::lending).
    fn recycler(&self) -> Arc<Recycler>;

    fn close(&self);
}

pub trait Responses: Send {
    /// Each batch comes whole. `None` after a wait of at most `timeout`.
    fn next(&mut self, timeout: Duration) -> Result<Option<Kind>, Error>;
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
    responses: Box<dyn Responses>,
    intake: Intake,
    wanted: Wanted,
}

impl Fetch {
    pub fn start(service: &dyn Service, wanted: Wanted, watch: Watch<'_>) -> Result<Self, Error> {
        // After a fork, the service starts anew.
        ready(service, watch)?;
        let (intake, request) = Intake::start(&wanted, service.recycler());
        Ok(Self { responses: service.read(&request)?, intake, wanted })
    }

    pub fn next(&mut self, watch: Watch<'_>) -> Result<Arrival, Error> {
        loop {
            let Some(response) = self.responses.next(SLICE)? else {
                tell(watch, None)?;
                continue;
            };
            match self.intake.take(response, &mut self.wanted)? {
                Intaken::Nothing => {}
                Intaken::Warning(warning) => tell(watch, Some(&warning))?,
                Intaken::Arrival(arrival) => return Ok(arrival),
                Intaken::Done => return Err(closed()),
            }
        }
    }
}
