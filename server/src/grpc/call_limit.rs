//! The layer that bounds open calls. A call counts until its response's body is dropped, and not only
//! until its headers are sent.

use std::{
    future::ready,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body_util::BodyExt;
use tonic::{Status, body::Body};
use tower::Service;

use super::{
    access::Admission,
    authentication::Answer,
    connections::{Peer, Refused},
};

pub const PER_CONNECTION: usize = 256;
/// Anybody may make these, so they have no part in the others' limits.
const HEALTH_PER_CONNECTION: usize = 8;

/// These two are apart from a client's other calls, so that its reads cannot crowd them out.
pub const STATUS: &str = "/shardfeed.v1.FeedService/Status";
const REPORT: &str = "/shardfeed.v1.FeedService/Report";
const STATUS_CALLS: usize = 64;
const REPORT_CALLS: usize = 4096;

#[derive(Clone)]
struct Places {
    taken: Arc<AtomicUsize>,
    limit: usize,
    what: &'static str,
}

/// Frees its place when it is dropped.
struct Place(Arc<AtomicUsize>);

impl Places {
    fn new(limit: usize, what: &'static str) -> Self {
        Self { taken: Arc::default(), limit, what }
    }

    fn take(&self) -> Result<Place, String> {
        let Self { taken, limit, what } = self;
        let one_more = |taken| (taken < *limit).then_some(taken + 1);
        match taken.fetch_update(Relaxed, Relaxed, one_more) {
            Ok(_) => Ok(Place(taken.clone())),
            Err(_) => Err(format!("it is at its limit of {limit} {what}")),
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// The calls that one client may have open.
#[derive(Clone)]
pub struct Allowance {
    calls: Places,
    status: Places,
    reports: Places,
}

impl Allowance {
    /// The calls that are open under an `earlier` one count under this too.
    pub fn new(max_calls: usize, earlier: Option<&Self>) -> Self {
        let mut allowance = earlier.cloned().unwrap_or_else(|| Self {
            calls: Places::new(0, "open calls (max_calls)"),
            status: Places::new(STATUS_CALLS, "status calls"),
            reports: Places::new(REPORT_CALLS, "reports"),
        });
        allowance.calls.limit = max_calls;
        allowance
    }
}

/// For one connection.
#[derive(Clone)]
pub struct CallLimit<S> {
    inner: S,
    peer: Arc<Peer>,
    calls: Places,
    health: Places,
}

impl<S> CallLimit<S> {
    pub fn new(inner: S, peer: Arc<Peer>) -> Self {
        let calls = Places::new(PER_CONNECTION, "calls on one connection");
        let health = Places::new(HEALTH_PER_CONNECTION, "health calls on one connection");
        Self { inner, peer, calls, health }
    }

    fn take<B>(&self, request: &Request<B>) -> Result<Vec<Place>, String> {
        let Some(Admission { allowance, client, .. }) = request.extensions().get() else {
            return Ok(vec![self.health.take()?]);
        };
        let own = match request.uri().path() {
            STATUS => &allowance.status,
            REPORT => &allowance.reports,
            _ => &allowance.calls,
        };
        // A proxy carries many trainers' calls, and opens another connection at HTTP/2's own limit.
        let is_direct = !request.headers().contains_key("x-forwarded-for");
        let of_connection = is_direct.then(|| self.calls.take());
        let of_client = own.take().map_err(|why| match &client.name[..] {
            "" => why,
            name => format!("{why} for the client {name:?}"),
        });
        of_connection.into_iter().chain([of_client]).collect()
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
        let held = match self.take(&request) {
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
