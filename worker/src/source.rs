//! What a kind of dataset has to provide.

use std::{io, os::fd::BorrowedFd};

use nix::unistd::ForkResult;
use shardfeed_proto::{
    channel::{Setup, Task},
    v1::SampleError,
};
use shardfeed_sys::slot::{Activity, Position, Slot};

use crate::Output;

/// A dataset, built and ready to make batches.
pub trait Source {
    fn length(&self) -> u64;

    /// Called before the first batch, and whenever a batch has another epoch or seed than the last.
    fn set_epoch(&mut self, epoch: u64, seed: u64) -> Result<(), Fault>;

    /// Writes one batch to `output`. Its bytes may depend on the epoch and the task alone.
    fn load(
        &mut self,
        task: &Task,
        collate: bool,
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<(), Fault>;
}

/// Builds a [`Source`], and knows what its runtime needs around a fork.
pub trait Factory {
    /// The error is for the user, traceback included.
    fn build(&mut self, setup: &Setup) -> Result<Box<dyn Source>, String>;

    /// From now on, write the stack to `file` on a fatal signal, and on
    /// [`stack_signal`](shardfeed_sys::slot::stack_signal). Then call the handler that was there.
    fn write_stacks_to(&mut self, _file: BorrowedFd<'_>) {}

    /// What building has started that a fork would not copy.
    fn fork_hazard(&mut self) -> Option<String> {
        None
    }

    #[allow(unsafe_code)]
    fn fork(&mut self) -> nix::Result<ForkResult> {
        // SAFETY: a template has one thread unless its source starts more, and such a source
        // overrides this.
        unsafe { nix::unistd::fork() }
    }
}

/// Why a batch could not be made.
#[derive(Debug)]
pub enum Fault {
    /// The dataset is at fault.
    Sample {
        error: Box<SampleError>,
        /// Whether leaving out the sample that it names would mend the batch.
        skippable: bool,
    },
    /// The worker is, say for lack of descriptors. It exits, and another tries.
    Worker(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Worker(error)
    }
}

/// Tells the coordinator what a crash or a hang is to be blamed on.
#[derive(Clone, Copy)]
pub struct Progress<'a> {
    pub(crate) slot: &'a Slot,
    pub(crate) task: u32,
}

impl Progress<'_> {
    #[inline]
    pub fn about_to(self, activity: Activity) {
        self.slot.set_position(Some(Position { task: self.task, activity }));
    }
}
