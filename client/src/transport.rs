//! Where a loader's batches come from.

use std::{sync::Arc, time::Duration};

use shardfeed_proto::{
    Pacing,
    v1::{DescribeRequest, DescribeResponse},
};

use crate::{
    Error, Remote, Watch,
    background::{Event, Task},
    intake::{Arrival, Wanted},
    local::{self, Service},
    remote::Supplied,
};

#[derive(Debug)]
pub(crate) enum Transport {
    Remote(Box<Remote>),
    Local(Arc<dyn Service>),
}

pub(crate) enum Fetch {
    Remote(Task<Arrival>),
    Supplied(Box<Supplied>),
    Local(Box<local::Fetch>),
}

impl Transport {
    pub fn remote(&self) -> Option<&Remote> {
        if let Self::Remote(remote) = self { Some(remote) } else { None }
    }

    /// With the number of replicas.
    pub fn ready(
        &self,
        dataset: &str,
        watch: Watch<'_>,
    ) -> Result<(DescribeResponse, usize), Error> {
        match self {
            Self::Remote(remote) => remote.ready(dataset, watch),
            Self::Local(service) => Ok((local::ready(&**service, watch)?, 1)),
        }
    }

    /// Unless `patient`, a server is tried only once.
    pub fn describe(
        &self,
        request: DescribeRequest,
        fingerprint: &str,
        patient: bool,
        watch: Watch<'_>,
    ) -> Result<DescribeResponse, Error> {
        match self {
            Self::Remote(remote) => remote.describe(&request.dataset, fingerprint, patient, watch),
            Self::Local(service) => service.describe(&request),
        }
    }

    pub fn fetch(&self, wanted: Wanted, pacing: Pacing, watch: Watch<'_>) -> Result<Fetch, Error> {
        Ok(match self {
            Self::Remote(_) if pacing == Pacing::Supplied => {
                Fetch::Supplied(Box::new(Supplied::new(wanted.request)))
            }
            Self::Remote(remote) => Fetch::Remote(remote.read(wanted)?),
            Self::Local(service) => {
                Fetch::Local(Box::new(local::Fetch::start(&**service, wanted, pacing, watch)?))
            }
        })
    }

    pub fn close(&self) {
        match self {
            Self::Remote(remote) => remote.close(),
            Self::Local(service) => service.close(),
        }
    }
}

impl Fetch {
    /// `None` after a wait of at most `timeout`.
    pub fn next(&mut self, timeout: Duration) -> Result<Option<Event<Arrival>>, Error> {
        match self {
            Self::Remote(task) => task.poll(timeout),
            Self::Supplied(fetch) => fetch.next(timeout),
            Self::Local(fetch) => fetch.next(timeout),
        }
    }
}
