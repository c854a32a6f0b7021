//! Files that a worker inherits from its template.
#![allow(unsafe_code)]

use std::{
    fs::{self, OpenOptions},
    io::{self, Seek, SeekFrom},
    os::{
        fd::{AsRawFd, BorrowedFd, RawFd},
        unix::fs::OpenOptionsExt,
    },
};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, FdFlag, OFlag, fcntl},
    unistd::{Whence, lseek},
};

/// Gives this process its own offset in each file that is open for reading only.
///
/// Forked processes share offsets. A dataset that opens a file once, then seeks and reads for each
/// sample, would get other workers' records, with no error.
pub(crate) fn separate_offsets() -> io::Result<()> {
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let numbers: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for number in numbers {
        let link = format!("/proc/self/fd/{number}");
        let is_file = fs::metadata(&link).is_ok_and(|file| file.is_file());
        if is_file
            && let Err(error) = reopen(number, &link)
            // Nobody can read the file in /proc of a process that has gone.
            && error.raw_os_error() != Some(libc::ESRCH)
        {
            // It need not be the dataset's: a trainer's descriptors are inherited too.
            let path = fs::read_link(&link).unwrap_or_default();
            eprintln!("shardfeed: workers share their offset in {}: {error}", path.display());
        }
    }
    Ok(())
}

fn reopen(number: RawFd, link: &str) -> io::Result<()> {
    // SAFETY: it is open, and this process has no other thread that could close it.
    let shared = unsafe { BorrowedFd::borrow_raw(number) };
    let flags = OFlag::from_bits_retain(fcntl(shared, FcntlArg::F_GETFL)?);
    if flags & OFlag::O_ACCMODE != OFlag::O_RDONLY {
        return Ok(());
    }
    let Ok(offset) = lseek(shared, 0, Whence::SeekCur) else {
        return Ok(());
    };
    let kept = flags & (OFlag::O_DIRECT | OFlag::O_NONBLOCK | OFlag::O_NOATIME);
    let mut own = OpenOptions::new().read(true).custom_flags(kept.bits()).open(link)?;
    own.seek(SeekFrom::Start(offset as u64))?;

    let closes_on_exec = fcntl(shared, FcntlArg::F_GETFD)? & FdFlag::FD_CLOEXEC.bits() != 0;
    let flags = if closes_on_exec { libc::O_CLOEXEC } else { 0 };
    // SAFETY: the number goes on to mean the same file, so its owner notices nothing.
    Errno::result(unsafe { libc::dup3(own.as_raw_fd(), number, flags) })?;
    Ok(())
}
