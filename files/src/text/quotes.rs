//! Catches the stray quotes with which a CSV parser silently makes one cell of many rows.

use std::io::{self, Read};

use crate::error::bad;

#[derive(Clone, Copy, PartialEq)]
enum State {
    CellStart,
    Bare,
    Quoted,
    /// After a quote within a quoted cell, which either closes it or is the first of two.
    Quote,
}

/// Passes text on, and fails at a quote that opens a cell and is not closed as a cell is.
pub struct Checked<R> {
    text: R,
    delimiter: u8,
    state: State,
    line: u64,
    opened: u64,
}

impl<R> Checked<R> {
    pub fn new(text: R, delimiter: u8) -> Self {
        Self { text, delimiter, state: State::CellStart, line: 1, opened: 1 }
    }

    fn refuse(&self) -> io::Error {
        let line = self.opened;
        bad!(
            "the quote that opens a cell in line {line} is never closed, so the file is truncated, \
             or its writer did not escape quotes"
        )
        .into()
    }
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.text.read(into)?;
        if count == 0 && self.state == State::Quoted {
            return Err(self.refuse());
        }
        for &byte in &into[..count] {
            self.state = match (self.state, byte) {
                (State::CellStart, b'"') => {
                    self.opened = self.line;
                    State::Quoted
                }
                (State::Quoted, b'"') => State::Quote,
                (State::Quoted, _) | (State::Quote, b'"') => State::Quoted,
                (_, b'\r' | b'\n') => State::CellStart,
                _ if byte == self.delimiter => State::CellStart,
                // Within one line, no row is lost by it.
                (State::Quote, _) if self.line > self.opened => return Err(self.refuse()),
                _ => State::Bare,
            };
            self.line += u64::from(byte == b'\n');
        }
        Ok(count)
    }
}
