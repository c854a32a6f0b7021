//! `shardfeed.v1.FeedService`.

use std::sync::Arc;

use bytesize::ByteSize;
use shardfeed_proto::{
    VERSION, VERSION_HEADER,
    v1::{
        DescribeRequest, DescribeResponse, ProfileRequest, ProfileResponse, ReadRequest,
        ReadResponse, ReportRequest, ReportResponse, StatusRequest, StatusResponse,
        feed_service_server::FeedService,
    },
};
use tonic::{Request, Response, Status, metadata::MetadataValue};

use super::{
    access::Admission,
    connections::{Peer, Refused},
    responses::{Calls, Carried, Stage},
};
use crate::{client::Caller, coordinator::Coordinator, ids::DatasetId, refusal::Refusal};

pub struct Feed {
    pub coordinator: Coordinator,
    pub max_batch_size: u64,
    /// The bytes that the server may use.
    pub memory: u64,
    pub calls: Calls,
}

fn caller<T>(request: &Request<T>) -> Caller {
    let layer = "the authentication layer has put it there";
    let peer = request.extensions().get::<Arc<Peer>>().expect(layer);
    Caller {
        client: request.extensions().get::<Admission>().expect(layer).client.clone(),
        peer: peer.label.clone(),
        connection: Some(Arc::downgrade(peer) as _),
        ..Caller::default()
    }
}

impl Feed {
    /// The dataset that a call names. A refusal is logged.
    fn find<T>(&self, request: &Request<T>, name: &str) -> Result<DatasetId, Status> {
        let client = caller(request).client;
        let found = self.coordinator.find(name, &client);
        if let (Err(Refusal::NoSuchDataset(why)), Some(peer)) =
            (&found, request.extensions().get::<Arc<Peer>>())
        {
            let who = Some(&client.name).filter(|name| !name.is_empty());
            let who = who.map_or(String::new(), |name| format!("it is the client {name:?}, and "));
            peer.refuse(Refused::Dataset, &format!("{who}{why}"));
        }
        Ok(found?)
    }

    /// A batch that cannot fit would kill workers that other trainers need.
    fn check_size(&self, dataset: DatasetId, request: &ReadRequest) -> Result<(), Status> {
        let listed = request.indices.iter().map(|batch| batch.samples.len() as u64);
        let size = request
            .runs
            .iter()
            .map(|run| run.size)
            .chain(listed)
            .fold(request.batch_size, u64::max);
        let (most, memory) = (self.max_batch_size, ByteSize(self.memory));
        let bytes = self.coordinator.sample_bytes(dataset) * size as f64;
        Err(Status::invalid_argument(if size > most {
            format!("a batch holds 1 to {most} samples, not {size} (max_batch_size)")
        } else if bytes > self.memory as f64 {
            let bytes = ByteSize(bytes as u64);
            format!(
                "a batch of {size} samples would take {bytes}, above the memory limit of {memory}"
            )
        } else {
            return Ok(());
        }))
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NoSuchDataset(message) => Self::not_found(message),
            Refusal::BadRequest(message) => Self::invalid_argument(message),
            Refusal::Failed(failure) => (*failure).into(),
            Refusal::QueueGone => Self::out_of_range(refusal.to_string()),
            Refusal::TooManyQueues | Refusal::TooManyLanes(_) | Refusal::TooManyProfiles(_) => {
                Self::resource_exhausted(refusal.to_string())
            }
            Refusal::Stopping | Refusal::Retired => Self::unavailable(refusal.to_string()),
        }
    }
}

#[tonic::async_trait]
impl FeedService for Feed {
    type ReadStream = tokio_stream::Empty<Result<ReadResponse, Status>>;

    async fn describe(
        &self,
        request: Request<DescribeRequest>,
    ) -> Result<Response<DescribeResponse>, Status> {
        self.find(&request, &request.get_ref().dataset)?;
        Ok(Response::new(
            self.coordinator.describe_to(&caller(&request).client, request.get_ref())?,
        ))
    }

    async fn read(
        &self,
        request: Request<ReadRequest>,
    ) -> Result<Response<Self::ReadStream>, Status> {
        self.check_size(self.find(&request, &request.get_ref().dataset)?, request.get_ref())?;
        let stage = match self.coordinator.read(request.get_ref(), caller(&request)).await {
            Ok(read) => Stage::Open(Box::new(read)),
            Err(Refusal::Failed(failure)) => Stage::Report(failure),
            Err(refusal) => return Err(refusal.into()),
        };
        let mut response = Response::new(tokio_stream::empty());
        response.metadata_mut().insert(VERSION_HEADER, MetadataValue::from_static(VERSION));
        response.extensions_mut().insert(Carried::new(stage, self.calls.clone()));
        Ok(response)
    }

    async fn status(
        &self,
        request: Request<StatusRequest>,
    ) -> Result<Response<StatusResponse>, Status> {
        Ok(Response::new(self.coordinator.status_for(&caller(&request).client)))
    }

    async fn report(
        &self,
        request: Request<ReportRequest>,
    ) -> Result<Response<ReportResponse>, Status> {
        let caller = caller(&request);
        Ok(Response::new(self.coordinator.report(request.into_inner(), caller)?))
    }

    async fn profile(
        &self,
        request: Request<ProfileRequest>,
    ) -> Result<Response<ProfileResponse>, Status> {
        self.find(&request, &request.get_ref().dataset)?;
        Ok(Response::new(
            self.coordinator.profile(&caller(&request).client, request.get_ref()).await?,
        ))
    }
}
