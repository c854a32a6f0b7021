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

/// Whether a terminal obeys it, or some reader takes it for the end of a line. Tabs and line feeds
/// do not count.
pub fn is_unprintable(character: char) -> bool {
    match character {
        '\t' | '\n' => false,
        '\u{2028}' | '\u{2029}' => true,
        _ => character.is_control(),
    }
}

/// `text` with its [unprintable](is_unprintable) characters spelt out.
pub fn printable(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    for character in text.chars() {
        let _ = match character as u32 {
            _ if !is_unprintable(character) => result.write_char(character),
            code @ ..0x100 => write!(result, "\\x{code:02x}"),
            code => write!(result, "\\u{code:04x}"),
        };
    }
    result
}

/// `text` as one entry of a log: printable, and with every line but the first indented, so that no
/// part of it can pass for another entry.
pub fn log_entry(text: &str) -> String {
    printable(text.trim_end()).replace('\n', "\n  ") + "\n"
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
    fn only_the_first_line_of_an_entry_starts_at_the_margin() {
        let entry = log_entry("a\nb\rc\u{2028}d\u{85}e\x1b[1Gf\n");
        assert_eq!(entry, "a\n  b\\x0dc\\u2028d\\x85e\\x1b[1Gf\n");
    }

    #[test]
    fn an_endless_line_is_cut_between_characters() {
        let text = "語".repeat(100_000);
        let pieces = lines(&[text.as_bytes()]);
        assert!(pieces.iter().all(|piece| piece.len() <= MAX_LINE + 3));
        assert_eq!(pieces.concat(), text);
    }
}
