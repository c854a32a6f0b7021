//! The layer that bounds open calls. A call counts until its response's body is dropped, and not only
//! until its headers are sent.

use std::{
    future::ready,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::sync::Semaphore;
use tonic::{Status, body::Body};
use tower::Service;

use super::{
    authentication::Answer,
    connections::{Peer, Refused},
    health,
};

pub const PER_CONNECTION: usize = 256;
/// Anybody may make these, so they have no part in the others' limits.
const HEALTH_PER_CONNECTION: usize = 8;

#[derive(Clone)]
pub struct Places {
    free: Arc<Semaphore>,
    limit: usize,
    what: &'static str,
}

impl Places {
    pub fn new(limit: usize, what: &'static str) -> Self {
        Self { free: Semaphore::new(limit).into(), limit, what }
    }
}

#[derive(Clone)]
pub struct CallLimit<S> {
    inner: S,
    peer: Arc<Peer>,
    calls: [Places; 2],
    health: [Places; 1],
}

impl<S> CallLimit<S> {
    /// For one connection. `server` is shared with all others.
    pub fn new(inner: S, server: Places, peer: Arc<Peer>) -> Self {
        let calls = [Places::new(PER_CONNECTION, "calls on one connection"), server];
        let health = [Places::new(HEALTH_PER_CONNECTION, "health calls on one connection")];
        Self { inner, peer, calls, health }
    }
}

impl<S, B> Service<Request<B>> for CallLimit<S>
where
    S: Service<
            Request<B>,
            Response = Response<Body>,
            Future: Send + 'static,
            Error: Send + 'static,
        >,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = Answer<S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let places = if health::is_call(request.uri()) { &self.health[..] } else { &self.calls };
        let take = |Places { free, limit, what }: &Places| {
            free.clone()
                .try_acquire_owned()
                .map_err(|_| format!("it is at its limit of {limit} {what}"))
        };
        let held: Vec<_> = match places.iter().map(take).collect() {
            Ok(held) => held,
            Err(why) => {
                self.peer.refuse(Refused::Calls, &why);
                return Box::pin(ready(Ok(Status::resource_exhausted(why).into_http())));
            }
        };
        let answer = self.inner.call(request);
        Box::pin(async move {
            let holding = move |frame| {
                let _ = &held;
                frame
            };
            Ok(answer.await?.map(|body| Body::new(body.map_frame(holding))))
        })
    }
}
