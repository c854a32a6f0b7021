use std::{
    cell::Cell,
    io,
    panic::{self, AssertUnwindSafe},
    sync::Once,
};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum Error {
    /// The file is at fault. Only this kind can be skipped.
    #[error("{0}")]
    Bad(String),
    /// The disk or the store is, and the file may be fine.
    #[error("{0}")]
    Unreachable(String),
    /// The options do not fit the files, or the files each other.
    #[error("{0}")]
    Usage(String),
}

macro_rules! bad {
    ($($text:tt)*) => { $crate::Error::Bad(format!($($text)*)) };
}
macro_rules! usage {
    ($($text:tt)*) => { $crate::Error::Usage(format!($($text)*)) };
}
pub(crate) use {bad, usage};

impl Error {
    /// Says where it has happened.
    pub fn at(mut self, place: impl std::fmt::Display) -> Self {
        let (Self::Bad(text) | Self::Unreachable(text) | Self::Usage(text)) = &mut self;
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

/// Runs a library's parser. Some of them panic on damaged input, which is then the file's fault.
pub fn unwinding<T>(parse: impl FnOnce() -> Result<T>) -> Result<T> {
    thread_local!(static EXPECTED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let loud = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            // One of our own is a bug, and is to be seen.
            let ours = info.location().is_some_and(|place| place.file().starts_with("files/"));
            if ours || !EXPECTED.get() {
                loud(info);
            }
        }));
    });
    let before = EXPECTED.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(parse));
    EXPECTED.set(before);
    result.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        Err(bad!("it is damaged: {}", text.or(panic.downcast_ref().copied()).unwrap_or_default()))
    })
}
