//! An embedded coordinator as the client sees it.

use std::{
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::Duration,
};

use shardfeed_client::{
    Error,
    local::{self, Recycler, Response, Responses, closed},
};
use shardfeed_proto::{
    Pacing,
    channel::Keys,
    v1::{Batch, DescribeRequest, DescribeResponse, ReadRequest, read_response::Kind},
};
use shardfeed_server::{self as server, Data, Read, Refusal};

use crate::embedded::Embedded;

fn refused(refusal: Refusal) -> Error {
    match refusal {
        Refusal::Failed(failure) => (*failure).into(),
        Refusal::BadRequest(message) => Error::Invalid(message),
        Refusal::Stopping => closed(),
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
fn with_context<T>(poll: impl FnOnce(&mut Context<'_>) -> T) -> T {
    thread_local!(static WAKER: Waker = Arc::new(Unparker(thread::current())).into());
    WAKER.with(|waker| poll(&mut Context::from_waker(waker)))
}

#[derive(Debug)]
pub struct Local {
    pub embedded: Arc<Embedded>,
    recycler: Arc<Recycler>,
}

impl Local {
    pub fn new(embedded: Embedded) -> Self {
        Self { embedded: Arc::new(embedded), recycler: Arc::default() }
    }
}

impl local::Service for Local {
    fn describe(&self, request: &DescribeRequest) -> Result<DescribeResponse, Error> {
        self.embedded.tend()?.describe(request).map_err(refused)
    }

    fn read(&self, request: &ReadRequest, pacing: Pacing) -> Result<Box<dyn Responses>, Error> {
        let read = self.embedded.tend()?.read_in_process(request, pacing).map_err(refused)?;
        Ok(Box::new(Reader { embedded: self.embedded.clone(), read }))
    }

    fn recycler(&self) -> Arc<Recycler> {
        self.recycler.clone()
    }

    fn close(&self) {
        self.embedded.stop(true);
    }
}

struct Reader {
    embedded: Arc<Embedded>,
    read: Read,
}

impl Reader {
    fn poll(&mut self) -> Result<Option<Response>, Error> {
        let Poll::Ready(response) = with_context(|cx| self.read.poll(cx, u64::MAX)) else {
            return Ok(None);
        };
        Ok(Some(match response.map_err(refused)? {
            server::Response::Batch(header, Data::InBuffer(excerpt)) => match excerpt.into_loan() {
                Ok(loan) => Response::Lent(header, Box::new(loan)),
                Err(excerpt) => Response::Message(Kind::Batch(Batch {
                    data: Data::InBuffer(excerpt).into(),
                    ..header
                })),
            },
            response => Response::Message(response.into()),
        }))
    }
}

impl Responses for Reader {
    /// Unless `timeout` is zero, call it without the interpreter lock.
    fn next(&mut self, timeout: Duration) -> Result<Option<Response>, Error> {
        match self.poll()? {
            None if !timeout.is_zero() => self.embedded.park(timeout).and_then(|()| self.poll()),
            response => Ok(response),
        }
    }

    fn supply(&mut self, keys: Vec<Keys>) {
        self.read.supply(keys);
    }

    fn wind_down(&mut self, batches: u64) {
        self.read.wind_down(batches);
    }

    fn run_ahead(&mut self, batches: u64) {
        self.read.run_ahead(batches);
    }

    fn appetite(&self) -> u64 {
        self.read.appetite()
    }
}
