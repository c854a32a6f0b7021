//! `grpc.health.v1`, for the server as a whole and for each dataset by its name.

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_server,
};

use crate::coordinator::Coordinator;

/// Whether a request is for this service, which anybody may call.
pub fn is_call(uri: &http::Uri) -> bool {
    uri.path().starts_with("/grpc.health.v1.Health/")
}

#[derive(Clone)]
pub struct Health(pub Coordinator);

impl Health {
    fn status(&self, name: &str) -> ServingStatus {
        let is_ready = self.0.engine().with(|state, _| match name {
            "" => Some(state.is_ready()),
            name => {
                let mut served = state.served().map(|id| &state.datasets[id.0]);
                served.find(|it| it.config.name == name).map(|it| it.build().is_some())
            }
        });
        match is_ready {
            None => ServingStatus::ServiceUnknown,
            Some(true) if !self.0.is_stopping() => ServingStatus::Serving,
            Some(_) => ServingStatus::NotServing,
        }
    }

    /// Sends each change, until the server stops.
    async fn follow(&self, name: &str, to: &mpsc::Sender<Result<HealthCheckResponse, Status>>) {
        let (mut changes, mut sent) = (self.0.changes(), None);
        loop {
            let stopping = *changes.borrow_and_update();
            let status = self.status(name);
            if sent.replace(status) != Some(status) {
                let _ = to.send(Ok(HealthCheckResponse { status: status.into() })).await;
            }
            if stopping || changes.changed().await.is_err() {
                return;
            }
        }
    }
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = ReceiverStream<Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match self.status(&request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("no dataset has that name")),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let ((sender, receiver), health) = (mpsc::channel(1), self.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = health.follow(&request.get_ref().service, &sender) => {}
                () = sender.closed() => {}
            }
        });
        Ok(Response::new(receiver.into()))
    }
}
