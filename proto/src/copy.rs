//! Copies that the processor's caches would otherwise slow down.
#![allow(unsafe_code)]

/// A payload this large is out of the cache again before anyone reads it.
const STREAM_FROM: usize = 8 << 20;

/// How many pieces before its turn a piece is worth asking for.
pub const AHEAD: usize = 4;

/// Copies `source` to `payload[offset..]`.
///
/// An ordinary store first reads the old contents of its cache line. For a large payload that is
/// half of the memory traffic and all waste, so this writes past the cache. `memcpy` cannot know to,
/// since it sees only one piece.
pub fn fill(payload: &mut [u8], offset: usize, source: &[u8]) {
    let large = payload.len() >= STREAM_FROM && source.len() >= 4096;
    let target = &mut payload[offset..][..source.len()];
    if large { stream(target, source) } else { target.copy_from_slice(source) }
}

/// Fills each buffer from its offset in `source`. `None` if one lies past the end.
///
/// Each piece is a wait for main memory, so later pieces are asked for while one is copied.
pub fn pick(source: &[u8], reads: &mut [(u64, &mut [u8])]) -> Option<()> {
    let piece = |(start, into): &(u64, &mut [u8])| source.get(*start as usize..)?.get(..into.len());
    for index in 0..reads.len() + AHEAD {
        if let Some(later) = reads.get(index) {
            prefetch(piece(later)?);
            prefetch(later.1);
        }
        if let Some(read) = index.checked_sub(AHEAD).map(|index| &mut reads[index]) {
            let from = piece(read)?;
            read.1.copy_from_slice(from);
        }
    }
    Some(())
}

/// Writes each number as int64, with the widest stores that the processor has.
#[inline(always)]
pub fn widen<T: Copy>(source: &[T], target: &mut [[u8; 8]], value: impl Fn(T) -> i64) {
    #[inline(always)]
    fn each<T: Copy>(source: &[T], target: &mut [[u8; 8]], value: impl Fn(T) -> i64) {
        for (wide, &own) in target.iter_mut().zip(source) {
            *wide = value(own).to_le_bytes();
        }
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T: Copy>(source: &[T], target: &mut [[u8; 8]], value: impl Fn(T) -> i64) {
            each(source, target, value);
        }
        // SAFETY: the processor has it.
        return unsafe { with_avx2(source, target, value) };
    }
    each(source, target, value);
}

/// Asks for the start of a piece. The processor follows the rest by itself.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in bytes.chunks(64).take(4) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has it, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) };
    }
}

#[cfg(target_arch = "x86_64")]
fn stream(target: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    #[repr(align(64))]
    struct Line([__m128i; 4]);

    // SAFETY: any bytes are a valid `Line`.
    let (head, lines, tail) = unsafe { target.align_to_mut::<Line>() };
    let (start, rest) = source.split_at(head.len());
    let (middle, end) = rest.split_at(size_of_val(lines));
    head.copy_from_slice(start);
    tail.copy_from_slice(end);
    for (line, bytes) in lines.iter_mut().zip(middle.chunks_exact(size_of::<Line>())) {
        for (to, from) in line.0.iter_mut().zip(bytes.chunks_exact(size_of::<__m128i>())) {
            // SAFETY: both are 16 bytes, and the target is aligned.
            unsafe { _mm_stream_si128(to, _mm_loadu_si128(from.as_ptr().cast())) };
        }
    }
    // SAFETY: every x86-64 processor has it. It orders these stores before any that follow.
    unsafe { _mm_sfence() };
}

#[cfg(not(target_arch = "x86_64"))]
fn stream(target: &mut [u8], source: &[u8]) {
    target.copy_from_slice(source);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_lands_exactly_in_its_place_at_any_alignment() {
        let source: Vec<u8> = (0..5000).map(|n| (n % 251 + 1) as u8).collect();
        let mut payload = vec![0; STREAM_FROM];
        for (offset, skip) in (1..70).zip((0..7).cycle()) {
            payload[..6000].fill(0);
            fill(&mut payload, offset, &source[skip..]);
            let expected = [&[0], &source[skip..], &[0]].concat();
            assert_eq!(payload[offset - 1..][..expected.len()], expected);
        }
    }
}
