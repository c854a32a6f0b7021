//! JSON strings. Parsing only checks one, and its escapes are resolved if its characters are needed.
//!
//! Code and prose have an escape every few dozen bytes. So both steps look at a block of bytes at a
//! time, with a bit for each byte, and do not search anew after each escape.

use std::borrow::Cow;

use wide::u8x32;

use super::parse::{Cause, Chars};

const BLOCK: usize = 64;

/// What stands between the quotes of a well-formed string.
#[derive(Debug, PartialEq)]
pub struct Quoted<'a> {
    written: &'a [u8],
    has_escapes: bool,
    /// It has half of a surrogate pair, so its characters are not UTF-8.
    pub has_surrogate: bool,
}

/// A bit for each of the first [`BLOCK`] bytes that passes the test.
#[inline(always)]
fn mask(bytes: &[u8], test: impl Fn(u8x32) -> u8x32) -> u64 {
    let halves = bytes.as_chunks().0;
    let half = |index: usize| u64::from(test(u8x32::new(halves[index])).to_bitmask());
    half(0) | half(1) << 32
}

#[inline(always)]
fn is(bytes: u8x32, byte: u8) -> u8x32 {
    bytes.simd_eq(u8x32::splat(byte))
}

/// The first `N` bytes, filled up with zeros in `spare` if there are fewer.
#[inline(always)]
fn padded<'a, const N: usize>(bytes: &'a [u8], spare: &'a mut Option<[u8; N]>) -> &'a [u8; N] {
    bytes.first_chunk().unwrap_or_else(|| {
        let spare = spare.insert([0; N]);
        spare[..bytes.len()].copy_from_slice(bytes);
        spare
    })
}

fn is_special(byte: u8) -> bool {
    matches!(byte, b'"' | b'\\' | ..b' ')
}

/// Goes over plain bytes and the usual escapes. Returns how far, and whether it has met an escape.
#[inline]
fn pass_usual(bytes: &[u8]) -> (usize, bool) {
    // Keys and labels end before a block would pay.
    if let Some(length) = bytes.iter().take(12).position(|&byte| is_special(byte)) {
        return (length, false);
    }
    let (mut at, mut escapes, mut spare) = (0, 0, None);
    loop {
        let block = padded::<BLOCK>(&bytes[at..], &mut spare);
        let (slashes, quotes) = (mask(block, |it| is(it, b'\\')), mask(block, |it| is(it, b'"')));
        let controls = mask(block, |it| it.min(u8x32::splat(b' ' - 1)).simd_eq(it));
        let usual = slashes & (quotes | mask(block, |it| is(it, b'n') | is(it, b't'))) >> 1;
        // Bits after the first may be wrong, as where a backslash is itself escaped.
        let stops = (slashes & !usual) | (quotes & !(usual << 1)) | controls;
        escapes |= usual & stops.wrapping_sub(1) & !stops;
        at += stops.trailing_zeros() as usize;
        if stops != 0 {
            return (at, escapes != 0);
        }
    }
}

/// The code point of the escape at the start of these bytes, and its length.
#[inline(always)]
fn escape(bytes: &[u8]) -> Result<(u32, usize), Cause> {
    const MEANINGS: [u8; 256] = {
        let (mut table, letters, bytes) = ([0; 256], b"\"\\/bfnrt", b"\"\\/\x08\x0c\n\r\t");
        let mut index = 0;
        while index < letters.len() {
            table[letters[index] as usize] = bytes[index];
            index += 1;
        }
        table
    };
    match MEANINGS[*bytes.get(1).ok_or(Cause::End)? as usize] {
        0 => code_point(bytes).ok_or(Cause::Expected("a valid escape")),
        byte => Ok((byte.into(), 2)),
    }
}

fn code_point(bytes: &[u8]) -> Option<(u32, usize)> {
    let unit = |bytes: &[u8]| {
        let digits = bytes.strip_prefix(b"\\u")?.get(..4)?;
        digits.iter().try_fold(0, |unit, &digit| Some(16 * unit + char::from(digit).to_digit(16)?))
    };
    let first = unit(bytes)?;
    Some(match (0xD800..0xDC00).contains(&first).then(|| unit(&bytes[6..])).flatten() {
        Some(second @ 0xDC00..0xE000) => {
            (0x10000 + ((first - 0xD800) << 10) + (second - 0xDC00), 12)
        }
        _ => (first, 6),
    })
}

/// Returns how many bytes it has written.
#[inline(always)]
fn encode(point: u32, into: &mut [u8]) -> usize {
    match char::from_u32(point) {
        Some(char) => char.encode_utf8(into).len(),
        None => {
            let low = |bits: u32| 0x80 | (bits & 0x3F) as u8;
            into[..3].copy_from_slice(&[0xED, low(point >> 6), low(point)]);
            3
        }
    }
}

