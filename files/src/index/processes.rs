//! Outlines files in forked processes. A parser that crashes then costs one file and names it, and no
//! thread is left behind in a process that is about to fork workers.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    time::Instant,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use shardfeed_sys::{
    channel::Channel,
    helper::{Forked, Helper},
};

use super::progress::{Progress, Report, Stage};
use crate::{
    activity::{self, Heartbeat},
    error::{Error, Result, bad},
};

/// A file is not to be left out because somebody else has killed its reader once.
const TRIES: u32 = 3;
/// How many outlines may wait for that of a slow file before them.
const AHEAD: usize = 4096;

/// Is given a file's number, and whether to wait for another process that is at the same file. If it
/// does not wait, it returns `None`.
type Job<'a, T> = &'a (dyn Fn(usize, bool) -> Result<Option<T>> + Sync);

#[derive(Clone, Copy)]
struct Task {
    /// Among the files that are to be done.
    place: usize,
    file: usize,
    waits: bool,
    /// From 1.
    attempt: u32,
}

#[derive(Deserialize, Serialize)]
enum Answer<T> {
    Working(Heartbeat),
    Done(Result<Option<T>>),
}

struct Indexer {
    helper: Helper,
    task: Task,
    /// The bytes of its file that it has gone through.
    scanned: u64,
}

impl Indexer {
    fn start<T: Serialize + Send>(job: Job<'_, T>, task: Task) -> io::Result<Self> {
        // SAFETY: the child uses no lock or runtime of another thread, and glibc keeps its allocator
        // usable.
        let helper = match Helper::fork(|| unsafe { nix::unistd::fork() })? {
            Forked::Parent(helper) => helper,
            Forked::Child(child) => child.live(|channel| work(job, channel)),
        };
        let mut indexer = Self { helper, task, scanned: 0 };
        indexer.ask(task);
        Ok(indexer)
    }

    fn ask(&mut self, task: Task) {
        (self.task, self.scanned) = (task, 0);
        // If it is dead, its answer says so.
        let _ =
            self.helper.channel.send(&(2 * task.file as u64 + u64::from(task.waits)), Vec::new());
    }
}

fn work<T: Serialize + Send>(job: Job<'_, T>, mut channel: Channel) -> io::Result<()> {
    loop {
        let task = channel.receive::<u64>()?;
        let mut send = |answer: Answer<T>| {
            channel.send(&postcard::to_stdvec(&answer).map_err(io::Error::other)?, Vec::new())
        };
        let result = activity::watch(|| job(task as usize / 2, task % 2 == 1), &mut |heartbeat| {
            Ok(send(Answer::Working(heartbeat))?)
        });
        send(Answer::Done(result))?;
    }
}

/// Does `job` for each of the files, which are given by number and size, and gives `take` the results
/// in that order.
pub fn run<T: Serialize + DeserializeOwned + Send>(
    (stage, files): (Stage, &[(usize, u64)]),
    processes: usize,
    job: Job<'_, T>,
    take: &mut dyn FnMut(usize, Result<T>) -> Result<()>,
    report: Report<'_>,
) -> Result<()> {
    let mut indexers = Indexers { job, busy: Vec::new(), idle: Vec::new() };
    let (mut given, mut taken, mut waiting) = (0, 0, BTreeMap::new());
    // Files that other processes were at. They are waited for once there is nothing else to do.
    let mut put_off = VecDeque::new();
    let bytes = files.iter().map(|(_, size)| size).sum();
    let mut progress = Progress { stage, files: files.len() as u64, bytes, ..Progress::default() };
    let start = Instant::now();
    report(progress.clone())?;
    while taken < files.len() {
        while indexers.busy.len() < processes {
            if given < files.len().min(taken + AHEAD) {
                indexers.give(Task {
                    place: given,
                    file: files[given].0,
                    waits: false,
                    attempt: 1,
                })?;
                given += 1;
            } else if let Some(task) = put_off.pop_front() {
                indexers.give(Task { waits: true, ..task })?;
            } else {
                break;
            }
        }
        let mut warnings = Vec::new();
        if let Some((task, result)) = indexers.answer(&mut warnings)? {
            match result.transpose() {
                None => put_off.push_back(task),
                Some(result) => {
                    waiting.insert(task.place, result);
                    progress.files_done += 1;
                    progress.bytes_done += files[task.place].1;
                }
            }
        }
        let begun = indexers.busy.iter().map(|it| it.scanned.min(files[it.task.place].1));
        let bytes_done = progress.bytes_done + begun.sum::<u64>();
        report(Progress { bytes_done, elapsed: start.elapsed(), warnings, ..progress })?;
        while let Some(result) = waiting.remove(&taken) {
            take(files[taken].0, result)?;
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

impl<T: Serialize + DeserializeOwned + Send> Indexers<'_, T> {
    fn give(&mut self, task: Task) -> Result<()> {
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

    /// Waits for one message. `None` if no task has ended with it.
    fn answer(&mut self, warnings: &mut Vec<String>) -> Result<Option<(Task, Result<Option<T>>)>> {
        let ready = Helper::ready(self.busy.iter().map(|indexer| &indexer.helper), None)?;
        let Some(index) = ready else { return Ok(None) };
        let mut indexer = self.busy.remove(index);
        let task = indexer.task;
        if let Ok(bytes) = indexer.helper.channel.receive::<Vec<u8>>() {
            return match postcard::from_bytes(&bytes).expect("a fork of ours wrote it") {
                Answer::Working(heartbeat) => {
                    (indexer.scanned, *warnings) = (heartbeat.bytes, heartbeat.warnings);
                    self.busy.push(indexer);
                    Ok(None)
                }
                Answer::Done(result) => {
                    self.idle.push(indexer);
                    Ok(Some((task, result)))
                }
            };
        }
        let how = indexer.helper.end();
        if task.attempt < TRIES {
            return self.give(Task { attempt: task.attempt + 1, ..task }).map(|()| None);
        }
        Ok(Some((task, Err(bad!("its reader {how} ({TRIES} of {TRIES} attempts)")))))
    }
}
