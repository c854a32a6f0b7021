//! A worker's side of the decoded blocks that a pool shares. The coordinator says who decodes which
//! block and where it goes, so no lock is shared, and a block that is half written is never read.

use std::{collections::HashMap, fs::File, io, ops::Range, os::unix::fs::FileExt, sync::Arc};

use shardfeed_files::{Misread, Reader, Row};
use shardfeed_proto::{
    channel::{Decode, Need, Places, grant, worker_event::Kind},
    v1::ProfileStage,
};
use shardfeed_sys::{shared::Prefix, slot::Activity};

use crate::{Progress, sampler};

pub(crate) struct SharedBlocks {
    memory: Prefix,
    part: u32,
    /// Where each block is, if it stays there until this shard is done, and which blocks those are.
    places: Vec<Range<usize>>,
    placed: Vec<usize>,
}

impl SharedBlocks {
    pub fn new(memory: Arc<File>, part: u32, blocks: usize) -> Self {
        Self { memory: Prefix::new(memory), part, places: vec![0..0; blocks], placed: Vec::new() }
    }

    pub fn forget(&mut self) {
        self.placed.drain(..).for_each(|block| self.places[block] = 0..0);
    }

    /// The rows at these places, each of which is a block and a row in it.
    pub fn rows(
        &mut self,
        located: &[(usize, usize)],
        reader: &mut Reader,
        progress: Progress<'_>,
    ) -> io::Result<Result<Vec<Row<'_>>, Misread>> {
        let mut missing = HashMap::new();
        let absent = located.iter().enumerate().filter(|(_, (b, _))| self.places[*b].is_empty());
        absent.rev().for_each(|(offset, &(block, _))| _ = missing.insert(block as u32, offset));
        if !missing.is_empty()
            && let Some(misread) = self.obtain(&missing, reader, progress)?
        {
            return Ok(Err(misread));
        }
        let bytes = self.memory.bytes();
        let row = |&(block, index): &(usize, usize)| Row {
            block: &bytes[self.places[block].clone()],
            index,
        };
        Ok(Ok(located.iter().map(row).collect()))
    }

    /// `missing` has, for each block, the offset in the batch of its first sample.
    fn obtain(
        &mut self,
        missing: &HashMap<u32, usize>,
        reader: &mut Reader,
        progress: Progress<'_>,
    ) -> io::Result<Option<Misread>> {
        let mut blocks: Vec<_> = missing.keys().copied().collect();
        blocks.sort_unstable_by_key(|block| missing[block]);
        let (mut say, mut decoded) = (Kind::Need(Need { blocks, part: self.part }), None);
        loop {
            say = match progress.ask(say)? {
                grant::Kind::Decode(Decode { block, then }) => {
                    let offset = missing.get(&block).copied();
                    progress.about_to(Activity::Sample(offset.unwrap_or(0) as u32));
                    sampler::enter(ProfileStage::DecodeBlocks);
                    if !then.is_empty() {
                        reader.begin([block].into_iter().chain(then).map(|block| block as usize));
                    }
                    let result = reader.decode(block as usize, &mut |it| progress.pass_on(it));
                    match (result, offset) {
                        (Ok(block), _) => Kind::Decoded(decoded.insert(block).size()),
                        (Err(error), Some(offset)) => return Ok(Some(Misread { offset, error })),
                        // Whoever needs it will report it.
                        (Err(_), None) => Kind::Stored(false),
                    }
                }
                grant::Kind::Room(mut offset) => {
                    for piece in decoded.take().iter().flat_map(|block| block.pieces()) {
                        self.memory.file().write_all_at(piece, offset)?;
                        offset += piece.len() as u64;
                    }
                    Kind::Stored(true)
                }
                grant::Kind::Places(Places { blocks, offsets, sizes, runs_ahead }) => {
                    runs_ahead.into_iter().for_each(|first| reader.recode_ahead(first as usize));
                    for (block, (start, size)) in
                        blocks.into_iter().zip(offsets.into_iter().zip(sizes))
                    {
                        self.memory.reach((start + size) as usize)?;
                        self.places[block as usize] = start as usize..(start + size) as usize;
                        self.placed.push(block as usize);
                    }
                    sampler::enter(ProfileStage::Load);
                    return Ok(None);
                }
            };
        }
    }
}
