//! Outlines files in forked processes. A parser that crashes then costs one file and names it, and no
//! thread is left behind in a process that is about to fork workers.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, io, os::fd::AsFd};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        signal::{SigHandler, Signal, kill, signal},
        wait::{WaitStatus, waitpid},
    },
    unistd::{ForkResult, Pid, fork},
};
use serde::{Serialize, de::DeserializeOwned};
use shardfeed_sys::{channel::Channel, process::signal_name};

use crate::error::{Error, Result, bad};

/// A file is not to be left out because somebody else has killed its reader once.
const TRIES: u32 = 3;
/// How many outlines may wait for that of a slow file before them.
const AHEAD: usize = 4096;

type Job<'a, T> = &'a dyn Fn(usize) -> Result<T>;

struct Indexer {
    pid: Pid,
    channel: Channel,
    /// The file that it reads, and which try that is, from 1.
    task: (usize, u32),
}

impl Indexer {
    fn start<T: Serialize>(job: Job<'_, T>, task: (usize, u32)) -> io::Result<Self> {
        let (channel, theirs) = Channel::pair()?;
        // SAFETY: the child uses no lock or runtime of another thread, and glibc keeps its allocator
        // usable.
        let pid = match unsafe { fork() }? {
            ForkResult::Parent { child } => child,
            ForkResult::Child => {
                drop(channel);
                let _ = work(job, Channel::new(theirs));
                // SAFETY: it ends the process, and runs none of the parent's exit handlers.
                unsafe { nix::libc::_exit(1) }
            }
        };
        let mut indexer = Self { pid, channel, task };
        indexer.ask(task);
        Ok(indexer)
    }

    fn ask(&mut self, task: (usize, u32)) {
        self.task = task;
        // If it is dead, its answer says so.
        let _ = self.channel.send(&(task.0 as u64), Vec::new());
    }

    /// Ends it if it is alive, and tells how it has ended.
    fn end(self) -> String {
        let _ = kill(self.pid, Signal::SIGKILL);
        match waitpid(self.pid, None) {
            Ok(WaitStatus::Signaled(_, how, _)) => {
                format!("was killed by {}", signal_name(how as i32))
            }
            _ => "ended without an answer".into(),
        }
    }
}

fn work<T: Serialize>(job: Job<'_, T>, mut channel: Channel) -> io::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // The handlers of a template, and Rust's own, would let it outlive one of these that is sent.
    for fatal in [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGABRT] {
        // SAFETY: the default action is no handler.
        unsafe { signal(fatal, SigHandler::SigDfl) }?;
    }
    shardfeed_sys::procfs::die_first();
    loop {
        let outline = job(channel.receive::<u64>()? as usize);
        channel.send(&postcard::to_stdvec(&outline).map_err(io::Error::other)?, Vec::new())?;
    }
}

/// Does `job` for each number below `files`, and gives `take` the results in that order.
pub fn run<T: Serialize + DeserializeOwned>(
    files: usize,
    processes: usize,
    job: Job<'_, T>,
    take: &mut dyn FnMut(usize, Result<T>) -> Result<()>,
    progress: &mut dyn FnMut(usize) -> Result<()>,
) -> Result<()> {
    let mut indexers = Indexers { job, busy: Vec::new(), idle: Vec::new() };
    let (mut given, mut taken, mut waiting) = (0, 0, BTreeMap::new());
    while taken < files {
        while indexers.busy.len() < processes && given < files.min(taken + AHEAD) {
            indexers.give((given, 1))?;
            given += 1;
        }
        waiting.extend(indexers.answer()?);
        progress(taken + waiting.len())?;
        while let Some(outline) = waiting.remove(&taken) {
            take(taken, outline)?;
            taken += 1;
        }
    }
    Ok(())
}

struct Indexers<'a, T> {
    job: Job<'a, T>,
    busy: Vec<Indexer>,
    idle: Vec<Indexer>,
}

impl<T: Serialize + DeserializeOwned> Indexers<'_, T> {
    fn give(&mut self, task: (usize, u32)) -> Result<()> {
        let indexer = match self.idle.pop() {
            Some(mut indexer) => {
                indexer.ask(task);
                indexer
            }
            None => Indexer::start(self.job, task)
                .map_err(|error| Error::Unreachable(format!("cannot start a process: {error}")))?,
        };
        self.busy.push(indexer);
        Ok(())
    }

    /// Waits for one file's result. `None` if that file is being tried again.
    fn answer(&mut self) -> Result<Option<(usize, Result<T>)>> {
        let watch = |indexer| PollFd::new(AsFd::as_fd(indexer), PollFlags::POLLIN);
        let mut watched: Vec<_> = self.busy.iter().map(|indexer| watch(&indexer.channel)).collect();
        match poll(&mut watched, PollTimeout::NONE) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(io::Error::from(errno).into()),
        }
        let Some(index) = watched.iter().position(|one| one.any() != Some(false)) else {
            return Ok(None);
        };
        let mut indexer = self.busy.remove(index);
        let (file, tries) = indexer.task;
        if let Ok(bytes) = indexer.channel.receive::<Vec<u8>>() {
            self.idle.push(indexer);
            return Ok(Some((
                file,
                postcard::from_bytes(&bytes).expect("a fork of ours wrote it"),
            )));
        }
        let how = indexer.end();
        if tries < TRIES {
            return self.give((file, tries + 1)).map(|()| None);
        }
        Ok(Some((file, Err(bad!("its reader {how} ({TRIES} of {TRIES} attempts)")))))
    }
}

impl<T> Drop for Indexers<'_, T> {
    fn drop(&mut self) {
        self.busy.drain(..).chain(self.idle.drain(..)).for_each(|indexer| drop(indexer.end()));
    }
}
