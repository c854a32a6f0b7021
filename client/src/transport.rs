//! Where a loader's batches come from.

use std::sync::Arc;

use shardfeed_proto::v1::{DescribeRequest, DescribeResponse};

use crate::{
    Error, Remote, Watch,
    background::Task,
    intake::{Arrival, Wanted},
    local::{self, Service},
};

#[derive(Debug)]
pub(crate) enum Transport {
    Remote(Box<Remote>),
    Local(Arc<dyn Service>),
}

pub(crate) enum Fetch {
    Remote(Task<Arrival>),
    Local(Box<local::Fetch>),
}

impl Transport {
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

    pub fn fetch(&self, wanted: Wanted, watch: Watch<'_>) -> Result<Fetch, Error> {
        Ok(match self {
            Self::Remote(remote) => Fetch::Remote(remote.read(wanted)?),
            Self::Local(service) => {
                Fetch::Local(Box::new(local::Fetch::start(&**service, wanted, watch)?))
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
    pub fn next(&mut self, watch: Watch<'_>) -> Result<Arrival, Error> {
        match self {
            Self::Remote(task) => task.next(watch),
            Self::Local(fetch) => fetch.next(watch),
        }
    }
}
