//! Splits a CSV file's text into rows and cells.

use std::{cell::Cell, io::Read};

use csv::ByteRecord;
use serde::{Deserialize, Serialize};

use crate::{
    column::unexpected,
    error::{Error, Result},
    limits::{self, PIECE},
    options::Quote,
    stream::Metered,
    text::misencoded,
};

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Dialect {
    pub delimiter: u8,
    pub quote: Quote,
}

impl Dialect {
    pub fn reader<R: Read>(self, text: R) -> csv::Reader<R> {
        csv::ReaderBuilder::new()
            .delimiter(self.delimiter)
            .quoting(self.quote != Quote::None)
            .escape((self.quote == Quote::Backslash).then_some(b'\\'))
            .has_headers(false)
            .flexible(true)
            .from_reader(text)
    }
}

/// A lone `""` is how a single column spells null.
pub fn is_blank(row: &ByteRecord) -> bool {
    row.as_slice().trim_ascii().is_empty() && (row.len() > 1 || !row.as_slice().is_empty())
}

pub struct Rows<'a> {
    pub reader: csv::Reader<Metered<Box<dyn Read + 'a>, Cell<u64>>>,
    pub row: ByteRecord,
    /// Lines end with two bytes, of which the parser stops after the first.
    crlf: bool,
    /// Those that were passed over, and had delimiters.
    pub empty_rows: u64,
}

impl<'a> Rows<'a> {
    pub fn new(text: impl Read + 'a, dialect: Dialect, crlf: bool) -> Self {
        let text: Box<dyn Read> = Box::new(text.chain(&b"\n"[..]));
        let metered = Metered::new(text, Cell::new(PIECE), limits::too_long("a row"));
        Self { reader: dialect.reader(metered), row: ByteRecord::new(), crlf, empty_rows: 0 }
    }

    /// Moves to the next row that is not blank. False at the end.
    pub fn advance(&mut self) -> Result<bool> {
        loop {
            self.reader.get_ref().left.set(PIECE);
            let read = self.reader.read_byte_record(&mut self.row).map_err(|error| {
                let csv::ErrorKind::Io(error) = error.into_kind() else { return unexpected() };
                Error::from(error)
            })?;
            if !read || !is_blank(&self.row) {
                return Ok(read);
            }
            self.empty_rows += u64::from(self.row.len() > 1);
        }
    }

    /// Where the row starts.
    pub fn line(&self) -> u64 {
        let within = self.row.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        self.reader.position().line().saturating_sub(within + u64::from(!self.crlf)).max(1)
    }

    pub fn cells(&self) -> impl Iterator<Item = Result<&str>> {
        let text = |cell| str::from_utf8(cell).map_err(|_| misencoded(self.line(), cell));
        self.row.iter().map(text)
    }
}
