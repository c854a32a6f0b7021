//! Decides which blocks of tensor files are read through a mapping.
//!
//! A system call for each row costs several times as much as copying a short row. A mapping saves
//! that, but each process pays for its page faults first. Which is cheaper depends on the size of
//! rows, the number of readers and the number of epochs. So a block starts with system calls, and is
//! mapped once those have cost what mapping it will.

use std::{collections::HashMap, ffi::c_long, ops::Range};

use nix::sys::resource::{UsageWho, getrusage};

use crate::store::Object;

/// The kernel maps this much for one fault, which takes as long as this many small reads.
const SPAN: u64 = 64 << 10;
const READS_PER_SPAN: u64 = 4;

/// Past any of these it starts over, which bounds page tables and mappings.
const MOST_SPANS: u64 = 1 << 15;
const MOST_FILES: usize = 1 << 12;
const MOST_BLOCKS: usize = 1 << 12;

#[derive(Default)]
pub struct Mappings {
    /// `None` for a file that cannot be mapped.
    files: HashMap<u32, Option<Object>>,
    blocks: HashMap<usize, Account>,
    /// Of the blocks that are read through a mapping.
    spans: u64,
    major_faults: c_long,
}

struct Account {
    spans: u64,
    reads: u64,
}

impl Account {
    fn is_paid(&self) -> bool {
        self.reads > self.spans * READS_PER_SPAN
    }
}

impl Mappings {
    /// Whether a block is known to be in memory, so that it need not be read ahead.
    pub fn has(&self, block: usize) -> bool {
        self.blocks.get(&block).is_some_and(Account::is_paid)
    }

    /// Starts over if the process has had to wait for a mapped page since the last call.
    pub fn check_resident(&mut self) {
        let faults =
            getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.major_page_faults());
        if faults != self.major_faults {
            *self = Self { major_faults: faults, ..Self::default() };
        }
    }

    /// Counts this many reads from a block that lies in `extents`. Returns whether to map it.
    pub fn charge(
        &mut self,
        (block, extents): (usize, impl Iterator<Item = Range<u64>>),
        reads: usize,
    ) -> bool {
        if self.spans > MOST_SPANS || self.files.len() > MOST_FILES {
            *self = Self::default();
        } else if self.blocks.len() > MOST_BLOCKS {
            self.blocks.clear();
        }
        let account = self.blocks.entry(block).or_insert_with(|| Account {
            spans: extents.map(|extent| (extent.end - extent.start).div_ceil(SPAN)).sum(),
            reads: 0,
        });
        if !account.is_paid() {
            account.reads += reads as u64;
            if !account.is_paid() {
                return false;
            }
            self.spans += account.spans;
        }
        true
    }

    /// The mapping of a file, or the file itself if it cannot have one.
    pub fn of<'a>(&'a mut self, file: u32, object: &'a Object) -> &'a Object {
        let mapped = self.files.entry(file).or_insert_with(|| object.mapped());
        if mapped.as_ref().is_some_and(|mapped| mapped.inode() != object.inode()) {
            *mapped = object.mapped();
        }
        mapped.as_ref().unwrap_or(object)
    }
}
