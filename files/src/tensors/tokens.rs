//! Token files: windows of one long array.

use std::{num::NonZero, path::Path};

use shardfeed_proto::DType;

use super::{
    Contents,
    fields::Fields,
    token_headers::{self, Stated},
    value::{Place, Storage, View},
};
use crate::{
    error::{Result, bad, usage},
    outline::{Access, Certainty, FormatReader, Input, Outline},
    schema::{Meaning, Style},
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

/// How a file holds its tokens.
pub struct Array {
    pub dtype: DType,
    pub header: u64,
    pub bytes: u64,
    pub warning: Option<String>,
}

pub fn array(input: &Input<'_>) -> Result<Array> {
    let (options, size) = (input.options, input.object.size);
    let stated = token_headers::read(input);
    let (dtype, header, warning) = match options.dtype {
        // What the user says holds, even where the file's own word cannot be read.
        Some(dtype) => {
            let stated = stated.ok().flatten();
            (
                dtype,
                options.header_bytes,
                stated.and_then(|it| it.conflict(dtype, options.header_bytes)),
            )
        }
        None => {
            let stated = stated?.ok_or_else(|| {
                usage!("a raw token file does not say its type; pass dtype, such as uint16")
            })?;
            stated.check(input)?;
            let Stated { dtype, header_bytes, .. } = stated;
            (dtype, header_bytes, None)
        }
    };
    let width = dtype.size() as u64;
    let bytes = size.checked_sub(header).filter(|bytes| bytes % width == 0).ok_or_else(|| {
        bad!(
            "its length of {size} bytes does not fit header_bytes={header} and dtype={}, which has \
             {width} bytes to a token{}",
            dtype.name(),
            warning.as_ref().map_or(String::new(), |warning| format!("; {warning}"))
        )
    })?;
    Ok(Array { dtype, header, bytes, warning })
}

fn outline(input: &Input<'_>) -> Result<Outline<Contents>> {
    let (Array { dtype, header, bytes, warning }, options) = (array(input)?, input.options);
    let length =
        options.seq_len.ok_or_else(|| usage!("pass seq_len, the tokens in a sample"))?.get();
    let width = dtype.size() as u64;
    let stride = options.stride.map_or(length, NonZero::get);
    let windows = (bytes / width).checked_sub(length).map_or(0, |spare| spare / stride + 1);
    let mut view = View::packed(dtype, &[windows, length], Place::Numbered(0));
    view.dimensions[0].1 = stride.saturating_mul(width);
    let mut locate = |_| Ok(Storage::plain(header, bytes));
    let mut fields = Fields::new(input, &mut locate);
    fields.add(&view, "", Meaning::Row)?;
    let short = (windows == 0)
        .then(|| format!("it has fewer tokens than seq_len={length}, and so gives no sample"));
    Ok(Outline {
        warnings: warning.or(short).into_iter().collect(),
        ..fields.finish(Style::Tensors)?
    })
}
