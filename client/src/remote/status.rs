//! Asks every replica for its status, once.

use std::{collections::BTreeSet, sync::Arc};

use shardfeed_proto::v1::{StatusRequest, StatusResponse, feed_service_client::FeedServiceClient};
use tokio::task::JoinSet;

use super::{fleet::Fleet, proxy};
use crate::{Error, dial::Failed};

#[derive(Debug)]
#[non_exhaustive]
pub struct ReplicaStatus {
    /// Where it was asked. Replicas behind a proxy have the same.
    pub address: String,
    pub status: Result<StatusResponse, Error>,
}

/// In the order of the addresses, and each server once.
pub async fn of_all(fleet: Arc<Fleet>) -> Vec<ReplicaStatus> {
    let mut asked = JoinSet::new();
    for (index, address) in fleet.connection.addresses.iter().enumerate() {
        let (fleet, address) = (fleet.clone(), address.clone());
        asked.spawn(async move { (index, of_name(fleet, address).await) });
    }
    let (mut all, mut seen) = (asked.join_all().await, BTreeSet::new());
    all.sort_by_key(|(index, _)| *index);
    let is_new = |one: &ReplicaStatus| match &one.status {
        Ok(status) => seen.insert((status.instance, status.host.clone(), status.pid)),
        Err(_) => true,
    };
    all.into_iter().flat_map(|(_, replicas)| replicas).filter(is_new).collect()
}

async fn of_name(fleet: Arc<Fleet>, address: String) -> Vec<ReplicaStatus> {
    let targets = match fleet.connection.resolve(&address).await {
        Ok(targets) => targets,
        Err(failed) => return vec![ReplicaStatus { status: Err(failed.at(&address)), address }],
    };
    let mut asked = JoinSet::new();
    for target in targets {
        let (fleet, address) = (fleet.clone(), address.clone());
        asked.spawn(async move { (of_target(&fleet, &address, &target).await, target) });
    }
    let mut all = asked.join_all().await;
    all.sort_by_key(|(_, target)| target.clone());
    // A name such as `localhost` has an address of each family, and a server may listen on only one.
    let answering = all.iter().filter(|(answers, _)| answers.is_ok());
    let families: Vec<_> = answering.map(|(_, target)| target.starts_with('[')).collect();
    all.retain(|(_, target)| families.is_empty() || families.contains(&target.starts_with('[')));

    let each = all.into_iter().flat_map(|(answers, target)| {
        let label =
            if target == address { target.clone() } else { format!("{address} ({target})") };
        let statuses = match answers {
            Ok(answers) => answers.into_iter().map(Ok).collect(),
            Err(failed) => vec![Err(failed.at(&label))],
        };
        statuses.into_iter().map(move |status| ReplicaStatus { address: target.clone(), status })
    });
    each.collect()
}

async fn of_target(
    fleet: &Fleet,
    address: &str,
    target: &str,
) -> Result<Vec<StatusResponse>, Failed> {
    let channel = fleet.dial(address, target).await?;
    let call = || {
        let (mut client, request) =
            (FeedServiceClient::new(channel.clone()), fleet.connection.call(StatusRequest {}));
        async move { client.status(request?).await }
    };
    let first = fleet.answer(address, target, proxy::persist(call)).await?;
    Ok(proxy::sample(first, 1, |status| status.instance, call).await)
}
