//! Options of a TCP socket that no library sets.
#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    io,
    os::fd::{AsFd, AsRawFd},
};

/// The socket counts as readable only once so many bytes have come, or it has been closed.
pub fn set_low_water_mark(socket: &impl AsFd, bytes: c_int) -> io::Result<()> {
    let (socket, size) = (socket.as_fd().as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
    let value = (&raw const bytes).cast();
    // SAFETY: the value is an `int`, as this option takes, and is only read.
    let result =
        unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, size) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
