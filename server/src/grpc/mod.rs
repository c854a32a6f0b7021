//! The coordinator over gRPC: `shardfeed.v1`, health and reflection.

mod access;
mod authentication;
mod call_limit;
pub(crate) mod connections;
mod feed;
mod health;
mod listener;
mod responses;
mod rotating;
mod tls;

use std::{sync::Arc, time::Duration};

use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use shardfeed_proto::{MAX_BATCH_SIZE, v1::feed_service_server::FeedServiceServer};
use shardfeed_sys::cgroup::memory_allowed;
use tokio::task::JoinSet;
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;
use tower::ServiceBuilder;

pub use self::{
    access::{Access, ClientConfig, Clients},
    connections::Connections,
    listener::{Address, Listener, Stream},
    tls::TlsFiles,
};
use self::{
    authentication::Authentication,
    call_limit::CallLimit,
    connections::{Peer, Refused},
    tls::Tls,
};
use crate::Coordinator;

/// A peer that has not answered a ping after this long has vanished, and its reads are closed.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_REQUEST: usize = 64 << 10;
const MAX_HEADERS: u32 = 16 << 10;
/// A call is asked for more only while less than this waits for the socket, whose own buffer keeps
/// the line busy.
const SEND_BUFFER: usize = 16 << 10;

/// Who may call, and for how much.
#[derive(Clone, Debug)]
pub struct Policy {
    pub clients: Clients,
    pub tls: Option<TlsFiles>,
    pub max_batch_size: u64,
}

impl Default for Policy {
    fn default() -> Self {
        let clients = Clients { token_file: None, named: Vec::new(), max_calls: 8192 };
        Self { clients, tls: None, max_batch_size: MAX_BATCH_SIZE }
    }
}

/// A policy whose files have been read.
pub struct Guard {
    pub access: Arc<Access>,
    tls: Option<Tls>,
    max_batch_size: u64,
}

impl Guard {
    pub fn new(policy: Policy) -> Result<Self, String> {
        Ok(Self {
            access: Access::new(policy.clients)?.into(),
            tls: policy.tls.map(Tls::new).transpose()?,
            max_batch_size: policy.max_batch_size,
        })
    }
}

struct Server {
    coordinator: Coordinator,
    guard: Guard,
    routes: Routes,
}

/// Serves until the coordinator stops and every connection has closed. A peer that has stopped
/// reading keeps its connection open, so give this a deadline once the coordinator is stopping.
pub async fn serve(
    coordinator: Coordinator,
    listeners: Vec<Listener>,
    guard: Guard,
    connections: Arc<Connections>,
) {
    let health = HealthServer::new(health::Health(coordinator.clone()));
    assert!(!coordinator.engine().config.pickles, "pickles never cross gRPC");
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(shardfeed_proto::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let built_in = "the descriptors are built in";
    let (max_batch_size, memory) = (guard.max_batch_size, memory_allowed().unwrap_or(u64::MAX));
    let calls = responses::Calls::default();
    let feed = feed::Feed { coordinator: coordinator.clone(), max_batch_size, memory, calls };
    let routes = Routes::new(FeedServiceServer::new(feed).max_decoding_message_size(MAX_REQUEST))
        .add_service(health.max_decoding_message_size(MAX_REQUEST))
        .add_service(
            reflection().build_v1().expect(built_in).max_decoding_message_size(MAX_REQUEST),
        )
        // Python's stock client still speaks only this one.
        .add_service(
            reflection().build_v1alpha().expect(built_in).max_decoding_message_size(MAX_REQUEST),
        )
        .prepare();

    let (server, mut serving) = (Arc::new(Server { coordinator, guard, routes }), JoinSet::new());
    for listener in listeners {
        let (server, connections) = (server.clone(), connections.clone());
        let (is_tcp, stopping) =
            (matches!(listener.address(), Address::Tcp(_)), server.coordinator.stopping());
        let each = move |stream, peer| server.clone().connection(stream, peer, is_tcp);
        serving.spawn(listener.serve(connections, stopping, each));
    }
    serving.join_all().await;
}

impl Server {
    async fn connection(self: Arc<Self>, mut stream: Stream, peer: Arc<Peer>, is_tcp: bool) {
        if let Some(tls) = self.guard.tls.as_ref().filter(|_| is_tcp) {
            let secured = match tls.acceptor().accept(stream).into_fallible().await {
                Ok(secured) => secured,
                Err((error, stream)) => return fail_handshake(&peer, &error, stream).await,
            };
            if tls.asks_for_certificates && secured.get_ref().1.peer_certificates().is_none() {
                peer.note_lack_of_certificate();
            }
            stream = Box::new(secured);
        }
        let access = &self.guard.access;
        let service = ServiceBuilder::new()
            .layer_fn(|inner| Authentication { inner, access: access.clone(), peer: peer.clone() })
            .layer_fn(|inner| CallLimit::new(inner, peer.clone()))
            .map_response(responses::Carried::unload)
            .service(self.routes.clone());
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .max_send_buf_size(SEND_BUFFER)
            .max_header_list_size(MAX_HEADERS)
            // Above the layer's limit, so that a client is refused and does not silently queue.
            .max_concurrent_streams(2 * call_limit::PER_CONNECTION as u32)
            .max_pending_accept_reset_streams(call_limit::PER_CONNECTION)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
        tokio::pin!(connection);
        // A broken connection is the peer's to report.
        tokio::select! {
            _ = &mut connection => return,
            () = self.coordinator.stopping() => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
    }
}

async fn fail_handshake(peer: &Peer, error: &std::io::Error, mut stream: Stream) {
    // A probe that only connects is no failure.
    if error.kind() != std::io::ErrorKind::UnexpectedEof {
        peer.refuse(Refused::Handshake, &format!("its TLS handshake failed: {error}"));
    }
    // To close with bytes unread would reset the connection, and the client might lose the alert.
    let _ = tokio::io::AsyncWriteExt::shutdown(&mut stream).await;
    let rest = async { tokio::io::copy(&mut stream, &mut tokio::io::sink()).await };
    let _ = tokio::time::timeout(Duration::from_secs(1), rest).await;
}
