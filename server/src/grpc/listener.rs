//! TCP and Unix listeners as one kind of thing.

use std::{
    fmt, fs, io,
    net::SocketAddr,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use shardfeed_sys::socket_file;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, UnixListener},
    task::JoinSet,
};

use super::connections::{Connections, Peer};

/// The pause after a failed `accept`, which fails again at once while descriptors are short.
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(100);

/// All the ranks of a job connect at once.
const BACKLOG: u32 = 4096;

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
                let socket =
                    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                socket.set_reuseaddr(true)?;
                socket.bind(*address)?;
                let listener = socket.listen(BACKLOG)?;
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

    /// With a label for who is at the other end.
    async fn accept(&self) -> io::Result<(Stream, String)> {
        Ok(match &self.socket {
            Socket::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                // It fails only if the peer has gone already.
                let _ = stream.set_nodelay(true);
                (Box::new(stream), peer.to_string())
            }
            Socket::Unix(listener) => {
                let (stream, _) = listener.accept().await?;
                let label = format!("pid {}", stream.peer_cred()?.pid().unwrap_or(0));
                (Box::new(stream), label)
            }
        })
    }

    /// Runs `each` for every connection. After `stop` it accepts no more, and waits for those.
    pub(crate) async fn serve<F: Future<Output = ()> + Send + 'static>(
        self,
        connections: Arc<Connections>,
        stop: impl Future<Output = ()>,
        each: impl Fn(Stream, Arc<Peer>) -> F,
    ) {
        let (mut open, mut failing) = (JoinSet::new(), false);
        tokio::pin!(stop);
        loop {
            let accepted = tokio::select! {
                biased;
                () = &mut stop => break,
                Some(_) = open.join_next() => continue,
                accepted = self.accept() => accepted,
            };
            let was_failing = std::mem::replace(&mut failing, accepted.is_err());
            match accepted {
                Ok((stream, label)) => {
                    let peer = connections.admit(label);
                    let connection = each(stream, peer.clone());
                    open.spawn(async move {
                        tokio::select! {
                            () = connection => {}
                            () = peer.unwelcome() => {}
                        }
                    });
                    // An evicted connection gets to close before the next takes a descriptor.
                    tokio::task::yield_now().await;
                }
                Err(error) => {
                    if !was_failing {
                        tracing::warn!("cannot accept on {}: {error}", self.address);
                    }
                    let freed = error.raw_os_error() == Some(libc::EMFILE) && connections.evict();
                    tokio::time::sleep(if freed { Duration::ZERO } else { ACCEPT_BACK_OFF }).await;
                }
            }
        }
        drop(self);
        open.join_all().await;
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

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub type Stream = Box<dyn Duplex>;
