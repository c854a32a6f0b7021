//! The wanted chunks of a large row group, one after the other, read as their pages are asked for.

use std::{
    io::{self, Read},
    ops::Range,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use parquet::{
    errors::ParquetError,
    file::reader::{ChunkReader, Length},
};

use super::Chunk;
use crate::{
    activity,
    error::{Error, Result, bad},
    store::Opener,
};

/// What all columns together read ahead, and the least that one does.
const AHEAD: u64 = 32 << 20;
const LEAST_AHEAD: u64 = 16 << 10;

#[derive(Clone)]
pub struct Paged(Arc<Mutex<State>>);

struct State {
    open: Opener,
    columns: Vec<Column>,
    /// The library would pass it on as text, and a store's fault would become the file's.
    failure: Option<Error>,
}

struct Column {
    /// Among the chunks.
    place: Range<u64>,
    /// In the file.
    start: u64,
    buffer: Bytes,
    buffered_from: u64,
}

impl Paged {
    pub fn new(open: Opener, chunks: &[Chunk]) -> Self {
        let mut end = 0;
        let column = |&Chunk { start, size, .. }: &Chunk| {
            end += size;
            Column { place: end - size..end, start, buffer: Bytes::new(), buffered_from: 0 }
        };
        let columns = chunks.iter().map(column).collect();
        Self(Arc::new(Mutex::new(State { open, columns, failure: None })))
    }

    pub fn failure(&self) -> Option<Error> {
        self.0.lock().ok()?.failure.take()
    }

    /// At least so many bytes from this offset on.
    fn at(&self, offset: u64, least: u64) -> Result<Bytes> {
        let state = &mut *self.0.lock().expect("a panic ends the read");
        let step = (AHEAD / state.columns.len() as u64).max(LEAST_AHEAD);
        let index = state.columns.partition_point(|column| column.place.end <= offset);
        let column = state.columns.get_mut(index).filter(|it| least <= it.place.end - offset);
        let column = column.ok_or_else(|| bad!("a page lies outside of its column"))?;
        let end = column.buffered_from + column.buffer.len() as u64;
        if offset < column.buffered_from || offset + least > end {
            let start = column.start + offset - column.place.start;
            let bytes = step.max(least).min(column.place.end - offset);
            let read = (state.open)().and_then(|object| object.read(start, bytes));
            column.buffer = read.inspect_err(|error| state.failure = Some(error.clone()))?.into();
            column.buffered_from = offset;
            activity::scanned(column.buffer.len() as u64);
        }
        Ok(column.buffer.slice((offset - column.buffered_from) as usize..))
    }
}

impl Length for Paged {
    fn len(&self) -> u64 {
        self.0.lock().ok().and_then(|state| Some(state.columns.last()?.place.end)).unwrap_or(0)
    }
}

impl ChunkReader for Paged {
    type T = Onward;

    fn get_read(&self, start: u64) -> Result<Onward, ParquetError> {
        Ok(Onward(self.clone(), start))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if length == 0 {
            return Ok(Bytes::new());
        }
        Ok(self.at(start, length as u64).map_err(io::Error::from)?.slice(..length))
    }
}

/// With its offset.
pub struct Onward(Paged, u64);

impl Read for Onward {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = (&self.0.at(self.1, 1)?[..]).read(into)?;
        self.1 += count as u64;
        Ok(count)
    }
}
