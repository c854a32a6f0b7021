//! Keeps `grpc.health.v1` in step with the datasets.

use tonic_health::{ServingStatus, server::HealthReporter};

use crate::{Condition, Coordinator};

/// The server as a whole is serving once every dataset has been tried and one of them is ready.
pub async fn publish(coordinator: &Coordinator, reporter: &HealthReporter) {
    let stopping = *coordinator.changes().borrow();
    let status = |serving: bool| match serving && !stopping {
        true => ServingStatus::Serving,
        false => ServingStatus::NotServing,
    };
    let (mut any_ready, mut any_starting) = (false, false);
    for (name, condition) in coordinator.conditions() {
        let ready = matches!(condition, Condition::Ready { .. });
        any_ready |= ready;
        any_starting |= condition == Condition::Starting;
        reporter.set_service_status(name, status(ready)).await;
    }
    reporter.set_service_status("", status(any_ready && !any_starting)).await;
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
