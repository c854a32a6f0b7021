//! What `/proc` says of processes.

use std::{fs, io};

use crate::{process::PidFd, ticks::SAMPLER};

/// A process at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    pub pid: u32,
    pub name: String,
    pub parent: u32,
    pub group: u32,
    pub session: u32,
    /// With the pid, tells this process from a later one.
    pub(crate) start_time: u64,
    state: char,
    threads: u32,
}

impl Stat {
    /// `None` if there is no such process.
    pub fn of(pid: u32) -> Option<Self> {
        Self::read(pid, &format!("/proc/{pid}/stat"))
    }

    /// The same for a thread of this process.
    pub fn of_thread(id: u32) -> Option<Self> {
        Self::read(id, &format!("/proc/self/task/{id}/stat"))
    }

    fn read(pid: u32, path: &str) -> Option<Self> {
        let bytes = fs::read(path).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        // The name is the process's own choice, and may hold spaces and parentheses.
        let (head, tail) = text.rsplit_once(") ")?;
        let fields: Vec<&str> = tail.split(' ').collect();
        Some(Self {
            pid,
            name: head.split_once('(')?.1.to_owned(),
            state: fields.first()?.chars().next()?,
            parent: fields.get(1)?.parse().ok()?,
            group: fields.get(2)?.parse().ok()?,
            session: fields.get(3)?.parse().ok()?,
            threads: fields.get(17)?.parse().ok()?,
            start_time: fields.get(19)?.parse().ok()?,
        })
    }

    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::of(entry.file_name().to_str()?.parse().ok()?)).collect()
    }

    /// A process whose first thread has exited shows as a zombie while the others run on.
    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.state, 'Z' | 'X') && self.threads <= 1
    }

    /// Whether it runs, or waits only for a CPU or a page.
    pub fn is_busy(&self) -> bool {
        matches!(self.state, 'R' | 'D')
    }

    pub fn is_stopped(&self) -> bool {
        self.state == 'T'
    }

    /// A handle to this very process, or `None` if it is gone, even if its pid is in use again.
    pub fn handle(&self) -> Option<PidFd> {
        let handle = PidFd::open(self.pid).ok()?;
        (Self::of(self.pid)?.start_time == self.start_time).then_some(handle)
    }
}

/// How a thread waits for another thread of its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockWait {
    Timed,
    Endless,
}

/// `None` if the thread does anything else, or if the kernel does not tell us.
pub fn lock_wait(pid: u32, thread: u32) -> Option<LockWait> {
    let text = fs::read_to_string(format!("/proc/{pid}/task/{thread}/syscall")).ok()?;
    let words: Vec<_> = text.split(' ').collect();
    let [number, _, operation, _, timeout, ..] = words[..] else { return None };
    let operation = u64::from_str_radix(operation.strip_prefix("0x")?, 16).ok()? as i32;
    let waits =
        matches!(operation & libc::FUTEX_CMD_MASK, libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET);
    (number.parse() == Ok(libc::SYS_futex) && waits && operation & libc::FUTEX_PRIVATE_FLAG != 0)
        .then_some(if timeout == "0x0" { LockWait::Endless } else { LockWait::Timed })
}

/// Whether each of its threads waits for another, with no time limit. A profile's thread does not count.
pub fn is_deadlocked(pid: u32) -> bool {
    let Ok(entries) = fs::read_dir(format!("/proc/{pid}/task")) else { return false };
    let threads = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_sampler = |thread| {
        Stat::read(thread, &format!("/proc/{pid}/task/{thread}/stat"))
            .is_some_and(|it| it.name == SAMPLER)
    };
    threads.chain([pid]).all(|it| lock_wait(pid, it) == Some(LockWait::Endless) || is_sampler(it))
}

/// Has the kernel pick this process, which can be replaced, when memory runs out.
pub fn die_first() {
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
}

fn kibibytes(line: &str, keys: &[&str]) -> Option<u64> {
    let (key, value) = line.split_once(':')?;
    keys.contains(&key).then(|| value.trim().strip_suffix(" kB")?.parse().ok())?
}

fn sum(path: &str, keys: &[&str]) -> io::Result<u64> {
    Ok(fs::read_to_string(path)?.lines().filter_map(|line| kibibytes(line, keys)).sum::<u64>()
        << 10)
}

/// The machine's memory in bytes.
pub(crate) fn total_memory() -> io::Result<u64> {
    sum("/proc/meminfo", &["MemTotal"])
}

const PRIVATE: &[&str] = &["Private_Dirty", "Private_Hugetlb"];

/// At least [`private_memory`], and much quicker to find.
pub fn private_memory_bound(pid: u32) -> io::Result<u64> {
    sum(&format!("/proc/{pid}/smaps_rollup"), PRIVATE)
}

/// The bytes that a process has written and shares with no other: what ending it would free.
/// Pages still shared with the parent it was forked from, and batch buffers, do not count.
pub fn private_memory(pid: u32) -> io::Result<u64> {
    let (mut total, mut mapping) = (0, 0);
    for line in String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/smaps"))?).lines() {
        mapping += kibibytes(line, PRIVATE).unwrap_or(0);
        // The flags close each mapping's entry; "ms" marks a shared one.
        if let Some(flags) = line.strip_prefix("VmFlags:") {
            total += if flags.contains(" ms") { 0 } else { mapping };
            mapping = 0;
        }
    }
    Ok(total << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pid_that_now_belongs_to_another_process_gives_no_handle() {
        let current = Stat::of(std::process::id()).unwrap();
        let earlier = Stat { start_time: current.start_time - 1, ..current.clone() };
        assert!(current.handle().is_some());
        assert!(earlier.handle().is_none());
    }
}
