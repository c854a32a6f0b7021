//! A dataset as one start of its pool has built it.

use std::sync::Arc;

use shardfeed_order::{Epoch, Order, Part, Permutation};
use shardfeed_proto::v1::{DatasetError, Failure, FingerprintMismatch, failure};

use super::{Files, Parts};

#[derive(Debug)]
pub struct Build {
    pub name: String,
    pub kind: Kind,
    /// What a mix draws from. A dataset without parts is one.
    pub parts: Arc<[Part]>,
    /// Saved states and requests are bound to this.
    pub fingerprint: String,
    /// Where this differs, so do the code or the data.
    pub revision: String,
    /// Where this differs, they may. It is empty if each worker builds its own copy.
    pub details: String,
    pub warnings: Vec<String>,
    /// Its batches are made from files by no Python code.
    pub is_native: bool,
}

#[derive(Clone, Debug)]
pub enum Kind {
    Indexed {
        length: u64,
    },
    Iterable {
        lanes: u32,
        claimed_length: Option<u64>,
        /// It was given one lane, as a source is that must not be tried.
        read_once: bool,
    },
    Files(Arc<Files>),
    Parts(Arc<Parts>),
}

impl Kind {
    pub fn length(&self) -> Option<u64> {
        match self {
            Self::Indexed { length } => Some(*length),
            Self::Iterable { claimed_length, .. } => *claimed_length,
            Self::Files(files) => Some(files.blocks.length()),
            Self::Parts(parts) => parts.list.last().map(|last| last.samples.end),
        }
    }

    pub fn parts(&self) -> Arc<[Part]> {
        let blocks = match self {
            Self::Parts(parts) => return parts.list.clone(),
            Self::Files(files) => Some(files.blocks.clone()),
            Self::Indexed { .. } | Self::Iterable { .. } => None,
        };
        Part::list([(String::new(), self.length().unwrap_or(0), blocks)])
    }

    /// Those of this part, if it is made of files.
    pub fn files(&self, part: usize) -> Option<&Arc<Files>> {
        match self {
            Self::Files(files) => Some(files).filter(|_| part == 0),
            Self::Parts(parts) => parts.files.get(part)?.as_ref(),
            Self::Indexed { .. } | Self::Iterable { .. } => None,
        }
    }

    pub fn file_of_sample(&self, sample: u64) -> Option<&String> {
        match self {
            Self::Parts(parts) => parts.file_of_sample(sample),
            _ => self.files(0)?.file_of_sample(sample),
        }
    }

    pub fn lanes(&self) -> Option<u32> {
        if let Self::Iterable { lanes, .. } = self { Some(*lanes) } else { None }
    }

    /// For a dataset that has positions.
    pub fn order(&self, epoch: Epoch) -> Order {
        match self {
            Self::Files(files) if files.blocks.length() > 0 => Order::Windowed(files.order(epoch)),
            _ => Order::Permutation(Permutation::new(self.length().unwrap_or(0), epoch)),
        }
    }
}

impl Build {
    pub fn check_fingerprint(&self, expected: &str) -> Result<(), Box<Failure>> {
        if expected == self.fingerprint {
            return Ok(());
        }
        let (dataset, actual) = (self.name.clone(), self.fingerprint.clone());
        let mismatch = FingerprintMismatch { dataset, expected: expected.into(), actual };
        Err(Box::new(failure::Kind::FingerprintMismatch(mismatch).into()))
    }

    pub fn check_revision(&self, expected: &str) -> Result<(), Box<Failure>> {
        if expected == self.revision {
            return Ok(());
        }
        let error = DatasetError { dataset: self.name.clone(), message: Self::CHANGED.into() };
        Err(Box::new(failure::Kind::DatasetError(error).into()))
    }

    /// Whether a read that began with the `earlier` build may go on with this one.
    pub fn continues(&self, earlier: &Self) -> Result<(), Box<Failure>> {
        self.check_fingerprint(&earlier.fingerprint)?;
        self.check_revision(&earlier.revision)
    }

    pub fn may_differ_from(&self, details: &str) -> bool {
        !self.details.is_empty() && self.details != details
    }

    /// For a reader that has known the dataset with another revision.
    pub fn revision_warning(&self) -> String {
        format!(
            "the code or the files of {:?} have changed (its revision is now {}), so its batches \
             may differ from what they were",
            self.name, self.revision
        )
    }

    /// For the readers of a build with other details.
    pub fn details_warning(&self) -> String {
        format!(
            "{:?} had to be built again, and the new one differs from the first in its attributes \
             or in the times or text of its files, so its batches may differ too",
            self.name
        )
    }

    pub const CHANGED: &str = "it had to be built again, and its code, its files or the dataset \
        object have changed since the first time, so the batches could differ; make a new loader \
        to read it as it is now";
}
