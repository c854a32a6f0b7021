//! From the planes of a JPEG to RGB. Colour is interpolated as libjpeg does it, and so as in Pillow.

use std::ops::Range;

use super::{header::Header, scan::Plane};
use crate::pixels::{Pixel, Pixels, Region};

#[inline(always)]
pub fn convert(header: &Header<'_>, planes: &[Plane], region: Region, into: &mut Pixels) {
    let (columns, rows) = (region.along(0), region.along(1));
    let mut colour = [(); 2].map(|()| Upsampler::new(header, columns.clone()));
    for (pixels, row) in into.reshape(region.size).chunks_exact_mut(columns.len()).zip(rows) {
        let brightness = planes[0].row(row, columns.clone());
        if header.components.len() == 1 {
            for (pixel, &level) in pixels.iter_mut().zip(brightness) {
                *pixel = (u32::from(level) * 0x01_01_01).to_le_bytes();
            }
            continue;
        }
        let [blue, red] = &mut colour;
        let colour = blue.row(&planes[1], row).iter().zip(red.row(&planes[2], row));
        for ((pixel, &level), (&blue, &red)) in pixels.iter_mut().zip(brightness).zip(colour) {
            *pixel = rgb(level, blue, red);
        }
    }
}

/// It keeps to 16 bits, of which 5 are a fraction, so that a vector holds many pixels.
#[inline(always)]
fn rgb(brightness: u8, blue: i16, red: i16) -> Pixel {
    let times = |colour: i16, factor: f32| {
        ((i32::from((colour - 128) << 7) * (factor * 16384.0) as i32) >> 16) as i16
    };
    let level =
        |colour: i16| (((i16::from(brightness) << 5) + 16 + colour) >> 5).clamp(0, 255) as u16;
    let green = level(1 - times(blue, 0.344_136) - times(red, 0.714_136));
    let (low, high) = (level(times(red, 1.402)) | green << 8, level(times(blue, 1.772)));
    (u32::from(low) | u32::from(high) << 16).to_le_bytes()
}

/// Gives each pixel three quarters of its own sample and one of the nearest other, along each axis.
struct Upsampler {
    subsampling: [usize; 2],
    /// The samples that the image has.
    size: [usize; 2],
    columns: Range<usize>,
    /// Four times the samples of a row, with one more on each side.
    blended: Vec<i16>,
    pairs: Vec<[i16; 2]>,
}

impl Upsampler {
    fn new(&Header { size, subsampling, .. }: &Header<'_>, columns: Range<usize>) -> Self {
        let size = [0, 1].map(|axis| size[axis].div_ceil(subsampling[axis]));
        let count = columns.end.div_ceil(subsampling[0]) - columns.start / subsampling[0];
        Self { subsampling, size, columns, blended: vec![0; count + 2], pairs: vec![[0; 2]; count] }
    }

    #[inline(always)]
    fn row(&mut self, plane: &Plane, row: usize) -> &[i16] {
        let ([across, down], count) = (self.subsampling, self.pairs.len());
        // libjpeg repeats the samples of so narrow an image.
        let is_smooth = across == 1 || self.size[0] > 2;
        let (near, first) = (row / down, self.columns.start / across);
        let far = match row % 2 {
            _ if down == 1 || !is_smooth => near,
            0 => near.saturating_sub(1),
            _ => (near + 1).min(self.size[1] - 1),
        };
        let taken =
            first.saturating_sub(across - 1)..(first + count + across - 1).min(self.size[0]);
        let (start, end) = (1 + taken.start - first, 1 + taken.end - first);
        let samples = plane.row(near, taken.clone()).iter().zip(plane.row(far, taken));
        for (sum, (&near, &far)) in self.blended[start..end].iter_mut().zip(samples) {
            *sum = 3 * i16::from(near) + i16::from(far);
        }
        if across == 1 {
            for sum in &mut self.blended[start..end] {
                *sum = (*sum + 1 + (row % 2) as i16) >> 2;
            }
            return &self.blended[start..end];
        }
        (self.blended[0], self.blended[count + 1]) = (self.blended[start], self.blended[end - 1]);
        let reach = usize::from(is_smooth);
        let sides = self.blended[1 - reach..].iter().zip(&self.blended[1 + reach..]);
        for ((pair, own), (left, right)) in self.pairs.iter_mut().zip(&self.blended[1..]).zip(sides)
        {
            *pair = [(3 * own + left + 8) >> 4, (3 * own + right + 7) >> 4];
        }
        &self.pairs.as_flattened()[self.columns.start % 2..]
    }
}
