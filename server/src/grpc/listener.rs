//! TCP and Unix listeners as one kind of thing.

use std::{
    fmt, fs,
    io::{self, IoSlice},
    net::SocketAddr,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use shardfeed_sys::socket_file;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, UnixListener},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::Connected;

/// The pause after a failed `accept`, which fails again at once while descriptors are short.
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

pub struct Listener {
    socket: Socket,
    address: Address,
}

impl Listener {
    pub async fn bind(address: &Address) -> io::Result<Self> {
        Ok(match address {
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address).await?;
                Self {
                    address: Address::Tcp(listener.local_addr()?),
                    socket: Socket::Tcp(listener),
                }
            }
            Address::Unix(path) => {
                Self { socket: Socket::Unix(bind_private(path)?), address: address.clone() }
            }
        })
    }

    /// With the port that the system has picked for port 0.
    pub fn address(&self) -> &Address {
        &self.address
    }

    async fn accept(&self) -> io::Result<Connection> {
        Ok(match &self.socket {
            Socket::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                stream.set_nodelay(true)?;
                Connection { stream: Box::pin(stream), peer: Peer(peer.to_string()) }
            }
            Socket::Unix(listener) => {
                let (stream, _) = listener.accept().await?;
                let peer = Peer(format!("pid {}", stream.peer_cred()?.pid().unwrap_or(0)));
                Connection { stream: Box::pin(stream), peer }
            }
        })
    }

    pub(super) fn incoming(self) -> ReceiverStream<io::Result<Connection>> {
        let (sender, receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            let mut failing = false;
            loop {
                let accepted = tokio::select! {
                    accepted = self.accept() => accepted,
                    () = sender.closed() => return,
                };
                let was_failing = std::mem::replace(&mut failing, accepted.is_err());
                match accepted {
                    Ok(connection) => drop(sender.send(Ok(connection)).await),
                    Err(error) => {
                        if !was_failing {
                            tracing::warn!("cannot accept on {}: {error}", self.address);
                        }
                        tokio::time::sleep(ACCEPT_BACK_OFF).await;
                    }
                }
            }
        });
        ReceiverStream::new(receiver)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Address::Unix(path) = &self.address {
            let _ = fs::remove_file(path);
        }
    }
}

/// The mode is set before the socket listens, so there is no moment at which others could connect.
fn bind_private(path: &Path) -> io::Result<UnixListener> {
    socket_file::remove_if_stale(path);
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::bind(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    socket::listen(&socket, Backlog::MAXCONN)?;
    UnixListener::from_std(socket.into())
}

/// Who is at the other end, for status reports.
#[derive(Clone)]
pub struct Peer(pub String);

trait Duplex: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Duplex for T {}

pub struct Connection {
    stream: Pin<Box<dyn Duplex>>,
    peer: Peer,
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buf: &mut ReadBuf) -> Polled<()> {
        self.stream.as_mut().poll_read(cx, buf)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, buf: &[u8]) -> Polled<usize> {
        self.stream.as_mut().poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bufs: &[IoSlice],
    ) -> Polled<usize> {
        self.stream.as_mut().poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled<()> {
        self.stream.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled<()> {
        self.stream.as_mut().poll_shutdown(cx)
    }
}
