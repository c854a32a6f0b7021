//! `shardfeed.v1.FeedService`.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytesize::ByteSize;
use shardfeed_proto::v1::{
    DescribeRequest, DescribeResponse, Failure, ReadRequest, ReadResponse, StatusRequest,
    StatusResponse, feed_service_server::FeedService, read_response::Kind,
};
use tokio_stream::Stream;
use tonic::{Request, Response, Status};

use super::connections::Peer;
use crate::{Coordinator, Read, Refusal};

/// Large enough that framing costs little, and small enough to stay in the processor's cache on its
/// way through the encoder and the decoder.
const CHUNK: u64 = 256 << 10;

pub struct Feed {
    pub coordinator: Coordinator,
    pub max_batch_size: u64,
    /// The bytes that the server may use.
    pub memory: u64,
}

impl Feed {
    /// A batch that cannot fit would kill workers that other trainers need.
    fn check_size(&self, request: &ReadRequest) -> Result<(), Status> {
        let size = request.runs.iter().map(|run| run.size).fold(request.batch_size, u64::max);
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
            Refusal::BadRequest(error) => Self::invalid_argument(error.to_string()),
            Refusal::Failed(failure) => (*failure).into(),
            Refusal::QueueGone => Self::out_of_range(refusal.to_string()),
            Refusal::TooManyQueues => Self::resource_exhausted(refusal.to_string()),
            Refusal::Stopping(error) => Self::unavailable(error.to_string()),
        }
    }
}

#[tonic::async_trait]
impl FeedService for Feed {
    type ReadStream = Responses;

    async fn describe(
        &self,
        request: Request<DescribeRequest>,
    ) -> Result<Response<DescribeResponse>, Status> {
        Ok(Response::new(self.coordinator.describe(request.get_ref())?))
    }

    async fn read(&self, request: Request<ReadRequest>) -> Result<Response<Responses>, Status> {
        self.check_size(request.get_ref())?;
        let peer = request.extensions().get::<Arc<Peer>>().map_or("", |peer| &peer.label);
        Ok(Response::new(match self.coordinator.read(request.get_ref(), peer).await {
            Ok(reading) => Responses::Open(reading),
            Err(Refusal::Failed(failure)) => Responses::Report(failure),
            Err(refusal) => return Err(refusal.into()),
        }))
    }

    async fn status(&self, _: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        Ok(Response::new(self.coordinator.status()))
    }
}

/// A failure goes out twice: whole as a message, and then shortened as the status.
pub enum Responses {
    Open(Box<dyn Read>),
    Report(Box<Failure>),
    Status(Status),
    Done,
}

impl Stream for Responses {
    type Item = Result<ReadResponse, Status>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let response = match &mut *self {
            Self::Open(reading) => {
                ready!(reading.poll(cx, CHUNK)).map_err(|e| Refusal::from(e).into())
            }
            Self::Report(failure) => Ok(Kind::Failure(failure.clone())),
            Self::Status(status) => Err(status.clone()),
            Self::Done => return Poll::Ready(None),
        };
        match &response {
            Ok(Kind::Failure(failure)) => *self = Self::Status((**failure).clone().into()),
            Ok(Kind::End(_)) | Err(_) => *self = Self::Done,
            Ok(_) => {}
        }
        Poll::Ready(Some(response.map(|kind| ReadResponse { kind: Some(kind) })))
    }
}
