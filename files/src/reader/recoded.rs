//! Gets at one block of a run, which cannot be entered midway, by recoding the run into the cache.

use std::{
    collections::HashMap,
    ops::Range,
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::{
    Block, Index, activity,
    cache::{Lookup, Writer},
    error::{Error, Result, bad},
    panics::parsing,
    store::Object,
};

/// The fastest that still finds the redundancy of text.
const LEVEL: i32 = 1;
/// How long a cache that has refused a run is left alone.
const REST: Duration = Duration::from_secs(30);
/// A run that has to be stored more often in one epoch is being pushed out by those read with it.
const MOST_STORES: u32 = 2;
const SPARE_BYTES: usize = 32 << 20;

/// What a reader falls back on while the cache takes no runs.
#[derive(Default)]
pub struct Spares {
    /// Compressed blocks that came after the last that was asked for.
    pieces: HashMap<usize, Vec<u8>>,
    refused: Option<Instant>,
    /// How often each run has been stored, by its first block.
    stores: HashMap<usize, u32>,
}

impl Spares {
    fn may_store(&mut self, run: usize) -> bool {
        let count = self.stores.entry(run).or_default();
        *count += 1;
        *count <= MOST_STORES
    }
}

fn compress(piece: &[u8]) -> Result<Vec<u8>> {
    Ok(zstd::bulk::compress(piece, LEVEL)?)
}

fn decompress(piece: &[u8]) -> Result<Vec<u8>> {
    let size = zstd::zstd_safe::get_frame_content_size(piece).ok().flatten();
    Ok(zstd::bulk::decompress(piece, size.expect("the frame is our own") as usize)?)
}

impl Index {
    /// The run that starts with this block.
    fn run_from(&self, first: usize) -> &[Block] {
        let rest = &self.blocks[first..];
        &rest[..1 + rest[1..].iter().take_while(|block| block.follows()).count()]
    }

    fn recode(
        &self,
        run: &[Block],
        object: &Object,
        mut each: impl FnMut(usize, Vec<u8>) -> Result<bool>,
    ) -> Result<()> {
        let (file, mut numbers) = (run[0].file, 0..);
        let cuts: Vec<_> = run.iter().map(|block| &block.cut).collect();
        let each = &mut |piece| {
            activity::step();
            each(numbers.next().expect("it has no end"), piece)
        };
        parsing(|| self.contents(file).recode(&self.input(file, object), &cuts, each))
    }

    /// Returns whether the cache has taken it.
    fn store_run(&self, run: &[Block], object: &Object, mut writer: Writer) -> Result<bool> {
        let mut is_taken = true;
        self.recode(run, object, |_, piece| {
            is_taken = writer.add(&compress(&piece)?).is_ok();
            Ok(is_taken)
        })?;
        self.store.check_unchanged(&self.files[run[0].file as usize].0)?;
        let is_taken = is_taken && writer.finish().is_ok();
        if is_taken {
            object.demote_copies();
        }
        Ok(is_taken)
    }

    /// The bytes of a block that is at this place in its run.
    pub(super) fn piece(
        &self,
        (block, piece): (usize, u32),
        object: &Object,
        spares: &Mutex<Spares>,
    ) -> Result<Vec<u8>> {
        let spares = || spares.lock().expect("nothing panics under it");
        let run = self.run_from(block - piece as usize);
        let mut stored = spares().pieces.remove(&block);
        if let (None, Some(key)) = (&stored, self.run_key(&run[0])) {
            let may_store = || spares().may_store(block - piece as usize);
            let may_write =
                || self.room.keeps_a_run() && spares().refused.is_none_or(|it| it.elapsed() > REST);
            let lookup =
                if may_write() { self.cache.wait_for(&key, piece) } else { Lookup::Missing(None) };
            if let Lookup::Found(bytes) = lookup {
                return decompress(&bytes);
            }
            if let Lookup::Missing(Some(writer)) = lookup
                && !(may_store() && self.store_run(run, object, writer)?)
            {
                spares().refused = Some(Instant::now());
                activity::warn(
                    "the cache cannot take the blocks that are read together, so reading is slow; \
                     free its disk, or raise cache_size"
                        .into(),
                );
            }
            stored = self.cache.read(&key, piece);
        }
        if let Some(bytes) = stored {
            return decompress(&bytes);
        }
        let (wanted, later) = self.unpack(run, piece as usize, object)?;
        spares().pieces = (block + 1..).zip(later).collect();
        Ok(wanted)
    }

    /// Reads a run up to one of its blocks, and on for some that come after, which it compresses.
    fn unpack(
        &self,
        run: &[Block],
        piece: usize,
        object: &Object,
    ) -> Result<(Vec<u8>, Vec<Vec<u8>>)> {
        let (mut wanted, mut later, mut read) = (None, Vec::new(), 0);
        self.recode(run, object, |number, bytes| {
            if number == piece {
                wanted = Some(bytes);
            } else if number > piece {
                later.push(compress(&bytes)?);
                read += later[later.len() - 1].len();
            }
            // A read in order goes a quarter further each time, and a shuffled one wastes little.
            Ok(number < piece || (later.len() < piece / 4 && read < SPARE_BYTES))
        })?;
        Ok((wanted.ok_or_else(|| bad!("a block is missing"))?, later))
    }

    /// Recodes the run that starts with this block, unless the cache has it or another is at it.
    pub(super) fn recode_ahead(&self, first: usize) -> Result<()> {
        let run = self.run_from(first);
        let key = self.run_key(&run[0]).filter(|_| self.room.keeps_next_group());
        if let Some(Lookup::Missing(Some(writer))) = key.and_then(|key| self.cache.look_up(&key, 0))
        {
            self.store_run(run, &self.store.open(&self.files[run[0].file as usize].0)?, writer)?;
        }
        Ok(())
    }

    /// Decodes those of one file's blocks that are `wanted` at their turn, in one pass, and keeps none.
    pub(crate) fn each_block(
        &self,
        blocks: Range<usize>,
        wanted: &mut dyn FnMut(usize) -> bool,
        each: &mut dyn FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let file = &self.files[self.blocks[blocks.start].file as usize].0;
        let result = self.store.open(file).and_then(|object| {
            let mut visit = |number: usize, piece| match number >= blocks.start && wanted(number) {
                true => each(
                    number,
                    &self.decode(&self.blocks[number], &object, piece)?.pieces().concat(),
                ),
                false => Ok(()),
            };
            let mut next = blocks.start;
            while next < blocks.end {
                let Some(place) = self.blocks[next].cut.piece else {
                    visit(next, None)?;
                    next += 1;
                    continue;
                };
                let first = next - place as usize;
                let run = self.run_from(first);
                self.recode(run, &object, |place, piece| {
                    visit(first + place, Some(piece)).map(|()| first + place + 1 < blocks.end)
                })?;
                next = first + run.len();
            }
            // What has been made of them takes their place.
            if self
                .blocks
                .get(blocks.end)
                .is_none_or(|it| it.file != self.blocks[blocks.start].file)
            {
                object.demote_copies();
            }
            Ok(())
        });
        self.store.check_unchanged(file).and(result)
    }

    /// Has the cache keep what is costly to get of these blocks, which are those of one file.
    pub(crate) fn keep(&self, blocks: &[Block]) -> Result<()> {
        let object = self.store.open(&self.files[blocks[0].file as usize].0)?;
        for run in blocks.chunk_by(|_, next| next.follows()) {
            if run.len() == 1 && self.is_remote() {
                self.decode(&run[0], &object, None)?;
            }
            let Some(key) = self.run_key(&run[0]).filter(|_| run.len() > 1) else { continue };
            let is_kept = match self.cache.wait_for(&key, 0) {
                Lookup::Found(_) => true,
                Lookup::Missing(Some(writer)) => self.store_run(run, &object, writer)?,
                Lookup::Missing(None) => false,
            };
            if !is_kept {
                return Err(Error::Unreachable(
                    "the cache cannot take its blocks; free its disk, or raise cache_size".into(),
                ));
            }
        }
        Ok(())
    }
}
