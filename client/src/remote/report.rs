//! Tells the replicas how the trainer is doing, one of them each second. No batch waits for that.

use std::{sync::Arc, time::Duration};

use shardfeed_proto::v1::{Feature, ReportRequest, feed_service_client::FeedServiceClient};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{
    fleet::{Fleet, Health},
    view::Replica,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// Between two reports, also if passes are short.
const LEAST_INTERVAL: Duration = Duration::from_millis(100);

/// Runs for as long as the loader's thread does.
pub async fn keep_reporting(fleet: Arc<Fleet>, dataset: String) {
    let activity = &fleet.activity;
    for turn in 0.. {
        while !activity.has_news() {
            activity.changed.notified().await;
        }
        let (replicas, next) = (listening(&fleet), Instant::now() + INTERVAL);
        // All ranks take new settings to the same replica, so that they meet at once.
        let index = if activity.has_new_settings() { 0 } else { turn % replicas.len().max(1) };
        let report = match replicas.get(index) {
            Some(replica) => {
                let report = activity.take_report(INTERVAL * (2 * replicas.len() as u32 + 2));
                Some((replica.clone(), ReportRequest { dataset: dataset.clone(), ..report }))
            }
            None => None,
        };
        let was_sent = report.is_some();
        if let Some((replica, report)) = report {
            tokio::spawn(send(fleet.clone(), replica, report));
        }
        sleep(LEAST_INTERVAL).await;
        while !(was_sent && activity.has_new_settings()) && Instant::now() < next {
            let _ = timeout_at(next, activity.changed.notified()).await;
        }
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
