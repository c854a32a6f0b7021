//! The admin port: probes, metrics and the live page, over plain HTTP.

mod metrics;
mod page;

use std::{convert::Infallible, future::pending, sync::Arc};

use bytes::Bytes;
use http::{
    HeaderMap, Method, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
};
use http_body_util::Full;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;

pub use self::page::OpenTo;
use crate::{
    coordinator::Coordinator,
    dataset::Condition,
    grpc::{Access, Connections, Listener, connections::Peer},
};

const MAX_REQUEST: usize = 16 << 10;
const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct Admin {
    pub coordinator: Coordinator,
    pub connections: Arc<Connections>,
    pub access: Arc<Access>,
    pub open_to: OpenTo,
}

/// With its content's type.
type Answer = (StatusCode, &'static str, String);

impl Admin {
    /// Never returns: a server that is stopping is still alive.
    pub async fn serve(self, listener: Listener) {
        let (connections, admin) = (self.connections.clone(), Arc::new(self));
        let each = move |stream, peer: Arc<Peer>| {
            let admin = admin.clone();
            let service = service_fn(move |request| {
                peer.note_call();
                let (status, kind, text) = match *request.method() {
                    Method::GET | Method::HEAD => {
                        admin.get(request.uri().path(), request.headers(), &peer)
                    }
                    _ => (
                        StatusCode::METHOD_NOT_ALLOWED,
                        TEXT,
                        "only GET and HEAD are answered\n".into(),
                    ),
                };
                let response = Response::builder()
                    .status(status)
                    .header(CONTENT_TYPE, kind)
                    .header(CONTENT_SECURITY_POLICY, page::POLICY)
                    .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
                    .header(CACHE_CONTROL, "no-store")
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

    fn get(&self, path: &str, headers: &HeaderMap, peer: &Peer) -> Answer {
        let Self { coordinator, connections, .. } = self;
        // This takes the lock that all work needs, so an answer shows that nothing is wedged.
        let is_ready = coordinator.engine().with(|state, _| state.is_ready());
        match path {
            "/" => (StatusCode::OK, "text/html; charset=utf-8", page::HTML.into()),
            "/status.json" => self.status(headers, peer),
            "/healthz" => (StatusCode::OK, TEXT, "alive\n".into()),
            "/readyz" => {
                let line = |(name, condition): (String, Condition)| match condition {
                    _ if coordinator.is_stopping() => format!("{name}: stopping\n"),
                    Condition::Starting => format!("{name}: starting\n"),
                    Condition::Ready(_) => format!("{name}: ready\n"),
                    Condition::Failed(_) => format!("{name}: failed\n"),
                };
                let ready = is_ready && !coordinator.is_stopping();
                let status = if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
                (status, TEXT, coordinator.conditions().into_iter().map(line).collect())
            }
            "/metrics" => {
                (StatusCode::OK, TEXT, metrics::render(coordinator.engine(), connections))
            }
            _ => (
                StatusCode::NOT_FOUND,
                TEXT,
                "there are /, /healthz, /readyz and /metrics\n".into(),
            ),
        }
    }
}
