//! PNG and WebP, as Pillow's `convert("RGB")` gives them. That drops alpha, and does not blend it.

use std::io::{Cursor, ErrorKind};

use image_webp::WebPDecoder;
use png::{BitDepth, ColorType, Transformations};

use crate::{
    Error, Result, damaged,
    pixels::{Pixels, Region},
};

fn png_error(error: png::DecodingError) -> Error {
    match error {
        png::DecodingError::IoError(it) if it.kind() == ErrorKind::UnexpectedEof => {
            Error::Truncated
        }
        other => damaged(other),
    }
}

fn png(bytes: &[u8]) -> png::Decoder<Cursor<&[u8]>> {
    let mut decoder = png::Decoder::new(Cursor::new(bytes));
    decoder.set_transformations(Transformations::EXPAND);
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    decoder
}

pub fn png_dimensions(bytes: &[u8]) -> Result<[u32; 2]> {
    png(bytes).read_header_info().map(|info| [info.width, info.height]).map_err(png_error)
}

pub fn decode_png(bytes: &[u8], region: Region, into: &mut Pixels) -> Result<()> {
    let mut reader = png(bytes).read_info().map_err(png_error)?;
    let (size, is_grey) = (reader.info().size(), reader.info().color_type == ColorType::Grayscale);
    let mut all = vec![0; reader.output_buffer_size().ok_or_else(|| damaged("it is too large"))?];
    let frame = reader.next_frame(&mut all).map_err(png_error)?;
    if (frame.width, frame.height) != size {
        return Err(damaged("its first frame is not the whole image"));
    }
    let image = (&all[..], frame.width);
    // Pillow clips plain grey of 16 bits to 255. Of all else it takes the high bytes.
    let grey = |high, low| {
        [if !is_grey {
            high
        } else if high == 0 {
            low
        } else {
            u8::MAX
        }; 3]
    };
    match (frame.color_type.samples(), frame.bit_depth == BitDepth::Sixteen) {
        (1, false) => into.fill(image, region, |[level]| [level; 3]),
        (2, false) => into.fill(image, region, |[level, _]| [level; 3]),
        (3, false) => into.fill(image, region, |rgb| rgb),
        (_, false) => into.fill(image, region, |[r, g, b, _]| [r, g, b]),
        (1, true) => into.fill(image, region, |[high, low]| grey(high, low)),
        (2, true) => into.fill(image, region, |[high, low, _, _]| grey(high, low)),
        (3, true) => into.fill(image, region, |[r, _, g, _, b, _]| [r, g, b]),
        (_, true) => into.fill(image, region, |[r, _, g, _, b, _, _, _]| [r, g, b]),
    }
    Ok(())
}

fn webp(bytes: &[u8]) -> Result<WebPDecoder<Cursor<&[u8]>>> {
    let stated = bytes[4..].first_chunk().map_or(0, |size| u32::from_le_bytes(*size));
    if bytes.len() - 8 < stated as usize {
        return Err(Error::Truncated);
    }
    WebPDecoder::new(Cursor::new(bytes)).map_err(damaged)
}

pub fn webp_dimensions(bytes: &[u8]) -> Result<[u32; 2]> {
    Ok(webp(bytes)?.dimensions().into())
}

pub fn decode_webp(bytes: &[u8], region: Region, into: &mut Pixels) -> Result<()> {
    let mut decoder = webp(bytes)?;
    let mut all = vec![0; decoder.output_buffer_size().ok_or_else(|| damaged("it is too large"))?];
    decoder.read_image(&mut all).map_err(damaged)?;
    let image = (&all[..], decoder.dimensions().0);
    match decoder.has_alpha() {
        true => into.fill(image, region, |[r, g, b, _]| [r, g, b]),
        false => into.fill(image, region, |rgb| rgb),
    }
    Ok(())
}
