//! What a kind of dataset has to provide.

use std::{cell::RefCell, io, os::fd::BorrowedFd, sync::Arc, time::Instant};

use nix::unistd::ForkResult;
use shardfeed_files::{Callable, Heartbeat, Picked};
use shardfeed_order::{Blocks, Part};
use shardfeed_proto::{
    channel::{self, Checkpoint, Description, Grant, Lane, Setup, Shard, grant, worker_event},
    v1::{ProfileStage, SampleError},
};
use shardfeed_sys::{
    channel::Channel,
    slot::{Activity, Position, Slot},
};

use crate::{
    Drawn, Files, Interpreter, Location, Output, PartPlan, Task, sampler, times::SampleTimes, work,
};

/// A dataset, built and ready to make batches.
pub trait Source {
    /// With `try_splitting`, an iterable source may use itself up to fill in `splits`.
    fn describe(&mut self, try_splitting: bool) -> Description;

    /// For a source made of files.
    fn blocks(&self) -> Option<Arc<Blocks>> {
        None
    }

    /// What its orders are made of.
    fn parts(&mut self) -> Arc<[Part]> {
        let length = self.describe(false).length.unwrap_or(0);
        Part::list([(String::new(), length, self.blocks())])
    }

    /// If it is a dict of parts, which the template has yet to index and put together.
    fn as_parts(&mut self) -> Option<&mut dyn PartsOf> {
        None
    }

    fn locate(&self, sample: u64) -> Location {
        Location { index: sample, ..Location::default() }
    }

