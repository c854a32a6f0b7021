//! Files of tensors. Each format's parser gives a [`Value`](value::Value); `select`, `rows` and
//! `columns` make fields of that, and a field is a list of pieces of the file.

mod choose;
pub mod numpy;
mod pickle;
mod read;
pub mod safetensors;
pub mod tokens;
pub mod torch;
mod value;
mod zip;

use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;

#[derive(Default, Deserialize, Serialize)]
pub struct Contents {
    /// A bare tensor has an empty name.
    fields: Vec<(String, Vec<Piece>)>,
    layouts: Vec<Layout>,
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
    /// If so, offsets count from the start of what this inflates to.
    deflated: Option<Deflated>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash, Serialize)]
struct Deflated {
    offset: u64,
    stored: u64,
    size: u64,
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
        packed && self.deflated.is_none()
    }
}
