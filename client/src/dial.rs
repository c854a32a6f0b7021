//! Opens connections, and tells failures that may pass from those that will not.

use std::{
    error::Error as _,
    io,
    net::SocketAddr,
    sync::Mutex,
    task::{Context, Poll},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use shardfeed_sys::private;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader},
    net::{TcpStream, UnixStream},
    time::timeout,
};
use tokio_rustls::rustls::{self, pki_types::ServerName};
use tonic::{
    Code, Request, Status,
    transport::{self, Endpoint, Uri},
};
use tower::{Service, ServiceExt, util::MapResponse};

use crate::{
    Error, Tls, Token,
    low_water::{LowWater, Socket},
    remote::proxy,
    tls,
};

type Response = http::Response<tonic::body::Body>;
type Call = http::Request<tonic::body::Body>;
type Calls = MapResponse<transport::Channel, fn(Response) -> Response>;

/// One connection to a server. Clones share it.
#[derive(Clone, Debug)]
pub(crate) struct Channel {
    calls: Calls,
    pub low_water: LowWater,
}

impl Service<Call> for Channel {
    type Response = Response;
    type Error = transport::Error;
    type Future = <Calls as Service<Call>>::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.calls.poll_ready(cx)
    }

    fn call(&mut self, call: Call) -> Self::Future {
        self.calls.call(call)
    }
}

/// Enough in flight for 10 Gbit/s at a round trip of 10 ms.
const WINDOW: u32 = 16 << 20;
/// As large as HTTP/2 allows, so that calls that are not being read block no other.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const FRAME: u32 = 512 << 10;

/// A server that has not answered a ping after this long counts as gone.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// How to reach a server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Connection {
    /// Each is `HOST:PORT` or `unix:PATH`. Every address that a name has is a replica.
    pub addresses: Vec<String>,
    /// How long no server may be reachable before a call fails.
    pub reconnect_timeout: Duration,
    pub tls: Option<Tls>,
    pub token: Option<Token>,
}

pub(crate) enum Failed {
    /// Trying again may help. The text is the cause.
    ForNow(String),
    ForGood(Error),
}

impl Failed {
    /// For a call that is made only once.
    pub fn at(self, address: &str) -> Error {
        match self {
            Self::ForNow(cause) => {
                unavailable(&format!("cannot reach {address}: {cause}"), Duration::ZERO)
            }
            Self::ForGood(error) => error,
        }
    }
}

pub(crate) fn unavailable(causes: &str, timeout: Duration) -> Error {
    let tried = match timeout {
        Duration::ZERO => String::new(),
        time => format!(" (tried for {time:?}, the reconnect_timeout)"),
    };
    Error::Unavailable(format!(
        "{causes}{tried}; check the address, and that `shardfeed serve` is running there"
    ))
}

impl std::fmt::Display for Failed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::ForNow(cause) => cause.fmt(f),
            Self::ForGood(error) => error.fmt(f),
        }
    }
}

impl<E: Into<Error>> From<E> for Failed {
    fn from(error: E) -> Self {
        Self::ForGood(error.into())
    }
}

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

impl Connection {
    pub fn to(address: impl Into<String>) -> Self {
        let reconnect_timeout = Duration::from_secs(120);
        Self { addresses: vec![address.into()], reconnect_timeout, tls: None, token: None }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.addresses.is_empty() {
            return Err(Error::Invalid("no address was given".into()));
        }
        self.request(())?;
        self.addresses.iter().try_for_each(|address| uri(address).map(drop))
    }

    /// With the token, if there is one.
    pub(crate) fn request<T>(&self, message: T) -> Result<Request<T>, Error> {
        let mut request = Request::new(message);
        if let Some(token) = &self.token {
            request.metadata_mut().insert("authorization", token.header()?);
        }
        Ok(request)
    }

    /// The same, for a call that is repeated. The token has been read before, so it has a last good value.
    pub(crate) fn call<T>(&self, message: T) -> Result<Request<T>, Status> {
        self.request(message).map_err(|error| Status::unavailable(error.to_string()))
    }

    /// The places that an address stands for.
    pub(crate) async fn resolve(&self, address: &str) -> Result<Vec<String>, Failed> {
        if address.starts_with("unix:") || address.parse::<SocketAddr>().is_ok() {
            return Ok(vec![address.into()]);
        }
        let find = async {
            tokio::net::lookup_host(address)
                .await
                .map_err(|error| Failed::ForNow(error.to_string()))
        };
        let mut found: Vec<_> = self.in_time(find).await?.collect();
        found.sort_unstable();
        Ok(found.iter().map(SocketAddr::to_string).collect())
    }

    /// The time allowed for connecting, and for a call that the server answers at once.
    pub(crate) fn patience(&self) -> Duration {
        self.reconnect_timeout.clamp(Duration::from_secs(2), Duration::from_secs(5))
    }

