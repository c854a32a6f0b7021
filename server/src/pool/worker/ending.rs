//! The end of a worker: finding out how it came, and handing its shard back.

use std::{process::ExitStatus, sync::Arc};

use shardfeed_proto::{
    channel::WorkerEvent,
    v1::{WorkerDied, failure},
};
use shardfeed_sys::{slot::Termination, sweep::KILL_PATIENCE};
use tokio::time::timeout;

use super::{Exit, Fate, TEMPLATE_PATIENCE, Worker, from_template};
use crate::{
    pool::{
        log,
        report::{Cause, Death, Role},
    },
    scheduler::Blame,
};

impl Worker<'_> {
    pub(super) async fn end(&mut self, exit: Exit) -> Fate {
        self.pool.engine.with(|state, now| {
            let busy = state.workers.remove(&self.id).map_or(0.0, |worker| worker.busy.total(now));
            state.datasets[self.pool.dataset.0].busy_seconds += busy;
            state.scheduler.withdraw(self.id);
        });
        let cause = match exit {
            Exit::Orphaned(death) => return self.orphaned(death).await,
            Exit::Retire(fate) => {
                self.release(None, None);
                self.see_off(false).await;
                self.child.process.signal(libc::SIGKILL);
                return fate;
            }
            Exit::Kill(cause) => Some(cause),
            // It closes its channel a moment before it ends, or it has closed it and lives on.
            Exit::Gone => timeout(TEMPLATE_PATIENCE, self.child.process.ended())
                .await
                .err()
                .map(|_| Cause::Garbled("it closed its socket".into())),
        };
        self.child.process.signal(libc::SIGKILL);
        let status = match self.status().await {
            Ok(status) => status,
            Err(death) => return self.orphaned(death).await,
        };
        let (batch, doing) = self.whereabouts();
        let sender = match self.slot.termination() {
            Some(Termination::Dismissed) => {
                self.end_lease(doing, true);
                self.release(None, None);
                return Fate::Dismissed;
            }
            Some(Termination::SentBy(sender)) => Some(sender),
            None => None,
        };
        let death = Death {
            role: Role::Worker(self.seat.index),
            pid: self.child.pid,
            status,
            cause: cause
                .unwrap_or_else(|| Cause::of(self.pool, status.unwrap_or_default(), sender)),
            doing,
            shard: self.assignment.as_ref().map(|assignment| assignment.shard.serial),
            file: self.file(doing),
            stack: self.stack.take(),
            stderr: self.stderr.last_words().await,
        };
        let report = self.release(batch, Some(&death)).unwrap_or_else(|| self.pool.record(&death));
        self.end_lease(doing, status.is_some());
        self.note_in_lane(&report);
        Fate::Died(Box::new(death), Box::new(report))
    }

    /// How it has ended, or `None` if it will not. The error is as for [`from_template`].
    async fn status(&mut self) -> Result<Option<ExitStatus>, Option<Arc<Death>>> {
        if timeout(KILL_PATIENCE, self.child.process.ended()).await.is_err() {
            return Ok(None);
        }
        from_template(self.seat, &mut self.child.status).await.map(Some)
    }

    fn note_in_lane(&self, death: &WorkerDied) {
        self.pool.engine.with(|state, _| {
            let mine = state.readers.values().filter(|reader| reader.pool == self.seat.joins);
            mine.filter_map(|reader| reader.plan.lane()).for_each(|lane| lane.note_death(death));
        });
    }

    async fn orphaned(&mut self, death: Option<Arc<Death>>) -> Fate {
        let (batch, doing) = self.whereabouts();
        let death = death.map(|death| Death { doing, ..Arc::unwrap_or_clone(death) });
        self.release(batch, death.as_ref());
        if death.is_none() {
            self.see_off(self.assignment.is_some() || !self.ready).await;
        }
        if self.seat.is_unwanted() {
            self.child.process.signal(libc::SIGKILL);
        }
        Fate::Orphaned
    }

    /// Lets it end by itself. One that is killed loses what it has buffered, and keeps for ever any
    /// lock that it shares with the trainer, such as that of a queue of log records.
    async fn see_off(&mut self, is_busy: bool) {
        self.link.channel().hang_up();
        self.child.process.signal(libc::SIGCONT);
        let time = self.pool.config().last_batch_time;
        if !is_busy || timeout(time, self.link.receive::<WorkerEvent>()).await.is_ok() {
            let _ = timeout(self.pool.engine.config.grace, self.child.process.ended()).await;
        }
    }

    /// Hands its shard back. If `death` counts as an attempt at `batch`, publishes and returns it.
    fn release(&self, batch: Option<u64>, death: Option<&Death>) -> Option<WorkerDied> {
        let pool = self.pool;
        // A death between batches is no batch's fault, but must not recur for ever either.
        let first = self.assignment.as_ref().map(|assignment| assignment.shard.batches.start);
        let blame = death.zip(batch.or(first)).map(|(death, blamed)| Blame {
            batch: blamed,
            suspect: death.doing.suspect(),
            excused: death.is_excused() || batch.is_none(),
        });
        let mut published = None;
        pool.engine.with(|state, now| {
            let id = state.datasets[pool.dataset.0].deaths.next_id();
            let report = |attempt| {
                let report = death.expect("only a death is blamed").report(pool, id, Some(attempt));
                failure::Kind::WorkerDied(published.insert(report).clone()).into()
            };
            state.scheduler.lost(self.id, blame, report, now);
            if let Some(report) = &published {
                state.record_death(pool.dataset, report.clone());
            }
        });
        published.inspect(log)
    }
}
