//! The inverse cosine transform, in the factorisation of Arai, Agui and Nakajima.

use std::{
    array,
    ops::{Add, Mul, Sub},
};

/// Coefficients, column after column. The transform then has to transpose only once.
pub type Block = [i16; 64];
/// For each coefficient, its quantiser times what the factorisation leaves out.
pub type Factors = [f32; 64];

/// Samples are stored less 128, and the half makes truncation round.
pub const OFFSET: f32 = 128.5;

/// The place in a [`Block`] of each coefficient, in the order in which they are stored.
pub const ZIGZAG: [u8; 64] = {
    let (mut places, mut next, mut diagonal) = ([0; 64], 0, 0);
    while diagonal < 15 {
        let mut step = 0;
        while step <= diagonal {
            let column = if diagonal % 2 == 0 { step } else { diagonal - step };
            if column < 8 && diagonal - column < 8 {
                places[next] = 8 * column + diagonal - column;
                next += 1;
            }
            step += 1;
        }
        diagonal += 1;
    }
    places
};

/// `cos(k π / 16) √2`, and 1 for the constant term.
const SCALES: [f32; 8] =
    [1.0, 1.387_039_9, 1.306_563, 1.175_875_5, 1.0, 0.785_694_96, 0.541_196_1, 0.275_899_38];

/// Of quantisers in the order in which they are stored.
pub fn factors(quantisers: impl Iterator<Item = u16>) -> Factors {
    let mut factors = [0.0; 64];
    for (quantiser, place) in quantisers.zip(ZIGZAG.map(usize::from)) {
        factors[place] = f32::from(quantiser) * SCALES[place / 8] * SCALES[place % 8] / 8.0;
    }
    factors
}

/// Along one axis, of numbers or of vectors of them.
#[inline(always)]
pub fn transform<T>(x: [T; 8]) -> [T; 8]
where
    T: Copy + Add<Output = T> + Sub<Output = T> + Mul<f32, Output = T>,
{
    const ROOT: f32 = std::f32::consts::SQRT_2;
    let (sum, difference, outer) = (x[0] + x[4], x[0] - x[4], x[2] + x[6]);
    let inner = (x[2] - x[6]) * ROOT - outer;
    let even = [sum + outer, difference + inner, difference - inner, sum - outer];

    let (a, b, c, d) = (x[1] + x[7], x[1] - x[7], x[5] + x[3], x[5] - x[3]);
    let rotated = (b + d) * 1.847_759;
    let first = a + c;
    let second = rotated - d * 2.613_126 - first;
    let third = (a - c) * ROOT - second;
    let odd = [first, second, third, rotated - b * 1.082_392_2 - third];

    array::from_fn(|n| if n < 4 { even[n] + odd[n] } else { even[7 - n] - odd[7 - n] })
}

pub fn portable(block: &Block, factors: &Factors, into: &mut [u8], stride: usize) {
    let scaled = |place: usize| f32::from(block[place]) * factors[place];
    let rows: [[f32; 8]; 8] =
        array::from_fn(|row| transform(array::from_fn(|it| scaled(8 * it + row))));
    for column in 0..8 {
        let mut line = rows.map(|row| row[column]);
        line[0] += OFFSET;
        for (row, level) in transform(line).into_iter().enumerate() {
            into[row * stride + column] = level as u8;
        }
    }
}
