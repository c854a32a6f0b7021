//! Finds out where the shuffle windows of a pass over files begin.

use shardfeed_proto::v1::{
    DescribeRequest, Epoch, ReadRequest, epoch, feed_service_client::FeedServiceClient,
    read_request::Order,
};
use tokio::task::JoinSet;

use super::view::Replica;
use crate::{Connection, intake::Wanted, read_kind::ReadKind};

/// The first step of each shuffle window, from whichever replica answers first. Empty unless the
/// dataset is of files, and a window lasts several steps.
pub async fn first_steps(
    connection: &Connection,
    wanted: &Wanted,
    replicas: &[Replica],
) -> Vec<u64> {
    let (ReadKind::Positions(schedule), Some(_)) = (&wanted.kind, &replicas[0].dataset().files)
    else {
        return Vec::new();
    };
    if wanted.request.mix.is_some() {
        return Vec::new();
    }
    let ReadRequest { dataset, seed, epoch, order, .. } = wanted.request.clone();
    let order = order.map(|order| match order {
        Order::Sequential(order) => epoch::Order::Sequential(order),
        Order::Shuffled(order) => epoch::Order::Shuffled(order),
    });
    let request = DescribeRequest {
        dataset,
        deaths_after: None,
        windows_of: Some(Epoch { seed, epoch, order }),
    };
    let mut answers = JoinSet::new();
    for replica in replicas {
        let (mut client, Ok(request)) =
            (FeedServiceClient::new(replica.channel.clone()), connection.request(request.clone()))
        else {
            break;
        };
        answers.spawn(tokio::time::timeout(connection.patience(), async move {
            client.describe(request).await
        }));
    }
    while let Some(answer) = answers.join_next().await {
        if let Ok(Ok(Ok(answer))) = answer {
            let starts = answer.into_inner().window_starts;
            let steps: Vec<_> =
                starts.iter().map(|&position| schedule.steps_before(position)).collect();
            let ahead = steps.iter().filter(|&&step| step > 0).count() as u64 + 1;
            return if ahead > 1 && schedule.steps() >= 2 * ahead { steps } else { Vec::new() };
        }
    }
    Vec::new()
}
