//! The segments of a JPEG file.

use memchr::memchr_iter;

use crate::{Error, Result, damaged};

pub const BASELINE: u8 = 0xc0;
pub const EXTENDED: u8 = 0xc1;
pub const HUFFMAN: u8 = 0xc4;
pub const START: u8 = 0xd8;
pub const END: u8 = 0xd9;
pub const SCAN: u8 = 0xda;
pub const QUANTISERS: u8 = 0xdb;
pub const INTERVAL: u8 = 0xdd;
pub const JFIF: u8 = 0xe0;
pub const ADOBE: u8 = 0xee;

pub struct Segment<'a> {
    pub marker: u8,
    pub body: &'a [u8],
    /// The coded blocks that follow the header of a scan.
    pub data: &'a [u8],
}

impl Segment<'_> {
    pub fn is_frame(&self) -> bool {
        matches!(self.marker, 0xc0..=0xcf) && ![HUFFMAN, 0xc8, 0xcc].contains(&self.marker)
    }

    /// Whether the pixels depend on it. They do not on EXIF data or a colour profile.
    pub fn matters(&self) -> bool {
        match self.marker {
            JFIF => self.body.starts_with(b"JFIF\0"),
            ADOBE => self.body.starts_with(b"Adobe"),
            marker => marker < JFIF,
        }
    }
}

/// Where the next marker is, other than a restart. Whatever stands before it is passed over.
fn next_marker(bytes: &[u8]) -> Result<usize> {
    let is_marker = |&at: &usize| matches!(bytes.get(at + 1), Some(0xc0..=0xcf | START..=0xfe));
    memchr_iter(0xff, bytes).find(is_marker).ok_or(Error::Truncated)
}

/// Up to the marker of the end, without which the file is truncated.
pub fn segments(bytes: &[u8]) -> impl Iterator<Item = Result<Segment<'_>>> {
    let mut rest = Some(bytes.get(2..).unwrap_or_default());
    std::iter::from_fn(move || {
        let step = split(rest.take()?).transpose()?;
        Some(step.map(|(segment, after)| {
            rest = Some(after);
            segment
        }))
    })
}

fn split(bytes: &[u8]) -> Result<Option<(Segment<'_>, &[u8])>> {
    let (marker, length, rest) = match bytes[next_marker(bytes)? + 1..] {
        [END, ..] => return Ok(None),
        [START, ..] => return Err(damaged("it starts twice")),
        [marker, high, low, ref rest @ ..] => (marker, u16::from_be_bytes([high, low]), rest),
        _ => return Err(Error::Truncated),
    };
    let size = usize::from(length.saturating_sub(2));
    let (body, rest) = rest.split_at_checked(size).ok_or(Error::Truncated)?;
    let (data, rest) = rest.split_at(if marker == SCAN { next_marker(rest)? } else { 0 });
    Ok(Some((Segment { marker, body, data }, rest)))
}

/// Takes the escapes out of a scan's data. Returns where each restart interval ends in the result.
pub fn unescape(data: &[u8], into: &mut Vec<u8>) -> Result<Vec<usize>> {
    let (mut ends, mut start) = (Vec::new(), 0);
    into.clear();
    for at in memchr_iter(0xff, data) {
        into.extend_from_slice(&data[start..at]);
        start = at + 2;
        match data.get(at + 1) {
            Some(0) => into.push(0xff),
            Some(0xff) | None => start = at + 1,
            Some(&marker) if usize::from(marker) == 0xd0 + ends.len() % 8 => ends.push(into.len()),
            Some(_) => return Err(damaged("a marker is out of place")),
        }
    }
    into.extend_from_slice(&data[start..]);
    ends.push(into.len());
    Ok(ends)
}
