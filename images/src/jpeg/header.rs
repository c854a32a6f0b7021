//! What stands before the data of a JPEG file, if it is of the kind that most cameras and programs
//! write: one Huffman-coded scan of grey or YCbCr, with colour at the full or half resolution.

use super::{
    idct::{self, Factors},
    markers::{ADOBE, BASELINE, EXTENDED, HUFFMAN, INTERVAL, JFIF, QUANTISERS, SCAN, Segment},
};

pub struct Header<'a> {
    pub size: [usize; 2],
    /// The pixels for each sample of colour, along each axis.
    pub subsampling: [usize; 2],
    /// Brightness, and then perhaps the two of colour.
    pub components: Vec<Component<'a>>,
    /// The units from one restart to the next, or 0. A *unit* is the blocks that cover one of colour.
    pub interval: usize,
    pub data: &'a [u8],
}

pub struct Component<'a> {
    pub factors: Factors,
    /// The definitions of its tables for the first coefficient, and for the others.
    pub tables: [&'a [u8]; 2],
}

fn number(bytes: &[u8]) -> Option<u16> {
    bytes.first_chunk().copied().map(u16::from_be_bytes)
}

pub fn size(frame: &[u8]) -> Option<[u16; 2]> {
    Some([number(frame.get(3..)?)?, number(frame.get(1..)?)?])
}

impl<'a> Header<'a> {
    /// `None` if the file is of any other kind, or is not in order.
    pub fn of(segments: &[Segment<'a>]) -> Option<Self> {
        let (mut quantisers, mut tables) = ([None; 4], [[None; 4]; 2]);
        let (mut frame, mut interval, mut has_jfif, mut transform) = (None, 0, false, None);
        let (scan, before) = segments.split_last().filter(|(last, _)| last.marker == SCAN)?;
        for &Segment { marker, mut body, .. } in before {
            match marker {
                BASELINE | EXTENDED if frame.is_none() => frame = Some(body),
                INTERVAL => interval = number(body)?.into(),
                JFIF => has_jfif = true,
                ADOBE => transform = Some(*body.get(11)?),
                QUANTISERS => {
                    while let Some(&kind) = body.split_off_first() {
                        let width = 1 + usize::from(kind > 15);
                        let all = body.split_off(..64 * width)?.chunks(width);
                        let all = all.map(|own| number(own).unwrap_or(own[0].into()));
                        *quantisers.get_mut(usize::from(kind & 15))? = Some(idct::factors(all));
                    }
                }
                HUFFMAN => {
                    while let Some(&kind) = body.split_off_first() {
                        let codes: usize = body.get(..16)?.iter().copied().map(usize::from).sum();
                        let own = tables.get_mut(usize::from(kind >> 4))?;
                        *own.get_mut(usize::from(kind & 15))? = Some(body.split_off(..16 + codes)?);
                    }
                }
                _ => return None,
            }
        }

        let frame = frame?;
        let ([8, _, _, _, _, count, declared @ ..], [_, chosen @ .., 0, 63, 0]) =
            (frame, scan.body)
        else {
            return None;
        };
        let (declared, chosen) = (declared.as_chunks::<3>().0, chosen.as_chunks::<2>().0);
        let subsampling = match *declared {
            [_] => [1, 1],
            [[b'R', ..], [b'G', ..], [b'B', ..]] if !has_jfif && transform.is_none() => {
                return None;
            }
            _ if !has_jfif && transform == Some(0) => return None,
            [[_, both @ (0x11 | 0x12 | 0x21 | 0x22), _], [_, 0x11, _], [_, 0x11, _]] => {
                [both >> 4, both & 15].map(usize::from)
            }
            _ => return None,
        };
        let component = |(&[id, _, quantiser], &[its_id, both]): (&[u8; 3], &[u8; 2])| {
            let table = |class: usize, slot: u8| *tables[class].get(usize::from(slot))?;
            let factors = (*quantisers.get(usize::from(quantiser))?).filter(|_| id == its_id)?;
            Some(Component { factors, tables: [table(0, both >> 4)?, table(1, both & 15)?] })
        };
        let components = declared.iter().zip(chosen).map(component).collect::<Option<_>>()?;
        let size = size(frame)?.map(usize::from);
        ([declared.len(), chosen.len()] == [usize::from(*count); 2]).then_some(Self {
            size,
            subsampling,
            components,
            interval,
            data: scan.data,
        })
    }
}
