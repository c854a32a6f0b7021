//! Files of tensors. Each format's parser gives a [`Value`](value::Value); `select`, `rows` and
//! `columns` make fields of that, and a field is a list of pieces of the file.

mod choose;
pub mod documents;
mod fields;
pub mod numpy;
mod pickle;
mod pickled_arrays;
mod plain;
mod read;
pub mod safetensors;
pub mod token_headers;
pub mod tokens;
pub mod torch;
mod tuples;
mod value;
mod zip;

use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;

#[derive(Default, Deserialize, Serialize)]
pub struct Contents {
    /// A bare tensor has an empty name.
    fields: Vec<(String, Vec<Piece>)>,
    layouts: Vec<Layout>,
    /// Python's numbers and texts, which a pickle does not store as arrays.
    inline: Vec<u8>,
}

/// Rows that lie at equal distances.
#[derive(Clone, Copy, Deserialize, Serialize)]
struct Piece {
    /// The number in the file of its first row.
    first: u64,
    rows: u64,
    offset: u64,
    stride: u64,
    layout: u32,
}

/// How one row is stored.
#[derive(Clone, Deserialize, PartialEq, Eq, Hash, Serialize)]
struct Layout {
    dtype: DType,
    big_endian: bool,
    /// The size and the stride in bytes of each dimension.
    dimensions: Vec<(u64, u64)>,
    text: Option<Coding>,
    source: Source,
}

/// How the elements of a row make a text.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Hash, Serialize)]
pub enum Coding {
    /// NumPy's text, which is filled up with zeros.
    Utf32,
    /// NumPy's bytes, likewise.
    Bytes,
    /// With one byte more, so that no row is empty.
    Utf8,
}

/// What offsets count from.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Hash, Serialize)]
pub enum Source {
    File,
    Inline,
    Deflated(Member),
    /// A pickle of protocol 2 has each byte as a character, in UTF-8.
    Latin1(Member),
}

/// A part of the file that is unpacked as a whole.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Hash, Serialize)]
pub struct Member {
    offset: u64,
    stored: u64,
    size: u64,
}

impl Piece {
    /// Whether such rows go on where it ends.
    fn is_before(&self, offset: u64, stride: u64, layout: u32) -> bool {
        (self.offset + self.rows * self.stride, self.stride, self.layout)
            == (offset, stride, layout)
    }
}

impl Layout {
    fn elements(&self) -> u64 {
        self.dimensions.iter().map(|(size, _)| size).product()
    }

    fn bytes(&self) -> u64 {
        self.elements() * self.dtype.size() as u64
    }

    /// Whether a row is one run of bytes of the file.
    fn is_flat(&self) -> bool {
        let mut expected = self.dtype.size() as u64;
        let packed = self.dimensions.iter().rev().all(|&(size, stride)| {
            let packed = size == 1 || stride == expected;
            expected *= size;
            packed
        });
        packed && self.source == Source::File && self.text.is_none()
    }
}
