//! Catches stray quotes, with which a CSV parser silently changes cells, or makes one of many rows.

use std::{
    cell::Cell,
    io::{self, Read},
};

use csv::ByteRecord;

use super::{cell::Cells, rows::Dialect};
use crate::{error::bad, options::Quote};

/// Signs that a file's quotes are not what they are taken for, each with the first line that has it.
#[derive(Clone, Copy, Default)]
pub struct Strays {
    /// A cell is in quotes. Only beside `within` is that a sign.
    pub quoted: Option<u64>,
    /// A quote is within a cell that does not start with one.
    pub within: Option<u64>,
    /// Text follows the quote that closes a cell, and a backslash may stand before that quote.
    pub trailed: Option<(u64, bool)>,
    /// A backslash outside of quotes seems to escape something.
    pub escape: Option<u64>,
    /// A cell seems to be made of rows.
    pub merged: Option<u64>,
}

impl Strays {
    pub fn warning(self, given: Option<Quote>) -> Option<String> {
        let (sign, other) = match (given, self) {
            (Some(Quote::Backslash), Self { escape: Some(line), .. }) => {
                return Some(format!(
                    "line {line} has a backslash outside of quotes, where it escapes nothing; write \
                     the file with all text in quotes"
                ));
            }
            (Some(_), _) => return None,
            (
                _,
                Self { trailed: Some((line, true)), .. }
                | Self { escape: Some(line), within: Some(_), .. },
            ) => (format!("line {line} has a backslash before a quote"), "backslash"),
            (_, Self { trailed: Some((line, false)), .. }) => {
                (format!("a cell in line {line} loses its quotes, since text follows them"), "none")
            }
            (_, Self { merged: Some(line), .. }) => (
                format!("quotes make one cell of what looks like rows, from line {line} on"),
                "none",
            ),
            (_, Self { quoted: Some(line), within: Some(bare), .. }) => (
                format!(
                    "a cell in line {line} loses its quotes, but one in line {bare} keeps its own"
                ),
                "none",
            ),
            _ => return None,
        };
        Some(format!("{sign}; pass quote=\"{other}\", or quote=\"double\" if it is read correctly"))
    }
}

/// Whether a cell has lines that would be rows like this one, if its quotes were text.
pub fn joins_rows(row: &ByteRecord, delimiter: u8) -> bool {
    if row.len() < 2 || memchr::memchr(b'\n', row.as_slice()).is_none() {
        return false;
    }
    let is_number = |cell| str::from_utf8(cell).is_ok_and(|cell| Cells::of(cell).is_numeric());
    let text = row.iter().collect::<Vec<_>>().join(&delimiter);
    let lines: Vec<Vec<_>> = text
        .split(|&byte| byte == b'\n')
        .map(|line| line.split(|&byte| byte == delimiter).collect())
        .take_while(|cells: &Vec<_>| cells.len() == row.len())
        .collect();
    let has_numbers = |column: usize| lines.iter().all(|cells| is_number(cells[column]));
    // Prose has commas and semicolons by chance.
    lines.len() == 1 + memchr::memchr_iter(b'\n', &text).count()
        && (!b",;".contains(&delimiter) || (0..row.len()).any(has_numbers))
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    CellStart,
    Bare,
    Quoted,
    /// After a quote within a quoted cell, which either closes it or is the first of two.
    Quote,
    /// After a backslash that escapes.
    Escape,
}

/// Passes text on, and fails at a quote that opens a cell and is not closed as a cell is.
pub struct Checked<'a, R> {
    text: R,
    dialect: Dialect,
    strays: &'a Cell<Strays>,
    state: State,
    /// The last two bytes.
    before: [u8; 2],
    line: u64,
    opened: u64,
}

impl<'a, R> Checked<'a, R> {
    pub fn new(text: R, dialect: Dialect, strays: &'a Cell<Strays>) -> Self {
        Self { text, dialect, strays, state: State::CellStart, before: [0; 2], line: 1, opened: 1 }
    }

    fn refuse(&self) -> io::Error {
        let line = self.opened;
        bad!(
            "the quote that opens a cell in line {line} is never closed, so the file is truncated; \
             or pass quote=\"none\" if quotes are text, or quote=\"backslash\" if that escapes them"
        )
        .into()
    }

    fn step(&mut self, byte: u8, strays: &mut Strays) -> io::Result<State> {
        let Dialect { delimiter, quote } = self.dialect;
        let escapes = quote == Quote::Backslash;
        if self.state == State::Bare && self.before[1] == b'\\' {
            let is_special = byte == b'"' || (escapes && (byte == delimiter || byte == b'\\'));
            strays.escape = strays.escape.or(is_special.then_some(self.line));
        }
        Ok(match (self.state, byte) {
            (State::CellStart, b'"') => {
                self.opened = self.line;
                strays.quoted.get_or_insert(self.line);
                State::Quoted
            }
            (State::Quoted, b'"') => State::Quote,
            (State::Quoted, b'\\') if escapes => State::Escape,
            (State::Quoted | State::Escape, _) | (State::Quote, b'"') => State::Quoted,
            (_, b'\r' | b'\n') => State::CellStart,
            _ if byte == delimiter => State::CellStart,
            (State::Quote, _) if self.line > self.opened => return Err(self.refuse()),
            // Within one line, no row is lost by it.
            (State::Quote, _) => {
                strays.trailed.get_or_insert((self.line, self.before[0] == b'\\'));
                State::Bare
            }
            (_, b'"') => {
                strays.within.get_or_insert(self.line);
                State::Bare
            }
            _ => State::Bare,
        })
    }
}

impl<R: Read> Read for Checked<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.text.read(into)?;
        if self.dialect.quote == Quote::None {
            return Ok(count);
        }
        if count == 0 && matches!(self.state, State::Quoted | State::Escape) {
            return Err(self.refuse());
        }
        let mut strays = self.strays.get();
        for &byte in &into[..count] {
            self.state = self.step(byte, &mut strays)?;
            self.before = [self.before[1], byte];
            self.line += u64::from(byte == b'\n');
        }
        self.strays.set(strays);
        Ok(count)
    }
}
