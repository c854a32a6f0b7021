//! Puts what is known of a death into words.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use bytesize::ByteSize;
use humantime::format_duration;
use shardfeed_proto::v1::{DeathId, WorkerDied};
use shardfeed_sys::{lines::printable, process::signal_name, procfs::Stat, seccomp};

use super::Pool;
use crate::scheduler::{Attempt, Suspect};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Worker(u32),
    Template,
    Keeper,
}

/// What the process was doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doing {
    Building,
    Starting,
    Nothing,
    SetEpoch,
    Replaying,
    /// A block that later batches need.
    ReadingAhead(u32),
    Sample(u64),
    /// Of an iterable dataset, by its number in the lane. It cannot be skipped.
    Item(u64),
    Samples(usize),
    Collating(usize),
}

/// What is known beyond the wait status.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    Unknown,
    /// SIGKILL, and the cgroup has counted no kill for lack of memory.
    NotMemory,
    OutOfMemory {
        limit: Option<u64>,
    },
    TimedOut {
        after: Duration,
        forked: bool,
    },
    /// Each of its threads waited for another.
    Deadlocked,
    /// The same or much like it, and the pool is going to spawn its workers.
    StuckAfterFork,
    Terminated {
        sender: u32,
        name: Option<String>,
    },
    /// We killed it for breaking the protocol.
    Garbled(String),
}

#[derive(Clone, Debug)]
pub struct Death {
    pub role: Role,
    pub pid: u32,
    /// `None` if SIGKILL has not ended it yet.
    pub status: Option<ExitStatus>,
    pub cause: Cause,
    pub doing: Doing,
    pub shard: Option<u64>,
    pub file: Option<String>,
    pub stack: String,
    pub stderr: String,
}

impl Doing {
    pub fn suspect(self) -> Suspect {
        match self {
            Self::Sample(sample) | Self::Item(sample) => Suspect::Sample(sample),
            Self::Samples(_) => Suspect::Samples,
            _ => Suspect::Batch,
        }
    }

    pub fn describe(self, dataset: &str, file: Option<&str>) -> String {
        let doing = match self {
            Self::Building => format!("building {dataset:?}"),
            Self::Starting => format!("starting to serve {dataset:?}"),
            Self::Nothing => format!("serving {dataset:?}"),
            Self::SetEpoch => format!("setting the epoch of {dataset:?}"),
            Self::Replaying => format!("catching up with its lane of {dataset:?}"),
            Self::ReadingAhead(_) => format!("reading ahead in {dataset:?}"),
            Self::Sample(sample) => format!("loading sample {sample} of {dataset:?}"),
            Self::Item(item) => format!("loading item {item} of its lane of {dataset:?}"),
            Self::Samples(count) => format!("loading {count} samples of {dataset:?} in one call"),
            Self::Collating(count) => format!("collating {count} samples of {dataset:?}"),
        };
        doing + &file.map(|file| format!(", from {file:?}")).unwrap_or_default()
    }
}

impl Cause {
    /// For a process that ended without our doing.
    pub fn of(pool: &Pool, status: ExitStatus, terminated_by: Option<u32>) -> Self {
        match (status.signal(), terminated_by) {
            (Some(libc::SIGTERM), Some(sender)) => Self::Terminated {
                sender,
                name: Stat::of(sender).map(|stat| printable(&stat.name)),
            },
            (Some(libc::SIGKILL), _) => match pool.memory.explains_a_kill() {
                Some(true) => Self::OutOfMemory { limit: pool.memory.limit() },
                Some(false) => Self::NotMemory,
                None => Self::Unknown,
            },
            _ => Self::Unknown,
        }
    }
}

impl Death {
    fn signal(&self) -> Option<i32> {
        self.status.map_or(Some(libc::SIGKILL), |status| status.signal())
    }

    /// The system call for which seccomp has ended it, if its signal handler could say.
    fn blocked_call(&self) -> Option<&str> {
        let call = self.stderr.rsplit_once(seccomp::BLOCKED)?.1.lines().next();
        call.filter(|_| self.signal() == Some(libc::SIGSYS))
    }

    /// Whether the cause is known not to be the work at hand.
    pub fn is_excused(&self) -> bool {
        matches!(self.cause, Cause::Terminated { sender, .. } if sender != self.pid)
            || self.cause == Cause::StuckAfterFork
            || !matches!(self.role, Role::Worker(_))
    }

