//! The layer that refuses a call without the right token or client certificate.

use std::{
    future::{Future, ready},
    path::PathBuf,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response, header::AUTHORIZATION};
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};
use tonic::{Status, body::Body};
use tower::Service;

use super::{
    connections::{Peer, Refused},
    health,
    rotating::Rotating,
};

/// The digests of the valid tokens. Comparing those takes the same time whatever the lengths.
pub struct Tokens(Rotating<Vec<[u8; 32]>>);

impl Tokens {
    pub fn new(file: PathBuf) -> Result<Self, String> {
        let parse = |files: &[Vec<u8>]| {
            let tokens = shardfeed_proto::token::parse(&files[0])?;
            Ok(tokens.iter().map(|token| Sha256::digest(token).into()).collect())
        };
        Rotating::new(vec![file], parse).map(Self)
    }

    fn check(&self, header: Option<&[u8]>) -> Result<(), &'static str> {
        let parts = header.and_then(|header| header.split_at_checked("Bearer ".len()));
        let (_, token) = parts
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "))
            .ok_or("it needs a token; pass token, or set SHARDFEED_TOKEN")?;
        let given = Sha256::digest(token.trim_ascii());
        let known =
            self.0.get().iter().fold(Choice::from(0), |any, own| any | own.ct_eq(&given[..]));
        if known.into() { Ok(()) } else { Err("the token is wrong, or no longer valid") }
    }
}

#[derive(Clone)]
pub struct Authentication<S> {
    pub inner: S,
    pub tokens: Option<Arc<Tokens>>,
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
            let verdict = match &self.tokens {
                _ if self.peer.lacks_certificate() => {
                    Err("it needs a client certificate; pass tls_cert and tls_key")
                }
                Some(tokens) => tokens.check(header.as_ref().map(|header| header.as_bytes())),
                None => Ok(()),
            };
            if let Err(why) = verdict {
                self.peer.refuse(Refused::Unauthenticated, why);
                return Box::pin(ready(Ok(Status::unauthenticated(why).into_http())));
            }
            if let Err(why) = self.peer.trust() {
                self.peer.refuse(Refused::Connections, &why);
                return Box::pin(ready(Ok(Status::resource_exhausted(why).into_http())));
            }
        }
        request.extensions_mut().insert(self.peer.clone());
        Box::pin(self.inner.call(request))
    }
}
