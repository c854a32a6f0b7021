//! Reads a pickle as data. It calls nothing: for each name that the pickle asks for, the caller gives
//! a stand-in or refuses, and the same for each call of one.
//!
//! Objects lie in one arena and refer to each other by index, so a cycle or a deep chain costs
//! nothing when it is dropped.

use std::{
    borrow::Cow,
    collections::HashMap,
    io::{BufRead, Read},
    rc::Rc,
};

use crate::{
    error::{Error, Result, bad, truncated},
    limits::{self, PIECE},
};

/// Bounds memory, at about 16 bytes each.
const MAX_COST: u64 = 1 << 25;

#[derive(Clone, Copy)]
pub enum Item {
    None,
    Bool(bool),
    Integer(i64),
    Real(f64),
    /// A value that is of no use to us.
    Opaque,
    Object(u32),
}

impl Item {
    /// A size, a stride or an offset.
    pub fn count(self) -> Result<u64> {
        if let Self::Integer(count @ 0..) = self { Ok(count as u64) } else { Err(malformed()) }
    }
}

pub enum Object<T> {
    /// With its offset in the pickle. There is none if the pickle has other bytes.
    Text(Rc<str>, Option<u64>),
    /// Likewise.
    Bytes(Box<[u8]>, u64),
    List(Vec<Item>),
    Tuple(Vec<Item>),
    /// Keys and values in turn.
    Dict(Vec<Item>),
    Foreign(T),
}

pub struct Arena<T>(Vec<Object<T>>);

impl<T> Arena<T> {
    pub fn get(&self, item: Item) -> Option<&Object<T>> {
        if let Item::Object(index) = item { self.0.get(index as usize) } else { None }
    }

    /// Or tuple.
    pub fn list(&self, item: Item) -> Result<&[Item]> {
        match self.get(item) {
            Some(Object::List(items) | Object::Tuple(items)) => Ok(items),
            _ => Err(malformed()),
        }
    }

    pub fn text(&self, item: Item) -> Result<&Rc<str>> {
        if let Some(Object::Text(text, _)) = self.get(item) { Ok(text) } else { Err(malformed()) }
    }

    pub fn foreign(&self, item: Item) -> Result<&T> {
        if let Some(Object::Foreign(own)) = self.get(item) { Ok(own) } else { Err(malformed()) }
    }

    pub fn replace(&mut self, item: Item, object: Object<T>) {
        if let Item::Object(index) = item {
            self.0[index as usize] = object;
        }
    }

    pub fn add(&mut self, object: Object<T>) -> Item {
        self.0.push(object);
        Item::Object(self.0.len() as u32 - 1)
    }
}

/// What stands in for Python.
pub trait Host {
    type Foreign;
    fn global(&mut self, module: &str, name: &str) -> Result<Self::Foreign>;
    fn call(
        &mut self,
        arena: &mut Arena<Self::Foreign>,
        callee: Item,
        arguments: Item,
    ) -> Result<Item>;
    /// Gives an object its state, such as the data of an array.
    fn build(&mut self, arena: &mut Arena<Self::Foreign>, object: Item, state: Item) -> Result<()>;
    fn persistent(&mut self, arena: &Arena<Self::Foreign>, id: Item) -> Result<Self::Foreign>;
}

pub fn malformed() -> Error {
    bad!("it is not a .pt file, or its pickle is damaged")
}

struct Machine<'a, R, H: Host> {
    input: std::io::Take<R>,
    host: &'a mut H,
    arena: Arena<H::Foreign>,
    stack: Vec<Item>,
    marks: Vec<usize>,
    memo: HashMap<u64, Item>,
    cost: u64,
}

/// Reads one pickle, of protocol 2 to 5, and stops at its end.
pub fn load<H: Host>(input: impl BufRead, host: &mut H) -> Result<(Arena<H::Foreign>, Item)> {
    let (input, arena) = (input.take(PIECE), Arena(Vec::new()));
    let mut machine = Machine {
        input,
        host,
        arena,
        stack: Vec::new(),
        marks: Vec::new(),
        memo: HashMap::new(),
        cost: 0,
    };
    loop {
        match machine.step() {
            Ok(None) if machine.cost > MAX_COST => {
                return Err(bad!("its pickle has more values than the limit of {MAX_COST}"));
            }
            Ok(None) => {}
            Ok(Some(root)) => return Ok((machine.arena, root)),
            Err(_) if machine.input.limit() == 0 => return Err(limits::too_long("its pickle")),
            Err(error) => return Err(error),
        }
    }
}

