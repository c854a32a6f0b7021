//! A child's output as whole, labelled lines.

use std::{
    fmt::{self, Write},
    time::SystemTime,
};

/// A longer line is passed on in pieces of this many bytes.
const MAX_LINE: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Stdout { "stdout" } else { "stderr" })
    }
}

/// Cuts bytes into lines. A carriage return ends one too, so each state of a progress bar is a
/// line, and none can overwrite its label.
#[derive(Debug, Default)]
pub struct Splitter {
    unfinished: Vec<u8>,
    /// The last line ended in a carriage return, so a line feed now ends no further one.
    returned: bool,
}

impl Splitter {
    pub fn feed(&mut self, bytes: &[u8], mut emit: impl FnMut(String)) {
        for &byte in bytes {
            let empty = self.unfinished.is_empty();
            match byte {
                b'\r' if empty => {}
                b'\n' if empty && self.returned => self.returned = false,
                b'\r' | b'\n' => {
                    emit(self.take());
                    self.returned = byte == b'\r';
                }
                _ => {
                    let starts_character = byte & 0xc0 != 0x80;
                    if self.unfinished.len() >= MAX_LINE + if starts_character { 0 } else { 3 } {
                        emit(self.take());
                    }
                    self.unfinished.push(byte);
                }
            }
        }
    }

    /// The line that has no end yet, if there is one.
    pub fn unfinished(&self) -> Option<String> {
        (!self.unfinished.is_empty()).then(|| printable(&String::from_utf8_lossy(&self.unfinished)))
    }

    fn take(&mut self) -> String {
        let line = self.unfinished().unwrap_or_default();
        self.unfinished.clear();
        line
    }
}

/// `text` with control characters other than tabs and line feeds spelt out, so that it cannot
/// drive a terminal.
pub fn printable(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\t' | '\n') {
            let _ = write!(result, "\\x{:02x}", character as u32);
        } else {
            result.push(character);
        }
    }
    result
}

/// The time, the label and the text of a line that starts with a [`prefix`].
pub fn split_prefix(line: &str) -> (&str, &str, &str) {
    let (time, rest) = line.split_once(" [").unwrap_or(("", line));
    let (label, rest) = rest.split_once("]<").unwrap_or(("", rest));
    (time, label, rest.split_once(">: ").map_or(rest, |(_, text)| text))
}

/// What goes before each line: `TIME [label]<stream>: `.
pub fn prefix(label: &str, stream: Stream) -> String {
    format!("{} [{label}]<{stream}>: ", humantime::format_rfc3339_millis(SystemTime::now()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(pieces: &[&[u8]]) -> Vec<String> {
        let (mut splitter, mut lines) = (Splitter::default(), Vec::new());
        pieces.iter().for_each(|piece| splitter.feed(piece, |line| lines.push(line)));
        lines.extend(splitter.unfinished());
        lines
    }

    #[test]
    fn lines_are_whole_however_the_bytes_arrive() {
        let text = "één\r\n\r\ntwo\n\n\r 10%\r 20%\r\nlast".as_bytes();
        for cut in 0..text.len() {
            let expected = ["één", "", "two", "", " 10%", " 20%", "last"];
            assert_eq!(lines(&[&text[..cut], &text[cut..]]), expected);
        }
    }

    #[test]
    fn invalid_bytes_and_escapes_become_plain_text() {
        assert_eq!(lines(&[b"a\xff\x1b[2J\tb\n"]), ["a\u{fffd}\\x1b[2J\tb"]);
    }

    #[test]
    fn an_endless_line_is_cut_between_characters() {
        let text = "語".repeat(100_000);
        let pieces = lines(&[text.as_bytes()]);
        assert!(pieces.iter().all(|piece| piece.len() <= MAX_LINE + 3));
        assert_eq!(pieces.concat(), text);
    }
}
