//! The admin port: probes and metrics over plain HTTP.

mod metrics;

use std::{convert::Infallible, future::pending, sync::Arc};

use bytes::Bytes;
use http::{Method, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;

use crate::{
    coordinator::Coordinator,
    dataset::Condition,
    grpc::{Connections, Listener, connections::Peer, health},
};

const MAX_REQUEST: usize = 16 << 10;

/// Never returns: a server that is stopping is still alive.
pub async fn serve(coordinator: Coordinator, listener: Listener, connections: Arc<Connections>) {
    let all = connections.clone();
    let each = move |stream, peer: Arc<Peer>| {
        let (coordinator, connections) = (coordinator.clone(), all.clone());
        let service = service_fn(move |request| {
            peer.note_call();
            let (status, text) = match (request.method(), request.uri().path()) {
                (&Method::GET | &Method::HEAD, path) => page(path, &coordinator, &connections),
                _ => (StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are answered\n".into()),
            };
            let response = Response::builder()
                .status(status)
                .header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
                .body(Full::new(Bytes::from(text)));
            async { Ok::<_, Infallible>(response.expect("its parts are valid")) }
        });
        let connection = http1::Builder::new()
            .max_buf_size(MAX_REQUEST)
            .serve_connection(TokioIo::new(stream), service);
        async { drop(connection.await) }
    };
    listener.serve(connections, pending(), each).await;
}

fn page(path: &str, coordinator: &Coordinator, connections: &Connections) -> (StatusCode, String) {
    // This takes the lock that all work needs, so an answer shows that nothing is wedged.
    let conditions = coordinator.conditions();
    match path {
        "/healthz" => (StatusCode::OK, "alive\n".into()),
        "/readyz" => {
            let line = |(name, condition): &(&str, Condition)| match condition {
                _ if coordinator.is_stopping() => format!("{name}: stopping\n"),
                Condition::Starting => format!("{name}: starting\n"),
                Condition::Ready(_) => format!("{name}: ready\n"),
                Condition::Failed(_) => format!("{name}: failed\n"),
            };
            let ready = health::is_serving(&conditions) && !coordinator.is_stopping();
            let status = if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
            (status, conditions.iter().map(line).collect())
        }
        "/metrics" => (StatusCode::OK, metrics::render(coordinator.engine(), connections)),
        _ => (StatusCode::NOT_FOUND, "there are /healthz, /readyz and /metrics\n".into()),
    }
}
