//! Protobuf messages and descriptors over a Unix stream socket.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    io::{self, ErrorKind, IoSlice, IoSliceMut},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
};

use nix::{
    errno::Errno,
    sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg},
};
use prost::Message;

const PREFIX: usize = size_of::<u32>();
const MAX_MESSAGE: usize = 1 << 30;
const MAX_DESCRIPTORS: usize = 8;
const READ_SIZE: usize = 16 << 10;

/// One end of a socket. Each message is its length and then its bytes.
///
/// On a non-blocking socket, sending and receiving may fail with `WouldBlock`. Nothing is lost:
/// [`flush`](Self::flush) sends the rest, and the next [`receive`](Self::receive) carries on.
#[derive(Debug)]
pub struct Channel {
    socket: UnixStream,
    received: Vec<u8>,
    descriptors: VecDeque<OwnedFd>,
    unsent: VecDeque<Outgoing>,
}

#[derive(Debug)]
struct Outgoing {
    bytes: Vec<u8>,
    sent: usize,
    descriptors: Vec<OwnedFd>,
}

impl Channel {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket: socket.into(),
            received: Vec::new(),
            descriptors: VecDeque::new(),
            unsent: VecDeque::new(),
        }
    }

    /// A channel, and the socket for the process at its other end.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((Self::new(ours.into()), theirs.into()))
    }

    pub fn set_nonblocking(&self) -> io::Result<()> {
        self.socket.set_nonblocking(true)
    }

    /// Lets the other end see the socket closed, even if a forked child holds a copy of it. What
    /// the other end still sends can be received.
    pub fn hang_up(&self) {
        // It fails only if the other end is gone already.
        let _ = self.socket.shutdown(std::net::Shutdown::Write);
    }

    pub fn send(&mut self, message: &impl Message, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let size = message.encoded_len();
        let mut bytes = Vec::with_capacity(PREFIX + size);
        bytes.extend((size as u32).to_le_bytes());
        message.encode(&mut bytes).expect("a Vec grows as needed");
        self.unsent.push_back(Outgoing { bytes, sent: 0, descriptors });
        self.flush()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        while let Some(next) = self.unsent.front_mut() {
            let raw: Vec<RawFd> = next.descriptors.iter().map(AsRawFd::as_raw_fd).collect();
            let rights = [ControlMessage::ScmRights(&raw)];
            let control = if raw.is_empty() { &[][..] } else { &rights };
            let bytes = [IoSlice::new(&next.bytes[next.sent..])];
            let socket = self.socket.as_raw_fd();
            match sendmsg::<()>(socket, &bytes, control, MsgFlags::MSG_NOSIGNAL, None) {
                Ok(count) => next.sent += count,
                Err(Errno::EINTR) => continue,
                Err(errno) => return Err(errno.into()),
            }
            next.descriptors.clear();
            if next.sent == next.bytes.len() {
                self.unsent.pop_front();
            }
        }
        Ok(())
    }

    /// The next message. A closed socket is `UnexpectedEof`, also in the middle of a message.
    pub fn receive<M: Message + Default>(&mut self) -> io::Result<M> {
        loop {
            let mut missing = 0;
            if let Some((prefix, rest)) = self.received.split_first_chunk() {
                let size = u32::from_le_bytes(*prefix) as usize;
                if size > MAX_MESSAGE {
                    return Err(io::Error::new(ErrorKind::InvalidData, "an oversized message"));
                }
                if let Some(bytes) = rest.get(..size) {
                    let message = M::decode(bytes);
                    self.received.drain(..PREFIX + size);
                    return message.map_err(|error| io::Error::new(ErrorKind::InvalidData, error));
                }
                missing = size - rest.len();
            }
            self.read(missing.clamp(READ_SIZE, 16 * READ_SIZE))?;
        }
    }

    /// Like [`receive`](Self::receive) on a non-blocking socket, with `None` for `WouldBlock`.
    pub fn try_receive<M: Message + Default>(&mut self) -> io::Result<Option<M>> {
        match self.receive() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            other => other.map(Some),
        }
    }

    /// Whether an error only says that the other end has gone.
    pub fn is_hang_up(error: &io::Error) -> bool {
        use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset)
    }

    /// Whether more has been read from the socket than was received, which `poll` cannot see.
    pub fn has_unread(&self) -> bool {
        !self.received.is_empty()
    }

    /// The oldest descriptor that has come with a message.
    pub fn descriptor(&mut self) -> io::Result<OwnedFd> {
        self.descriptors.pop_front().ok_or_else(|| io::Error::other("a descriptor is missing"))
    }

    fn read(&mut self, most: usize) -> io::Result<()> {
        let start = self.received.len();
        self.received.resize(start + most, 0);
        let result = read_into(&self.socket, &mut self.received[start..], &mut self.descriptors);
        self.received.truncate(start + result.unwrap_or(0));
        match result {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

fn read_into(
    socket: &UnixStream,
    bytes: &mut [u8],
    descriptors: &mut VecDeque<OwnedFd>,
) -> nix::Result<usize> {
    let mut control = nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]);
    let mut bytes = [IoSliceMut::new(bytes)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let read = recvmsg::<()>(socket.as_raw_fd(), &mut bytes, Some(&mut control), flags)?;
    // The kernel truncates the list when this process has no room for more descriptors.
    for message in read.cmsgs().map_err(|_| Errno::EMFILE)? {
        if let ControlMessageOwned::ScmRights(raw) = message {
            // SAFETY: the kernel has just made these descriptors, for us alone.
            descriptors.extend(raw.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    Ok(read.bytes)
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, io::Write, thread};

    use super::*;

    #[test]
    fn a_message_larger_than_the_socket_buffer_arrives_with_its_descriptor() {
        let (mut ours, theirs) = Channel::pair().unwrap();
        let text = "x".repeat(3 << 20);
        let sent = text.clone();
        let file = File::open("/dev/null").unwrap();
        let sender = thread::spawn(move || Channel::new(theirs).send(&sent, vec![file.into()]));

        assert_eq!(ours.receive::<String>().unwrap(), text);
        assert!(ours.descriptor().is_ok() && ours.descriptor().is_err());
        sender.join().unwrap().unwrap();
    }

    #[test]
    fn half_a_message_is_never_delivered() {
        let (mut ours, theirs) = Channel::pair().unwrap();
        UnixStream::from(theirs).write_all(&[9, 0, 0, 0, 1, 2]).unwrap();
        assert_eq!(ours.receive::<String>().unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}
