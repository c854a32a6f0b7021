//! Running out of memory: the evidence that it happened, and getting there before the kernel.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use shardfeed_sys::{cgroup::MemoryCgroup, procfs};

use crate::engine::{Engine, WorkerCommand};

/// How long a kill that the cgroup counted may take to reach us as a death.
const EVIDENCE_LIFETIME: Duration = Duration::from_secs(5);
const COUNT_INTERVAL: Duration = Duration::from_secs(1);
const GUARD_INTERVAL: Duration = Duration::from_millis(25);

/// The share of the limit at which the guard acts, and the least that a worker must hold for
/// killing it to be of use.
const GUARD_PERCENT: u64 = 95;
const WORTHWHILE_PERCENT: u64 = 2;

pub struct Memory {
    cgroup: Option<MemoryCgroup>,
    kills: Mutex<Kills>,
}

struct Kills {
    counted: u64,
    /// When each kill was noticed that no death has been put down to yet.
    unclaimed: VecDeque<Instant>,
}

impl Memory {
    pub fn new() -> Self {
        let cgroup = MemoryCgroup::current();
        let counted = cgroup.as_ref().and_then(MemoryCgroup::oom_kills).unwrap_or(0);
        Self { cgroup, kills: Mutex::new(Kills { counted, unclaimed: VecDeque::new() }) }
    }

    pub fn limit(&self) -> Option<u64> {
        self.cgroup.as_ref()?.limit()
    }

    /// Whether a death by SIGKILL was for lack of memory, or `None` if there is no way to know.
    /// Each kill that the cgroup counts explains one death.
    pub fn explains_a_kill(&self) -> Option<bool> {
        self.count_kills(|kills| kills.unclaimed.pop_front().is_some())
    }

    fn count_kills<T>(&self, then: impl FnOnce(&mut Kills) -> T) -> Option<T> {
        let mut kills = self.kills.lock().unwrap();
        let total = self.cgroup.as_ref()?.oom_kills()?;
        let new = total.saturating_sub(std::mem::replace(&mut kills.counted, total));
        kills.unclaimed.retain(|noticed| noticed.elapsed() < EVIDENCE_LIFETIME);
        kills.unclaimed.extend((0..new).map(|_| Instant::now()));
        Some(then(&mut kills))
    }

    pub async fn watch(self: Arc<Self>, engine: Arc<Engine>) {
        // Elsewhere the kernel kills one worker, and knows better than we do when it has to.
        let guarded = self.cgroup.as_ref().filter(|cgroup| cgroup.dies_as_a_group());
        let mut interval = Duration::ZERO;
        while engine.pause(interval).await {
            self.count_kills(|_| ());
            interval = match guarded {
                Some(cgroup) if !relieve(cgroup, &engine) => GUARD_INTERVAL,
                _ => COUNT_INTERVAL,
            };
        }
    }
}

/// Has the largest worker killed if the limit is near. Returns whether it did.
fn relieve(cgroup: &MemoryCgroup, engine: &Engine) -> bool {
    let near = |(used, limit): &(u64, u64)| *used > limit / 100 * GUARD_PERCENT;
    let Some((_, limit)) = cgroup.pressure().filter(near) else { return false };
    let workers: Vec<_> = engine.with(|state, _| {
        state.workers.values().map(|worker| (worker.pid, worker.commands.clone())).collect()
    });
    let sized = workers
        .into_iter()
        .filter_map(|(pid, commands)| Some((procfs::private_memory_bound(pid).ok()?, commands)));
    sized
        .max_by_key(|(bytes, _)| *bytes)
        .filter(|(bytes, _)| *bytes > limit / 100 * WORTHWHILE_PERCENT)
        .is_some_and(|(_, commands)| commands.send(WorkerCommand::FreeMemory).is_ok())
}

/// The private memory of a process, if it is more than `limit`.
pub async fn beyond(limit: u64, pid: u32) -> Option<u64> {
    let measure = move || {
        procfs::private_memory_bound(pid).ok().filter(|&bound| bound > limit)?;
        procfs::private_memory(pid).ok().filter(|&bytes| bytes > limit)
    };
    tokio::task::spawn_blocking(measure).await.ok()?
}
