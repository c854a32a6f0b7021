//! The layer that refuses a call without the right token or client certificate.

use std::{
    future::{Future, ready},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response, header::AUTHORIZATION};
use tonic::{Status, body::Body};
use tower::Service;

use super::{
    access::Access,
    call_limit::STATUS,
    connections::{Peer, Refused},
    health,
};

#[derive(Clone)]
pub struct Authentication<S> {
    pub inner: S,
    pub access: Arc<Access>,
    pub peer: Arc<Peer>,
}

pub type Answer<E> = Pin<Box<dyn Future<Output = Result<Response<Body>, E>> + Send>>;

impl<S, B> Service<Request<B>> for Authentication<S>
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

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        self.peer.note_call();
        let header = request.headers_mut().remove(AUTHORIZATION);
        if !health::is_call(request.uri()) {
            let verdict = match self.peer.lacks_certificate() {
                true => Err("it needs a client certificate; pass tls_cert and tls_key"),
                false => self.access.admit(header.as_ref().map(|header| header.as_bytes())),
            };
            let admission = match verdict {
                Ok(admission) => admission,
                Err(why) => {
                    self.peer.refuse(Refused::Unauthenticated, why);
                    return Box::pin(ready(Ok(Status::unauthenticated(why).into_http())));
                }
            };
            // `status` may use the places that are kept for probes.
            if let Err(why) = self.peer.trust(admission.client.id(), admission.among)
                && request.uri().path() != STATUS
            {
                self.peer.refuse(Refused::Connections, &why);
                return Box::pin(ready(Ok(Status::resource_exhausted(why).into_http())));
            }
            request.extensions_mut().insert(admission);
        }
        request.extensions_mut().insert(self.peer.clone());
        Box::pin(self.inner.call(request))
    }
}
