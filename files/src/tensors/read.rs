//! Copies rows out of a tensor file, and reads little else.

use std::{any::Any, io::Read, ops::Range};

use shardfeed_proto::{DType, copy};

use super::{Coding, Contents, Layout, Piece, Source};
use crate::{
    column::{Column, unexpected},
    error::{Result, bad, truncated},
    number,
    outline::{self, Cut, Input},
    schema::{self, Kind},
    store::Object,
};

/// A gap of up to this many bytes is read along, which is cheaper than another call.
const GAP: u64 = 64;

/// The member that was unpacked last.
type Unpacked = Option<(Source, Vec<u8>)>;

type Fill<'a> = &'a dyn Fn(&mut [(u64, &mut [u8])]) -> Result<()>;

impl outline::Contents for Contents {
    fn decode(&self, input: &Input<'_>, cut: &Cut, into: &mut Column<'_>) -> Result<()> {
        self.decode_rows(input.object, cut.range.clone(), into)
    }
}

impl Contents {
    /// Those of a file, if it is a tensor file.
    pub fn of(contents: &dyn outline::Contents) -> Option<&Self> {
        (contents as &dyn Any).downcast_ref()
    }

    /// Whether single rows are cheap to read.
    pub fn is_flat(&self) -> bool {
        self.layouts.iter().all(Layout::is_flat)
    }

    /// `guess` is the field's place in the schema, which most files share.
    fn field(&self, name: &str, guess: usize) -> &[Piece] {
        schema::position(&self.fields, name, guess).map_or(&[], |index| &self.fields[index].1)
    }

    /// The ranges of a [flat](Self::is_flat) file that these rows lie in.
    pub fn extents(&self, rows: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let pieces = self.fields.iter().flat_map(move |(_, all)| within(all, rows.clone()));
        pieces.flat_map(|piece| {
            let bytes = self.layouts[piece.layout as usize].bytes();
            // Rows more than a page apart are fetched one by one.
            let together = if piece.stride <= bytes + 4096 { piece.rows } else { 1 };
            (0..piece.rows / together).map(move |row| {
                let start = piece.offset + row * piece.stride;
                start..start + (together - 1) * piece.stride + bytes
            })
        })
    }

