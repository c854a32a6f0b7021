//! Works on files in forked processes. A parser or a tokeniser that crashes then costs one task and
//! names it, and no thread is left behind in a process that is about to fork workers.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use shardfeed_sys::{
    channel::Channel,
    helper::{Forked, Helper},
    slot::Slot,
};

use super::progress::{Progress, Report, Stage};
use crate::{
    activity::{self, Heartbeat},
    error::{Error, Result, bad},
    tokens::Callable,
};

/// How many outlines may wait for that of a slow file before them.
const AHEAD: usize = 4096;
const TICK: Duration = Duration::from_millis(50);

pub struct Supervision {
    pub processes: usize,
    /// Of a task whose process dies.
    pub tries: u32,
    /// The tokeniser that the processes may run, and how long it may take for a row.
    pub callable: Option<Arc<dyn Callable>>,
    pub timeout: Option<Duration>,
}

impl Supervision {
    pub fn of(processes: usize) -> Self {
        // A file is not to be left out because somebody else has killed its reader once.
        Self { processes, tries: 3, callable: None, timeout: None }
    }
}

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
    slot: Slot,
    /// The row that it was at, and for how many ticks it has stayed there.
    seen: (Option<u64>, u32),
}

impl Indexer {
    fn start<T: Serialize + Send>(
        job: Job<'_, T>,
        task: Task,
        callable: Option<&dyn Callable>,
    ) -> io::Result<Self> {
        let (slot, _) = Slot::create()?;
        // SAFETY: the child uses no lock or runtime of another thread, and glibc keeps its allocator
        // usable.
        let fork = &mut || unsafe { nix::unistd::fork() };
        let forked = Helper::fork(|| match callable {
            Some(callable) => callable.around_fork(fork),
            None => fork(),
        });
        let helper = match forked? {
            Forked::Parent(helper) => helper,
            Forked::Child(child) => child.live(|channel| {
                activity::show_rows_in(slot);
                work(job, channel)
            }),
        };
        let mut indexer = Self { helper, task, scanned: 0, slot, seen: (None, 0) };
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
    supervision: &Supervision,
    job: Job<'_, T>,
    take: &mut dyn FnMut(usize, Result<T>) -> Result<()>,
    report: Report<'_>,
) -> Result<()> {
    let mut indexers =
        Indexers { job, supervision, busy: Vec::new(), idle: Vec::new(), tick: Instant::now() };
    let (mut given, mut taken, mut waiting) = (0, 0, BTreeMap::new());
    // Files that other processes were at. They are waited for once there is nothing else to do.
    let mut put_off = VecDeque::new();
    let bytes = files.iter().map(|(_, size)| size).sum();
    let mut progress = Progress { stage, files: files.len() as u64, bytes, ..Progress::default() };
    let start = Instant::now();
    report(progress.clone())?;
    while taken < files.len() {
        while indexers.busy.len() < supervision.processes {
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
    supervision: &'a Supervision,
    busy: Vec<Indexer>,
    idle: Vec<Indexer>,
    tick: Instant,
}

impl<T: Serialize + DeserializeOwned + Send> Indexers<'_, T> {
    fn give(&mut self, task: Task) -> Result<()> {
        let indexer = match self.idle.pop() {
            Some(mut indexer) => {
                indexer.ask(task);
                indexer
            }
            None => Indexer::start(self.job, task, self.supervision.callable.as_deref())
                .map_err(|error| Error::Unreachable(format!("cannot start a process: {error}")))?,
        };
        self.busy.push(indexer);
        Ok(())
    }

    /// Waits for one message. `None` if no task has ended with it.
    fn answer(&mut self, warnings: &mut Vec<String>) -> Result<Option<(Task, Result<Option<T>>)>> {
        if let Some((stuck, timeout)) = self.take_stuck() {
            let how = format!("was stuck for longer than sample_timeout ({timeout:?})");
            return self.retry(stuck, Some(how), warnings);
        }
        // The caller gets to look for signals while a callable is silent.
        let patience = self.supervision.callable.as_ref().map(|_| TICK);
        let ready = Helper::ready(self.busy.iter().map(|indexer| &indexer.helper), patience)?;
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
        self.retry(indexer, None, warnings)
    }

    /// It counts ticks, so that time during which all were frozen is not held against one.
    fn take_stuck(&mut self) -> Option<(Indexer, Duration)> {
        let timeout = self.supervision.timeout.filter(|_| self.supervision.callable.is_some())?;
        if self.tick.elapsed() >= TICK {
            self.tick = Instant::now();
            for Indexer { slot, seen, .. } in &mut self.busy {
                let row = activity::row_in(slot);
                *seen = (row, if row.is_some() && row == seen.0 { seen.1 + 1 } else { 0 });
            }
        }
        let stuck = self.busy.iter().position(|indexer| TICK * indexer.seen.1 > timeout)?;
        Some((self.busy.remove(stuck), timeout))
    }

    /// Ends the process, and gives its task to another while there are tries left.
    fn retry(
        &mut self,
        Indexer { helper, task, slot, .. }: Indexer,
        how: Option<String>,
        warnings: &mut Vec<String>,
    ) -> Result<Option<(Task, Result<Option<T>>)>> {
        let (row, death, tries) = (activity::row_in(&slot), helper.end(), self.supervision.tries);
        let how = how.unwrap_or(death);
        if task.attempt < tries {
            warnings.extend(row.map(|_| format!("a tokenising process {how}; another takes over")));
            return self.give(Task { attempt: task.attempt + 1, ..task }).map(|()| None);
        }
        let who = row.map_or("its reader".into(), |row| format!("row {row}: the tokenizer"));
        Ok(Some((task, Err(bad!("{who} {how} ({tries} of {tries} attempts)")))))
    }
}
