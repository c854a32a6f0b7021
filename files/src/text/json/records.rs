//! Finds the records of a JSON file, and holds only one of them at a time.

use std::{
    io::{BufRead, BufReader, Read},
    ops::Range,
};

use super::parse::{Cause, Malformed, Member, Value, is_space, parse};
use crate::{
    error::{Error, Result, bad, usage},
    limits::{self, PIECE},
    text::misencoded,
};

const KEYS_SHOWN: usize = 64;

pub struct Record<'a> {
    pub members: &'a [Member<'a>],
    /// A key that one of its objects has twice.
    pub repeated: Option<String>,
    /// It is an element of an array.
    pub is_listed: bool,
    /// On which it starts.
    pub line: u64,
    /// The offsets in the text.
    pub start: u64,
    pub end: u64,
}

pub type Each<'a> = &'a mut dyn FnMut(Record<'_>) -> Result<()>;

pub struct Scanner<'a> {
    text: BufReader<Box<dyn Read + 'a>>,
    offset: u64,
    line: u64,
    value: Vec<u8>,
}

impl<'a> Scanner<'a> {
    pub fn new(text: Box<dyn Read + 'a>) -> Self {
        Self {
            text: BufReader::with_capacity(64 << 10, text),
            offset: 0,
            line: 1,
            value: Vec::new(),
        }
    }

    /// Whether its first value is an array, or an object that does not end on its first line.
    pub fn finds_document(mut self) -> Result<bool> {
        match self.peek()? {
            Some(b'[') => return Ok(true),
            Some(b'{') => self.read_line()?,
            _ => return Ok(false),
        }
        let line = str::from_utf8(self.value.trim_ascii_end()).unwrap_or("null");
        let is_open = parse(line).is_err_and(|malformed| malformed.cause == Cause::End);
        // Otherwise it is rather JSON Lines whose first line is cut short.
        let goes_on = line.ends_with(['{', '[']) || !matches!(self.peek()?, None | Some(b'{'));
        Ok(is_open && goes_on)
    }

    /// JSON Lines.
    pub fn lines(mut self, each: Each<'_>) -> Result<()> {
        loop {
            let (start, line) = (self.offset, self.line);
            self.read_line()?;
            if self.value.is_empty() {
                return Ok(());
            }
            // Files that were joined with `cat` have their byte-order marks within.
            let json = self.value.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.value);
            if !json.trim_ascii_end().is_empty() {
                hand_over(json.trim_ascii_end(), line, start..self.offset, false, each)?;
            }
        }
    }

    /// An array of records, which may be under the key `select`; or records of several lines each.
    pub fn document(mut self, select: Option<&str>, each: Each<'_>) -> Result<()> {
        match (self.peek()?, select) {
            (Some(b'['), None) => self.array(each)?,
            (_, None) => self.run(each)?,
            (_, Some(select)) => self.selected(select, 0, each)?,
        }
        match self.peek()? {
            None => Ok(()),
            Some(_) if select.is_some() => Err(usage!(
                "select is for files of one JSON value, but line {} has more",
                self.line
            )),
            Some(_) => Err(bad!(
                "line {} has more after an array; a file holds one array of objects, or an object \
                 on each line",
                self.line
            )),
        }
    }

    /// Records up to the end of the text, with or without commas between them.
    pub fn run(&mut self, each: Each<'_>) -> Result<()> {
        while self.peek()?.is_some() {
            self.record(false, each)?;
            self.take(b',')?;
        }
        Ok(())
    }

    fn array(&mut self, each: Each<'_>) -> Result<()> {
        self.expect(b'[')?;
        if self.take(b']')? {
            return Ok(());
        }
        loop {
            self.record(true, each)?;
            if !self.take(b',')? {
                return self.expect(b']');
            }
            if self.peek()? == Some(b']') {
                return Err(self.lacks("a record after the last comma"));
            }
        }
    }

    /// `select` is a key of the object that comes next, or the path `outer.inner` to one.
    fn selected(&mut self, select: &str, depth: usize, each: Each<'_>) -> Result<()> {
        limits::check_depth(depth)?;
        if !self.take(b'{')? {
            return Err(usage!("select names {select:?}, but line {} starts no object", self.line));
        }
        let (mut keys, mut found) = (Vec::new(), false);
        while !self.take(b'}')? {
            if !keys.is_empty() {
                self.expect(b',')?;
            }
            let key = self.key()?;
            match select.strip_prefix(&key) {
                Some("") if found => return Err(bad!("the key {key:?} comes twice")),
                Some("") if self.peek()? != Some(b'[') => {
                    return Err(usage!("select names {key:?}, which holds no array"));
                }
                Some("") => {
                    self.array(each)?;
                    found = true;
                }
                Some(rest) if rest.starts_with('.') && !found && self.peek()? == Some(b'{') => {
                    self.selected(&rest[1..], depth + 1, each)?;
                    found = true;
                }
                _ => self.pass_value(false)?,
            }
            if keys.len() < KEYS_SHOWN {
                keys.push(key);
            }
        }
        if found {
            Ok(())
        } else {
            Err(usage!("select names {select:?}, but the keys are {keys:?}"))
        }
    }

    fn key(&mut self) -> Result<String> {
        self.pass_value(true)?;
        let key = match value_of(&self.value, self.line)?.0 {
            Value::String(key) => String::from_utf8_lossy(&key.chars()).into_owned(),
            _ => return Err(self.lacks("a key in double quotes")),
        };
        self.expect(b':').map(|()| key)
    }

    fn record(&mut self, is_listed: bool, each: Each<'_>) -> Result<()> {
        self.peek()?;
        let (start, line) = (self.offset, self.line);
        self.pass_value(true)?;
        hand_over(&self.value, line, start..self.offset, is_listed, each)
    }

    fn read_line(&mut self) -> Result<()> {
        self.value.clear();
        let count = self.text.by_ref().take(PIECE + 1).read_until(b'\n', &mut self.value)? as u64;
        if count > PIECE {
            return Err(too_long(&format!("line {}", self.line)));
        }
        (self.offset, self.line) = (self.offset + count, self.line + 1);
        Ok(())
    }

    /// Goes to the end of the next value, as its brackets and quotes tell it. It may `keep` its text.
    fn pass_value(&mut self, keep: bool) -> Result<()> {
        self.peek()?;
        self.value.clear();
        let (mut extent, line) = (Extent::default(), self.line);
        loop {
            let bytes = self.text.fill_buf()?;
            let end = extent.end_in(bytes);
            let count = end.unwrap_or(bytes.len());
            if keep {
                self.value.extend_from_slice(&bytes[..count]);
            }
            self.advance(count);
            if self.value.len() as u64 > PIECE {
                return Err(too_long(&format!("the record at line {line}")));
            }
            if end.is_some() || count == 0 {
                return Ok(());
            }
        }
    }

    fn advance(&mut self, count: usize) {
        self.line += memchr::memchr_iter(b'\n', &self.text.buffer()[..count]).count() as u64;
        self.offset += count as u64;
        self.text.consume(count);
    }

    /// The next byte that is no space.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            let bytes = self.text.fill_buf()?;
            let spaces = bytes.iter().take_while(|&&byte| is_space(byte)).count();
            if spaces == 0 {
                return Ok(bytes.first().copied());
            }
            self.advance(spaces);
        }
    }

    pub fn take(&mut self, byte: u8) -> Result<bool> {
        let found = self.peek()? == Some(byte);
        self.advance(found.into());
        Ok(found)
    }

    fn expect(&mut self, byte: u8) -> Result<()> {
        if self.take(byte)? { Ok(()) } else { Err(self.lacks(&format!("`{}`", byte as char))) }
    }

    fn lacks(&self, what: &str) -> Error {
        bad!("line {} is malformed or truncated: {what} is expected", self.line)
    }
}

