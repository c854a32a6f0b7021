//! Parses one JSON value as Python's `json` does.
//!
//! Besides standard JSON, that writes `NaN`, `Infinity`, integers of any size, and halves of
//! surrogate pairs, which scraped text is full of. No library reads all of these.

use std::{borrow::Cow, collections::HashMap};

use super::string::Quoted;

/// It bounds the recursion. Fields that are read have a lower limit.
const DEEPEST: usize = 200;
/// Python neither writes nor reads a longer integer.
const MOST_DIGITS: usize = 4300;
/// Up to this many keys are searched one by one.
const FEW_KEYS: usize = 16;

#[derive(Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    /// In decimal.
    BigInteger(&'a str),
    Real(f64),
    String(Quoted<'a>),
    Array(Vec<Value<'a>>),
    Object(Vec<Member<'a>>),
}

/// UTF-8, but for lone surrogates, which take three bytes each.
pub type Chars<'a> = Cow<'a, [u8]>;

#[derive(Debug, PartialEq)]
pub struct Member<'a> {
    pub key: Chars<'a>,
    pub value: Value<'a>,
    /// The value as it is written.
    pub text: &'a str,
}

pub struct Parsed<'a> {
    pub value: Value<'a>,
    /// A key that an object has twice. Its last value counts.
    pub repeated: Option<String>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Cause {
    #[error("it ends within a value")]
    End,
    #[error("it is nested too deep")]
    Depth,
    #[error("an integer has more digits than the limit of {MOST_DIGITS}")]
    Digits,
    #[error("a string has a control character that is not escaped")]
    Control,
    #[error("{0} is expected")]
    Expected(&'static str),
}

#[derive(Debug)]
pub struct Malformed {
    pub cause: Cause,
    pub offset: usize,
}

pub fn parse(text: &str) -> Result<Parsed<'_>, Malformed> {
    let mut parser = Parser { text, at: 0, repeated: None };
    let value = parser.value(0).and_then(|value| match parser.peek() {
        Ok(_) => Err(Cause::Expected("a line feed")),
        Err(_) => Ok(value),
    });
    match value {
        Ok(value) => Ok(Parsed { value, repeated: parser.repeated }),
        Err(cause) => Err(Malformed { cause, offset: parser.at }),
    }
}

pub fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    repeated: Option<String>,
}

impl<'a> Parser<'a> {
    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    /// The next byte that is no space.
    fn peek(&mut self) -> Result<u8, Cause> {
        loop {
            match self.text.as_bytes().get(self.at) {
                Some(&byte) if is_space(byte) => self.at += 1,
                byte => return byte.copied().ok_or(Cause::End),
            }
        }
    }

    fn take(&mut self, byte: u8) -> Result<bool, Cause> {
        let found = self.peek()? == byte;
        self.at += usize::from(found);
        Ok(found)
    }

    fn expect(&mut self, byte: u8, what: &'static str) -> Result<(), Cause> {
        if self.take(byte)? { Ok(()) } else { Err(Cause::Expected(what)) }
    }

    fn value(&mut self, depth: usize) -> Result<Value<'a>, Cause> {
        if depth > DEEPEST {
            return Err(Cause::Depth);
        }
        match self.peek()? {
            b'"' => self.string().map(Value::String),
            b'[' => self.array(depth),
            b'{' => self.object(depth),
            b'n' => self.word("null", Value::Null),
            b't' => self.word("true", Value::Bool(true)),
            b'f' => self.word("false", Value::Bool(false)),
            b'N' => self.word("NaN", Value::Real(f64::NAN)),
            b'I' => self.word("Infinity", Value::Real(f64::INFINITY)),
            b'-' if self.rest().get(1) == Some(&b'I') => {
                self.word("-Infinity", Value::Real(f64::NEG_INFINITY))
            }
            _ => self.number(),
        }
    }

    fn word(&mut self, word: &str, value: Value<'a>) -> Result<Value<'a>, Cause> {
        if !self.rest().starts_with(word.as_bytes()) {
            return Err(Cause::Expected("a value"));
        }
        self.at += word.len();
        Ok(value)
    }

    fn array(&mut self, depth: usize) -> Result<Value<'a>, Cause> {
        self.at += 1;
        let mut items = Vec::new();
        while !self.take(b']')? {
            if !items.is_empty() {
                self.expect(b',', "`,` or `]`")?;
            }
            items.push(self.value(depth + 1)?);
        }
        Ok(Value::Array(items))
    }

    fn object(&mut self, depth: usize) -> Result<Value<'a>, Cause> {
        self.at += 1;
        let (mut members, mut places) = (Vec::<Member<'a>>::new(), HashMap::new());
        while !self.take(b'}')? {
            if !members.is_empty() {
                self.expect(b',', "`,` or `}`")?;
            }
            let member = self.member(depth)?;
            let mut earlier = members.iter().take(FEW_KEYS).position(|it| it.key == member.key);
            if earlier.is_none() && members.len() >= FEW_KEYS {
                let place = *places.entry(member.key.clone()).or_insert(members.len());
                earlier = (place < members.len()).then_some(place);
            }
            match earlier {
                None => members.push(member),
                Some(place) => {
                    self.repeated = Some(String::from_utf8_lossy(&member.key).into_owned());
                    members[place] = member;
                }
            }
        }
        Ok(Value::Object(members))
    }

    fn member(&mut self, depth: usize) -> Result<Member<'a>, Cause> {
        if self.peek()? != b'"' {
            return Err(Cause::Expected("a key in double quotes"));
        }
        let key = self.string()?.chars();
        self.expect(b':', "`:`")?;
        self.peek()?;
        let start = self.at;
        let value = self.value(depth + 1)?;
        Ok(Member { key, value, text: &self.text[start..self.at] })
    }

    fn string(&mut self) -> Result<Quoted<'a>, Cause> {
        self.at += 1;
        Quoted::scan(self.text.as_bytes(), &mut self.at)
    }

    fn number(&mut self) -> Result<Value<'a>, Cause> {
        let start = self.at;
        self.skip(b"-");
        if !self.skip(b"0") {
            self.digits("a value")?;
        }
        let whole = self.at;
        if self.skip(b".") {
            self.digits("a digit")?;
        }
        if self.skip(b"eE") {
            self.skip(b"+-");
            self.digits("a digit")?;
        }
        let text = &self.text[start..self.at];
        if self.at > whole {
            return Ok(Value::Real(text.parse().expect("it has the form of a number")));
        }
        if text.len() - usize::from(text.starts_with('-')) > MOST_DIGITS {
            return Err(Cause::Digits);
        }
        Ok(text.parse().map_or(Value::BigInteger(text), Value::Integer))
    }

    fn skip(&mut self, one_of: &[u8]) -> bool {
        let found = self.rest().first().is_some_and(|byte| one_of.contains(byte));
        self.at += usize::from(found);
        found
    }

    fn digits(&mut self, what: &'static str) -> Result<(), Cause> {
        let count = self.rest().iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count > 0 { Ok(()) } else { Err(Cause::Expected(what)) }
    }
}
