//! Which instructions the stage uses. All of the crate's `unsafe` is here.
//!
//! Every path does the same integer or IEEE operations in the same order, and so gives the same bytes.
#![allow(unsafe_code)]

use fast_image_resize::{CpuExtensions, Resizer};

use crate::jpeg::idct::{self, Block, Factors};

/// Its value is one that this processor supports.
#[derive(Clone, Copy, Debug)]
pub struct Simd {
    has_avx2: bool,
    resizing: CpuExtensions,
}

impl Simd {
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2");
        #[cfg(not(target_arch = "x86_64"))]
        let has_avx2 = false;
        Self { has_avx2, resizing: CpuExtensions::default() }
    }

    /// Those that a lesser processor would take.
    #[cfg(test)]
    pub fn lesser() -> impl Iterator<Item = Self> {
        let all = [
            CpuExtensions::None,
            #[cfg(target_arch = "x86_64")]
            CpuExtensions::Sse4_1,
        ];
        let supported = all.into_iter().filter(CpuExtensions::is_supported);
        supported.map(|resizing| Self { has_avx2: false, resizing })
    }

    pub fn has_avx2(self) -> bool {
        self.has_avx2
    }

    pub fn resizer(self) -> Resizer {
        let mut resizer = Resizer::new();
        // SAFETY: the processor supports them.
        unsafe { resizer.set_cpu_extensions(self.resizing) };
        resizer
    }

    /// Has the compiler make wider code of what is inlined into `work`.
    #[inline(always)]
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2 {
            // SAFETY: the processor has the features.
            return unsafe { avx2::run(work) };
        }
        work()
    }

    /// Writes a block's pixels to rows that are `stride` bytes apart.
    #[inline(always)]
    pub fn idct(self, block: &Block, factors: &Factors, into: &mut [u8], stride: usize) {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2 {
            // SAFETY: the processor has the features.
            return unsafe { avx2::idct(block, factors, into, stride) };
        }
        idct::portable(block, factors, into, stride);
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::{
        arch::x86_64::*,
        mem::transmute,
        ops::{Add, Mul, Sub},
    };

    use super::{Block, Factors, idct};

    #[target_feature(enable = "avx2,bmi2")]
    pub fn run<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    /// Only a function with the features makes one.
    #[derive(Clone, Copy)]
    struct Lanes(__m256);

    macro_rules! operator {
        ($trait:ident<$other:ty>, $method:ident, |$a:ident, $b:ident| $result:expr) => {
            impl $trait<$other> for Lanes {
                type Output = Self;

                #[inline(always)]
                fn $method(self, $b: $other) -> Self {
                    let $a = self.0;
                    // SAFETY: the processor has the features, or there would be no `Lanes`.
                    Self(unsafe { $result })
                }
            }
        };
    }
    operator!(Add<Lanes>, add, |a, b| _mm256_add_ps(a, b.0));
    operator!(Sub<Lanes>, sub, |a, b| _mm256_sub_ps(a, b.0));
    operator!(Mul<f32>, mul, |a, b| _mm256_mul_ps(a, _mm256_set1_ps(b)));

    #[inline]
    #[target_feature(enable = "avx2,bmi2")]
    pub fn idct(block: &Block, factors: &Factors, into: &mut [u8], stride: usize) {
        // SAFETY: these are plain numbers of the same sizes.
        let (block, factors) = unsafe {
            (transmute::<Block, [__m128i; 8]>(*block), transmute::<Factors, [__m256; 8]>(*factors))
        };
        let mut lines = [Lanes(_mm256_setzero_ps()); 8];
        for (line, (own, factors)) in lines.iter_mut().zip(block.into_iter().zip(factors)) {
            line.0 = _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(own)), factors);
        }
        let mut lines = transpose(idct::transform(lines));
        lines[0] = lines[0] + Lanes(_mm256_set1_ps(idct::OFFSET));
        let rows = idct::transform(lines);
        let level =
            |row: usize| _mm256_cvttps_epi32(_mm256_min_ps(rows[row].0, _mm256_set1_ps(255.0)));
        let two = |first: usize| _mm256_packs_epi32(level(first), level(first + 1));
        let into = &mut into[..7 * stride + 8];
        for first in [0, 4] {
            let bytes = _mm256_packus_epi16(two(first), two(first + 2));
            let bytes =
                _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            // SAFETY: these are plain numbers of the same size.
            for (row, own) in (first..).zip(unsafe { transmute::<__m256i, [[u8; 8]; 4]>(bytes) }) {
                into[row * stride..][..8].copy_from_slice(&own);
            }
        }
    }

    #[inline]
    #[target_feature(enable = "avx2,bmi2")]
    fn transpose(mut lines: [Lanes; 8]) -> [Lanes; 8] {
        for four in lines.as_chunks_mut::<4>().0 {
            let [Lanes(a), Lanes(b), Lanes(c), Lanes(d)] = *four;
            let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (next_low, next_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            *four = [
                Lanes(_mm256_shuffle_ps::<0x44>(low, next_low)),
                Lanes(_mm256_shuffle_ps::<0xee>(low, next_low)),
                Lanes(_mm256_shuffle_ps::<0x44>(high, next_high)),
                Lanes(_mm256_shuffle_ps::<0xee>(high, next_high)),
            ];
        }
        for line in 0..4 {
            let (Lanes(a), Lanes(b)) = (lines[line], lines[line + 4]);
            lines[line].0 = _mm256_permute2f128_ps::<0x20>(a, b);
            lines[line + 4].0 = _mm256_permute2f128_ps::<0x31>(a, b);
        }
        lines
    }
}