/// How far a value has been passed.
#[derive(Default)]
struct Extent {
    depth: u64,
    in_string: bool,
    escaped: bool,
}

impl Extent {
    /// `None` if it goes on after these bytes.
    fn end_in(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        while at < bytes.len() {
            if std::mem::take(&mut self.escaped) {
                at += 1;
                continue;
            }
            if self.in_string {
                at += memchr::memchr2(b'"', b'\\', &bytes[at..])?;
            }
            match bytes[at] {
                b'\\' => self.escaped = self.in_string,
                b'"' => self.in_string = !self.in_string,
                b'[' | b'{' => self.depth += 1,
                b']' | b'}' | b',' if self.depth == 0 => return Some(at),
                b']' | b'}' => self.depth -= 1,
                _ => {}
            }
            if self.depth == 0 && !self.in_string && matches!(bytes[at], b'"' | b']' | b'}') {
                return Some(at + 1);
            }
            at += 1;
        }
        None
    }
}

fn too_long(what: &str) -> Error {
    bad!("{}; if one of its keys holds the records, name that with select", limits::too_long(what))
}

/// Of the text that starts on this line, with a key that comes twice in it.
fn value_of(json: &[u8], first_line: u64) -> Result<(Value<'_>, Option<String>)> {
    let line_at = |offset| first_line + memchr::memchr_iter(b'\n', &json[..offset]).count() as u64;
    let text = str::from_utf8(json).map_err(|e| misencoded(line_at(e.valid_up_to()), json))?;
    let Malformed { cause, offset } = match parse(text) {
        Ok(parsed) => return Ok((parsed.value, parsed.repeated)),
        Err(malformed) => malformed,
    };
    let line = line_at(offset);
    let byte = json[..offset].iter().rev().take_while(|&&byte| byte != b'\n').count() + 1;
    Err(match cause {
        _ if json.contains(&0) => misencoded(line, json),
        Cause::Depth => limits::too_deep().at(format_args!("line {line}")),
        _ if !matches!(json.trim_ascii_start(), [] | [b'{', ..]) => no_object(first_line),
        _ if line > first_line => {
            bad!("line {line} is malformed or truncated: {cause} at its byte {byte}")
        }
        _ => bad!("line {line} is malformed or truncated: {cause} at byte {byte} of the record"),
    })
}

fn no_object(line: u64) -> Error {
    bad!("line {line} has a record that is not a JSON object, such as {{\"text\": \"...\"}}")
}

fn hand_over(
    json: &[u8],
    line: u64,
    Range { start, end }: Range<u64>,
    is_listed: bool,
    each: Each<'_>,
) -> Result<()> {
    match value_of(json, line)? {
        (Value::Object(members), repeated) => {
            each(Record { members: &members, repeated, is_listed, line, start, end })
        }
        _ => Err(no_object(line)),
    }
}
