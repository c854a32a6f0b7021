//! Has the kernel wake the network thread once for each megabyte of a large batch.
//!
//! That thread is faster than the link, so it would otherwise sleep and be woken for every segment.
//! On loopback the sender pays for each of those wake-ups.

use std::{
    io::{self, IoSlice},
    pin::{Pin, pin},
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll},
    time::Duration,
};

use shardfeed_sys::socket::set_low_water_mark;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::timeout,
};

const MARK: i32 = 1 << 20;
/// With fewer bytes of a batch to come, too many of them may have been read from the socket already.
const LEAST_TO_COME: usize = 2 * MARK as usize;
/// A server may stall in mid-batch, and its next message may be short. The mark holds no longer than this.
const PATIENCE: Duration = Duration::from_millis(10);

/// A TCP stream whose mark can be set while a connection owns it.
pub struct Socket(Arc<Mutex<TcpStream>>);

/// The default is of no socket, and does nothing.
#[derive(Clone, Debug, Default)]
pub struct LowWater(Weak<Mutex<TcpStream>>);

/// One call's use of the mark. Any call lowers it for all, which is never wrong.
pub struct Waiter {
    mark: LowWater,
    is_raised: bool,
}

impl Socket {
    pub fn new(stream: TcpStream) -> (Self, LowWater) {
        let shared = Arc::new(Mutex::new(stream));
        let mark = LowWater(Arc::downgrade(&shared));
        (Self(shared), mark)
    }

    fn with<T>(&self, call: impl FnOnce(Pin<&mut TcpStream>) -> T) -> T {
        call(Pin::new(&mut self.0.lock().unwrap()))
    }
}

impl Waiter {
    pub fn new(mark: LowWater) -> Self {
        Self { mark, is_raised: false }
    }

    /// Waits for a call's next response, while so many bytes of a batch are yet to come.
    pub async fn wait<T>(&mut self, to_come: usize, response: impl Future<Output = T>) -> T {
        let mut response = pin!(response);
        if to_come >= LEAST_TO_COME {
            self.set(true);
            if let Ok(response) = timeout(PATIENCE, &mut response).await {
                return response;
            }
        }
        self.lower();
        response.await
    }

    /// Call it before waiting for anything but the batch.
    pub fn lower(&mut self) {
        self.set(false);
    }

    fn set(&mut self, raised: bool) {
        if std::mem::replace(&mut self.is_raised, raised) != raised
            && let Some(stream) = self.mark.0.upgrade()
        {
            // Only faster where it works.
            let _ = set_low_water_mark(&*stream.lock().unwrap(), if raised { MARK } else { 1 });
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.lower();
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.with(|stream| stream.poll_read(cx, into))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.with(|stream| stream.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.with(|stream| stream.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.with(|stream| stream.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.with(|stream| stream.poll_shutdown(cx))
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
        time::Instant,
    };

    use super::*;

    #[tokio::test]
    async fn a_short_message_in_mid_batch_is_held_back_and_then_arrives() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut server, _) = listener.accept().await.unwrap();
        let (mut socket, mark) = Socket::new(stream);
        let exchange = async {
            server.write_u8(7).await.unwrap();
            socket.read_u8().await.unwrap()
        };
        let (mut waiter, start) = (Waiter::new(mark), Instant::now());
        let byte = timeout(Duration::from_secs(60), waiter.wait(LEAST_TO_COME, exchange)).await;
        assert_eq!(byte, Ok(7));
        assert!(start.elapsed() >= PATIENCE);
    }
}
