//! Decodes the blocks that a region needs, and passes over the others.

use std::ops::Range;

use super::{
    header::Header,
    huffman::{Bits, Table},
};
use crate::{pixels::Region, simd::Simd};

/// The samples of one component, as far as they are needed.
#[derive(Default)]
pub struct Plane {
    /// Along each axis.
    blocks: [Range<usize>; 2],
    samples: Vec<u8>,
}

impl Plane {
    /// Makes room for what a region needs of a component with so many pixels for each sample.
    pub fn cover(&mut self, region: Region, image: [usize; 2], subsampling: [usize; 2]) {
        self.blocks = [0, 1].map(|axis| {
            // Such a pixel also depends on the sample beside its own.
            let (Range { start, end }, step) = (region.along(axis), subsampling[axis]);
            let (start, end) = (start.saturating_sub(2 * (step - 1)), end + 2 * (step - 1));
            start / (8 * step)..end.min(image[axis]).div_ceil(8 * step)
        });
        let size = 64 * self.blocks[0].len() * self.blocks[1].len();
        if self.samples.len() < size {
            self.samples = vec![0; size];
        }
    }

    fn stride(&self) -> usize {
        8 * self.blocks[0].len()
    }

    /// These are counted from the image's corner.
    #[inline(always)]
    pub fn row(&self, row: usize, columns: Range<usize>) -> &[u8] {
        let (row, column) =
            (row - 8 * self.blocks[1].start, columns.start - 8 * self.blocks[0].start);
        &self.samples[row * self.stride() + column..][..columns.len()]
    }

    /// Where a block starts, if it is needed.
    #[inline(always)]
    fn place(&self, [column, row]: [usize; 2]) -> Option<usize> {
        let [columns, rows] = &self.blocks;
        (columns.contains(&column) && rows.contains(&row))
            .then(|| 8 * ((row - rows.start) * self.stride() + column - columns.start))
    }
}

pub struct Scan<'a> {
    pub header: &'a Header<'a>,
    /// For each component.
    pub tables: Vec<[&'a Table; 2]>,
    /// Without escapes, and with room at the end.
    pub data: &'a [u8],
    /// Of the restart intervals.
    pub ends: &'a [usize],
}

impl Scan<'_> {
    /// `None` if the data is damaged, or ends before the last block that is needed.
    #[inline(always)]
    pub fn decode(&self, planes: &mut [Plane], simd: Simd) -> Option<()> {
        let Header { size, subsampling, components, interval, .. } = self.header;
        let units = [0, 1].map(|axis| size[axis].div_ceil(8 * subsampling[axis]));
        let (all, rows) = (units[0] * units[1], &planes[components.len() - 1].blocks[1]);
        let wanted = rows.start * units[0]..rows.end * units[0];
        let interval = if *interval == 0 { all } else { *interval };
        // Each block of a unit: its component, that component's blocks in a unit, and its own place.
        let own = (0..subsampling[0] * subsampling[1])
            .map(|it| [it % subsampling[0], it / subsampling[0]]);
        let colour = (1..components.len()).map(|component| (component, [1, 1], [0, 0]));
        let blocks: Vec<_> = own.map(|place| (0, *subsampling, place)).chain(colour).collect();

        let ends = self.ends.get(..all.div_ceil(interval))?;
        for number in wanted.start / interval..wanted.end.div_ceil(interval) {
            let mut bits = Bits::new(self.data, number.checked_sub(1).map_or(0, |it| ends[it]));
            let (first, mut levels) = (number * interval, [0i16; 3]);
            let mut unit = [first % units[0], first / units[0]];
            for _ in first..wanted.end.min(first + interval) {
                for &(component, count, [x, y]) in &blocks {
                    let ([dc, ac], plane) = (self.tables[component], &mut planes[component]);
                    levels[component] =
                        levels[component].wrapping_add(dc.read_dc(&mut bits)? as i16);
                    let Some(place) = plane.place([unit[0] * count[0] + x, unit[1] * count[1] + y])
                    else {
                        ac.skip_ac(&mut bits)?;
                        continue;
                    };
                    let (mut block, stride) = ([0; 64], plane.stride());
                    block[0] = levels[component];
                    ac.read_ac(&mut bits, &mut block)?;
                    simd.idct(
                        &block,
                        &components[component].factors,
                        &mut plane.samples[place..],
                        stride,
                    );
                }
                unit =
                    if unit[0] + 1 < units[0] { [unit[0] + 1, unit[1]] } else { [0, unit[1] + 1] };
                if bits.position() > ends[number] {
                    return None;
                }
            }
        }
        Some(())
    }
}