    fn start_shard(&mut self, _shard: &Shard, _progress: Progress<'_>) {}

    /// Called before the first batch, and whenever a batch has another epoch or seed than the last.
    /// It may return a warning for that epoch's readers.
    fn set_epoch(&mut self, epoch: u64, seed: u64) -> Result<Option<String>, Fault>;

    /// Writes one batch to `output`. Its bytes may depend on the epoch and the task alone or, in a
    /// lane, on the batches before it.
    fn load(
        &mut self,
        task: &Task,
        collate: bool,
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<Loaded, Fault>;

    /// Whether the dataset's filter keeps each of a task's samples.
    fn filter(&mut self, _task: &Task, _progress: Progress<'_>) -> Result<Vec<bool>, Fault> {
        Err(io::Error::other("this dataset runs no Python code").into())
    }

    /// The classes of these samples, if they can be told without running the user's code.
    fn labels(&mut self, _samples: &[u64]) -> Option<Vec<Vec<u8>>> {
        None
    }

    /// Goes to the start of a lane, or to where one of its snapshots was taken.
    fn enter_lane(&mut self, _lane: &Lane, _from: Option<&Checkpoint>) -> Result<Entered, Fault> {
        Ok(Entered::default())
    }

    /// Called after each batch of a lane, with the number of its batches so far.
    fn snapshot(&mut self, _batches: u64) -> Result<Option<Snapshot>, Fault> {
        Ok(None)
    }

    /// Called at a lane's end. It may return what the lane's next epoch starts from.
    fn leave_lane(&mut self) -> Result<Option<Vec<u8>>, Fault> {
        Ok(None)
    }
}

/// The user's side of a dataset of parts: their own datasets, filters and transforms.
pub trait PartsOf {
    /// Sorted by name.
    fn plans(&self) -> &[PartPlan];

    /// Whether `collate` is given, which may join samples of any form.
    fn collates(&self) -> bool;

    /// As [`Source::filter`]. `rows` are those of a part made of files.
    fn filter(
        &mut self,
        part: usize,
        task: &Task,
        rows: Option<Vec<Picked>>,
        progress: Progress<'_>,
    ) -> Result<Vec<bool>, Fault>;

    /// As [`Factory::tokenizer`].
    fn tokenizer(&mut self, part: usize, name: &str) -> Arc<dyn Callable>;

    /// Loads these samples, and says how their fields differ, if they do.
    fn misfit(&mut self, drawn: Drawn) -> Option<String>;

    fn labels(&mut self, part: usize, samples: &[u64]) -> Option<Vec<Vec<u8>>>;

    fn load(
        &mut self,
        task: (&Task, Drawn),
        collate: bool,
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<Loaded, Fault>;
}

#[derive(Default)]
pub struct Entered {
    /// Whether it is at the snapshot. It is at the start if there was none, or none that it can use.
    pub resumed: bool,
    pub warning: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loaded {
    Batch,
    /// A batch, after which the lane has no more.
    Last,
    /// The lane had no more.
    Nothing,
}

pub enum Snapshot {
    /// The state after the latest batch, and perhaps the same as plain data.
    Now { pickled: Vec<u8>, portable: Option<Vec<u8>> },
    /// The state in which the lane started, from a source that can only be replayed.
    Start(Vec<u8>),
}

/// Builds a [`Source`], and knows what its runtime needs around a fork.
pub trait Factory {
    /// `files` are there if the setup names any. The error is for the user, traceback included.
    fn build(&mut self, setup: &Setup, files: Option<Files>) -> Result<Box<dyn Source>, String>;

    /// The dataset's tokeniser, which is code of this name. Nothing of it runs before its first use.
    fn tokenizer(&mut self, _setup: &Setup, _name: &str) -> Option<Arc<dyn Callable>> {
        None
    }

    /// From now on, write the stack to `file` on a fatal signal, and on
    /// [`stack_signal`](shardfeed_sys::slot::stack_signal). Then call the handler that was there.
    fn write_stacks_to(&mut self, _file: BorrowedFd<'_>) {}

    /// What building has started that a fork would not copy.
    fn fork_hazard(&mut self) -> Option<String> {
        None
    }

    /// Calls `fork`, with whatever has to be done before and after.
    fn around_fork(
        &mut self,
        fork: &mut dyn FnMut() -> nix::Result<ForkResult>,
    ) -> nix::Result<ForkResult> {
        fork()
    }

    /// Called in each new worker, once the dataset is built.
    fn start_worker(&mut self, _index: u32, _owner_pid: u32) {}

    /// What can read the calling thread's stack for a profile.
    fn interpreter(&mut self) -> Option<Box<dyn Interpreter>> {
        None
    }

    /// Runs what this process's own code has asked to have done at its end.
    fn run_exit_steps(&mut self) {}
}

/// Why a batch could not be made.
#[derive(Debug)]
pub enum Fault {
    /// The dataset is at fault.
    Sample {
        error: Box<SampleError>,
        /// Whether leaving out the sample that it names would fix the batch.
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
    pub(crate) channel: &'a RefCell<Channel>,
    pub(crate) pickles: bool,
    pub(crate) task: u32,
    /// While a lane is replayed: the number of the batch's first item.
    pub(crate) replaying: Option<u32>,
    /// While one part's samples are loaded: the offset of each in the batch.
    pub(crate) offsets: Option<&'a [usize]>,
    pub(crate) times: Option<&'a SampleTimes>,
}

impl<'a> Progress<'a> {
    /// For a process that makes no batches for a pool.
    pub(crate) fn of_helper(slot: &'a Slot, channel: &'a RefCell<Channel>, task: u32) -> Self {
        Self { slot, channel, pickles: false, task, replaying: None, offsets: None, times: None }
    }

    /// Runs the user's code for the sample at this offset in the batch.
    pub fn load_sample<T>(self, offset: usize, load: impl FnOnce() -> T) -> T {
        self.about_to(Activity::Sample(offset as u32));
        let began = Instant::now();
        let sample = load();
        if let Some(times) = self.times {
            times.note(offset, began.elapsed());
        }
        sample
    }

    pub(crate) fn tell(self, event: worker_event::Kind) -> io::Result<()> {
        self.channel.borrow_mut().send(&work::event(event), Vec::new())
    }

    /// Says that a long read is still getting somewhere.
    pub(crate) fn pass_on(self, heartbeat: Heartbeat) -> Result<(), shardfeed_files::Error> {
        let heartbeat = channel::Heartbeat { warnings: heartbeat.warnings };
        Ok(self.tell(worker_event::Kind::Heartbeat(heartbeat))?)
    }

    /// Waits for the coordinator's answer to a request about decoded blocks.
    pub(crate) fn ask(self, request: worker_event::Kind) -> io::Result<grant::Kind> {
        self.tell(request)?;
        let grant = sampler::within(ProfileStage::WaitForBlocks, || {
            self.channel.borrow_mut().receive::<Grant>()
        })?;
        grant.kind.ok_or_else(|| io::Error::other("an empty answer"))
    }

    #[inline]
    pub fn about_to(self, activity: Activity) {
        let activity = match (self.replaying, activity) {
            (None, Activity::Sample(offset)) => {
                Activity::Sample(self.offsets.map_or(offset, |all| all[offset as usize] as u32))
            }
            (None, _) => activity,
            (Some(first), Activity::Sample(offset)) => Activity::Replay(first.wrapping_add(offset)),
            (Some(first), _) => Activity::Replay(first),
        };
        self.slot.set_position(Some(Position { task: self.task, activity }));
        sampler::about_to(activity);
    }

    /// Says that the image of the sample at this offset in the batch is next.
    pub(crate) fn about_to_decode_image(self, offset: usize) {
        self.about_to(Activity::Sample(offset as u32));
        sampler::enter(ProfileStage::DecodeImages);
    }
}
