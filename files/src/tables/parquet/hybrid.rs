//! Parquet's encoding of levels and of dictionary indices: runs of one repeated number, and runs of
//! numbers that are packed into so many bits each.

use crate::error::{Error, Result, bad};

pub fn damaged() -> Error {
    bad!("it is damaged: a page does not agree with its header or the footer")
}

/// Numbers are packed in groups of this many, so that each group fills whole bytes.
const GROUP: usize = 8;
const MAX_WIDTH: usize = 32;

pub enum Run<'a> {
    Repeated { number: u32, count: usize },
    Packed(Packed<'a>),
}

pub struct Packed<'a> {
    /// It may go on past the run.
    bytes: &'a [u8],
    width: usize,
    pub count: usize,
}

/// Calls `each` with the runs of `left` numbers. A header's lowest bit tells the two kinds apart.
pub fn runs(
    mut bytes: &[u8],
    width: usize,
    mut left: usize,
    mut each: impl FnMut(Run<'_>) -> Result<()>,
) -> Result<()> {
    if width > MAX_WIDTH {
        return Err(damaged());
    }
    while left > 0 {
        let length =
            1 + bytes.iter().take(5).position(|byte| byte & 0x80 == 0).ok_or_else(damaged)?;
        let header = bytes.split_off(..length).into_iter().flatten().rev();
        let header = header.fold(0, |high, byte| high << 7 | usize::from(byte & 0x7f));
        let count = left.min(if header & 1 == 0 { header >> 1 } else { GROUP * (header >> 1) });
        left -= count;
        each(if header & 1 == 0 {
            let stored = bytes.split_off(..width.div_ceil(8)).ok_or_else(damaged)?;
            let number = stored.iter().rev().fold(0, |high, &byte| high << 8 | u32::from(byte));
            Run::Repeated { number, count }
        } else {
            let packed = Packed { bytes, width, count };
            bytes.split_off(..(count * width).div_ceil(8)).ok_or_else(damaged)?;
            Run::Packed(packed)
        })?;
    }
    Ok(())
}

impl Packed<'_> {
    /// Takes as many numbers as `into` has room for, which must be whole groups or all that are left,
    /// and writes what `convert` makes of each. `None` if it makes nothing of one.
    pub fn take<T>(&mut self, into: &mut [T], convert: impl Fn(usize) -> Option<T>) -> Option<()> {
        self.count -= into.len();
        // With the width a constant, so are all shifts and offsets. These are a vocabulary's.
        macro_rules! for_widths {
            ($($width:literal)*) => {
                match self.width {
                    $($width => self.unpack($width, into, convert),)*
                    other => self.unpack(other, into, convert),
                }
            };
        }
        for_widths!(8 9 10 11 12 13 14 15 16 17 18)
    }

    #[inline(always)]
    fn unpack<T>(
        &mut self,
        width: usize,
        into: &mut [T],
        convert: impl Fn(usize) -> Option<T>,
    ) -> Option<()> {
        let (mut bytes, mask) = (self.bytes, (1 << width) - 1);
        self.bytes = bytes.get(into.len() / GROUP * width..).unwrap_or_default();
        for group in into.chunks_mut(GROUP) {
            // Each number is cut from the 8 bytes that it starts in, the lowest bits first.
            let mut padded;
            let window = match bytes.first_chunk::<{ MAX_WIDTH + 8 }>() {
                Some(window) => window,
                None => {
                    padded = [0; MAX_WIDTH + 8];
                    padded[..bytes.len()].copy_from_slice(bytes);
                    &padded
                }
            };
            let number = |bit: usize| {
                let word = window[bit / 8 % MAX_WIDTH..].first_chunk().expect("it has room");
                (u64::from_le_bytes(*word) >> (bit % 8) & mask) as usize
            };
            if let Some(whole) = group.first_chunk_mut::<GROUP>() {
                for (index, target) in whole.iter_mut().enumerate() {
                    *target = convert(number(index * width))?;
                }
            } else {
                for (index, target) in group.iter_mut().enumerate() {
                    *target = convert(number(index * width))?;
                }
            }
            bytes = bytes.get(width..).unwrap_or_default();
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn both_kinds_of_run_give_their_numbers_at_any_width(
            width in 0..=MAX_WIDTH, numbers in vec(any::<u32>(), 1..200), repeats in 1..60usize,
        ) {
            let numbers: Vec<_> = numbers.iter().map(|&n| n as usize & ((1 << width) - 1)).collect();
            let mut bytes = vec![(repeats << 1) as u8];
            bytes.extend(&numbers[0].to_le_bytes()[..width.div_ceil(8)]);
            bytes.push((numbers.len().div_ceil(GROUP) << 1 | 1) as u8);
            let bits: Vec<_> = numbers.iter().flat_map(|n| (0..width).map(move |i| n >> i & 1)).collect();
            bytes.extend(bits.chunks(8).map(|byte| byte.iter().rev().fold(0, |a, &b| a << 1 | b as u8)));

            let (total, mut got) = (repeats + numbers.len(), Vec::new());
            runs(&bytes, width, total, |run| {
                match run {
                    Run::Repeated { number, count } => got.extend(vec![number as usize; count]),
                    Run::Packed(mut packed) => while packed.count > 0 {
                        let mut some = vec![0; packed.count.min(2 * GROUP)];
                        packed.take(&mut some, Some).unwrap();
                        got.extend(some);
                    },
                }
                Ok(())
            }).unwrap();
            prop_assert_eq!(got, [vec![numbers[0]; repeats], numbers].concat());
            prop_assert!(runs(&bytes[..bytes.len() - 1], width, total, |_| Ok(())).is_err());
        }
    }
}
