//! What the text of a CSV cell stands for. A column is of numbers only if every cell is one.

use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;

use crate::{
    options::Decimal,
    schema::{Kind, Number},
};

/// The sorts of cell that a column has, as bits.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Cells(u16);

const EMPTY: u16 = 1;
/// A word for null. Among text it is text: NA is Namibia.
const NOT_AVAILABLE: u16 = 1 << 1;
const BOOLEAN: u16 = 1 << 2;
const INTEGER: u16 = 1 << 3;
const POINT: u16 = 1 << 4;
const COMMA: u16 = 1 << 5;
/// Like 1.234 and 1,234, where the mark may also group thousands.
const GROUPED_POINT: u16 = 1 << 6;
const GROUPED_COMMA: u16 = 1 << 7;
/// Like 1e5: it has no decimal mark, and yet is no integer.
const UNMARKED: u16 = 1 << 8;
const TEXT: u16 = 1 << 9;

const POINTS: u16 = POINT | GROUPED_POINT;
const COMMAS: u16 = COMMA | GROUPED_COMMA;
const NUMBERS: u16 = INTEGER | POINTS | COMMAS | UNMARKED;

pub fn is_null(cell: &str) -> bool {
    let cell = cell.trim_ascii();
    ["", "NA", "N/A", "#N/A", "NaN", "null"].iter().any(|word| cell.eq_ignore_ascii_case(word))
}

pub fn boolean(cell: &str) -> Option<bool> {
    let is = |word: &str| cell.trim_ascii().eq_ignore_ascii_case(word);
    (is("true") || is("false")).then(|| is("true"))
}

pub fn real(cell: &str) -> Option<f64> {
    let cell = cell.trim_ascii();
    cell.parse().or_else(|_| cell.replacen(',', ".", 1).parse()).ok()
}

fn sort(cell: &str) -> u16 {
    let cell = cell.trim_ascii();
    let unsigned = cell.strip_prefix('-').unwrap_or(cell);
    let digits = unsigned.bytes().take_while(u8::is_ascii_digit).count();
    let (whole, rest) = unsigned.split_at(digits);
    let grouped = (1..=3).contains(&digits)
        && whole != "0"
        && rest.len() == 4
        && rest.bytes().skip(1).all(|byte| byte.is_ascii_digit());
    match rest.as_bytes() {
        _ if cell.is_empty() => EMPTY,
        _ if digits > 1 && whole.starts_with('0') => TEXT,
        [] if cell.parse::<i64>().is_ok() => INTEGER,
        [mark @ (b'.' | b',' | b'e' | b'E'), ..] if real(cell).is_some_and(f64::is_finite) => {
            match (mark, grouped) {
                (b',', true) => GROUPED_COMMA,
                (b',', false) => COMMA,
                (b'.', true) => GROUPED_POINT,
                (b'.', false) => POINT,
                _ => UNMARKED,
            }
        }
        _ if unsigned.eq_ignore_ascii_case("inf") => UNMARKED,
        _ if is_null(cell) => NOT_AVAILABLE,
        _ if boolean(cell).is_some() => BOOLEAN,
        _ => TEXT,
    }
}

impl Cells {
    pub fn of(cell: &str) -> Self {
        Self(sort(cell))
    }

    pub fn add(&mut self, cell: &str) {
        self.join(Self::of(cell));
    }

    pub fn join(&mut self, other: Self) {
        self.0 |= other.0;
    }

    fn has(self, sorts: u16) -> bool {
        self.0 & sorts != 0
    }

    pub fn is_numeric(self) -> bool {
        matches!(self.kind(), Kind::Number(_))
    }

    pub fn is_text(self) -> bool {
        self.has(TEXT)
    }

    pub fn is_fractional(self) -> bool {
        self.has(POINTS | COMMAS | UNMARKED)
    }

    pub fn has_decimal_comma(self) -> bool {
        self.is_numeric() && self.has(COMMAS)
    }

