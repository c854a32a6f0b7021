//! The shared buffers that a worker writes batches into.
//!
//! Each belongs to one worker, so a worker that is killed in mid-write, or that lingers after it
//! was given up, can spoil no other's batch. The coordinator decides when one is reused or dropped.

use std::{collections::HashMap, io, os::fd::OwnedFd};

use shardfeed_proto::{
    channel::{Filled, Made, Shard},
    layout::{ALIGNMENT, Layout},
    v1::{Node, Sequence, node::Kind},
};
use shardfeed_sys::shared::SharedMemory;

/// Pages that are never written cost nothing, so buffers are made roomy.
const MIN_CAPACITY: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Buffers {
    mapped: HashMap<u64, SharedMemory>,
    created: u64,
    pickles: bool,
}

/// Where the batches of one shard go.
pub struct Output<'a> {
    buffers: &'a mut Buffers,
    spare: Option<u64>,
    byte_limit: usize,
    filled: Vec<Filled>,
    descriptors: Vec<OwnedFd>,
}

impl Buffers {
    pub(crate) fn new(pickles: bool) -> Self {
        Self { pickles, ..Self::default() }
    }

    pub(crate) fn output(&mut self, shard: &Shard) -> Output<'_> {
        for id in &shard.dropped_buffers {
            self.mapped.remove(id);
        }
        Output {
            buffers: self,
            spare: shard.spare_buffer,
            byte_limit: shard.byte_limit as usize,
            filled: Vec::new(),
            descriptors: Vec::new(),
        }
    }

    /// For one batch that is not sent. It takes the place of the last such batch.
    pub(crate) fn scratch(&mut self) -> Output<'_> {
        let latest = self.created;
        self.mapped.retain(|&id, _| id == latest);
        self.output(&Shard { spare_buffer: Some(latest), ..Shard::default() })
    }
}

impl Output<'_> {
    /// Whether the trainer owns the pool, so that a batch may hold pickles.
    pub fn may_pickle(&self) -> bool {
        self.buffers.pickles
    }

    /// Where pickles are allowed, a batch's root is an envelope: a list of the one tree, or else a tuple of
    /// a pickle and its buffers.
    pub fn envelop(&self, root: Node) -> Node {
        if self.may_pickle() { Kind::List(Sequence { items: vec![root] }).into() } else { root }
    }

    /// The latest batch and its payload.
    pub(crate) fn latest(&mut self) -> Option<(&mut Made, &[u8])> {
        let filled = self.filled.last_mut()?;
        let made = filled.batches.last_mut()?;
        let bytes = &self.buffers.mapped[&filled.buffer].bytes()[made.offset as usize..];
        let size = made.size as usize;
        Some((made, &bytes[..size]))
    }

    pub(crate) fn discard_latest(&mut self) {
        self.filled.last_mut().and_then(|filled| filled.batches.pop());
        if self.filled.pop_if(|filled| filled.batches.is_empty()).is_some_and(|empty| empty.new) {
            self.descriptors.pop();
            self.buffers.mapped.remove(&self.buffers.created);
        }
    }

    /// Adds a batch. The caller fills in each span of the payload that this returns.
    pub fn add(&mut self, layout: &Layout, samples: usize) -> io::Result<&mut [u8]> {
        let size = layout.size();
        let fits = |id: &u64, end| self.buffers.mapped.get(id).is_some_and(|m| end <= m.size());
        if !self.filled.last().is_some_and(|last| fits(&last.buffer, self.end() + size)) {
            let spare = self.spare.filter(|id| self.filled.is_empty() && fits(id, size));
            let buffer = spare.map_or_else(|| self.create(size), Ok)?;
            self.filled.push(Filled { buffer, new: spare.is_none(), batches: Vec::new() });
        }
        let offset = self.end();
        let filled = self.filled.last_mut().expect("a buffer was just chosen");
        filled.batches.push(Made {
            offset: offset as u64,
            size: size as u64,
            layout_offset: layout.tree_offset() as u64,
            samples: samples as u64,
            ..Made::default()
        });
        let memory = self.buffers.mapped.get_mut(&filled.buffer).expect("it is mapped");
        let payload = &mut memory.bytes_mut()[offset..offset + size];
        layout.write(payload);
        Ok(payload)
    }

    /// Where the next batch would start in the current buffer.
    fn end(&self) -> usize {
        let last = self.filled.last().and_then(|filled| filled.batches.last());
        last.map_or(0, |made| ((made.offset + made.size) as usize).next_multiple_of(ALIGNMENT))
    }

    fn create(&mut self, size: usize) -> io::Result<u64> {
        let capacity = (2 * size.max(self.byte_limit)).max(MIN_CAPACITY);
        let (memory, descriptor) = SharedMemory::create(c"shardfeed-batch", capacity)?;
        self.buffers.created += 1;
        self.buffers.mapped.insert(self.buffers.created, memory);
        self.descriptors.push(descriptor);
        Ok(self.buffers.created)
    }

    /// The shard has turned out larger than the coordinator allowed for.
    pub(crate) fn is_full(&self) -> bool {
        self.filled.len() > 1 || self.end() > self.byte_limit
    }

    pub(crate) fn finish(self) -> (Vec<Filled>, Vec<OwnedFd>) {
        (self.filled, self.descriptors)
    }
}
