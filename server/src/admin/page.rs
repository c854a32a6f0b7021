//! The live page, and how much each viewer is shown.

use std::net::{IpAddr, SocketAddr};

use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{AUTHORIZATION, HOST},
    uri::Authority,
};

use super::{Admin, Answer, TEXT};
use crate::{
    grpc::connections::{Peer, Refused},
    status::json,
};

pub const HTML: &str = include_str!("page.html");
pub const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
    connect-src 'self'; img-src data:; frame-ancestors 'none'";

/// Who could call `Status` over gRPC with no more than a token, if the server has tokens at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OpenTo {
    /// It has only socket files, or asks for client certificates.
    Nobody,
    ThisMachine,
    Anybody,
}

impl Admin {
    /// A viewer gets what `Status` would tell it, and otherwise what the metrics tell.
    pub(super) fn status(&self, headers: &HeaderMap, peer: &Peer) -> Answer {
        let token = headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
        let may_ask = match self.open_to {
            _ if self.access.needs_token() => token.is_some(),
            OpenTo::Nobody => false,
            OpenTo::ThisMachine => is_local(headers, peer),
            OpenTo::Anybody => true,
        };
        let mut status = match may_ask.then(|| self.access.admit(token)) {
            None => json::public(&self.coordinator.status()),
            Some(Ok(admission)) => json::server(&self.coordinator.status_for(&admission.client)),
            Some(Err(why)) => {
                peer.refuse(Refused::Unauthenticated, why);
                return (StatusCode::UNAUTHORIZED, TEXT, format!("{why}\n"));
            }
        };
        status["restricted"] = (!may_ask).into();
        (StatusCode::OK, "application/json", status.to_string())
    }
}

/// The name counts too, since another site can point a name of its own at this machine.
fn is_local(headers: &HeaderMap, peer: &Peer) -> bool {
    let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    let host = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_own_name = host.is_some_and(|host| {
        host.host() == "localhost"
            || host.host().trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
    });
    is_own_name && peer.label.parse().is_ok_and(|from: SocketAddr| is_loopback(from.ip()))
}
