//! `shardfeed.v1.FeedService`.

use std::sync::Arc;

use bytesize::ByteSize;
use shardfeed_proto::v1::{
    DescribeRequest, DescribeResponse, ReadRequest, ReadResponse, StatusRequest, StatusResponse,
    feed_service_server::FeedService,
};
use tonic::{Request, Response, Status};

use super::{
    connections::Peer,
    responses::{Calls, Carried, Stage},
};
use crate::{coordinator::Coordinator, read::Caller, refusal::Refusal};

pub struct Feed {
    pub coordinator: Coordinator,
    pub max_batch_size: u64,
    /// The bytes that the server may use.
    pub memory: u64,
    pub calls: Calls,
}

impl Feed {
    /// A batch that cannot fit would kill workers that other trainers need.
    fn check_size(&self, request: &ReadRequest) -> Result<(), Status> {
        let listed = request.indices.iter().map(|batch| batch.samples.len() as u64);
        let size = request
            .runs
            .iter()
            .map(|run| run.size)
            .chain(listed)
            .fold(request.batch_size, u64::max);
        let (most, memory) = (self.max_batch_size, ByteSize(self.memory));
        let bytes = self.coordinator.sample_bytes(&request.dataset) * size as f64;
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
            Refusal::TooManyQueues | Refusal::TooManyLanes(_) => {
                Self::resource_exhausted(refusal.to_string())
            }
            Refusal::Stopping => Self::unavailable(refusal.to_string()),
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
        Ok(Response::new(self.coordinator.describe(request.get_ref())?))
    }

    async fn read(
        &self,
        request: Request<ReadRequest>,
    ) -> Result<Response<Self::ReadStream>, Status> {
        self.check_size(request.get_ref())?;
        let peer = request.extensions().get::<Arc<Peer>>();
        let caller = Caller {
            label: peer.map_or(String::new(), |peer| peer.label.clone()),
            connection: peer.map(|peer| Arc::downgrade(peer) as _),
        };
        let stage = match self.coordinator.read(request.get_ref(), caller).await {
            Ok(read) => Stage::Open(Box::new(read)),
            Err(Refusal::Failed(failure)) => Stage::Report(failure),
            Err(refusal) => return Err(refusal.into()),
        };
        let mut response = Response::new(tokio_stream::empty());
        response.extensions_mut().insert(Carried::new(stage, self.calls.clone()));
        Ok(response)
    }

    async fn status(&self, _: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        Ok(Response::new(self.coordinator.status()))
    }
}
