//! Decoded pixels, between the steps of the stage.

use std::ops::Range;

/// Red, green, blue, and a byte that is 0. Resizing is quickest with four.
pub type Pixel = [u8; 4];

/// Each pair is for the horizontal axis, and then the vertical.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub start: [u32; 2],
    pub size: [u32; 2],
}

impl Region {
    pub fn whole(size: [u32; 2]) -> Self {
        Self { start: [0; 2], size }
    }

    pub fn along(self, axis: usize) -> Range<usize> {
        self.start[axis] as usize..(self.start[axis] + self.size[axis]) as usize
    }
}

/// Row after row.
#[derive(Default)]
pub struct Pixels {
    pub size: [u32; 2],
    /// It may be longer, so that it is never cleared.
    buffer: Vec<Pixel>,
}

impl Pixels {
    pub fn area(&self) -> u64 {
        u64::from(self.size[0]) * u64::from(self.size[1])
    }

    pub fn all(&self) -> &[Pixel] {
        &self.buffer[..self.area() as usize]
    }

    /// Gives it another size. The caller has to write every pixel.
    pub fn reshape(&mut self, size: [u32; 2]) -> &mut [Pixel] {
        self.size = size;
        let area = self.area() as usize;
        if self.buffer.len() < area {
            self.buffer = vec![[0; 4]; area];
        }
        &mut self.buffer[..area]
    }

    /// Takes a region of an image that has `N` bytes for each pixel, and rows of this width.
    pub fn fill<const N: usize>(
        &mut self,
        (image, width): (&[u8], u32),
        region: Region,
        rgb: impl Fn([u8; N]) -> [u8; 3],
    ) {
        let rows = image.as_chunks().0.chunks_exact(width as usize).skip(region.along(1).start);
        for (into, row) in self.reshape(region.size).chunks_mut(region.size[0] as usize).zip(rows) {
            for (into, &own) in into.iter_mut().zip(&row[region.along(0)]) {
                let [red, green, blue] = rgb(own);
                *into = [red, green, blue, 0];
            }
        }
    }

    /// As `[3, height, width]`: of bytes, or of float32 with each channel's factor and offset.
    #[inline(always)]
    pub fn write_tensor(
        &self,
        flips: bool,
        normalization: Option<[[f32; 2]; 3]>,
        tensor: &mut [u8],
    ) {
        for (channel, plane) in tensor.chunks_exact_mut(tensor.len() / 3).enumerate() {
            let level = |pixel: &Pixel| (u32::from_le_bytes(*pixel) >> (8 * channel)) as u8;
            match normalization.map(|all| all[channel]) {
                None => self.write_plane(flips, plane, |pixel| [level(pixel)]),
                Some([factor, offset]) => self.write_plane(flips, plane, |pixel| {
                    (f32::from(level(pixel)) * factor + offset).to_le_bytes()
                }),
            }
        }
    }

    #[inline(always)]
    fn write_plane<const N: usize>(
        &self,
        flips: bool,
        plane: &mut [u8],
        value: impl Fn(&Pixel) -> [u8; N],
    ) {
        let width = self.size[0] as usize;
        let rows =
            plane.as_chunks_mut().0.chunks_exact_mut(width).zip(self.all().chunks_exact(width));
        for (into, row) in rows {
            if flips {
                for (into, pixel) in into.iter_mut().zip(row.iter().rev()) {
                    *into = value(pixel);
                }
            } else {
                for (into, pixel) in into.iter_mut().zip(row) {
                    *into = value(pixel);
                }
            }
        }
    }
}
