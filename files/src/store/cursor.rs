use std::{
    io::{self, BufRead, Read, Seek, SeekFrom},
    ops::Range,
};

use super::Object;
use crate::activity;

/// How a cursor reads ahead, in bytes.
#[derive(Clone, Copy, PartialEq)]
pub struct Pace {
    least: u64,
    most: u64,
    growth: u64,
    /// A shorter skip still counts as reading in order.
    gap: u64,
}

impl Pace {
    pub const LOCAL: Self = Self { least: 512, most: 256 << 10, growth: 2, gap: 512 };
    /// A request costs as much as reading many bytes that may not be needed.
    pub const REMOTE: Self = Self { least: 16 << 10, most: 16 << 20, growth: 2, gap: 16 << 10 };
    const REMOTE_SCAN: Self = Self { least: 2 << 20, growth: 16, gap: 4 << 20, ..Self::REMOTE };
}

/// A range of an object as a file of its own. It reads further ahead the longer it is read in order,
/// so that neither skipping from header to header nor a whole scan wastes much.
pub struct Cursor<'a> {
    object: &'a Object,
    range: Range<u64>,
    position: u64,
    buffer: Vec<u8>,
    buffered_from: u64,
    pace: Pace,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(object: &'a Object, range: Range<u64>, pace: Pace) -> Self {
        Self { object, range, position: 0, buffer: Vec::new(), buffered_from: 0, pace }
    }

    /// For a range that will be read whole.
    pub fn greedy(mut self) -> Self {
        self.pace.least = self.pace.most;
        self
    }

    /// For a range that will be read whole, unless its start is enough.
    pub fn scanning(self) -> Self {
        if self.pace == Pace::REMOTE { self.skimming() } else { self.greedy() }
    }

    /// For a range of which only headers are read. Across a network, what lies between them costs
    /// less than a request for each.
    pub fn skimming(self) -> Self {
        if self.pace == Pace::REMOTE { Self { pace: Pace::REMOTE_SCAN, ..self } } else { self }
    }

    fn size(&self) -> u64 {
        self.range.end.saturating_sub(self.range.start)
    }
}

impl BufRead for Cursor<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let (held, left) = (self.buffer.len() as u64, self.size().saturating_sub(self.position));
        let end = self.buffered_from + held;
        if !(self.buffered_from..end).contains(&self.position) {
            if left == 0 {
                return Ok(&[]);
            }
            let Pace { least, most, growth, gap } = self.pace;
            let onward = self.position >= end && self.position - end < gap;
            let step = if onward { growth * held } else { 0 }.clamp(least, most).min(left);
            // It stays empty if the read fails.
            let (mut buffer, start) =
                (std::mem::take(&mut self.buffer), self.range.start + self.position);
            self.object.range(start, step)?;
            buffer.resize(step as usize, 0);
            self.object.fill(&mut [(start, &mut buffer)])?;
            self.buffer = buffer;
            activity::scanned(step + self.position.saturating_sub(end));
            self.buffered_from = self.position;
        }
        Ok(&self.buffer[(self.position - self.buffered_from) as usize..])
    }

    fn consume(&mut self, bytes: usize) {
        self.position += bytes as u64;
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(into)?;
        self.consume(count);
        Ok(count)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.size().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