    /// Whether someone else seems to have ended it on purpose.
    pub fn is_from_outside(&self) -> bool {
        matches!(self.signal(), Some(libc::SIGKILL | libc::SIGTERM))
            && match self.cause {
                Cause::Terminated { sender, .. } => sender != self.pid,
                ref cause => matches!(cause, Cause::Unknown | Cause::NotMemory),
            }
    }

    pub fn report(&self, pool: &Pool, id: DeathId, attempt: Option<Attempt>) -> WorkerDied {
        WorkerDied { id: Some(id), ..self.word(&pool.config().name, &pool.engine.host, attempt) }
    }

    fn word(&self, dataset: &str, host: &str, attempt: Option<Attempt>) -> WorkerDied {
        let (who, worker) = match self.role {
            Role::Worker(index) => (format!("worker {index}"), Some(index)),
            Role::Template => ("the template".into(), None),
            Role::Keeper => ("the keeper".into(), None),
        };
        let (pid, how, doing) =
            (self.pid, self.how(), self.doing.describe(dataset, self.file.as_deref()));
        let mut message = format!("{who} (pid {pid} on {host}) {how} while {doing}");
        if let Some(Attempt { number, allowed }) = attempt {
            message += &format!(" ({number} of {allowed} attempts)");
        }
        WorkerDied {
            message,
            dataset: dataset.into(),
            host: host.into(),
            pid,
            worker,
            signal: self.signal(),
            signal_name: self.signal().map(signal_name),
            exit_code: self.status.and_then(|status| status.code()),
            core_dumped: self.status.is_some_and(|status| status.core_dumped()),
            out_of_memory: matches!(self.cause, Cause::OutOfMemory { .. }),
            timed_out: matches!(self.cause, Cause::TimedOut { .. }),
            sample: self.doing.suspect().sample(),
            file: self.file.clone(),
            shard: self.shard,
            attempts: attempt.map_or(0, |attempt| attempt.number),
            stack: self.stack.clone(),
            stderr: self.stderr.clone(),
            hint: self.hints(attempt.is_some_and(Attempt::is_last)).join("; "),
            sender_pid: if let Cause::Terminated { sender, .. } = self.cause {
                Some(sender)
            } else {
                None
            },
            id: None,
        }
    }

    fn how(&self) -> String {
        let core = if self.status.is_some_and(|s| s.core_dumped()) { " (core dumped)" } else { "" };
        match (&self.cause, self.signal()) {
            (Cause::OutOfMemory { .. }, _) => "ran out of memory and was killed".into(),
            (Cause::TimedOut { after, .. }, _) => {
                format!("was stuck for {} and was killed", format_duration(*after))
            }
            (Cause::Deadlocked, _) => "was deadlocked and was killed".into(),
            (Cause::StuckAfterFork, _) => "was stuck after its fork and was killed".into(),
            (Cause::Garbled(error), _) => format!("was killed for an unusable answer ({error})"),
            (Cause::Terminated { sender: 0, .. }, _) => {
                "was killed by SIGTERM from outside its container".into()
            }
            (Cause::Terminated { sender, name }, _) => {
                let name = name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
                format!("was killed by SIGTERM from pid {sender}{name}")
            }
            (_, Some(signal)) => {
                let call = self.blocked_call().map(|call| format!(" for the system call {call}"));
                format!("was killed by {}{core}{}", signal_name(signal), call.unwrap_or_default())
            }
            (_, None) => {
                format!("exited with code {}", self.status.and_then(|s| s.code()).unwrap_or(0))
            }
        }
    }

