//! Reads any samples in one process, and keeps the blocks that it has decoded last.

use std::{collections::VecDeque, sync::Arc};

use shardfeed_proto::v1::Node;

use super::{Misread, Reader, Shared};
use crate::{Format, Index, Row, activity::Listener};

/// Reading is wasteful once so many blocks have been dropped, with so many times the rows delivered.
const DROPPED_BLOCKS: u64 = 8;
const WASTE: u64 = 10;

pub struct Picker {
    index: Arc<Index>,
    is_direct: bool,
    /// The bytes of earlier blocks that it keeps.
    room: u64,
    shared: Arc<Shared>,
    /// The least recently used comes first.
    blocks: VecDeque<(usize, Arc<Vec<u8>>)>,
    bytes: u64,
    delivered_rows: u64,
    dropped_rows: u64,
    dropped_blocks: u64,
}

/// Some of the samples that were asked for.
pub struct Picked {
    /// Among those.
    pub offsets: Vec<usize>,
    /// A list of the samples.
    pub root: Node,
    /// What its spans refer to.
    pub payload: Vec<u8>,
}

impl Picker {
    pub fn new(index: Arc<Index>) -> Self {
        // Each image of a folder is a block by itself.
        let are_images = index.format == Format::Images;
        Self {
            is_direct: index.is_direct() && !are_images,
            room: if are_images { 0 } else { index.window() },
            index,
            shared: Arc::default(),
            blocks: VecDeque::new(),
            bytes: 0,
            delivered_rows: 0,
            dropped_rows: 0,
            dropped_blocks: 0,
        }
    }

    /// For a caller that never comes back to a block.
    pub fn in_order(self) -> Self {
        Self { room: 0, ..self }
    }

    /// The indices are within range. With a seed, images are decoded.
    pub fn pick(
        &mut self,
        (samples, seed): (&[u64], Option<u64>),
        listener: Listener<'_>,
    ) -> Result<Vec<Picked>, Misread> {
        self.delivered_rows += samples.len() as u64;
        if self.index.packed.is_some() {
            let block = self.reader().collect_packs(samples, listener)?;
            let all = Vec::from_iter(0..samples.len());
            return Ok(vec![self.gather(&block, (all.clone(), all), (samples, seed))?]);
        }
        if self.is_direct {
            let (block, places) = self.reader().collect(samples, &|_| {})?;
            return Ok(vec![self.gather(
                &block,
                ((0..samples.len()).collect(), places),
                (samples, seed),
            )?]);
        }
        let mut located: Vec<_> =
            samples.iter().map(|&it| self.index.locate(it)).zip(0..).collect();
        located.sort_unstable();
        let of_block = |own: &[((usize, usize), usize)]| {
            let ((block, _), offset) = own[0];
            let block = self.block(block, listener).map_err(|error| Misread { offset, error })?;
            let rows = own.iter().map(|&((_, row), offset)| (offset, row)).unzip();
            self.gather(&block, rows, (samples, seed))
        };
        located.chunk_by(|a, b| a.0.0 == b.0.0).map(of_block).collect()
    }

    /// Whether it has decoded far more than it has delivered.
    pub fn is_wasteful(&self) -> bool {
        self.dropped_blocks >= DROPPED_BLOCKS && self.dropped_rows > WASTE * self.delivered_rows
    }

    /// It keeps no file open between calls, so that any thread can make them.
    fn reader(&self) -> Reader {
        Reader {
            reads_ahead: false,
            shared: self.shared.clone(),
            ..Reader::new(self.index.clone())
        }
    }

    fn gather(
        &self,
        block: &[u8],
        (offsets, rows): (Vec<usize>, Vec<usize>),
        (samples, seed): (&[u64], Option<u64>),
    ) -> Result<Picked, Misread> {
        let rows: Vec<_> = rows.into_iter().map(|index| Row { block, index }).collect();
        let place = |row: usize| offsets[row];
        let parts = self.index.list(&rows, seed.map(|seed| (seed, &place as _)), &|_| {});
        let (root, payload) = parts.map_err(|Misread { offset, error }| {
            self.index.place_image(samples[place(offset)], Misread { offset: place(offset), error })
        })?;
        Ok(Picked { offsets, root, payload })
    }

    fn block(
        &mut self,
        number: usize,
        listener: Listener<'_>,
    ) -> crate::error::Result<Arc<Vec<u8>>> {
        let kept = self.blocks.iter().rposition(|(own, _)| *own == number);
        let block = match kept.and_then(|place| self.blocks.remove(place)) {
            Some((_, block)) => block,
            None => {
                let block = self.reader().decode(number, listener)?.pieces().concat();
                self.bytes += block.len() as u64;
                Arc::new(block)
            }
        };
        while self.bytes > self.room
            && let Some((oldest, bytes)) = self.blocks.pop_front()
        {
            self.bytes -= bytes.len() as u64;
            self.dropped_rows += self.index.blocks[oldest].rows();
            self.dropped_blocks += 1;
        }
        self.blocks.push_back((number, block.clone()));
        Ok(block)
    }
}