    /// `target` is one of the places that `address` stands for. Its certificate must be for `tls_name`,
    /// or else for the address.
    pub(crate) async fn dial(
        &self,
        address: &str,
        target: &str,
        tls_name: Option<&str>,
    ) -> Result<Channel, Failed> {
        let uri = uri(address)?;
        let (stream, low_water) =
            self.in_time(self.secure(address, target, tls_name.unwrap_or(host(&uri)))).await?;
        // The channel would connect again by itself if it could, but that is the caller's business.
        let stream = Mutex::new(Some(stream));
        let connector = tower::service_fn(move |_| {
            let stream = stream.lock().unwrap().take();
            async { stream.map(TokioIo::new).ok_or(io::Error::from(io::ErrorKind::NotConnected)) }
        });
        let endpoint = Endpoint::from(uri)
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT);
        let channel = endpoint.connect_with_connector(connector).await;
        let channel = channel.map_err(|e| Failed::ForNow(root_cause(&e)))?;
        Ok(Channel { calls: channel.map_response(proxy::explain as _), low_water })
    }

    pub(crate) async fn in_time<T>(
        &self,
        call: impl Future<Output = Result<T, Failed>>,
    ) -> Result<T, Failed> {
        let silent = |_| Failed::ForNow(format!("no answer within {:?}", self.patience()));
        timeout(self.patience(), call).await.map_err(silent)?
    }

    async fn secure(
        &self,
        address: &str,
        target: &str,
        name: &str,
    ) -> Result<(Box<dyn Duplex>, LowWater), Failed> {
        // A server's socket file has no TLS.
        let tls = self.tls.as_ref().filter(|_| !address.starts_with("unix:"));
        let connector = tls.map(Tls::connector).transpose()?;
        let (stream, low_water) =
            open(target).await.map_err(|error| Failed::ForNow(error.to_string()))?;
        let Some(connector) = connector else { return Ok((stream, low_water)) };
        let name = server_name(name)?;
        let handshake = async {
            let mut stream = BufReader::new(connector.connect(name, stream).await?);
            // In TLS 1.3 a client learns only from its first read whether its certificate will do.
            if tls.is_some_and(|tls| tls.identity.is_some()) {
                stream.fill_buf().await?;
            }
            io::Result::Ok(stream)
        };
        match handshake.await {
            Ok(stream) => Ok((Box::new(stream), low_water)),
            Err(error) => Err(match tls::cause(&error) {
                None => Failed::ForNow(error.to_string()),
                Some(cause) if tls::is_plaintext_answer(cause) => Error::Unavailable(format!(
                    "{address} does not speak TLS; leave out tls_ca and unset SHARDFEED_TLS_CA, \
                     or give the server a certificate"
                ))
                .into(),
                Some(rustls::Error::AlertReceived(alert)) => Error::Unauthenticated(format!(
                    "{address} refuses this client's certificate ({alert:?}); check tls_cert against the server's --tls-client-ca"
                )).into(),
                Some(cause) => Error::Unauthenticated(format!(
                    "the TLS handshake with {address} failed: {cause}; check tls_ca, and that the \
                     server's certificate names this host, or else pass tls_server_name"
                ))
                .into(),
            }),
        }
    }

    /// What a call's error status means. Failures of a dataset do not get here: their report comes
    /// as a message first. A target that `has_answered` is a server or a proxy before some, whatever it
    /// seems now: a proxy may take TLS too, and know no route while its replicas are down.
    pub(crate) async fn judge(
        &self,
        address: &str,
        target: &str,
        has_answered: bool,
        status: Status,
    ) -> Failed {
        let message = status.message();
        Failed::ForGood(match status.code() {
            Code::NotFound => Error::Dataset(format!("{message} (at {address})")),
            Code::InvalidArgument => Error::Invalid(format!("{address} refuses: {message}")),
            Code::Unauthenticated | Code::PermissionDenied => {
                Error::Unauthenticated(format!("{address} refuses this client: {message}"))
            }
            Code::OutOfRange if status.source().is_none() => {
                Error::Unavailable(format!("{address} refuses: {message}"))
            }
            Code::Unimplemented if !has_answered => {
                Error::Unavailable(format!("{address} is not a shardfeed server"))
            }
            // A status with a source was made on this side, from a broken connection.
            _ if status.source().is_none() => return Failed::ForNow(message.to_owned()),
            _ if self.tls.is_none() && self.speaks_tls(address, target).await => {
                if has_answered {
                    return Failed::ForNow(format!(
                        "{} (if it now needs TLS, pass tls_ca)",
                        root_cause(&status)
                    ));
                }
                Error::Unavailable(format!(
                    "{address} speaks TLS, and this client does not; pass tls_ca or set SHARDFEED_TLS_CA"
                ))
            }
            _ => return Failed::ForNow(root_cause(&status)),
        })
    }

    async fn speaks_tls(&self, address: &str, target: &str) -> bool {
        let probe = async {
            let name = server_name(host(&uri(address).ok()?)).ok()?;
            let error = tls::probe().connect(name, open(target).await.ok()?.0).await.err()?;
            tls::cause(&error).map(|cause| !tls::is_plaintext_answer(cause))
        };
        timeout(Duration::from_secs(1), probe).await == Ok(Some(true))
    }
}

fn uri(address: &str) -> Result<Uri, Error> {
    if address.strip_prefix("unix:").is_some_and(|path| !path.is_empty()) {
        return Ok(Uri::from_static("http://localhost"));
    }
    let uri = format!("http://{address}").parse::<Uri>().ok();
    uri.filter(|uri| uri.port().is_some() && uri.authority().is_some_and(|a| a == address))
        .ok_or_else(|| {
            Error::Invalid(format!("an address is HOST:PORT or unix:PATH, not {address:?}"))
        })
}

fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn server_name(name: &str) -> Result<ServerName<'static>, Error> {
    let invalid = |error| Error::Invalid(format!("cannot use TLS with the name {name:?}: {error}"));
    name.to_owned().try_into().map_err(invalid)
}

async fn open(address: &str) -> io::Result<(Box<dyn Duplex>, LowWater)> {
    if let Some(path) = address.strip_prefix("unix:") {
        let stream = UnixStream::connect(path).await?;
        private::mark(&stream);
        return Ok((Box::new(stream), LowWater::default()));
    }
    let stream = TcpStream::connect(address).await?;
    private::mark(&stream);
    stream.set_nodelay(true)?;
    let (socket, low_water) = Socket::new(stream);
    Ok((Box::new(socket), low_water))
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
