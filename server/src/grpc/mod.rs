//! The coordinator over gRPC: `shardfeed.v1`, health and reflection.

mod feed;
mod health;
mod listener;

use std::time::Duration;

use shardfeed_proto::v1::feed_service_server::FeedServiceServer;
use tokio::task::JoinSet;
use tonic::{service::Routes, transport::Server};

pub use self::listener::{Address, Listener};
use crate::Coordinator;

/// A peer that has not answered a ping after this long has vanished, and its reads are closed.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// Serves until the coordinator stops and every connection has closed. A peer that has stopped
/// reading keeps its connection open, so give this a deadline once the coordinator is stopping.
pub async fn serve(coordinator: Coordinator, listeners: Vec<Listener>) {
    let (reporter, health) = tonic_health::server::health_reporter();
    health::publish(&coordinator, &reporter).await;

    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(shardfeed_proto::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(FeedServiceServer::new(feed::Feed(coordinator.clone())))
        .add_service(health)
        .add_service(reflection().build_v1().expect("the descriptors are built in"))
        // Python's stock client still speaks only this one.
        .add_service(reflection().build_v1alpha().expect("the descriptors are built in"));

    let mut servers = JoinSet::new();
    for listener in listeners {
        let mut changes = coordinator.changes();
        let stopping = async move { drop(changes.wait_for(|&stopping| stopping).await) };
        let server = Server::builder()
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            .add_routes(routes.clone());
        servers.spawn(server.serve_with_incoming_shutdown(listener.incoming(), stopping));
    }
    health::follow(&coordinator, &reporter).await;
    for error in servers.join_all().await.into_iter().filter_map(Result::err) {
        tracing::error!("a listener failed: {error}");
    }
}
