//! Reads the coefficients of a block, or passes over them several at a time.

use super::idct::{Block, ZIGZAG};

/// Bits that are looked up at once: for one symbol, and for those that are passed over together.
const ONE: u32 = 10;
const SEVERAL: u32 = 12;
/// A symbol moves the position in the block on. The end of the block moves it this far, and so
/// shows apart from a symbol that goes past the last coefficient, or from a code that is none.
const END: u8 = 128;
const INVALID: u8 = 64;
const LAST: usize = 63;

#[derive(Clone, Copy)]
pub struct Bits<'a> {
    bytes: &'a [u8],
    next: usize,
    /// From the top. After any symbol, enough are left to look up the next.
    buffer: u64,
    count: u32,
}

impl<'a> Bits<'a> {
    /// `bytes` need 8 more at their end.
    pub fn new(bytes: &'a [u8], start: usize) -> Self {
        let mut bits = Self { bytes, next: start, buffer: 0, count: 0 };
        bits.refill();
        bits
    }

    /// The byte after the last bit that has been taken.
    pub fn position(&self) -> usize {
        self.next - self.count as usize / 8
    }

    #[inline(always)]
    fn refill(&mut self) {
        if let Some(word) = self.bytes.get(self.next..self.next + 8) {
            self.buffer |= u64::from_be_bytes(word.try_into().expect("they are 8")) >> self.count;
        }
        self.next += (63 - self.count as usize) / 8;
        self.count |= 56;
    }

    #[inline(always)]
    fn peek(&self, bits: u32) -> usize {
        (self.buffer >> (64 - bits)) as usize
    }

    #[inline(always)]
    fn skip(&mut self, bits: u8) {
        self.buffer = self.buffer.wrapping_shl(bits.into());
        self.count -= u32::from(bits);
    }
}

/// A code, and the number that follows it.
#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
struct Symbol {
    /// Of both. It is 0 in a table where the code is too long for that.
    bits: u8,
    advance: u8,
    code_bits: u8,
    number_bits: u8,
}

#[derive(Clone, Copy)]
#[repr(C, align(2))]
struct Jump {
    bits: u8,
    advance: u8,
}

pub struct Table {
    /// As the file has it: the number of codes of each length, and then their symbols.
    pub definition: Vec<u8>,
    short: [Symbol; 1 << ONE],
    /// In the order of their codes, each with the first 16 bits that come after all of its own.
    long: Vec<(u32, Symbol)>,
    jumps: [Jump; 1 << SEVERAL],
}

impl Table {
    /// `None` if the definition has more codes than there can be.
    pub fn new(definition: &[u8], is_ac: bool) -> Option<Box<Self>> {
        let (counts, values) = definition.split_at(16);
        let lengths =
            (1..).zip(counts).flat_map(|(bits, &count)| std::iter::repeat_n(bits, count.into()));
        let mut table = Box::new(Self {
            definition: definition.to_vec(),
            short: [Symbol::default(); 1 << ONE],
            long: Vec::new(),
            jumps: [Jump { bits: 0, advance: INVALID }; 1 << SEVERAL],
        });
        let mut start = 0;
        for (code_bits, &value) in lengths.zip(values) {
            let (zeros, number_bits) = (value >> 4, value & 15);
            let advance = match (zeros, number_bits) {
                (1.., _) if !is_ac => return None,
                (..15, 0) if is_ac => END,
                _ => zeros + 1,
            };
            let symbol = Symbol { bits: code_bits + number_bits, advance, code_bits, number_bits };
            let end = Some(start + (1 << (16 - code_bits))).filter(|end| *end <= 1 << 16)?;
            match u32::from(code_bits) {
                ..=ONE => table.short[start >> (16 - ONE)..end >> (16 - ONE)].fill(symbol),
                _ => table.long.push((end as u32, symbol)),
            }
            start = end;
        }
        for prefix in (0..1 << SEVERAL).take_while(|_| is_ac) {
            table.jumps[prefix] = table.jump((prefix as u64) << (64 - SEVERAL));
        }
        Some(table)
    }

    /// Over all the symbols whose codes lie within these first bits.
    fn jump(&self, prefix: u64) -> Jump {
        let mut jump = Jump { bits: 0, advance: 0 };
        while u32::from(jump.bits) < SEVERAL && jump.advance < 32 {
            let symbol = self.look_up(prefix << jump.bits);
            if u32::from(jump.bits + symbol.code_bits) > SEVERAL {
                break;
            }
            jump = Jump { bits: jump.bits + symbol.bits, advance: jump.advance + symbol.advance };
        }
        if jump.bits == 0 { Jump { bits: 0, advance: INVALID } } else { jump }
    }

    #[inline(always)]
    fn look_up(&self, buffer: u64) -> Symbol {
        let symbol = self.short[(buffer >> (64 - ONE)) as usize];
        if symbol.bits == 0 { self.look_up_long((buffer >> 48) as u32) } else { symbol }
    }

    #[cold]
    fn look_up_long(&self, bits: u32) -> Symbol {
        let none = Symbol { bits: 16, advance: INVALID, code_bits: 16, number_bits: 0 };
        self.long.iter().find(|(end, _)| bits < *end).map_or(none, |(_, symbol)| *symbol)
    }

    /// Returns how far the next symbol advances, and its number.
    #[inline(always)]
    fn read(&self, bits: &mut Bits<'_>) -> (usize, i32) {
        let symbol = self.look_up(bits.buffer);
        bits.refill();
        // A number that starts with 0 is negative, and has its bits inverted.
        let number = (bits.buffer.wrapping_shl(symbol.code_bits.into()) >> 32) as u32;
        let sign = !(number as i32) >> 31;
        let size = ((number ^ sign as u32) >> 1).wrapping_shr(31 - u32::from(symbol.number_bits));
        bits.skip(symbol.bits);
        (symbol.advance.into(), (size as i32 ^ sign) - sign)
    }

    /// The difference from the last block's first coefficient. `None` if the data is damaged.
    #[inline(always)]
    pub fn read_dc(&self, bits: &mut Bits<'_>) -> Option<i32> {
        let (advance, difference) = self.read(bits);
        (advance == 1).then_some(difference)
    }

    /// Fills in the other coefficients of a block of zeros. `None` if the data is damaged.
    #[inline(always)]
    pub fn read_ac(&self, bits: &mut Bits<'_>, block: &mut Block) -> Option<()> {
        let mut position = 0;
        loop {
            let (advance, number) = self.read(bits);
            position += advance;
            if position >= LAST {
                block[LAST] = number as i16;
                return is_end(position).then_some(());
            }
            block[usize::from(ZIGZAG[position]) % 64] = number as i16;
        }
    }

    #[inline(always)]
    pub fn skip_ac(&self, bits: &mut Bits<'_>) -> Option<()> {
        let mut position = 0;
        loop {
            let jump = self.jumps[bits.peek(SEVERAL)];
            bits.refill();
            let after = position + usize::from(jump.advance);
            if after < LAST {
                bits.skip(jump.bits);
                position = after;
            } else if is_end(after) {
                bits.skip(jump.bits);
                return Some(());
            } else {
                // The block may end within the jump.
                position += self.read(bits).0;
                if position >= LAST {
                    return is_end(position).then_some(());
                }
            }
        }
    }
}

#[inline(always)]
fn is_end(position: usize) -> bool {
    position == LAST || (usize::from(END)..usize::from(END) + LAST).contains(&position)
}