    fn hints(&self, last_attempt: bool) -> Vec<String> {
        let mut hints = Vec::new();
        match (&self.cause, self.signal()) {
            (Cause::OutOfMemory { limit }, _) => {
                let limit = limit.map(|limit| format!(" of {}", ByteSize(limit))).unwrap_or_default();
                hints.push(format!(
                    "raise the memory limit{limit}, use fewer workers or smaller batches, or set \
                     worker_memory if workers grow over time"
                ));
            }
            (Cause::TimedOut { forked, .. }, _) => {
                hints.push("raise sample_timeout if it is only slow".into());
                if *forked {
                    hints.push(
                        "if it waits for a thread or a lock from the dataset's constructor, which \
                         a fork does not copy, set start=\"spawn\""
                            .into(),
                    );
                }
            }
            (Cause::Deadlocked, _) => hints.push(
                "a fork copies no threads, so if the dataset uses a library whose threads had been \
                 started before, such as Polars or Numba, spawn the workers"
                    .into(),
            ),
            (Cause::StuckAfterFork, _) => hints.push(
                "it waited for a thread that a fork does not copy, so from now on each worker builds \
                 its own dataset; spawn the workers from the start to save this wait"
                    .into(),
            ),
            (Cause::NotMemory, _) => hints.push(
                "the kernel counted no kill for lack of memory, so some process sent the signal".into(),
            ),
            (Cause::Unknown, Some(libc::SIGKILL)) => hints.push(
                "no memory cgroup is visible to tell whether memory ran out; dmesg would say".into(),
            ),
            (_, Some(libc::SIGBUS)) => hints.push(
                "SIGBUS usually means that a mapped file was truncated, or that shared memory such \
                 as /dev/shm is full"
                    .into(),
            ),
            (_, Some(libc::SIGSYS)) => hints.push(match self.blocked_call() {
                Some(call) => format!("allow {call} in the container's or service's seccomp profile"),
                None => format!(
                    "SIGSYS usually means that a seccomp profile blocks a system call, whose number \
                     dmesg or the audit log gives as syscall= beside pid={}",
                    self.pid
                ),
            }),
            _ => {}
        }
        if self.status.is_none() {
            hints.push(
                "SIGKILL has not ended it yet, as happens on a lost network drive, and it will be \
                 reaped when it does"
                    .into(),
            );
        }
        if last_attempt && matches!(self.doing, Doing::Sample(_)) && !self.is_from_outside() {
            let effect = if matches!(self.cause, Cause::TimedOut { .. } | Cause::Deadlocked) {
                "hangs"
            } else {
                "crashes"
            };
            hints.push(format!(
                "this sample {effect} every worker that loads it; fix it, or pass on_error=\"skip\""
            ));
        }
        hints
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_death_reads_well() {
        let base = Death {
            file: None,
            role: Role::Worker(3),
            pid: 4182,
            status: Some(ExitStatus::from_raw(libc::SIGKILL)),
            cause: Cause::Unknown,
            doing: Doing::Sample(757),
            shard: Some(12),
            stack: String::new(),
            stderr: String::new(),
        };
        let status = |raw| Some(ExitStatus::from_raw(raw));
        let stack = "File \"/app/data.py\", line 41, in __getitem__\n\
                     File \"/app/video.py\", line 12, in decode";
        let stuck = |forked| Cause::TimedOut { after: Duration::from_secs(120), forked };
        let terminated = |sender, name| Cause::Terminated { sender, name };
        let cases = [
            (3, Death { status: status(libc::SIGSEGV), stack: stack.into(), ..base.clone() }),
            (1, Death { status: status(libc::SIGBUS | 0x80), ..base.clone() }),
            (
                2,
                Death {
                    status: status(3 << 8),
                    stderr: "bad clip\ngiving up".into(),
                    ..base.clone()
                },
            ),
            (1, Death { cause: Cause::NotMemory, ..base.clone() }),
            (3, base.clone()),
            (1, Death { cause: Cause::OutOfMemory { limit: Some(4 << 30) }, ..base.clone() }),
            (3, Death { cause: stuck(false), stack: stack.into(), ..base.clone() }),
            (1, Death { cause: stuck(true), doing: Doing::SetEpoch, ..base.clone() }),
            (1, Death { cause: stuck(false), status: None, ..base.clone() }),
            (
                0,
                Death {
                    status: status(15),
                    cause: terminated(99, Some("bash".into())),
                    ..base.clone()
                },
            ),
            (0, Death { status: status(15), cause: terminated(0, None), ..base.clone() }),
            (0, Death { status: status(libc::SIGABRT), doing: Doing::Samples(64), ..base.clone() }),
            (
                3,
                Death { status: status(libc::SIGFPE), doing: Doing::Collating(64), ..base.clone() },
            ),
            (
                0,
                Death {
                    role: Role::Template,
                    status: status(11),
                    doing: Doing::Building,
                    ..base.clone()
                },
            ),
            (
                0,
                Death {
                    role: Role::Keeper,
                    cause: Cause::NotMemory,
                    doing: Doing::Nothing,
                    ..base
                },
            ),
        ];
        let reports = cases.map(|(number, death)| {
            let attempt = (number > 0).then_some(Attempt { number, allowed: 3 });
            death.word("train", "data-0", attempt).to_string()
        });
        insta::assert_snapshot!(reports.join("\n\n"));
    }
}
