//! CSV, JSON and plain text. Indexing reads all of a file, for its types and for where its rows lie.

pub mod csv;
pub mod json;
pub mod plain;

use std::io::{self, Read};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{
    error::{Error, Result, bad},
    outline::{Cut, Input},
    stream,
};

/// A file's text, meant to be UTF-8, from after its byte-order mark and `header_bytes`.
struct Text<'a> {
    reader: Box<dyn Read + 'a>,
    /// Where it starts in the file, if the file has the very same bytes.
    offset: Option<u64>,
}

impl<'a> Text<'a> {
    fn open(input: &Input<'a>) -> Result<Self> {
        let (mut contents, compressed) = stream::unpack(input)?;
        let mut head = Vec::new();
        contents.by_ref().take(3).read_to_end(&mut head)?;
        let (encoding, mark) = Encoding::for_bom(&head)
            .unwrap_or((input.options.text_encoding().map_err(Error::Usage)?, 0));
        let (mut contents, start) =
            (io::Cursor::new(head).chain(contents), input.options.header_bytes.max(mark as u64));
        io::copy(&mut contents.by_ref().take(start), &mut io::sink())?;
        if encoding == UTF_8 {
            return Ok(Self { reader: Box::new(contents), offset: (!compressed).then_some(start) });
        }
        let decoded = DecodeReaderBytesBuilder::new().encoding(Some(encoding)).build(contents);
        Ok(Self { reader: stream::as_one_run(input, decoded), offset: None })
    }

    fn of_block(input: &Input<'a>, cut: &Cut) -> Result<Box<dyn Read + 'a>> {
        Ok(match stream::bytes_of(cut) {
            Some(range) => Box::new(input.object.cursor(range).greedy()),
            None => Self::open(input)?.reader,
        })
    }
}

/// For a line that is not UTF-8, or that has the zeros of UTF-16.
fn misencoded(line: u64, bytes: &[u8]) -> Error {
    let guess = match bytes {
        [0, ..] => "utf-16be",
        _ if bytes.contains(&0) => "utf-16le",
        _ => "windows-1252",
    };
    bad!("line {line} is not UTF-8 text; pass its encoding, such as encoding=\"{guess}\"")
}
