//! The page in which a worker says what it is about to do. It outlives the worker, which is how a
//! crash names its sample. Every access is one atomic operation, fit for a signal handler.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::OwnedFd,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

use crate::{shared::SharedMemory, ticks::Ticks};

/// The signal on which a worker writes its stack and carries on. A real-time signal, since job
/// schedulers send SIGUSR1 and SIGUSR2 to every process of a job.
pub fn stack_signal() -> i32 {
    libc::SIGRTMIN() + 7
}

/// A stage of making one batch. A sample is given by its offset in the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    SetEpoch,
    Sample(u32),
    /// Loading all samples in one call.
    Samples,
    Collate,
    /// Having this block of a file read ahead.
    Fetch(u32),
    /// Making a lane's earlier batches again. The number only shows that it moves.
    Replay(u32),
}

/// Where in its shard a worker is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub task: u32,
    pub activity: Activity,
}

/// Why a worker ended on SIGTERM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Termination {
    /// One of its supervisors asked.
    Dismissed,
    /// This process sent it; 0 stands for one outside the pid namespace.
    SentBy(u32),
}

const FETCH: u32 = 1 << 30;
const REPLAY: u32 = 1 << 31;

#[repr(C)]
struct Fields {
    position: AtomicU64,
    termination: AtomicU64,
    stacks_written: AtomicU32,
    stop_after_stack: AtomicU32,
    ticks: Ticks,
}

#[derive(Debug)]
pub struct Slot(SharedMemory);

impl Slot {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let (memory, descriptor) = SharedMemory::create(c"shardfeed-slot", size_of::<Fields>())?;
        Ok((Self(memory), descriptor))
    }

    pub fn open(descriptor: OwnedFd) -> io::Result<Self> {
        let memory = SharedMemory::open(descriptor)?;
        if memory.size() < size_of::<Fields>() {
            return Err(io::Error::other("the slot is too small"));
        }
        Ok(Self(memory))
    }

    fn fields(&self) -> &Fields {
        // SAFETY: the mapping is page-aligned and large enough, and any bits are valid atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    #[inline]
    pub fn ticks(&self) -> &Ticks {
        &self.fields().ticks
    }

    /// `None` means that the worker is not making a batch.
    #[inline]
    pub fn set_position(&self, position: Option<Position>) {
        let word = position.map_or(0, |Position { task, activity }| {
            let stage = match activity {
                Activity::SetEpoch => 1,
                Activity::Samples => 2,
                Activity::Collate => 3,
                Activity::Sample(offset) => 4 + u64::from(offset),
                Activity::Fetch(block) => u64::from(FETCH | (block % FETCH)),
                Activity::Replay(count) => u64::from(REPLAY | count),
            };
            u64::from(task) << 32 | stage
        });
        self.fields().position.store(word, Relaxed);
    }

    pub fn position(&self) -> Option<Position> {
        let word = self.fields().position.load(Relaxed);
        let activity = match word as u32 {
            0 => return None,
            1 => Activity::SetEpoch,
            2 => Activity::Samples,
            3 => Activity::Collate,
            stage @ REPLAY.. => Activity::Replay(stage - REPLAY),
            stage @ FETCH.. => Activity::Fetch(stage - FETCH),
            stage => Activity::Sample(stage - 4),
        };
        Some(Position { task: (word >> 32) as u32, activity })
    }

    pub fn set_termination(&self, termination: Termination) {
        let word = match termination {
            Termination::Dismissed => 1,
            Termination::SentBy(pid) => 2 + u64::from(pid),
        };
        self.fields().termination.store(word, Relaxed);
    }

    pub fn termination(&self) -> Option<Termination> {
        match self.fields().termination.load(Relaxed) {
            0 => None,
            1 => Some(Termination::Dismissed),
            word => Some(Termination::SentBy((word - 2) as u32)),
        }
    }

    /// How often the worker has answered [`stack_signal`].
    pub fn stacks_written(&self) -> u32 {
        self.fields().stacks_written.load(Relaxed)
    }

    /// Asks a stopped worker, which has to be continued to write its stack, to stop again after.
    pub fn stop_after_stack(&self) {
        self.fields().stop_after_stack.store(1, Relaxed);
    }

    /// Notes that a stack is written, and tells whether the worker should now stop.
    pub fn finish_stack(&self) -> bool {
        self.fields().stacks_written.fetch_add(1, Relaxed);
        self.fields().stop_after_stack.swap(0, Relaxed) == 1
    }
}
