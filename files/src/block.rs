//! A decoded block: one flat run of bytes, with no pointer in it, so that processes can share it.
//!
//! Each node of the schema has three buffers, in the order of the slots. A table of their offsets
//! stands before them.
//!
//! - `valid`: a byte for each row up to the last null, which is 0 for a null.
//! - `ends`: for each row of text, bytes or a list, where it ends in `values` or in the list's items.
//! - `values`: numbers, with NaN or zeros for a null; or text or bytes.

use std::ops::Range;

use crate::schema::Type;

/// A block that has not been joined into one run yet.
pub struct Decoded(Vec<Vec<u8>>);

impl Decoded {
    pub(crate) fn new(mut buffers: Vec<Vec<u8>>) -> Self {
        let mut offset = 8 * (buffers.len() as u64 + 1);
        let mut table = offset.to_le_bytes().to_vec();
        for buffer in &buffers {
            offset += buffer.len() as u64;
            table.extend(offset.to_le_bytes());
        }
        buffers.retain(|buffer| !buffer.is_empty());
        buffers.insert(0, table);
        Self(buffers)
    }

    pub fn pieces(&self) -> &[Vec<u8>] {
        &self.0
    }

    pub fn size(&self) -> u64 {
        self.0.iter().map(|piece| piece.len() as u64).sum()
    }
}

/// A row of a block or, further in, an item of a list.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub block: &'a [u8],
    pub index: usize,
}

fn word(bytes: &[u8], index: usize) -> usize {
    u64::from_le_bytes(bytes.as_chunks().0[index]) as usize
}

impl<'a> Row<'a> {
    fn buffer(self, of: &Type, which: usize) -> &'a [u8] {
        let entry = 3 * of.slot + which;
        &self.block[word(self.block, entry)..word(self.block, entry + 1)]
    }

    pub(crate) fn at(self, index: usize) -> Self {
        Self { index, ..self }
    }

    pub(crate) fn is_null(self, of: &Type) -> bool {
        self.buffer(of, 0).get(self.index) == Some(&0)
    }

    pub(crate) fn has_null(self, of: &Type, rows: Range<usize>) -> bool {
        let valid = self.buffer(of, 0);
        valid[rows.start.min(valid.len())..rows.end.min(valid.len())].contains(&0)
    }

    /// Its items, or the bytes of its text.
    pub(crate) fn extent(self, of: &Type) -> Range<usize> {
        let ends = self.buffer(of, 1);
        self.index.checked_sub(1).map_or(0, |before| word(ends, before))..word(ends, self.index)
    }

    pub(crate) fn values(self, of: &Type) -> &'a [u8] {
        self.buffer(of, 2)
    }
}
