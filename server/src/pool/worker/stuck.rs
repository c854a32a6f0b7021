//! A worker that has stopped moving: the warning, and its stack.

use std::time::Duration;

use shardfeed_proto::v1::{Stall, read_response};
use shardfeed_sys::{
    procfs::{self, Stat},
    slot::stack_signal,
};
use tokio::time::{self, Instant};

use super::{Exit, Worker};
use crate::pool::{report::Cause, watchdog::Alarm};

/// On an overloaded host, a worker may wait a second for a core before it can write its stack.
const STACK_PATIENCE: Duration = Duration::from_secs(2);
/// After this long without progress, a worker is looked at for a deadlock.
const DEADLOCK_AFTER: Duration = Duration::from_secs(1);
/// Where a deadlock costs a sample one of its attempts, a timer's signal gets this long to end it.
const DEADLOCK_PATIENCE: Duration = Duration::from_secs(5);
/// Its threads are not all seen at one instant, so one look proves nothing.
const DEADLOCK_LOOKS: u32 = 3;
/// Several workers may stall at once, but a reader that has not taken this many needs no more.
const UNREAD_WARNINGS: usize = 8;

impl Worker<'_> {
    pub(super) async fn check_progress(&mut self) -> Result<(), Exit> {
        // Nothing else ends the wait for a build, or for a sample that has no time limit.
        let building = !self.ready && !self.seat.seating.forks();
        if (building || self.watchdog.waits_without_limit()) && self.is_stopped() {
            self.child.process.signal(libc::SIGCONT);
        }
        if building {
            return Ok(());
        }
        let alarm = self.watchdog.tick(self.slot.position());
        if let Some(cause) = self.deadlock(&alarm) {
            self.ask_for_stack().await;
            return Err(Exit::Kill(cause));
        }
        match alarm {
            None => {}
            Some(Alarm::Slow(time)) => self.warn(time).await,
            Some(Alarm::Stuck(after)) => {
                let position = self.slot.position();
                self.ask_for_stack().await;
                if self.slot.position() == position {
                    return Err(Exit::Kill(Cause::TimedOut {
                        after,
                        forked: self.seat.seating.forks(),
                    }));
                }
            }
        }
        Ok(())
    }

    /// A fork copies no threads, so a library's thread pool takes work and never does it.
    fn deadlock(&mut self, alarm: &Option<Alarm>) -> Option<Cause> {
        let (pid, still) = (self.child.pid, self.watchdog.still());
        let seems_so = still >= DEADLOCK_AFTER && procfs::is_deadlocked(pid);
        self.deadlocked = if seems_so { self.deadlocked + 1 } else { 0 };
        let is_certain = self.deadlocked >= DEADLOCK_LOOKS;
        if !self.seat.seating.could_spawn() {
            return (is_certain && still >= DEADLOCK_PATIENCE).then_some(Cause::Deadlocked);
        }
        let is_due = matches!(alarm, Some(Alarm::Stuck(_)));
        let is_likely = is_due && procfs::lock_wait(pid, pid).is_some();
        (is_certain || is_likely).then_some(Cause::StuckAfterFork)
    }

    fn is_stopped(&self) -> bool {
        Stat::of(self.child.pid).is_some_and(|stat| stat.is_stopped())
    }

    async fn warn(&mut self, time: Duration) {
        let (_, doing) = self.whereabouts();
        let message = format!(
            "worker {} (pid {} on {}) has spent {} {}",
            self.seat.index,
            self.child.pid,
            self.pool.engine.host,
            humantime::format_duration(time),
            doing.describe(&self.pool.config().name, self.file(doing).as_deref()),
        );
        self.ask_for_stack().await;
        let stall = Stall { message, stack: self.stack.take() };
        tracing::warn!("{stall}");
        self.pool.engine.with(|state, _| {
            for stream in state.scheduler.waiting_for(self.id) {
                let reader = state.readers.get_mut(&stream);
                if let Some(reader) = reader.filter(|it| it.notices.len() < UNREAD_WARNINGS) {
                    reader.notify(read_response::Kind::Stall(stall.clone()));
                }
            }
        });
    }

    /// The stack is written by a signal handler, so this works while the interpreter lock is held.
    async fn ask_for_stack(&self) {
        let (before, deadline) = (self.slot.stacks_written(), Instant::now() + STACK_PATIENCE);
        let stopped = self.is_stopped();
        self.child.process.signal(stack_signal());
        if stopped {
            self.slot.stop_after_stack();
            self.child.process.signal(libc::SIGCONT);
        }
        while self.slot.stacks_written() == before && Instant::now() < deadline {
            time::sleep(Duration::from_millis(2)).await;
        }
    }
}
