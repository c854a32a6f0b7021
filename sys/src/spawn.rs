//! Starting a program from a process that has other threads.
//!
//! A real fork runs every library's fork handlers, and OpenBLAS's blocks for good while another
//! thread multiplies matrices. `posix_spawn` runs none.

use std::{
    env,
    ffi::{CString, OsString},
    io,
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::ffi::OsStringExt,
    },
    process,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use nix::{
    spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawnp},
    sys::signal::SigSet,
};

use crate::stopped;

/// The name of the thread that spawns, and so of its child until that runs its program.
const SPAWNER: &str = "shardfeed-spawn";
const PATIENCE: Duration = Duration::from_millis(250);

/// Starts `command` as the leader of a new session, with all signals blocked, and returns its pid.
/// It inherits `descriptor`, and gets its number as a further argument. Where `stdio` has `None`,
/// it shares ours.
pub fn detached(
    command: &[OsString],
    descriptor: BorrowedFd<'_>,
    stdio: [Option<BorrowedFd<'_>>; 3],
) -> io::Result<u32> {
    // The call returns only once the child runs its program. If the child is stopped before that,
    // another thread has to continue it.
    let (sender, spawned) = mpsc::channel();
    thread::scope(|scope| {
        let spawner = thread::Builder::new().name(SPAWNER.into());
        spawner.spawn_scoped(scope, move || sender.send(spawn(command, descriptor, stdio)))?;
        loop {
            match spawned.recv_timeout(PATIENCE) {
                Err(RecvTimeoutError::Timeout) => {
                    stopped::continue_all(|one| one.parent == process::id() && one.name == SPAWNER);
                }
                result => return result.map_err(io::Error::other)?,
            }
        }
    })
}

fn spawn(
    command: &[OsString],
    descriptor: BorrowedFd<'_>,
    stdio: [Option<BorrowedFd<'_>>; 3],
) -> io::Result<u32> {
    let mut actions = PosixSpawnFileActions::init()?;
    // Copies lie above 2, so no action overwrites the source of a later one. And an older glibc
    // lets a descriptor cross the exec only if it moves to another number.
    let place = descriptor.try_clone_to_owned()?;
    actions.add_dup2(descriptor.as_raw_fd(), place.as_raw_fd())?;
    let mut copies = Vec::new();
    for (number, source) in (0..).zip(stdio) {
        if let Some(source) = source {
            let copy = source.try_clone_to_owned()?;
            actions.add_dup2(copy.as_raw_fd(), number)?;
            copies.push(copy);
        }
    }

    let mut attributes = PosixSpawnAttr::init()?;
    let new_session = PosixSpawnFlags::from_bits_retain(libc::POSIX_SPAWN_SETSID.into());
    attributes.set_flags(new_session | PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK)?;
    attributes.set_sigmask(&SigSet::all())?;

    let words = c_strings(command.iter().cloned().chain([place.as_raw_fd().to_string().into()]))?;
    let variables = c_strings(env::vars_os().map(|(name, value)| variable(name, value)))?;
    Ok(posix_spawnp(&words[0], &actions, &attributes, &words, &variables)?.as_raw() as u32)
}

/// `NAME=VALUE`
pub fn variable(name: OsString, value: OsString) -> OsString {
    [name, value].join("=".as_ref())
}

fn c_strings(texts: impl Iterator<Item = OsString>) -> io::Result<Vec<CString>> {
    texts.map(|text| Ok(CString::new(text.into_vec())?)).collect()
}
