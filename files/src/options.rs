//! Checks of the file options. The `options` crate declares them.

use std::num::NonZero;

pub use shardfeed_options::{
    BadFiles, Decimal, FileOptions as Options, Format, Image, Pack, Quote, Rows, TooLong,
    is_within,
    kinds::{Dimensions, Token},
};

use crate::{
    error::{Error, Result, usage},
    limits, number,
};

/// What can be told without the files.
pub fn check_options(options: &Options) -> Result<()> {
    if let Some(cast) = options.cast.filter(|&cast| number::Class::of(cast).is_none()) {
        return Err(usage!("cast cannot convert to {}", cast.name()));
    }
    options.text_encoding().map(drop).map_err(Error::Usage)
}

pub fn check_for(options: &Options, format: Format) -> Result<()> {
    match options.misplaced(format) {
        Some(("dtype", _)) => Err(usage!(
            "dtype is for raw token files, and {format} files state their own; cast converts"
        )),
        Some((name, condition)) => {
            Err(usage!("{name} does not apply to {format} files{condition}"))
        }
        None if options.pack.is_some() => check_packs(options),
        None => Ok(()),
    }
}

fn check_packs(options: &Options) -> Result<()> {
    match options.seq_len.map(NonZero::get) {
        None => Err(usage!("pack needs seq_len, the tokens in a sample")),
        Some(seq_len) if !(2..=limits::SEQ_LEN).contains(&seq_len) => {
            Err(usage!("with pack, seq_len is from 2 to {}, and not {seq_len}", limits::SEQ_LEN))
        }
        Some(_) if options.eos.is_none() => {
            Err(usage!("pack needs eos, a token such as \"<|endoftext|>\" or its id"))
        }
        Some(_) => Ok(()),
    }
}
