//! The one routine that ends processes: SIGTERM to all of them, and SIGKILL at the deadline.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use crate::procfs::Stat;

/// How long a process may outlast SIGKILL before it counts as stuck in the kernel.
pub const KILL_PATIENCE: Duration = Duration::from_secs(1);

/// A good time to leave between passes.
pub const PASS_INTERVAL: Duration = Duration::from_millis(10);

/// Which processes to end, along with all their descendants.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    ChildrenOf(u32),
    Group(u32),
    Session(u32),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    Pending,
    /// SIGKILL has not ended these.
    Stuck(Vec<u32>),
}

/// A sweep under way. Each pass looks for processes afresh, and so finds those that were forked
/// since the last. One that was found once stays found, wherever it moves.
#[derive(Debug)]
pub struct Sweep {
    target: Target,
    deadline: Instant,
    found: HashSet<(u32, u64)>,
}

impl Sweep {
    pub fn new(target: Target, grace: Duration) -> Self {
        Self { target, deadline: Instant::now() + grace, found: HashSet::new() }
    }

    pub fn grace_is_over(&self) -> bool {
        Instant::now() >= self.deadline
    }

    pub fn patience_is_over(&self) -> bool {
        Instant::now() >= self.deadline + KILL_PATIENCE
    }

    pub fn pass(&mut self) -> Progress {
        let (killing, stuck) = (self.grace_is_over(), self.patience_is_over());
        let living = self.living();
        for process in &living {
            let new = self.found.insert((process.pid, process.start_time));
            let signals: &[i32] = match (killing, new) {
                (true, _) => &[libc::SIGKILL],
                // A stopped process acts on SIGTERM only once it runs.
                (false, true) => &[libc::SIGTERM, libc::SIGCONT],
                (false, false) => continue,
            };
            if let Some(handle) = process.handle() {
                signals.iter().for_each(|&signal| handle.signal(signal));
            }
        }
        match (living.is_empty(), stuck) {
            (true, _) => Progress::Done,
            (false, false) => Progress::Pending,
            (false, true) => Progress::Stuck(living.iter().map(|process| process.pid).collect()),
        }
    }

    fn living(&self) -> Vec<Stat> {
        let mut members = Vec::new();
        let mut children: HashMap<u32, Vec<Stat>> = HashMap::new();
        for process in Stat::all() {
            let targeted = match self.target {
                Target::ChildrenOf(pid) => process.parent == pid,
                Target::Group(group) => process.group == group,
                Target::Session(session) => process.session == session,
            };
            if targeted || self.found.contains(&(process.pid, process.start_time)) {
                members.push(process);
            } else {
                children.entry(process.parent).or_default().push(process);
            }
        }
        let mut next = 0;
        while let Some(member) = members.get(next) {
            members.extend(children.remove(&member.pid).unwrap_or_default());
            next += 1;
        }
        members.retain(|process| !process.has_ended());
        members
    }
}
