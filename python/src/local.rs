//! An embedded coordinator as the client sees it.

use std::{
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::Duration,
};

use shardfeed_client::{
    Error,
    local::{self, Recycler, Responses, closed},
};
use shardfeed_proto::v1::{DescribeRequest, DescribeResponse, ReadRequest, read_response::Kind};
use shardfeed_server::{Read, Refusal};

use crate::embedded::Embedded;

pub fn refused(refusal: Refusal) -> Error {
    match refusal {
        Refusal::Failed(failure) => (*failure).into(),
        Refusal::BadRequest(error) => Error::Invalid(error.to_string()),
        Refusal::Stopping(_) => closed(),
        other => Error::Other(other.to_string()),
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// With a waker that unparks this thread.
pub fn with_context<T>(poll: impl FnOnce(&mut Context<'_>) -> T) -> T {
    thread_local!(static WAKER: Waker = Arc::new(Unparker(thread::current())).into());
    WAKER.with(|waker| poll(&mut Context::from_waker(waker)))
}

#[derive(Debug)]
pub struct Local(pub Arc<Embedded>);

impl local::Service for Local {
    fn describe(&self, request: &DescribeRequest) -> Result<DescribeResponse, Error> {
        self.0.tend()?.describe(request).map_err(refused)
    }

    fn read(&self, request: &ReadRequest) -> Result<Box<dyn Responses>, Error> {
        let read = self.0.tend()?.read_now(request, "").map_err(refused)?;
        Ok(Box::new(Reader { service: self.0.clone(), read }))
    }

    fn recycler(&self) -> Arc<Recycler> {
        Arc::new(Recycler::lending())
    }

    fn close(&self) {
        self.0.stop(true);
    }
}

struct Reader {
    service: Arc<Embedded>,
    read: Box<dyn Read>,
}

impl Responses for Reader {
    fn next(&mut self, timeout: Duration) -> Result<Option<Kind>, Error> {
        match with_context(|cx| self.read.poll(cx, u64::MAX)) {
            Poll::Ready(response) => response.map(Some).map_err(|_| closed()),
            Poll::Pending => self.service.park(timeout).map(|()| None),
        }
    }
}
