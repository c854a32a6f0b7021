//! Turns rows into documents of tokens, and documents into samples.
//!
//! A file's blocks are tokenised once, a *segment* of them at a time, into the cache. Only the
//! documents' lengths stay in memory. Packs follow from those, and reading one is a gather.

mod callable;
mod counts;
mod encoder;
mod frames;
mod lengths;
mod packed;
mod segment;
mod tokenizer;
mod tokenizing;

pub use self::{
    callable::{Callable, Encoded, Samples},
    counts::Counts,
    lengths::{Length, Lengths},
    packed::{Layout, Packed},
    segment::{Place, Segment},
    tokenizer::Tokenizer,
};

pub const IDS: &str = "input_ids";
pub const LABELS: &str = "labels";
pub const POSITIONS: &str = "position_ids";
/// The label that a loss leaves out.
pub const IGNORED: i32 = -100;