    /// Writes runs of one field's rows as `dtype`, each into its buffer. They come in the order of their
    /// first rows. Bytes that need no change are only added to `plain`, for [`Object::fill`].
    pub fn read<'a>(
        &self,
        object: &Object,
        (field, guess): (&str, usize),
        dtype: DType,
        runs: impl IntoIterator<Item = (Range<u64>, &'a mut [u8])>,
        plain: &mut Vec<(u64, &'a mut [u8])>,
    ) -> Result<()> {
        let (mut all, mut unpacked) = (self.field(field, guess), Unpacked::None);
        let mut cast = Vec::new();
        for (rows, mut into) in runs {
            all = from_row(all, rows.start);
            for piece in within(all, rows) {
                let layout = &self.layouts[piece.layout as usize];
                let row = layout.elements() as usize * dtype.size();
                let target =
                    into.split_off_mut(..piece.rows as usize * row).ok_or_else(unexpected)?;
                let adjacent = piece.rows == 1 || piece.stride == layout.bytes();
                if !layout.big_endian && adjacent && layout.is_flat() {
                    if layout.dtype == dtype {
                        plain.push((piece.offset, target));
                    } else {
                        let size = (piece.rows * layout.bytes()) as usize;
                        cast.push((piece.offset, size, layout.dtype, target));
                    }
                    continue;
                }
                let stored = self.elements(object, piece, &mut unpacked)?;
                number::convert(layout.dtype, &stored, dtype, target)?;
            }
        }
        // They are read together, so that the waits for them overlap, and written in one sweep.
        cast.sort_unstable_by_key(|(.., target)| target.as_ptr());
        let mut stored = vec![0; cast.iter().map(|(_, size, ..)| size).sum()];
        let mut rest = &mut stored[..];
        let mut take = |size: usize| rest.split_off_mut(..size).expect("they were added up");
        let mut reads: Vec<_> =
            cast.iter().map(|&(offset, size, ..)| (offset, take(size))).collect();
        if !reads.is_empty() {
            object.fill(&mut reads)?;
        }
        let mut all = reads.into_iter().zip(cast);
        all.try_for_each(|((_, stored), (.., from, target))| {
            number::convert(from, stored, dtype, target)
        })
    }

    /// Little-endian, and in row-major order.
    fn elements(&self, object: &Object, piece: Piece, unpacked: &mut Unpacked) -> Result<Vec<u8>> {
        let layout = &self.layouts[piece.layout as usize];
        let mut elements = match layout.source {
            Source::File => gather(&|reads| object.fill(reads), piece, layout),
            source => {
                let bytes = if source == Source::Inline {
                    &self.inline
                } else {
                    unpack(object, source, unpacked)?
                };
                gather(&|reads| copy::pick(bytes, reads).ok_or_else(truncated), piece, layout)
            }
        }?;
        if layout.big_endian {
            number::swap_bytes(layout.dtype, &mut elements);
        }
        Ok(elements)
    }

    fn decode_texts(
        &self,
        object: &Object,
        pieces: impl Iterator<Item = Piece>,
        into: &mut Column<'_>,
    ) -> Result<()> {
        let mut unpacked = Unpacked::None;
        for piece in pieces {
            let layout = &self.layouts[piece.layout as usize];
            let coding = layout.text.ok_or_else(unexpected)?;
            for row in self.elements(object, piece, &mut unpacked)?.chunks(layout.bytes() as usize)
            {
                into.bytes(&text(row, coding)?)?;
            }
        }
        Ok(())
    }

    pub fn decode_rows(
        &self,
        object: &Object,
        rows: Range<u64>,
        into: &mut Column<'_>,
    ) -> Result<()> {
        let Kind::Struct(fields, _) = &into.of.kind else {
            return self.decode_field(object, ("", 0), rows, into);
        };
        for (index, ((name, _), column)) in fields.iter().zip(&mut into.parts).enumerate() {
            self.decode_field(object, (name, index), rows.clone(), column)?;
        }
        into.count(rows.end - rows.start);
        Ok(())
    }

    fn decode_field(
        &self,
        object: &Object,
        field: (&str, usize),
        rows: Range<u64>,
        into: &mut Column<'_>,
    ) -> Result<()> {
        if matches!(into.of.kind, Kind::Text | Kind::Bytes) {
            return self.decode_texts(object, within(self.field(field.0, field.1), rows), into);
        }
        let (mut numbers, mut count) = (into, rows.end - rows.start);
        if let Kind::List(..) = numbers.of.kind {
            let before = numbers.items()?.rows();
            count = 0;
            for piece in within(self.field(field.0, field.1), rows.clone()) {
                for _ in 0..piece.rows {
                    count += self.layouts[piece.layout as usize].elements();
                    numbers.end_list(before + count)?;
                }
            }
            numbers = numbers.items()?;
        }
        let (dtype, target) = numbers.numbers(count)?;
        let mut plain = Vec::new();
        self.read(object, field, dtype, [(rows, target)], &mut plain)?;
        object.fill(&mut plain)
    }
}

/// Without the pieces that end before this row. It is quick if those are few.
#[inline]
fn from_row(all: &[Piece], row: u64) -> &[Piece] {
    let before = |piece: &Piece| piece.first + piece.rows <= row;
    let near = all.iter().take(4).position(|piece| !before(piece));
    &all[near.unwrap_or_else(|| all.partition_point(before))..]
}

/// The pieces that hold these rows, cut to them.
#[inline]
fn within(all: &[Piece], rows: Range<u64>) -> impl Iterator<Item = Piece> {
    let touched = from_row(all, rows.start).iter().take_while(move |piece| piece.first < rows.end);
    touched.map(move |piece| {
        let (first, end) = (piece.first.max(rows.start), rows.end.min(piece.first + piece.rows));
        let offset = piece.offset + (first - piece.first) * piece.stride;
        Piece { first, rows: end - first, offset, ..*piece }
    })
}

fn unpack<'a>(file: &Object, source: Source, last: &'a mut Unpacked) -> Result<&'a Vec<u8>> {
    if last.as_ref().is_none_or(|(known, _)| *known != source) {
        let mut bytes = Vec::new();
        match source {
            Source::Deflated(member) => {
                let stored = file.cursor(member.offset..member.offset + member.stored).greedy();
                flate2::bufread::DeflateDecoder::new(stored)
                    .take(member.size)
                    .read_to_end(&mut bytes)?;
            }
            Source::Latin1(member) => {
                let stored = file.read(member.offset, member.stored)?;
                let text = str::from_utf8(&stored).map_err(|_| unexpected())?;
                bytes.extend(text.chars().map(|char| char as u8));
            }
            Source::File | Source::Inline => unreachable!("it is not packed"),
        }
        *last = Some((source, bytes));
    }
    Ok(&last.as_ref().expect("it was just set").1)
}

