//! Files that are read from front to back: decompression, limits on the way, and cutting into blocks.

use std::{
    cell::Cell,
    io::{self, BufRead, Read, Seek, SeekFrom},
    ops::Range,
};

use flate2::bufread::GzDecoder;

use crate::{
    error::{Error, Result},
    limits::Allowance,
    outline::{Cut, Input, Pieces},
};

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            // The second is a skippable frame, with which `pzstd` starts.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// The name of one that cannot be read.
pub fn foreign_compression(head: &[u8]) -> Option<&'static str> {
    match head {
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some("xz"),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y', ..] => Some("bzip2"),
        [0x04, 0x22, 0x4d, 0x18, ..] => Some("LZ4"),
        [b'P', b'K', 3, 4, ..] => Some("zip"),
        _ => None,
    }
}

/// Members one after the other, with the zeros that tapes and block devices add after one.
struct Gzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(into)?;
            if count > 0 || into.is_empty() {
                return Ok(count);
            }
            let mut rest = self.0.take().expect("it was just read").into_inner();
            while let zeros @ 1.. = rest.fill_buf()?.iter().take_while(|&&byte| byte == 0).count() {
                rest.consume(zeros);
            }
            if !rest.fill_buf()?.is_empty() {
                self.0 = Some(GzDecoder::new(rest));
            }
        }
        Ok(0)
    }
}

/// All of a file's contents, and whether they were compressed.
pub fn unpack<'a>(input: &Input<'a>) -> Result<(Box<dyn Read + 'a>, bool)> {
    let mut stored = input.object.cursor(0..input.object.size).scanning();
    let unpacked: Box<dyn Read> = match Compression::of(stored.fill_buf()?) {
        None => return Ok((Box::new(stored), false)),
        Some(Compression::Gzip) => Box::new(Gzip(Some(GzDecoder::new(stored)))),
        Some(Compression::Zstd) => {
            let mut decoder = zstd::Decoder::with_buffer(stored)?;
            // As for `--long=31`. A window takes memory only as it is filled.
            decoder.window_log_max(31)?;
            Box::new(decoder)
        }
    };
    Ok((as_one_run(input, unpacked), true))
}

/// Fails where the contents expand more than a file may.
pub fn as_one_run<'a>(input: &Input<'_>, contents: impl Read + 'a) -> Box<dyn Read + 'a> {
    let allowance = Allowance::of_run(input.object.size, input.options);
    Box::new(Metered::new(contents, Cell::new(allowance.0), allowance.exceeded_by_run()))
}

/// Fails where the contents pass what one block may hold.
pub fn as_one_block<'a>(input: &Input<'_>, contents: impl Read + 'a) -> Box<dyn Read + 'a> {
    let allowance = Allowance::of_block(input.object.size, input.options.shuffle_window);
    Box::new(Metered::new(contents, Cell::new(allowance.0), allowance.exceeded()))
}

/// Fails once it has given more bytes than `left`, which its owner may top up.
pub struct Metered<R, C> {
    inner: R,
    pub left: C,
    refusal: Error,
}

impl<R, C> Metered<R, C> {
    pub fn new(inner: R, left: C, refusal: Error) -> Self {
        Self { inner, left, refusal }
    }
}

impl<R: Read, C: std::borrow::Borrow<Cell<u64>>> Read for Metered<R, C> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let (count, left) = (self.inner.read(into)?, self.left.borrow());
        left.set(left.get().checked_sub(count as u64).ok_or_else(|| self.refusal.clone())?);
        Ok(count)
    }
}

impl<R: Seek, C> Seek for Metered<R, C> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.inner.seek(to)
    }
}

/// Groups rows into blocks. In a file that cannot be entered midway they make a run, and each one's
/// range is empty, at its offset in the unpacked contents.
pub struct Cutter {
    cuts: Vec<Cut>,
    end: u64,
    seekable: bool,
    block_bytes: u64,
}

impl Cutter {
    pub fn new(input: &Input<'_>, seekable: bool, start: u64) -> Self {
        let block_bytes = match seekable {
            true => input.options.plain_block_bytes(),
            false => input.options.recoded_block_bytes(),
        };
        Self { cuts: Vec::new(), end: start, seekable, block_bytes }
    }

    /// The next row ends at this offset.
    pub fn row(&mut self, end: u64) {
        if self.cuts.last().is_none_or(|cut| cut.weight >= self.block_bytes) {
            let piece = (!self.seekable).then_some(self.cuts.len() as u32);
            self.cuts.push(Cut { piece, ..Cut::new(0, 0, self.end..self.end) });
        }
        let cut = self.cuts.last_mut().expect("there is one");
        (cut.rows, cut.weight, self.end) = (cut.rows + 1, end - cut.range.start, end);
        if self.seekable {
            cut.range.end = end;
        }
    }

    pub fn finish(self, input: &Input<'_>) -> Result<Vec<Cut>> {
        let allowance = Allowance::of_block(input.object.size, input.options.shuffle_window);
        self.cuts.iter().try_for_each(|cut| allowance.check(cut.weight))?;
        Ok(self.cuts)
    }
}

/// The bytes of a block that a [`Cutter`] made, or `None` if it is the whole file.
pub fn bytes_of(cut: &Cut) -> Option<Range<u64>> {
    Some(cut.range.clone()).filter(|range| !range.is_empty())
}

/// Cuts a file's unpacked contents where a [`Cutter`] has.
pub fn recode(mut contents: impl Read, run: &[&Cut], each: Pieces<'_>) -> Result<()> {
    io::copy(&mut contents.by_ref().take(run[0].range.start), &mut io::sink())?;
    for cut in run {
        let mut piece = Vec::with_capacity(cut.weight as usize);
        contents.by_ref().take(cut.weight).read_to_end(&mut piece)?;
        if !each(piece)? {
            return Ok(());
        }
    }
    // The checksum comes last.
    io::copy(&mut contents, &mut io::sink())?;
    Ok(())
}
