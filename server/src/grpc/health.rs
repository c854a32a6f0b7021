//! Keeps `grpc.health.v1` in step with the datasets.

use tonic_health::{ServingStatus, server::HealthReporter};

use crate::{coordinator::Coordinator, dataset::Condition};

/// Whether a request is for this service, which anybody may call.
pub fn is_call(uri: &http::Uri) -> bool {
    uri.path().starts_with("/grpc.health.v1.Health/")
}

/// The server as a whole is serving once every dataset has been tried and one of them is ready.
pub fn is_serving(conditions: &[(&str, Condition)]) -> bool {
    conditions.iter().all(|(_, condition)| !matches!(condition, Condition::Starting))
        && conditions.iter().any(|(_, condition)| matches!(condition, Condition::Ready(_)))
}

pub async fn publish(coordinator: &Coordinator, reporter: &HealthReporter) {
    let (stopping, conditions) = (coordinator.is_stopping(), coordinator.conditions());
    let status = |serving: bool| match serving && !stopping {
        true => ServingStatus::Serving,
        false => ServingStatus::NotServing,
    };
    for (name, condition) in &conditions {
        let ready = matches!(condition, Condition::Ready(_));
        reporter.set_service_status(name, status(ready)).await;
    }
    reporter.set_service_status("", status(is_serving(&conditions))).await;
}

/// Returns when the coordinator stops.
pub async fn follow(coordinator: &Coordinator, reporter: &HealthReporter) {
    let mut changes = coordinator.changes();
    loop {
        let stopping = *changes.borrow_and_update();
        publish(coordinator, reporter).await;
        if stopping || changes.changed().await.is_err() {
            return;
        }
    }
}
