//! Which sample stands at which position of an epoch, and which seed a batch gets.
//!
//! Saved states refer to these orders, so each is a stored format, pinned by golden vectors. A
//! change needs a new version beside the old one.

mod blocks;
mod epoch;
mod mixed;
mod mixture;
mod packing;
mod permutation;
mod selection;
mod windowed;

use std::{ops::Range, sync::Arc};

pub use blocks::Blocks;
pub use epoch::Epoch;
pub use mixed::{Mixed, Part};
pub use mixture::{Mixture, Phase};
pub use packing::{Overflow, Packing, Packs, Piece};
pub use permutation::Permutation;
pub use selection::Selection;
pub use windowed::Windowed;

/// One epoch of one dataset.
#[derive(Clone, Debug)]
pub enum Order {
    Permutation(Permutation),
    /// For a dataset made of files. It takes time and memory for each block, so it is shared.
    Windowed(Arc<Windowed>),
    Mixed(Arc<Mixed>),
}

impl Order {
    /// The samples at these positions. Past the end, the order starts over.
    pub fn samples(&self, positions: Range<u64>) -> Vec<u64> {
        match self {
            Self::Permutation(order) => order.samples(positions),
            Self::Windowed(order) => order.samples(positions),
            Self::Mixed(order) => order.samples(positions),
        }
    }
}
