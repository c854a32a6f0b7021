//! Checks of the file options. The `options` crate declares them.

pub use shardfeed_options::{
    BadFiles, Decimal, FileOptions as Options, Format, Quote, Rows, is_within, kinds::Dimensions,
};

use crate::{
    error::{Error, Result, usage},
    number,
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
        Some("dtype") => Err(usage!(
            "dtype is for raw token files, and {format} files state their own; cast converts"
        )),
        Some(name) => Err(usage!("{name} does not apply to {format} files")),
        None => Ok(()),
    }
}