    /// Decides what the marks of one file's columns mean. Where that is in doubt, they stay text.
    pub fn read_marks(columns: &mut [Self], delimiter: u8, given: Option<Decimal>) {
        if let Some(mark) = given {
            let other = if mark == Decimal::Point { COMMAS } else { POINTS };
            columns.iter_mut().filter(|column| column.has(other)).for_each(|it| it.0 |= TEXT);
            return;
        }
        let decimal = match delimiter {
            b',' => 0,
            b';' => COMMAS,
            _ => COMMA,
        };
        let commas = columns.iter().any(|column| column.has(decimal) && !column.has(TEXT | POINTS));
        for column in columns {
            let thousands = commas && column.has(GROUPED_POINT) && !column.has(POINT);
            if thousands || (column.has(COMMAS) && (!column.has(decimal) || column.has(POINTS))) {
                column.0 |= TEXT;
            }
        }
    }

    pub fn kind(self) -> Kind {
        let number = |dtype| Kind::Number(Number::plain(dtype));
        match (self.has(BOOLEAN), self.has(NUMBERS)) {
            _ if self.has(TEXT) => Kind::Text,
            (true, false) => number(DType::BOOL),
            (false, true) if self.is_fractional() => number(DType::FLOAT64),
            (false, true) => number(DType::INT64),
            (false, false) if !self.has(NOT_AVAILABLE) => Kind::Null,
            _ => Kind::Text,
        }
    }

    pub fn has_nulls(self) -> bool {
        self.has(EMPTY) || (self.has(NOT_AVAILABLE) && self.is_numeric())
    }
}

/// Notices a column that is text because of a few cells, such as `#DIV/0!` or `1,200.50`.
#[derive(Clone, Default)]
pub struct Oddities {
    numbers: u64,
    others: u64,
    /// With its line.
    first: Option<(String, u64)>,
}

impl Oddities {
    pub fn note(&mut self, cell: &str, sort: Cells, line: impl FnOnce() -> u64) {
        self.numbers += u64::from(sort.has(NUMBERS));
        // A postcode or a long id is meant to be text.
        let odd = sort.is_text() && !cell.trim_ascii().bytes().all(|byte| byte.is_ascii_digit());
        self.others += u64::from(odd);
        if self.first.is_none() && (odd || sort.has(GROUPED_COMMA | GROUPED_POINT))
            || (odd && self.others == 1)
        {
            self.first = Some((cell.chars().take(40).collect(), line()));
        }
    }

    pub fn warning(&self, column: &str) -> Option<String> {
        let (cell, line) = self.first.as_ref().filter(|_| self.numbers > self.others)?;
        Some(format!(
            "the column {column:?} is read as text, since {cell:?} in line {line} is not a plain number"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn type_of(cells: &str, delimiter: u8) -> &'static str {
        let mut column = [Cells::default()];
        cells.split(' ').for_each(|cell| column[0].add(cell));
        Cells::read_marks(&mut column, delimiter, None);
        match column[0].kind() {
            Kind::Number(number) => number.dtype.name(),
            _ => "text",
        }
    }

    #[test]
    fn only_plain_numbers_are_numbers() {
        for cells in
            ["1 01234", "1 +4930", "1 99999999999999999999", "1 true", "NA", "1 1e999", "1 -"]
        {
            assert_eq!(type_of(cells, b','), "text", "{cells}");
        }
        assert_eq!(type_of("0 -7 NA", b','), "int64");
        assert_eq!(type_of("1 0.5 -.5 1e-3 -inf", b','), "float64");
    }

    #[test]
    fn a_comma_is_decimal_only_where_it_cannot_be_anything_else() {
        assert_eq!(type_of("1,234 2 1e3", b';'), "float64");
        assert_eq!(type_of("1,234 2,5", b'\t'), "float64");
        assert_eq!(type_of("1,234 2", b'\t'), "text");
        assert_eq!(type_of("1,5", b','), "text");
        assert_eq!(type_of("1,5 1.234", b';'), "text");
    }
}
