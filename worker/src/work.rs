//! A worker's life: take a shard, make its batches, say so.

use std::{
    cell::RefCell,
    io, process,
    time::{Duration, Instant},
};

use shardfeed_proto::{
    channel::{Done, Shard, Task, WorkerEvent, worker_event::Kind},
    layout::Layout,
    text::clip,
};
use shardfeed_sys::{
    channel::Channel,
    slot::{Activity, Slot},
};

use crate::{Fault, Loaded, Output, Progress, Source, buffers::Buffers, lane::Place, signals};

/// The most bytes of an exception's message, and of its traceback.
pub(crate) const TEXT_LIMIT: usize = 64 << 10;

struct Worker<'a> {
    source: Box<dyn Source>,
    slot: &'a Slot,
    channel: &'a RefCell<Channel>,
    pid: u32,
    /// The epoch and its seed, as the source was last told them.
    epoch: Option<(u64, u64)>,
    lane: Option<Place>,
}

pub(crate) fn event(kind: Kind) -> WorkerEvent {
    WorkerEvent { kind: Some(kind) }
}

/// Works until the coordinator closes the channel.
pub(crate) fn serve(
    source: Box<dyn Source>,
    channel: Channel,
    slot: &Slot,
    pickles: bool,
) -> io::Result<()> {
    let channel = &RefCell::new(channel);
    let mut worker = Worker { source, slot, channel, pid: process::id(), epoch: None, lane: None };
    let mut buffers = Buffers::new(pickles);
    loop {
        let shard: Shard = channel.borrow_mut().receive()?;
        let mut output = buffers.output(&shard);
        let mut done = Done::default();
        match worker.make(&shard, &mut output, &mut done) {
            Ok(()) => {}
            Err(Fault::Worker(error)) if Channel::is_hang_up(&error) => return Err(error),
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
        channel
            .borrow_mut()
            .send(&event(Kind::Done(Done { buffers: filled, ..done })), descriptors)?;
    }
}

impl Worker<'_> {
    fn make(
        &mut self,
        shard: &Shard,
        output: &mut Output<'_>,
        done: &mut Done,
    ) -> Result<(), Fault> {
        let mut progress = Progress {
            pickles: output.may_pickle(),
            slot: self.slot,
            channel: self.channel,
            task: 0,
            replaying: None,
        };
        // Taken out, so that after a fault the worker counts as being nowhere.
        let (epoch, lane) = (self.epoch.take(), self.lane.take());
        progress.about_to(Activity::SetEpoch);
        if epoch != Some((shard.epoch, shard.epoch_seed)) {
            self.source.set_epoch(shard.epoch, shard.epoch_seed)?;
        }
        self.epoch = Some((shard.epoch, shard.epoch_seed));
        self.source.start_shard(shard, progress);
        let mut place = None;
        if let Some(wanted) = &shard.lane {
            place = Place::reach(lane, wanted, !shard.uncollated, &mut *self.source, progress)?;
            done.diverged = place.is_none();
        }

        let deadline = Instant::now() + Duration::from_micros(shard.time_limit_us);
        for task in shard.tasks.iter().filter(|_| !done.diverged) {
            let loaded = self.load(task, !shard.uncollated, progress, output)?;
            if let Some(place) = place.as_mut().filter(|_| loaded != Loaded::Nothing) {
                place.note_batch(&mut *self.source, output)?;
            }
            done.ended = loaded != Loaded::Batch;
            if done.ended || output.is_full() || Instant::now() >= deadline {
                break;
            }
            progress.task += 1;
        }
        self.lane = place;
        Ok(())
    }

    fn load(
        &mut self,
        task: &Task,
        collate: bool,
        progress: Progress<'_>,
        output: &mut Output<'_>,
    ) -> Result<Loaded, Fault> {
        // Every sample has been left out.
        if task.samples.is_empty() && task.keys.is_empty() {
            output.add(&Layout::default(), 0)?;
            return Ok(Loaded::Batch);
        }
        let loaded = self.source.load(task, collate, progress, output);
        // A sample may fork and let its child return, which would then speak on our channel.
        if process::id() != self.pid {
            signals::exit(0);
        }
        loaded
    }
}
