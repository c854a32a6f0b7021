//! Text files, of which each is one sample.

use std::io::Read;

use serde::{Deserialize, Serialize};

use super::{Text, misencoded};
use crate::{
    column::Column,
    error::Result,
    outline::{Access, Contents, Cut, Empty, FormatReader, Input, Outline},
    schema::{Kind, Origin, Style, Type},
    stream::{self, Cutter},
};

#[derive(Deserialize, Serialize)]
pub struct Plain;

impl FormatReader for Plain {
    const EXTENSIONS: &[&str] = &["txt"];
    const ACCESS: Access = Access::Stream;
    const WHEN_EMPTY: Empty = Empty::Read;
    const IS_DETECTED: bool = false;
    type Contents = Self;

    fn outline(input: &Input<'_>) -> Result<Outline<Self>> {
        let mut cutter = Cutter::new(input, false, 0);
        cutter.row(read(input)?.len().max(1) as u64);
        let origin = Origin { file: input.number, line: 0 };
        let fields = vec![("text".into(), Type::new(Kind::Text, origin))];
        Ok(Outline {
            schema: Type::new(Kind::Struct(fields, Style::Dict), origin),
            unwanted: Vec::new(),
            warnings: Vec::new(),
            cuts: cutter.finish(input)?,
            contents: Self,
        })
    }
}

impl Contents for Plain {
    fn decode(&self, input: &Input<'_>, _: &Cut, into: &mut Column<'_>) -> Result<()> {
        into.parts[0].bytes(&read(input)?)?;
        into.end_struct(1)
    }
}

fn read(input: &Input<'_>) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    stream::as_one_block(input, Text::open(input)?.reader).read_to_end(&mut text)?;
    match str::from_utf8(&text).err().map(|error| error.valid_up_to()).or(memchr::memchr(0, &text))
    {
        Some(end) => {
            Err(misencoded(1 + memchr::memchr_iter(b'\n', &text[..end]).count() as u64, &text))
        }
        None => Ok(text),
    }
}
