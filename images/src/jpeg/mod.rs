//! JPEG. Most of its time goes into Huffman codes, and a crop needs less than half of the blocks. So
//! the usual kind of file has a decoder of our own, which passes over the others. `zune-jpeg` decodes
//! the rest, such as progressive and CMYK files.

mod colour;
mod header;
mod huffman;
pub mod idct;
mod markers;
mod scan;

use zune_jpeg::{
    JpegDecoder,
    zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions},
};

use self::{
    header::Header,
    huffman::Table,
    markers::Segment,
    scan::{Plane, Scan},
};
use crate::{
    Result, damaged,
    pixels::{Pixels, Region},
    simd::Simd,
};

/// Most files of a set have the same few.
const KEPT_TABLES: usize = 12;

pub fn dimensions(bytes: &[u8]) -> Result<[u32; 2]> {
    let mut segments = markers::segments(bytes);
    let frame = segments.find(|it| it.as_ref().map_or(true, Segment::is_frame)).transpose()?;
    let size = frame.and_then(|frame| header::size(frame.body));
    size.map(|size| size.map(u32::from)).ok_or_else(|| damaged("it has no frame"))
}

fn segments(bytes: &[u8]) -> Result<Vec<Segment<'_>>> {
    markers::segments(bytes).filter(|it| it.as_ref().map_or(true, Segment::matters)).collect()
}

#[derive(Default)]
pub struct Decoder {
    /// Those for first coefficients, and those for the others.
    tables: [Vec<Box<Table>>; 2],
    data: Vec<u8>,
    planes: [Plane; 3],
}

impl Decoder {
    pub fn decode(
        &mut self,
        bytes: &[u8],
        region: Region,
        simd: Simd,
        into: &mut Pixels,
    ) -> Result<()> {
        let Some(header) = Header::of(&segments(bytes)?) else {
            return decode_by_library(bytes, region, simd, into);
        };
        let ends = markers::unescape(header.data, &mut self.data)?;
        self.data.extend([0; 16]);
        for (plane, subsampling) in
            self.planes.iter_mut().zip([[1, 1], header.subsampling, header.subsampling])
        {
            plane.cover(region, header.size, subsampling);
        }
        let tables = tables(&header, &mut self.tables)
            .ok_or_else(|| damaged("a Huffman table is invalid"))?;
        let scan = Scan { header: &header, tables, data: &self.data, ends: &ends };
        let decoded = simd.run(
            #[inline(always)]
            || scan.decode(&mut self.planes, simd),
        );
        decoded.ok_or_else(|| damaged("its data is corrupt or ends early"))?;
        simd.run(
            #[inline(always)]
            || colour::convert(&header, &self.planes, region, into),
        );
        Ok(())
    }
}

/// Of each component.
fn tables<'a>(
    header: &Header<'_>,
    known: &'a mut [Vec<Box<Table>>; 2],
) -> Option<Vec<[&'a Table; 2]>> {
    for (class, known) in known.iter_mut().enumerate() {
        if known.len() > KEPT_TABLES {
            known.clear();
        }
        for definition in header.components.iter().map(|component| component.tables[class]) {
            if known.iter().all(|table| table.definition != definition) {
                known.push(Table::new(definition, class == 1)?);
            }
        }
    }
    let find = |class: usize, own: &[u8]| known[class].iter().find(|it| it.definition == own);
    let both = |[dc, ac]: [&[u8]; 2]| Some([&**find(0, dc)?, &**find(1, ac)?]);
    header.components.iter().map(|component| both(component.tables)).collect()
}

/// Only in its strict mode does the library report damage. That mode also refuses stray bytes and odd
/// metadata, which do no harm, so it is given the file without them.
pub fn decode_by_library(
    bytes: &[u8],
    region: Region,
    simd: Simd,
    into: &mut Pixels,
) -> Result<()> {
    let mut plain = vec![0xff, markers::START];
    for Segment { marker, body, data } in segments(bytes)? {
        let length = (body.len() as u16 + 2).to_be_bytes();
        [&[0xff, marker], &length, body, data].iter().for_each(|part| plain.extend(*part));
    }
    plain.extend([0xff, markers::END]);
    let options = DecoderOptions::default()
        .set_strict_mode(true)
        .set_use_unsafe(simd.has_avx2())
        .set_max_width(u16::MAX.into())
        .set_max_height(u16::MAX.into())
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(&plain), options);
    let (all, [width, height]) = (decoder.decode().map_err(damaged)?, dimensions(bytes)?);
    if all.len() != 3 * width as usize * height as usize {
        return Err(damaged("its frames disagree"));
    }
    into.fill((&all, width), region, |rgb| rgb);
    Ok(())
}
