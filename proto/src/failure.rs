//! How failures read, in the log and in every client.

use std::fmt::{self, Display, Formatter};

use crate::v1::{
    DatasetError, Failure, FingerprintMismatch, SampleError, Stall, WorkerDied, failure::Kind,
};

fn indented(f: &mut Formatter<'_>, text: &str) -> fmt::Result {
    text.lines().try_for_each(|line| write!(f, "\n  {line}"))
}

fn hint(f: &mut Formatter<'_>, hint: &str) -> fmt::Result {
    if hint.is_empty() { Ok(()) } else { write!(f, "\nhint: {hint}") }
}

impl Display for WorkerDied {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        indented(f, &self.stack)?;
        if !self.stderr.is_empty() {
            f.write_str("\nlast lines of its stderr:")?;
            indented(f, &self.stderr)?;
        }
        hint(f, &self.hint)
    }
}

impl Display for SampleError {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (dataset, class) = (&self.dataset, &self.r#type);
        match (self.sample, &self.file) {
            (Some(sample), Some(file)) => {
                write!(f, "sample {sample} of {dataset:?}, in {file:?}, raised {class}")
            }
            (Some(sample), None) => write!(f, "sample {sample} of {dataset:?} raised {class}"),
            (None, Some(file)) => write!(f, "the file {file:?} of {dataset:?} is bad"),
            (None, None) => write!(f, "a batch of {dataset:?} raised {class}"),
        }?;
        if !self.message.is_empty() {
            write!(f, ": {}", self.message)?;
        }
        indented(f, &self.traceback)?;
        hint(f, &self.hint)
    }
}

impl Display for DatasetError {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "dataset {:?} cannot be served: {}", self.dataset, self.message)
    }
}

impl Display for FingerprintMismatch {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "dataset {:?} has changed: its fingerprint was {} and is now {}",
            self.dataset, self.expected, self.actual
        )?;
        hint(
            f,
            "its length, version, files or options differ; serve the same data as \
             before, or start a new loader without a saved state",
        )
    }
}

impl Display for Stall {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        indented(f, &self.stack)
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Some(Kind::WorkerDied(death)) => death.fmt(f),
            Some(Kind::SampleError(error)) => error.fmt(f),
            Some(Kind::DatasetError(error)) => error.fmt(f),
            Some(Kind::FingerprintMismatch(mismatch)) => mismatch.fmt(f),
            None => f.write_str("a kind of failure that this client does not know"),
        }
    }
}

impl From<Kind> for Failure {
    fn from(kind: Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

impl Failure {
    /// The sample to blame, if there is one.
    pub fn sample(&self) -> Option<u64> {
        match &self.kind {
            Some(Kind::WorkerDied(death)) => death.sample,
            Some(Kind::SampleError(error)) => error.sample,
            _ => None,
        }
    }

    pub fn file(&self) -> Option<&str> {
        match &self.kind {
            Some(Kind::WorkerDied(death)) => death.file.as_deref(),
            Some(Kind::SampleError(error)) => error.file.as_deref(),
            _ => None,
        }
    }

    pub fn one_too_many(self) -> Self {
        self.with_hint("this is one more than max_skipped allows to be left out")
    }

    /// Replaces the advice of a sample's failure.
    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        match &mut self.kind {
            Some(Kind::WorkerDied(death)) => death.hint = hint.into(),
            Some(Kind::SampleError(error)) => error.hint = hint.into(),
            _ => {}
        }
        self
    }
}
