use std::io;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum Error {
    /// The file is at fault. Only this kind makes a bad file at indexing.
    #[error("{0}")]
    Bad(String),
    /// The disk or the store is, and the file may be fine.
    #[error("{0}")]
    Unreachable(String),
    /// The options do not fit the files, or the files each other.
    #[error("{0}")]
    Usage(String),
    /// Our own code has panicked, and the file may be fine.
    #[error("{0}")]
    Bug(String),
}

macro_rules! bad {
    ($($text:tt)*) => { $crate::Error::Bad(format!($($text)*)) };
}
macro_rules! usage {
    ($($text:tt)*) => { $crate::Error::Usage(format!($($text)*)) };
}
pub(crate) use {bad, usage};

impl Error {
    /// Whether a sample that fails with it may be left out.
    pub fn is_skippable(&self) -> bool {
        matches!(self, Self::Bad(_) | Self::Usage(_))
    }

    /// As a `SampleError` gives it.
    pub fn type_name(&self) -> &'static str {
        if self.is_skippable() { "BadFile" } else { "ReadError" }
    }

    /// Says where it has happened.
    pub fn at(mut self, place: impl std::fmt::Display) -> Self {
        let (Self::Bad(text) | Self::Unreachable(text) | Self::Usage(text) | Self::Bug(text)) =
            &mut self;
        *text = format!("{place}: {text}");
        self
    }
}

pub fn truncated() -> Error {
    bad!("it ends too early, so it is truncated or its header is wrong")
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{NotFound, PermissionDenied, UnexpectedEof};
        match error.downcast::<Self>() {
            Ok(own) => own,
            Err(error) => match error.kind() {
                UnexpectedEof => truncated(),
                NotFound | PermissionDenied => Self::Bad(error.to_string()),
                _ if error.raw_os_error().is_some() => Self::Unreachable(error.to_string()),
                _ => bad!("it is damaged: {error}"),
            },
        }
    }
}

/// So that it survives a trip through a library that takes an `io::Read`.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
