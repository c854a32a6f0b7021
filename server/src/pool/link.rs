//! Channels and pidfds on the runtime.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use prost::Message;
use shardfeed_sys::{channel::Channel, private, process::PidFd};
use tokio::io::{Interest, unix::AsyncFd};

/// Sending never waits, so a stopped peer holds up nothing.
pub struct Link(AsyncFd<Channel>);

impl Link {
    pub fn new(channel: Channel) -> io::Result<Self> {
        private::mark(&channel);
        channel.set_nonblocking()?;
        // SAFETY: a channel owns one socket for all its life, and nobody replaces it here.
        Ok(Self(unsafe { AsyncFd::register(channel) }?))
    }

    pub fn channel(&mut self) -> &mut Channel {
        self.0.get_mut()
    }

    /// What does not go out at once goes out during [`receive`](Self::receive).
    pub fn send(&mut self, message: &impl Message, descriptors: Vec<OwnedFd>) {
        // If the peer is gone, `receive` says so.
        let _ = self.channel().send(message, descriptors);
    }

    /// Safe to cancel.
    pub async fn receive<M: Message + Default>(&mut self) -> io::Result<M> {
        loop {
            let blocked =
                self.channel().flush().is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock);
            if let Some(message) = self.channel().try_receive()? {
                return Ok(message);
            }
            let interest =
                if blocked { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
            self.0.ready(interest).await?.clear_ready();
        }
    }
}

pub struct Process(AsyncFd<PidFd>);

impl Process {
    pub fn new(handle: &PidFd) -> io::Result<Self> {
        let own = handle.as_fd().try_clone_to_owned()?;
        // SAFETY: a `PidFd` owns one descriptor for all its life.
        Ok(Self(unsafe { AsyncFd::register_with_interest(own.into(), Interest::READABLE) }?))
    }

    pub fn signal(&self, signal: i32) {
        self.0.get_ref().signal(signal);
    }

    pub async fn ended(&self) {
        // It fails only when the runtime shuts down.
        let _ = self.0.readable().await;
    }
}
