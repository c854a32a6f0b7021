use std::{
    io::{self, BufRead, Read, Seek, SeekFrom},
    ops::Range,
};

use super::Object;

/// A range of an object as a file of its own. It reads further ahead the longer it is read in order,
/// so that neither skipping from header to header nor a whole scan wastes much.
pub struct Cursor<'a> {
    object: &'a Object,
    range: Range<u64>,
    position: u64,
    buffer: Vec<u8>,
    buffered_from: u64,
    /// The least and the most that it reads at once.
    steps: Range<u64>,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(object: &'a Object, range: Range<u64>, steps: Range<u64>) -> Self {
        Self { object, range, position: 0, buffer: Vec::new(), buffered_from: 0, steps }
    }

    /// For a range that will be read whole.
    pub fn greedy(mut self) -> Self {
        self.steps.start = self.steps.end;
        self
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
            let onward = self.position >= end && self.position - end < self.steps.start;
            let step = if onward { 2 * held } else { 0 }.clamp(self.steps.start, self.steps.end);
            self.buffer = self.object.read(self.range.start + self.position, step.min(left))?;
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
