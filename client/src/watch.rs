//! How a blocking call reports to its caller, and lets itself be stopped.

use std::{fmt, ops::ControlFlow, time::Duration};

use shardfeed_proto::v1::{Failure, Stall, WorkerDied};

use crate::Error;

/// The longest that a call blocks without calling its [`Watch`].
pub const SLICE: Duration = Duration::from_millis(50);

/// Called on the caller's thread with each warning, and with `None` every 50 ms of waiting. To
/// break is to end the call with [`Error::Interrupted`].
pub type Watch<'a> = &'a mut dyn FnMut(Option<&Warning>) -> ControlFlow<()>;

/// A [`Watch`] that ignores warnings and never interrupts.
pub fn quiet(_: Option<&Warning>) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

pub(crate) fn tell(watch: Watch<'_>, warning: Option<&Warning>) -> Result<(), Error> {
    watch(warning).continue_value().ok_or(Error::Interrupted)
}

/// Something that the user should know of, though the batches are not affected or are so by request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Warning {
    Death(Box<WorkerDied>),
    Skipped(Box<Failure>),
    Stall(Stall),
    /// About the dataset. A loader gives each only once.
    Dataset(String),
    Other(String),
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Death(death) => death.fmt(f),
            Self::Skipped(failure) => {
                let report = failure.to_string();
                write!(f, "skipped: {}", report.lines().next().unwrap_or_default())
            }
            Self::Stall(stall) => stall.fmt(f),
            Self::Dataset(text) | Self::Other(text) => f.write_str(text),
        }
    }
}