impl<'a> Quoted<'a> {
    /// Moves `at` from after the opening quote to after the closing one, or else to the fault.
    #[inline]
    pub fn scan(text: &'a [u8], at: &mut usize) -> Result<Self, Cause> {
        let (start, mut has_escapes, mut has_surrogate) = (*at, false, false);
        loop {
            match text.get(*at) {
                None => return Err(Cause::End),
                Some(b'"') => break,
                Some(..b' ') => return Err(Cause::Control),
                Some(b'\\') => {
                    let (point, length) = escape(&text[*at..])?;
                    has_surrogate |= char::from_u32(point).is_none();
                    (*at, has_escapes) = (*at + length, true);
                }
                Some(_) => {
                    let (length, has_met) = pass_usual(&text[*at..]);
                    (*at, has_escapes) = (*at + length, has_escapes | has_met);
                }
            }
        }
        *at += 1;
        Ok(Self { written: &text[start..*at - 1], has_escapes, has_surrogate })
    }

    #[inline]
    pub fn chars(&self) -> Chars<'a> {
        if !self.has_escapes {
            return Cow::Borrowed(self.written);
        }
        let mut chars = Vec::new();
        self.append_to(&mut chars);
        Cow::Owned(chars)
    }

    /// Each stretch is copied as a whole block, and what is too much is written over by the next.
    pub fn append_to(&self, chars: &mut Vec<u8>) {
        if !self.has_escapes {
            return chars.extend_from_slice(self.written);
        }
        let (mut from, mut to, mut spare) = (0, chars.len(), None);
        chars.resize(to + self.written.len() + 2 * BLOCK, 0);
        let into = &mut chars[..];
        while from < self.written.len() {
            let window = padded::<{ 2 * BLOCK }>(&self.written[from..], &mut spare);
            let (mut slashes, mut done) = (mask(window, |it| is(it, b'\\')), 0);
            while done < BLOCK {
                into[to..][..BLOCK].copy_from_slice(&window[done..][..BLOCK]);
                let next = slashes.trailing_zeros() as usize;
                (to, done) = (to + next - done, next);
                if slashes != 0 {
                    let (point, length) = escape(&window[next..]).expect("it has been scanned");
                    (to, done) = (to + encode(point, &mut into[to..]), next + length);
                    slashes &= u64::MAX << next << length;
                }
            }
            from += done;
        }
        // The zeros after its end were copied one for one.
        chars.truncate(to - (from - self.written.len()));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    const PARTS: [&str; 16] = [
        "n",
        "é",
        "twelve bytes",
        "a stretch that is long enough to pass the end of a block by itself",
        r"\n",
        r"\t",
        r#"\""#,
        r"\\",
        r"\/",
        r"\b\f\r",
        r"\u0000",
        r"\u00e9",
        r"\ud83d\ude00",
        "u0041",
        "t",
        " ",
    ];

    fn scanned(text: &str) -> (Result<Vec<u8>, Cause>, usize) {
        let mut at = 0;
        (Quoted::scan(text.as_bytes(), &mut at).map(|it| it.chars().into_owned()), at)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]
        #[test]
        fn a_string_is_what_another_parser_makes_of_it(
            parts in vec(select(&PARTS[..]), 0..40), after in vec(select(&PARTS[..]), 0..6),
        ) {
            let (written, after) = (parts.concat(), after.concat());
            let expected: String = serde_json::from_str(&format!("\"{written}\"")).unwrap();
            let end = written.len();
            prop_assert_eq!(scanned(&format!("{written}\"{after}")), (Ok(expected.into()), end + 1));

            prop_assert_eq!(scanned(&written), (Err(Cause::End), end));
            prop_assert_eq!(scanned(&format!("{written}\\")), (Err(Cause::End), end));
            prop_assert_eq!(scanned(&format!("{written}\t{after}\"")), (Err(Cause::Control), end));
            for bad in [r"\x", r"\u12g4"] {
                let fault = Err(Cause::Expected("a valid escape"));
                prop_assert_eq!(scanned(&format!("{written}{bad}{after}\"")), (fault, end));
            }
        }
    }

    #[test]
    fn half_of_a_surrogate_pair_is_kept_and_noted() {
        for (text, chars) in
            [(r#"\ud83dx""#, &b"\xed\xa0\xbdx"[..]), (r#"\ude00\u0041""#, b"\xed\xb8\x80A")]
        {
            let string = Quoted::scan(text.as_bytes(), &mut 0).unwrap();
            assert_eq!((&*string.chars(), string.has_surrogate), (chars, true));
        }
        assert!(!Quoted::scan(br#"\ud83d\ude00""#, &mut 0).unwrap().has_surrogate);
    }
}
