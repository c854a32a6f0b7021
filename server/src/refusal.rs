//! Why a call is not served.

use shardfeed_proto::v1::Failure;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    NoSuchDataset(String),
    #[error("{0}")]
    BadRequest(String),
    #[error("{0}")]
    Failed(Box<Failure>),
    #[error("the queue lives in another server, or lived in this one before it was restarted")]
    QueueGone,
    #[error("this client has as many unfinished queues as the server allows")]
    TooManyQueues,
    #[error(
        "other reads of this iterable dataset are using all of its {0} lane workers; wait for one \
         to end, or give the dataset more workers"
    )]
    TooManyLanes(usize),
    #[error("this server is making {0} profiles already; wait for one to end")]
    TooManyProfiles(usize),
    /// Another server, or this one's successor, can serve the rest.
    #[error("the server is shutting down")]
    Stopping,
    #[error("the server has reloaded or removed the dataset")]
    Retired,
}

impl Refusal {
    pub(crate) fn bad_request(message: impl Into<String>) -> Self {
        Self::BadRequest(message.into())
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::Failed(Box::new(failure))
    }
}
