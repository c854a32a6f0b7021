//! Tokens in the cache have a checksum in every KiB, so that a reader checks what it takes and no more.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Result, bad};

const FRAME: usize = 1024;
/// Every type's size divides it.
const CONTENT: usize = FRAME - size_of::<u64>();

/// `seal` stands for the whole, so that a sound frame of other tokens, or in another place, fails too.
fn checksum(content: &[u8], number: u64, seal: u64) -> [u8; 8] {
    (xxh3_64(content) ^ seal.wrapping_add(number)).to_le_bytes()
}

/// The last frame is filled up with zeros.
pub fn write(bytes: &[u8], seal: u64) -> Vec<u8> {
    let mut frames = vec![0; extent(0..bytes.len() as u64).end as usize];
    for ((frame, own), number) in frames.chunks_mut(FRAME).zip(bytes.chunks(CONTENT)).zip(0..) {
        let (content, sum) = frame.split_at_mut(CONTENT);
        content[..own.len()].copy_from_slice(own);
        sum.copy_from_slice(&checksum(content, number, seal));
    }
    frames
}

/// Where the frames lie that hold these bytes.
pub fn extent(bytes: Range<u64>) -> Range<u64> {
    let (content, frame) = (CONTENT as u64, FRAME as u64);
    bytes.start / content * frame..bytes.end.div_ceil(content) * frame
}

/// Gives `each` these bytes bit by bit, out of the frames of their [`extent`].
pub fn read(
    frames: &[u8],
    bytes: Range<u64>,
    seal: u64,
    mut each: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    for (frame, number) in frames.chunks(FRAME).zip(bytes.start / CONTENT as u64..) {
        let (content, sum) = frame.split_at(CONTENT);
        if sum != checksum(content, number, seal) {
            return Err(bad!("its tokens in the cache are damaged"));
        }
        let place = |offset: u64| offset.saturating_sub(number * CONTENT as u64) as usize;
        each(&content[place(bytes.start)..place(bytes.end).min(CONTENT)])?;
    }
    Ok(())
}

/// Whether all frames are sound, and of these tokens.
pub fn are_sealed(frames: &[u8], seal: u64) -> bool {
    frames.len().is_multiple_of(FRAME) && read(frames, 0..u64::MAX, seal, |_| Ok(())).is_ok()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn taken(frames: &[u8], bytes: Range<u64>, seal: u64) -> Option<Vec<u8>> {
        let (Range { start, end }, mut all) = (extent(bytes.clone()), Vec::new());
        let each = |part: &[u8]| {
            all.extend(part);
            Ok(())
        };
        read(&frames[start as usize..end as usize], bytes, seal, each).ok().map(|()| all)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_bytes_come_back_unless_their_frames_are_damaged(
            start in 0..2500u64, length in 1..2500u64, damage: prop::sample::Index,
        ) {
            let all: Vec<u8> = (0..5000u64).map(|n| (n * n % 251) as u8).collect();
            let (mut frames, bytes) = (write(&all, 7), start..start + length);
            let expected = all[start as usize..][..length as usize].to_vec();
            prop_assert_eq!(taken(&frames, bytes.clone(), 7), Some(expected));
            prop_assert_eq!(taken(&frames, bytes.clone(), 8), None);

            let own = extent(bytes.clone());
            frames[own.start as usize + damage.index((own.end - own.start) as usize)] ^= 1;
            prop_assert_eq!(taken(&frames, bytes, 7), None);
        }
    }
}
