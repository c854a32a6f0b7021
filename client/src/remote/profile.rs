//! The call for a profile, which is answered only when its time is over.

use std::time::Duration;

use shardfeed_proto::v1::{
    ProfileRequest, ProfileResponse, feed_service_client::FeedServiceClient,
};
use tokio::time::timeout;
use tonic::Code;

use super::{Remote, fleet::Fleet};
use crate::{
    Error, Watch,
    dial::{Failed, unavailable},
};

/// How much longer than the profile its answer may take.
const PATIENCE: Duration = Duration::from_secs(30);

impl Remote {
    /// Of the first address, which is tried once.
    pub fn profile(
        &self,
        dataset: &str,
        time: Duration,
        watch: Watch<'_>,
    ) -> Result<ProfileResponse, Error> {
        let dataset = dataset.to_owned();
        let task = self.spawn(|fleet, reporter| async move {
            let address = &fleet.connection.addresses[0];
            match ask(&fleet, address, dataset, time).await {
                Ok(profile) => {
                    reporter.send(profile);
                    Ok(())
                }
                Err(Failed::ForNow(cause)) => {
                    let message = format!("cannot get a profile from {address}: {cause}");
                    Err(unavailable(&message, Duration::ZERO))
                }
                Err(Failed::ForGood(error)) => Err(error),
            }
        });
        task?.next(watch)
    }
}

async fn ask(
    fleet: &Fleet,
    address: &str,
    dataset: String,
    time: Duration,
) -> Result<ProfileResponse, Failed> {
    let connection = &fleet.connection;
    let request = connection.request(ProfileRequest { dataset, seconds: time.as_secs_f64() })?;
    let mut client = FeedServiceClient::new(fleet.dial(address, address).await?);
    match timeout(time.saturating_add(PATIENCE), client.profile(request)).await {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status)) if status.code() == Code::Unimplemented => Err(Error::Unavailable(
            format!("{address} cannot make profiles; upgrade shardfeed on that server"),
        )
        .into()),
        Ok(Err(status)) => Err(connection.judge(address, address, false, status).await),
        Err(_) => Err(Failed::ForNow(format!("no answer within {PATIENCE:?} of its end"))),
    }
}
