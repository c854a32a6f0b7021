//! Tells the replicas how the trainer is doing, one of them each second. No batch waits for that.

use std::{sync::Arc, time::Duration};

use shardfeed_proto::v1::{Feature, ReportRequest, feed_service_client::FeedServiceClient};
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    fleet::{Fleet, Health},
    view::Replica,
};
use crate::background::{Background, Task};

const INTERVAL: Duration = Duration::from_secs(1);
/// Between two reports, also if passes are short.
const LEAST_INTERVAL: Duration = Duration::from_millis(100);
/// How long a replica that does not answer may hold up the closing of a loader.
const LAST_WAIT: Duration = Duration::from_millis(500);

/// Sends reports for as long as it lives. When it is dropped, it reports the time that is left over.
#[derive(Debug)]
pub struct Reporting {
    stop: Arc<Notify>,
    task: Task<()>,
}

struct Reports {
    fleet: Arc<Fleet>,
    dataset: String,
    turn: usize,
    unanswered: JoinSet<()>,
}

impl Reporting {
    pub fn start(background: &Background, fleet: Arc<Fleet>, dataset: String) -> Self {
        let stop = Arc::new(Notify::new());
        let stopped = stop.clone();
        let mut reports = Reports { fleet, dataset, turn: 0, unanswered: JoinSet::new() };
        let task = background.spawn(|reporter| async move {
            tokio::select! {
                () = reports.keep_sending() => {}
                () = stopped.notified() => {}
            }
            reports.finish().await;
            reporter.send(());
            Ok(())
        });
        Self { stop, task }
    }
}

impl Drop for Reporting {
    fn drop(&mut self) {
        self.stop.notify_one();
        let _ = self.task.poll(LAST_WAIT);
    }
}

impl Reports {
    async fn keep_sending(&mut self) {
        let activity = self.fleet.activity.clone();
        loop {
            while !activity.has_news() {
                activity.changed.notified().await;
            }
            let (next, was_sent) = (Instant::now() + INTERVAL, self.send_one());
            sleep(LEAST_INTERVAL).await;
            while !(was_sent && activity.has_new_settings()) && Instant::now() < next {
                let _ = timeout_at(next, activity.changed.notified()).await;
            }
            while self.unanswered.try_join_next().is_some() {}
        }
    }

    async fn finish(mut self) {
        if self.fleet.activity.has_news() {
            self.send_one();
        }
        while self.unanswered.join_next().await.is_some() {}
    }

    /// Returns whether any replica listens.
    fn send_one(&mut self) -> bool {
        let (activity, replicas) = (&self.fleet.activity, listening(&self.fleet));
        // All ranks take new settings to the same replica, so that they meet at once.
        let index = if activity.has_new_settings() { 0 } else { self.turn % replicas.len().max(1) };
        self.turn += 1;
        let Some(replica) = replicas.get(index) else { return false };
        let report = activity.take_report(INTERVAL * (2 * replicas.len() as u32 + 2));
        let report = ReportRequest { dataset: self.dataset.clone(), ..report };
        self.unanswered.spawn(send(self.fleet.clone(), replica.clone(), report));
        true
    }
}

pub fn listening(fleet: &Fleet) -> Vec<Replica> {
    let state = fleet.state();
    let up = state.members.iter().filter(|member| matches!(member.health, Health::Up));
    let mut replicas: Vec<_> =
        up.flat_map(Replica::all_of).filter(|one| one.has(Feature::Report)).collect();
    replicas.sort_by_key(Replica::instance);
    replicas
}

/// Says that these batches of a queue are finished.
pub async fn confirm(fleet: Arc<Fleet>, replica: Replica, dataset: String, confirmed: Vec<u64>) {
    send(fleet, replica, ReportRequest { dataset, confirmed, ..ReportRequest::default() }).await;
}

/// A report that fails is dropped. The reads will find out why.
async fn send(fleet: Arc<Fleet>, replica: Replica, report: ReportRequest) {
    let (job, trainer_id) = (fleet.state().job.clone(), fleet.trainer_id);
    let Ok(request) = fleet.connection.request(ReportRequest { job, trainer_id, ..report }) else {
        return;
    };
    let mut client = FeedServiceClient::new(replica.channel);
    let Ok(Ok(answer)) = timeout(fleet.connection.patience(), client.report(request)).await else {
        return;
    };
    let answer = answer.into_inner();
    if !answer.warning.is_empty() {
        fleet.activity.warn(answer.warning);
    }
    fleet.with(replica.id, |member| member.note_instance(answer.instance));
}
