//! A worker's life: take a shard, make its batches, say so.

use std::{
    io, process,
    time::{Duration, Instant},
};

use shardfeed_proto::{
    channel::{Done, Shard, WorkerEvent, worker_event::Kind},
    layout::Layout,
    text::clip,
};
use shardfeed_sys::{
    channel::Channel,
    slot::{Activity, Slot},
};

use crate::{Fault, Output, Progress, Source, buffers::Buffers, signals};

/// The most bytes of an exception's message, and of its traceback.
pub(crate) const TEXT_LIMIT: usize = 64 << 10;

struct Worker<'a> {
    source: Box<dyn Source>,
    slot: &'a Slot,
    pid: u32,
    /// The epoch and its seed, as the source was last told them.
    epoch: Option<(u64, u64)>,
}

pub(crate) fn event(kind: Kind) -> WorkerEvent {
    WorkerEvent { kind: Some(kind) }
}

/// Works until the coordinator closes the channel.
pub(crate) fn serve(source: Box<dyn Source>, channel: &mut Channel, slot: &Slot) -> io::Result<()> {
    channel.send(&event(Kind::Ready(source.length())), Vec::new())?;
    let mut worker = Worker { source, slot, pid: process::id(), epoch: None };
    let mut buffers = Buffers::default();
    loop {
        let shard: Shard = channel.receive()?;
        let mut output = buffers.output(&shard);
        let mut done = Done::default();
        match worker.make(&shard, &mut output) {
            Ok(()) => {}
            Err(Fault::Worker(error)) => return Err(io::Error::other(error)),
            Err(Fault::Sample { mut error, skippable }) => {
                for text in [&mut error.r#type, &mut error.message, &mut error.traceback] {
                    clip(text, TEXT_LIMIT);
                }
                (done.error, done.skippable) = (Some(*error), skippable);
            }
        }
        slot.set_position(None);
        let (filled, descriptors) = output.finish();
        channel.send(&event(Kind::Done(Done { buffers: filled, ..done })), descriptors)?;
    }
}

impl Worker<'_> {
    fn make(&mut self, shard: &Shard, output: &mut Output<'_>) -> Result<(), Fault> {
        let deadline = Instant::now() + Duration::from_micros(shard.time_limit_us);
        let epoch = Some((shard.epoch, shard.epoch_seed));
        for (task, index) in shard.tasks.iter().zip(0..) {
            let progress = Progress { slot: self.slot, task: index };
            if self.epoch != epoch {
                self.epoch = None;
                progress.about_to(Activity::SetEpoch);
                self.source.set_epoch(shard.epoch, shard.epoch_seed)?;
                self.epoch = epoch;
            }
            if task.samples.is_empty() {
                output.add(&Layout::default(), 0)?;
                continue;
            }
            let loaded = self.source.load(task, !shard.uncollated, progress, output);
            // A sample may fork and let its child return, which would then speak on our channel.
            if process::id() != self.pid {
                signals::exit(0);
            }
            loaded?;
            if output.is_full() || Instant::now() >= deadline {
                break;
            }
        }
        Ok(())
    }
}
