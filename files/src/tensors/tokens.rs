//! Raw token files: windows of one long array.

use std::{num::NonZero, path::Path};

use super::{
    Contents,
    choose::Chooser,
    value::{Storage, View},
};
use crate::{
    error::{Result, bad, usage},
    outline::{Access, Certainty, FormatReader, Input, Outline},
    schema::Meaning,
};

pub struct Tokens;

impl FormatReader for Tokens {
    const EXTENSIONS: &[&str] = &["bin"];
    const ACCESS: Access = Access::InPlace;
    type Contents = Contents;

    fn outline(input: &Input<'_>) -> Result<Outline<Contents>> {
        outline(input)
    }

    fn certainty(_: &Path) -> Certainty {
        Certainty::Doubtful
    }
}

fn outline(input: &Input<'_>) -> Result<Outline<Contents>> {
    let (options, size) = (input.options, input.object.size);
    let dtype = options.dtype.ok_or_else(|| {
        usage!("a raw token file does not say its type; pass dtype, such as uint16")
    })?;
    let length =
        options.seq_len.ok_or_else(|| usage!("pass seq_len, the tokens in a sample"))?.get();
    let (width, header) = (dtype.size() as u64, options.header_bytes);
    let bytes = size.checked_sub(header).filter(|bytes| bytes % width == 0).ok_or_else(|| {
        bad!(
            "its length of {size} bytes does not fit header_bytes={header} and dtype={}, which has \
             {width} bytes to a token",
            dtype.name()
        )
    })?;

    let stride = options.stride.map_or(length, NonZero::get);
    let windows = (bytes / width).checked_sub(length).map_or(0, |spare| spare / stride + 1);
    let mut view = View::packed(dtype, &[windows, length], 0);
    view.dimensions[0].1 = stride.saturating_mul(width);
    let mut locate = |_| Ok(Storage::plain(header, bytes));
    let mut chooser = Chooser::new(input, &mut locate);
    chooser.add(&view, "", Meaning::Row)?;
    chooser.finish()
}
