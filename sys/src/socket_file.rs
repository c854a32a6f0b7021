//! The files of Unix sockets, which the kernel leaves behind when their listener dies.

use std::{
    fs,
    io::ErrorKind,
    os::unix::{fs::FileTypeExt, net::UnixStream},
    path::Path,
};

/// Removes `path` if it is a socket on which nobody listens.
pub fn remove_if_stale(path: &Path) {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if is_socket
        && UnixStream::connect(path).is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused)
    {
        // Another process may have been quicker.
        let _ = fs::remove_file(path);
    }
}
