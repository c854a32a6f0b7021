//! Builds a decoded block, row by row or many rows at a time.

use std::cell::Cell;

use shardfeed_proto::DType;

use crate::{
    block::Decoded,
    error::{Error, Result, bad},
    limits::Allowance,
    number,
    schema::{Kind, Type},
};

/// The values of one node of the schema. See [`block`](crate::block) for its buffers.
pub struct Column<'a> {
    pub of: &'a Type,
    /// A list's items, or a struct's fields.
    pub parts: Vec<Column<'a>>,
    rows: u64,
    valid: Vec<u8>,
    ends: Vec<u8>,
    values: Vec<u8>,
    room: &'a Room,
}

/// What all the columns of a block may still take.
pub struct Room {
    allowance: Allowance,
    used: Cell<u64>,
}

impl Room {
    pub fn new(allowance: Allowance) -> Self {
        Self { allowance, used: Cell::new(0) }
    }

    fn take(&self, bytes: u64) -> Result<()> {
        self.used.set(self.used.get().saturating_add(bytes));
        self.allowance.check(self.used.get())
    }
}

/// Indexing has seen every type, so this means that the file is another by now.
pub fn unexpected() -> Error {
    bad!("a value is not of the type that its field had when the file was indexed")
}

impl<'a> Column<'a> {
    pub fn new(of: &'a Type, room: &'a Room) -> Self {
        let parts = match &of.kind {
            Kind::List(item, _) => vec![Self::new(item, room)],
            _ => of.fields().iter().map(|(_, field)| Self::new(field, room)).collect(),
        };
        Self { of, parts, rows: 0, valid: Vec::new(), ends: Vec::new(), values: Vec::new(), room }
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Counts rows that are not null. A struct's fields are for the caller to fill.
    pub fn count(&mut self, rows: u64) {
        self.rows += rows;
    }

    pub fn nulls(&mut self, rows: u64) -> Result<()> {
        if rows == 0 {
            return Ok(());
        }
        self.room.take(rows.saturating_add(self.rows - self.valid.len() as u64))?;
        self.valid.resize(self.rows as usize, 1);
        self.valid.resize((self.rows + rows) as usize, 0);
        match &self.of.kind {
            Kind::Number(number) if number::is_float(number.dtype) => {
                (0..rows).try_for_each(|_| self.real(f64::NAN))
            }
            Kind::Number(_) => self.numbers(rows).map(drop),
            Kind::Text | Kind::Bytes | Kind::Json(_) => (0..rows).try_for_each(|_| self.bytes(&[])),
            Kind::List(..) => (0..rows).try_for_each(|_| self.end_list(self.parts[0].rows)),
            Kind::Null | Kind::Cells(_) | Kind::Struct(..) => {
                self.count(rows);
                self.parts.iter_mut().try_for_each(|field| field.nulls(rows))
            }
        }
    }

    /// Adds rows of numbers, for the caller to write in the column's own type.
    pub fn numbers(&mut self, rows: u64) -> Result<(DType, &mut [u8])> {
        let Kind::Number(number) = &self.of.kind else { return Err(unexpected()) };
        let (start, bytes) = (self.values.len(), rows.saturating_mul(number.bytes() as u64));
        self.room.take(bytes)?;
        self.values.resize(start + bytes as usize, 0);
        self.rows += rows;
        Ok((number.dtype, &mut self.values[start..]))
    }

    /// Spares the copies that growing would take, if this many numbers are about to be added.
    pub fn expect_numbers(&mut self, rows: u64) {
        if let Kind::Number(number) = &self.of.kind {
            let bytes = rows.saturating_mul(number.bytes() as u64);
            self.values.reserve(bytes.min(self.room.allowance.0) as usize);
        }
    }

    /// Adds a row for each element.
    pub fn elements(&mut self, dtype: DType, bytes: &[u8]) -> Result<()> {
        let rows = (bytes.len() / dtype.size()) as u64;
        if matches!(&self.of.kind, Kind::Number(number) if number.dtype == dtype) {
            self.room.take(bytes.len() as u64)?;
            self.values.extend_from_slice(bytes);
            self.rows += rows;
            return Ok(());
        }
        let (own, target) = self.numbers(rows)?;
        number::convert(dtype, bytes, own, target)
    }

    pub fn integer(&mut self, value: i64) -> Result<()> {
        self.elements(DType::INT64, &value.to_le_bytes())
    }

    pub fn real(&mut self, value: f64) -> Result<()> {
        self.elements(DType::FLOAT64, &value.to_le_bytes())
    }

    pub fn boolean(&mut self, value: bool) -> Result<()> {
        self.elements(DType::BOOL, &[value.into()])
    }

    /// Adds a row of bytes, of text in UTF-8, or of JSON that has been parsed.
    pub fn bytes(&mut self, value: &[u8]) -> Result<()> {
        if !matches!(self.of.kind, Kind::Text | Kind::Bytes | Kind::Json(_)) {
            return Err(unexpected());
        }
        self.room.take(value.len() as u64)?;
        self.values.extend_from_slice(value);
        self.end_list(self.values.len() as u64)
    }

    /// The same, for a row that `append` adds to the earlier ones. Its size is checked only afterwards.
    pub fn bytes_with(&mut self, append: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
        let before = self.values.len();
        append(&mut self.values)?;
        self.room.take((self.values.len() - before) as u64)?;
        self.bytes(&[])
    }

    pub fn items(&mut self) -> Result<&mut Self> {
        if let Kind::List(..) = self.of.kind { Ok(&mut self.parts[0]) } else { Err(unexpected()) }
    }

    /// Adds a row whose items end at this count of all items.
    pub fn end_list(&mut self, end: u64) -> Result<()> {
        self.room.take(8)?;
        self.ends.extend(end.to_le_bytes());
        self.rows += 1;
        Ok(())
    }

    /// Ends `rows` rows of a struct. The fields that were given nothing are null in them.
    pub fn end_struct(&mut self, rows: u64) -> Result<()> {
        self.rows += rows;
        self.parts.iter_mut().try_for_each(|field| match self.rows.checked_sub(field.rows) {
            Some(0) => Ok(()),
            Some(missing) => field.nulls(missing),
            None => Err(bad!("a field comes twice")),
        })
    }

    pub fn finish(self) -> Decoded {
        fn collect(column: Column<'_>, buffers: &mut Vec<Vec<u8>>) {
            buffers.extend([column.valid, column.ends, column.values]);
            for part in column.parts {
                collect(part, buffers);
            }
        }
        let mut buffers = Vec::new();
        collect(self, &mut buffers);
        Decoded::new(buffers)
    }
}
