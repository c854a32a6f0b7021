//! The image stage: from the bytes of a file to a tensor of `[3, height, width]`.
//!
//! It decodes only what the crop needs, on the caller's thread. The result is the same on every
//! processor.

mod crop;
mod jpeg;
mod others;
mod pixels;
mod resize;
mod simd;
#[cfg(test)]
mod tests;

use std::cell::RefCell;

use shardfeed_options::Image;

use self::{crop::Plan, pixels::Pixels, simd::Simd};

/// Where Pillow refuses an image too. It keeps the sides and the area within `u32`.
pub const MOST_PIXELS: u64 = 178_956_970;
/// The buffers of a larger image are not kept for the next.
const KEPT_PIXELS: u64 = 1 << 24;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the image is truncated")]
    Truncated,
    #[error("the image is damaged, or of a kind that cannot be decoded: {0}")]
    Damaged(String),
    #[error("the image has {0} by {1} pixels, which is above the limit of {MOST_PIXELS}")]
    TooLarge(u32, u32),
    #[error("it is {0}, and only JPEG, PNG and WebP can be decoded")]
    Unknown(&'static str),
}

type Result<T, E = Error> = std::result::Result<T, E>;

fn damaged(cause: impl ToString) -> Error {
    Error::Damaged(cause.to_string().trim_matches(['"', '\n']).into())
}

#[derive(Clone, Copy)]
enum Format {
    Jpeg,
    Png,
    WebP,
}

impl Format {
    fn of(bytes: &[u8]) -> Result<Self> {
        match bytes {
            [0xff, 0xd8, 0xff, ..] => Ok(Self::Jpeg),
            [0x89, b'P', b'N', b'G', ..] => Ok(Self::Png),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Ok(Self::WebP),
            [] => Err(Error::Unknown("empty")),
            [b'G', b'I', b'F', b'8', ..] => Err(Error::Unknown("a GIF image")),
            [b'B', b'M', ..] => Err(Error::Unknown("a BMP image")),
            [b'I', b'I', 42, 0, ..] | [b'M', b'M', 0, 42, ..] => {
                Err(Error::Unknown("a TIFF image"))
            }
            [_, _, _, _, b'f', b't', b'y', b'p', ..] => {
                Err(Error::Unknown("AVIF, HEIF or a video"))
            }
            _ => Err(Error::Unknown("no image of a known kind")),
        }
    }

    /// The width and the height, from the header alone.
    fn dimensions(self, bytes: &[u8]) -> Result<[u32; 2]> {
        let [width, height] = match self {
            Self::Jpeg => jpeg::dimensions(bytes),
            Self::Png => others::png_dimensions(bytes),
            Self::WebP => others::webp_dimensions(bytes),
        }?;
        match u64::from(width) * u64::from(height) {
            0 => Err(damaged("it has no pixels")),
            1..=MOST_PIXELS => Ok([width, height]),
            _ => Err(Error::TooLarge(width, height)),
        }
    }
}

/// Whether the bytes start as an image that can be decoded.
pub fn is_image(bytes: &[u8]) -> bool {
    Format::of(bytes).is_ok()
}

/// That of the tensor which [`decode`] writes.
pub fn shape(bytes: &[u8], options: &Image) -> Result<[u64; 3]> {
    let own = || Format::of(bytes)?.dimensions(bytes);
    let [width, height] = options.size.map_or_else(own, |size| Ok(size.dimensions()))?;
    Ok([3, height.into(), width.into()])
}

/// Fills a tensor of that [`shape`], whose type the options give. Random draws follow from the seed.
pub fn decode(bytes: &[u8], options: &Image, seed: u64, tensor: &mut [u8]) -> Result<()> {
    thread_local!(static STAGE: RefCell<Option<Stage>> = const { RefCell::new(None) });
    let mut stage = STAGE.take().unwrap_or_else(|| Stage::new(Simd::best()));
    let result = stage.decode(bytes, options, seed, tensor);
    STAGE.set(Some(stage).filter(|stage| stage.pixels.area() <= KEPT_PIXELS));
    result
}

/// For the fuzzer: the mean difference between the library's pixels and those of our own JPEG decoder,
/// if both can decode the image.
#[doc(hidden)]
pub fn difference_of_decoders(bytes: &[u8]) -> Option<f64> {
    let whole = pixels::Region::whole(Format::Jpeg.dimensions(bytes).ok()?);
    let (mut own, mut theirs, simd) = (Pixels::default(), Pixels::default(), Simd::best());
    jpeg::Decoder::default().decode(bytes, whole, simd, &mut own).ok()?;
    jpeg::decode_by_library(bytes, whole, simd, &mut theirs).ok()?;
    let pairs = own.all().as_flattened().iter().zip(theirs.all().as_flattened());
    Some(pairs.map(|(a, b)| f64::from(a.abs_diff(*b))).sum::<f64>() / 3.0 / own.area() as f64)
}

/// The buffers and tables that one image leaves to the next.
struct Stage {
    simd: Simd,
    jpeg: jpeg::Decoder,
    pixels: Pixels,
    resizer: resize::Resizer,
}

impl Stage {
    fn new(simd: Simd) -> Self {
        let resizer = resize::Resizer::new(simd);
        Self { simd, jpeg: jpeg::Decoder::default(), pixels: Pixels::default(), resizer }
    }

    fn decode(
        &mut self,
        bytes: &[u8],
        options: &Image,
        seed: u64,
        tensor: &mut [u8],
    ) -> Result<()> {
        let format = Format::of(bytes)?;
        let plan = Plan::new(format.dimensions(bytes)?, options, seed);
        match format {
            Format::Jpeg => self.jpeg.decode(bytes, plan.region, self.simd, &mut self.pixels),
            Format::Png => others::decode_png(bytes, plan.region, &mut self.pixels),
            Format::WebP => others::decode_webp(bytes, plan.region, &mut self.pixels),
        }?;
        let resized = self.resizer.resize(&self.pixels, &plan);
        self.simd.run(
            #[inline(always)]
            || resized.write_tensor(plan.flips, options.normalization(), tensor),
        );
        Ok(())
    }
}
