use shardfeed_proto::v1::{DatasetError, Failure, SampleError, WorkerDied, failure::Kind};

#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{0}")]
    WorkerDied(Box<WorkerDied>),
    #[error("{0}")]
    Sample(Box<SampleError>),
    /// The dataset does not exist, or cannot be built.
    #[error("{0}")]
    Dataset(String),
    /// The dataset or the options are not those of the saved state, or of earlier batches.
    #[error("{0}")]
    StateMismatch(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Unauthenticated(String),
    /// An argument cannot be right.
    #[error("{0}")]
    Invalid(String),
    /// The call does not fit the loader's state, or the server's answer makes no sense.
    #[error("{0}")]
    Other(String),
    /// The [`Watch`](crate::Watch) asked to stop waiting. Nothing is lost, and the call can be repeated.
    #[error("interrupted")]
    Interrupted,
}

impl From<DatasetError> for Error {
    fn from(error: DatasetError) -> Self {
        Self::Dataset(error.to_string())
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure.kind {
            Some(Kind::WorkerDied(death)) => Self::WorkerDied(Box::new(death)),
            Some(Kind::SampleError(error)) => Self::Sample(Box::new(error)),
            Some(Kind::DatasetError(error)) => error.into(),
            Some(Kind::FingerprintMismatch(mismatch)) => Self::StateMismatch(mismatch.to_string()),
            None => Self::Other(failure.to_string()),
        }
    }
}
