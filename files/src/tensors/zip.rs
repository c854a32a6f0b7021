//! Zip archives, as torch and NumPy write them.

use zip::{CompressionMethod, ZipArchive, result::ZipError};

use super::{Member, Source, value::Storage};
use crate::{
    error::{Error, Result, bad},
    limits::Allowance,
    outline::Input,
    store::Cursor,
};

pub type Archive<'a> = ZipArchive<Cursor<'a>>;

impl From<ZipError> for Error {
    fn from(error: ZipError) -> Self {
        match error {
            ZipError::Io(error) => error.into(),
            other => bad!("it is damaged: {other}"),
        }
    }
}

pub fn open<'a>(input: &Input<'a>) -> Result<Archive<'a>> {
    // The library would search a truncated file to its very start, a few kilobytes at a time.
    let has_end = |tail: Vec<u8>| tail.windows(4).any(|bytes| bytes == b"PK\x05\x06");
    if !has_end(input.object.tail(22)?) && !has_end(input.object.tail(22 + (1 << 16))?) {
        return Err(bad!("it is truncated, or not a zip archive: it has no directory at its end"));
    }
    Ok(ZipArchive::new(input.object.cursor(0..input.object.size))?)
}

pub fn locate(input: &Input<'_>, archive: &mut Archive<'_>, index: usize) -> Result<Storage> {
    let member = archive.by_index_raw(index)?;
    let (stored, size) = (member.compressed_size(), member.size());
    let offset = input.object.range(member.data_start().unwrap_or(u64::MAX), stored)?.start;
    match member.compression() {
        _ if member.encrypted() => Err(bad!("it is encrypted")),
        CompressionMethod::Stored => Ok(Storage::plain(offset, stored)),
        CompressionMethod::Deflated => {
            Allowance::of_block(stored, input.options.shuffle_window).check(size)?;
            Ok(Storage {
                offset: 0,
                size,
                source: Source::Deflated(Member { offset, stored, size }),
            })
        }
        other => Err(bad!("it is compressed with {other}, and only deflate can be read")),
    }
}
