//! Puts the responses of one read together into batches.

use std::{collections::HashMap, sync::Arc};

use shardfeed_proto::{
    copy, layout,
    v1::{self, Failure, Skipped},
};

use crate::{
    Batch, Error, Payload,
    memory::{Lent, Recycler},
};

/// One step's batch, and the failures of the samples left out of it.
#[derive(Debug)]
pub struct Delivery {
    /// `None` if all were left out.
    pub batch: Option<Batch>,
    pub skipped: Vec<Failure>,
    /// As the server has sent it: only the lanes that have moved.
    pub moved: Option<Box<v1::Bookmark>>,
}

pub struct Assembler {
    recycler: Arc<Recycler>,
    /// The batch that has begun, and how many of its bytes have come.
    partial: Option<(v1::Batch, Payload, usize)>,
    skipped: HashMap<u64, Vec<Failure>>,
}

impl Assembler {
    pub fn new(recycler: Arc<Recycler>) -> Self {
        Self { recycler, partial: None, skipped: HashMap::new() }
    }

    /// The bytes that the batch at hand still lacks.
    pub fn to_come(&self) -> usize {
        self.partial.as_ref().map_or(0, |(_, payload, filled)| payload.len() - filled)
    }

    pub fn skip(&mut self, skipped: Skipped) {
        self.skipped.entry(skipped.index).or_default().extend(skipped.failure);
    }

    /// Starts a batch, in place of any unfinished one. Returns as [`add`](Self::add) does.
    pub fn begin(&mut self, mut header: v1::Batch) -> Result<Option<(u64, Delivery)>, Error> {
        let data = std::mem::take(&mut header.data);
        self.begin_with(header, &data)
    }

    /// As [`begin`](Self::begin), for a batch that comes whole in a worker's own buffer.
    pub fn borrow(
        &mut self,
        header: v1::Batch,
        bytes: Box<dyn Lent>,
    ) -> Result<Option<(u64, Delivery)>, Error> {
        match self.recycler.keep(bytes) {
            Ok(payload) => {
                self.partial = Some((header, payload, 0));
                self.advance(usize::MAX)
            }
            Err(bytes) => self.begin_with(header, &bytes),
        }
    }

    fn begin_with(
        &mut self,
        header: v1::Batch,
        data: &[u8],
    ) -> Result<Option<(u64, Delivery)>, Error> {
        self.partial = None;
        let payload = self.recycler.payload(header.size as usize).map_err(|error| {
            Error::Other(format!("there is no room for a batch of {} bytes: {error}", header.size))
        })?;
        self.partial = Some((header, payload, 0));
        self.add(data)
    }

    /// Once the batch is whole, returns it with its index in the read.
    pub fn add(&mut self, chunk: &[u8]) -> Result<Option<(u64, Delivery)>, Error> {
        let stray = || Error::Other("the server sent bytes that belong to no batch".into());
        let (_, payload, filled) = self.partial.as_mut().ok_or_else(stray)?;
        if chunk.len() > payload.len() - *filled {
            return Err(stray());
        }
        copy::fill(payload, *filled, chunk);
        self.advance(chunk.len())
    }

    fn advance(&mut self, bytes: usize) -> Result<Option<(u64, Delivery)>, Error> {
        let whole = self.partial.take_if(|(_, payload, filled)| {
            *filled += bytes;
            *filled >= payload.len()
        });
        let Some((header, payload, _)) = whole else { return Ok(None) };

        let mut batch = None;
        if header.samples > 0 {
            let root = layout::decode(&payload, header.layout_offset)
                .map_err(|error| Error::Other(error.to_string()))?;
            batch = Some(Batch {
                samples: header.samples,
                slowest: header.slowest,
                root: root.into(),
                payload,
            });
        }
        let skipped = self.skipped.remove(&header.index).unwrap_or_default();
        Ok(Some((header.index, Delivery { batch, skipped, moved: header.bookmark })))
    }
}
