//! A worker's life: take a shard, make its batches, say so.

use std::{
    cell::RefCell,
    io,
    mem::ManuallyDrop,
    process,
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

use crate::{
    Fault, Loaded, Output, Progress, Source, Task,
    buffers::Buffers,
    lane::{LaneCursor, Reached},
    sampler, signals,
    task::{self, Orders},
    times::SampleTimes,
};

/// The most bytes of an exception's message, and of its traceback.
pub(crate) const TEXT_LIMIT: usize = 64 << 10;

struct Worker<'a> {
    source: Box<dyn Source>,
    slot: &'a Slot,
    channel: &'a RefCell<Channel>,
    pid: u32,
    orders: Orders,
    /// The epoch and its seed as the source was last told them, and its warning about that.
    epoch: Option<((u64, u64), Option<String>)>,
    lane: Option<LaneCursor>,
}

pub(crate) fn event(kind: Kind) -> WorkerEvent {
    WorkerEvent { kind: Some(kind) }
}

/// Works until the coordinator closes the channel.
pub(crate) fn serve(
    mut source: Box<dyn Source>,
    channel: Channel,
    slot: &Slot,
    pickles: bool,
) -> io::Result<()> {
    let channel = &RefCell::new(channel);
    let orders = Orders::new(source.parts());
    // The process ends after this, and is not to wait for a source's threads.
    let mut worker = ManuallyDrop::new(Worker {
        source,
        orders,
        slot,
        channel,
        pid: process::id(),
        epoch: None,
        lane: None,
    });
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
        sampler::enter(sampler::IDLE);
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
        let times = SampleTimes::default();
        let mut progress = Progress {
            pickles: output.may_pickle(),
            slot: self.slot,
            channel: self.channel,
            task: 0,
            replaying: None,
            offsets: None,
            times: Some(&times),
        };
        // Taken out, so that after a fault the worker counts as being nowhere.
        let cursor = self.lane.take();
        progress.about_to(Activity::SetEpoch);
        let began = Instant::now();
        let switched = self.enter_epoch(shard, done)?;
        let tasks = self.orders.tasks(shard);
        if switched {
            done.switch_us = began.elapsed().as_micros() as u64;
        }
        self.source.start_shard(shard, progress);

        let collate = !shard.uncollated;
        let mut cursor = match (&shard.lane, cursor) {
            (None, _) => None,
            (Some(lane), Some(cursor)) if cursor.is_at(lane) => Some(cursor),
            (Some(lane), _) => {
                match LaneCursor::reach(
                    lane,
                    collate,
                    &mut *self.source,
                    progress,
                    &mut done.warnings,
                )? {
                    Reached::There(cursor) => Some(cursor),
                    missed => {
                        done.diverged = matches!(missed, Reached::Diverged);
                        done.rejected = matches!(missed, Reached::Rejected);
                        return Ok(());
                    }
                }
            }
        };

        let mut now = Instant::now();
        let deadline = now + Duration::from_micros(shard.time_limit_us);
        for task in tasks {
            let loaded = self.load(&task, collate, progress, output)?;
            let began = std::mem::replace(&mut now, Instant::now());
            if let Some((made, _)) = output.latest().filter(|_| loaded != Loaded::Nothing) {
                made.slowest = times.take(&task.samples, made.samples, now - began);
            }
            if let Some(cursor) = cursor.as_mut().filter(|_| loaded != Loaded::Nothing) {
                cursor.note_batch(&mut *self.source, output)?;
            }
            if let Some(cursor) = cursor.as_ref().filter(|_| loaded != Loaded::Batch) {
                done.last = self.source.leave_lane()?.map(|state| cursor.checkpoint(state));
                done.ended = true;
            }
            if done.ended || output.is_full() || now >= deadline {
                break;
            }
            progress.task += 1;
        }
        self.lane = cursor;
        done.sample_times = Some(times.histogram());
        Ok(())
    }

    /// Returns whether it was in another.
    fn enter_epoch(&mut self, shard: &Shard, done: &mut Done) -> Result<bool, Fault> {
        let wanted = (shard.epoch, task::epoch(shard).set_epoch_seed());
        let current = self.epoch.take().filter(|(current, _)| *current == wanted);
        let switched = current.is_none();
        let warning = match current {
            Some((_, warning)) => warning,
            None => self.source.set_epoch(wanted.0, wanted.1)?,
        };
        done.warnings.extend(warning.clone());
        self.epoch = Some((wanted, warning));
        Ok(switched)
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
        if task.locate {
            crate::location::write(task.samples.iter().map(|&it| self.source.locate(it)), output)?;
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