/// A row as UTF-8, or as the bytes that it is.
fn text(row: &[u8], coding: Coding) -> Result<Vec<u8>> {
    let mut text = match coding {
        Coding::Utf8 => return Ok(row[..row.len() - 1].to_vec()),
        Coding::Bytes => row.to_vec(),
        Coding::Utf32 => {
            let chars =
                row.as_chunks().0.iter().map(|&unit| char::from_u32(u32::from_le_bytes(unit)));
            chars
                .collect::<Option<String>>()
                .ok_or_else(|| bad!("a string has a code point that is not a valid character"))?
                .into()
        }
    };
    while text.pop_if(|last| *last == 0).is_some() {}
    Ok(text)
}

#[derive(Clone, Copy)]
struct Axis {
    size: u64,
    from: u64,
    to: u64,
}

/// Calls `visit` with the two offsets of every index along `axes`, the first of which varies fastest.
fn each(axes: &[Axis], (from, to): (u64, u64), visit: &mut impl FnMut(u64, u64)) {
    let Some((axis, inner)) = axes.split_last() else { return visit(from, to) };
    (0..axis.size).for_each(|i| each(inner, (from + i * axis.from, to + i * axis.to), visit));
}

/// A piece's elements in row-major order, whatever its strides. The axes with the smallest strides
/// are read as one range, for as long as that range is mostly of use.
fn gather(fill: Fill<'_>, piece: Piece, layout: &Layout) -> Result<Vec<u8>> {
    let (mut axes, mut total) = (Vec::new(), layout.dtype.size() as u64);
    for &(size, from) in layout.dimensions.iter().rev().chain([&(piece.rows, piece.stride)]) {
        axes.extend((size > 1).then_some(Axis { size, from, to: total }));
        total *= size;
    }
    // What lies side by side in both is copied at once.
    let mut run = layout.dtype.size() as u64;
    while let Some(index) = axes.iter().position(|axis| axis.from == run && axis.to == run) {
        run *= axes.remove(index).size;
    }
    axes.sort_by_key(|axis| axis.from);
    let (mut span, mut near) = (run, 0);
    while let Some(axis) = axes.get(near).filter(|axis| axis.from <= span + GAP) {
        (span, near) = (span + (axis.size - 1) * axis.from, near + 1);
    }

    let mut starts = Vec::new();
    each(&axes[near..], (piece.offset, 0), &mut |from, to| starts.push((from, to)));
    let (mut ranges, mut result) = (vec![0; starts.len() * span as usize], vec![0; total as usize]);
    let targets = ranges.chunks_exact_mut(span as usize);
    fill(&mut starts.iter().map(|&(from, _)| from).zip(targets).collect::<Vec<_>>())?;
    for (range, &(_, to)) in ranges.chunks_exact(span as usize).zip(&starts) {
        each(&axes[..near], (0, to), &mut |from, to| {
            result[to as usize..][..run as usize]
                .copy_from_slice(&range[from as usize..][..run as usize]);
        });
    }
    Ok(result)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_strides_give_the_elements_in_row_major_order(
            dimensions in vec((1..5u64, prop_oneof![0..6u64, 60..200u64]), 1..5),
        ) {
            let file: Vec<u8> = (0..4000u64).map(|n| (n * n % 251) as u8).collect();
            let mut offsets = vec![7];
            for &(size, stride) in &dimensions {
                offsets = offsets.iter().flat_map(|o| (0..size).map(move |i| o + i * stride)).collect();
            }
            let expected: Vec<_> = offsets.iter().map(|&offset| file[offset as usize]).collect();

            let ((rows, stride), dimensions) = (dimensions[0], dimensions[1..].to_vec());
            let layout = Layout { dtype: DType::UINT8, big_endian: false, dimensions, text: None, source: Source::File };
            let piece = Piece { first: 0, rows, offset: 7, stride, layout: 0 };
            let object = Object::from(file);
            prop_assert_eq!(gather(&|reads| object.fill(reads), piece, &layout).unwrap(), expected);
        }
    }
}
