//! What a file may ask of us. docs/files.md states these.

use bytesize::ByteSize;

use crate::{
    error::{Error, Result, bad},
    options::Options,
};

/// Bytes of a line, a row, a header, a footer or a pickle.
pub const PIECE: u64 = 64 << 20;
/// It leaves room in a batch's tree for the levels around a row.
pub const DEPTH: usize = 24;
pub const FIELDS: usize = 1 << 14;
pub const ELEMENTS: usize = 1 << 22;
/// Of the row groups of one file together.
pub const BLOCKS: u64 = 1 << 22;

/// Tokens of a pack.
pub const SEQ_LEN: u64 = 1 << 24;

const EXPANSION: u64 = 200;
const BLOCK: u64 = 2 << 30;
/// However well it compresses, a block may take this many shuffle windows.
const WINDOWS: u64 = 8;

pub fn too_long(what: &str) -> Error {
    bad!("{what} is longer than the limit of {}", ByteSize(PIECE))
}

pub fn check_piece(what: &str, bytes: u64) -> Result<()> {
    if bytes > PIECE { Err(too_long(what)) } else { Ok(()) }
}

pub fn too_deep() -> Error {
    bad!("it is nested deeper than the limit of {DEPTH} levels")
}

pub fn check_depth(depth: usize) -> Result<()> {
    if depth > DEPTH { Err(too_deep()) } else { Ok(()) }
}

pub fn check_fields(count: usize) -> Result<()> {
    if count > FIELDS { Err(bad!("it has more fields than the limit of {FIELDS}")) } else { Ok(()) }
}

pub fn check_elements(count: usize) -> Result<()> {
    match count > ELEMENTS {
        true => Err(bad!("it has more elements than the limit of {ELEMENTS}")),
        false => Ok(()),
    }
}

/// The most bytes that something stored may decode to.
#[derive(Clone, Copy)]
pub struct Allowance(pub u64);

impl Allowance {
    /// What all but very repetitive data keeps within.
    pub fn usual(stored: u64, window: u64) -> u64 {
        stored.saturating_mul(EXPANSION).max(PIECE).max(window)
    }

    pub fn of_file(stored: u64, window: u64) -> Self {
        Self(Self::usual(stored, window).max(window.saturating_mul(WINDOWS).min(BLOCK)))
    }

    pub fn of_block(stored: u64, window: u64) -> Self {
        Self(Self::of_file(stored, window).0.min(Self::of_any_block(window).0))
    }

    pub fn of_any_block(window: u64) -> Self {
        Self(BLOCK.max(window))
    }

    /// Of a compressed file or a row group. Whoever asks for blocks vouches for the size.
    pub fn of_run(stored: u64, options: &Options) -> Self {
        match options.block_bytes {
            Some(_) => Self(u64::MAX),
            None => Self::of_file(stored, options.shuffle_window),
        }
    }

    pub fn exceeded_by_run(self) -> Error {
        bad!(
            "it decodes to more than the limit of {} at once; if that is right, pass \
             block_bytes=\"4MiB\", or raise shuffle_window above its size",
            ByteSize(self.0)
        )
    }

    pub fn check(self, decoded: u64) -> Result<()> {
        if decoded > self.0 { Err(self.exceeded()) } else { Ok(()) }
    }

    pub fn exceeded(self) -> Error {
        bad!(
            "it decodes to more than the limit of {} at once; if that is right, write smaller files \
             or row groups, or raise shuffle_window above its size",
            ByteSize(self.0)
        )
    }
}