impl<R: BufRead, H: Host> Machine<'_, R, H> {
    /// The result, once there is one. The comments give the opcodes' names.
    fn step(&mut self) -> Result<Option<Item>> {
        self.cost += 1;
        let opcode = self.number(1)? as u8;
        let item = match opcode {
            b'.' => return self.pop().map(Some),                    // STOP
            b'N' => Item::None,                                     // NONE
            0x88 | 0x89 => Item::Bool(opcode == 0x88),              // NEWTRUE, NEWFALSE
            b'K' => Item::Integer(self.number(1)? as i64),          // BININT1
            b'M' => Item::Integer(self.number(2)? as i64),          // BININT2
            b'J' => Item::Integer((self.number(4)? as i32).into()), // BININT
            0x8a => self.long(1)?,                                  // LONG1
            0x8b => self.long(4)?,                                  // LONG4
            b'G' => Item::Real(f64::from_bits(self.number(8)?.swap_bytes())), // BINFLOAT
            0x8c | b'U' => self.text(1)?, // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => self.text(4)?, // BINUNICODE, BINSTRING
            0x8d => self.text(8)?,        // BINUNICODE8
            b'C' => self.bytes(1)?,       // SHORT_BINBYTES
            b'B' => self.bytes(4)?,       // BINBYTES
            0x8e | 0x96 => self.bytes(8)?, // BINBYTES8, BYTEARRAY8
            0x8f => Item::Opaque,         // EMPTY_SET
            0x91 => self.since_mark().map(|_| Item::Opaque)?, // FROZENSET
            b']' => self.add(Object::List(Vec::new())), // EMPTY_LIST
            b')' => self.add(Object::Tuple(Vec::new())), // EMPTY_TUPLE
            b'}' => self.add(Object::Dict(Vec::new())), // EMPTY_DICT
            b'l' => self.since_mark().map(|items| self.add(Object::List(items)))?, // LIST
            b't' => self.since_mark().map(|items| self.add(Object::Tuple(items)))?, // TUPLE
            0x85..=0x87 => {
                // TUPLE1, TUPLE2, TUPLE3
                self.last(usize::from(opcode - 0x84)).map(|items| self.add(Object::Tuple(items)))?
            }
            b'h' => self.recall(1)?, // BINGET
            b'j' => self.recall(4)?, // LONG_BINGET
            b'c' | b'i' => {
                // GLOBAL, and INST, which only a hand-made pickle has and which names its callee so.
                let (module, name) = (self.line()?, self.line()?);
                self.host.global(&module, &name).map(|own| self.add(Object::Foreign(own)))?
            }
            0x93 => {
                // STACK_GLOBAL
                let (name, module) = (self.pop()?, self.pop()?);
                let own = self.host.global(self.arena.text(module)?, self.arena.text(name)?)?;
                self.add(Object::Foreign(own))
            }
            b'R' | 0x81 => {
                // REDUCE, NEWOBJ
                let (arguments, callee) = (self.pop()?, self.pop()?);
                self.cost += 12;
                self.host.call(&mut self.arena, callee, arguments)?
            }
            b'Q' => {
                // BINPERSID
                let id = self.pop()?;
                self.host.persistent(&self.arena, id).map(|own| self.add(Object::Foreign(own)))?
            }
            _ => return self.rearrange(opcode).map(|()| None),
        };
        self.stack.push(item);
        Ok(None)
    }

    /// The opcodes that make no value.
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => self.number(1).map(drop), // PROTO
            0x95 => self.number(8).map(drop), // FRAME
            b'(' => {
                // MARK
                self.marks.push(self.stack.len());
                Ok(())
            }
            b'0' => self.pop().map(drop),               // POP
            b'1' | 0x90 => self.since_mark().map(drop), // POP_MARK, ADDITEMS
            b'b' => {
                // BUILD
                let (state, object) = (self.pop()?, *self.stack.last().ok_or_else(malformed)?);
                self.cost += 12;
                self.host.build(&mut self.arena, object, state)
            }
            b'q' => self.number(1).and_then(|key| self.remember(key)), // BINPUT
            b'r' => self.number(4).and_then(|key| self.remember(key)), // LONG_BINPUT
            0x94 => self.remember(self.memo.len() as u64),             // MEMOIZE
            b'a' => self.last(1).and_then(|items| self.extend(items)), // APPEND
            b's' => self.last(2).and_then(|items| self.extend(items)), // SETITEM
            b'e' | b'u' => self.since_mark().and_then(|items| self.extend(items)), // APPENDS, SETITEMS
            _ => Err(malformed()),
        }
    }

    fn number(&mut self, bytes: usize) -> Result<u64> {
        let mut number = [0; 8];
        self.input.read_exact(&mut number[..bytes])?;
        Ok(u64::from_le_bytes(number))
    }

    /// Bytes after their count. Memory is taken as they come, not as the count claims.
    fn counted(&mut self, count_bytes: usize) -> Result<Vec<u8>> {
        let (count, mut bytes) = (self.number(count_bytes)?, Vec::new());
        limits::check_piece("its pickle", count)?;
        self.input.by_ref().take(count).read_to_end(&mut bytes)?;
        if bytes.len() as u64 == count { Ok(bytes) } else { Err(truncated()) }
    }

    fn long(&mut self, count_bytes: usize) -> Result<Item> {
        let bytes = self.counted(count_bytes)?;
        let mut wide = [if bytes.last().is_some_and(|&high| high >= 0x80) { 0xff } else { 0 }; 8];
        let Some(low) = wide.get_mut(..bytes.len()) else { return Ok(Item::Opaque) };
        low.copy_from_slice(&bytes);
        Ok(Item::Integer(i64::from_le_bytes(wide)))
    }

    fn text(&mut self, count_bytes: usize) -> Result<Item> {
        let bytes = self.counted(count_bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let offset = matches!(text, Cow::Borrowed(_)).then(|| self.offset_of(&bytes));
        Ok(self.add(Object::Text(text.into(), offset)))
    }

    fn bytes(&mut self, count_bytes: usize) -> Result<Item> {
        let bytes = self.counted(count_bytes)?;
        let offset = self.offset_of(&bytes);
        Ok(self.add(Object::Bytes(bytes.into(), offset)))
    }

    /// Of what has just been read.
    fn offset_of(&self, bytes: &[u8]) -> u64 {
        PIECE - self.input.limit() - bytes.len() as u64
    }

    fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        self.input.by_ref().take(1 << 10).read_until(b'\n', &mut line)?;
        line.pop_if(|last| *last == b'\n').ok_or_else(malformed)?;
        Ok(String::from_utf8_lossy(&line).into())
    }

    fn add(&mut self, object: Object<H::Foreign>) -> Item {
        self.cost += 4;
        self.arena.add(object)
    }

    fn pop(&mut self) -> Result<Item> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn last(&mut self, count: usize) -> Result<Vec<Item>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.drain(start..).collect())
    }

    fn since_mark(&mut self) -> Result<Vec<Item>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.last(count.ok_or_else(malformed)?)
    }

    fn remember(&mut self, key: u64) -> Result<()> {
        self.cost += 2;
        self.memo.insert(key, *self.stack.last().ok_or_else(malformed)?);
        Ok(())
    }

    fn recall(&mut self, key_bytes: usize) -> Result<Item> {
        let key = self.number(key_bytes)?;
        self.memo.get(&key).copied().ok_or_else(malformed)
    }

    fn extend(&mut self, items: Vec<Item>) -> Result<()> {
        let Some(&Item::Object(index)) = self.stack.last() else { return Err(malformed()) };
        match &mut self.arena.0[index as usize] {
            Object::List(own) | Object::Dict(own) => own.extend(items),
            _ => return Err(malformed()),
        }
        Ok(())
    }
}
