//! The documents of some consecutive blocks of one file.
//!
//! Its entry in the cache has two pieces. The *body* is all ids and then, if there are any, all labels,
//! in [frames]. The *summary* is what stays in memory.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;
use xxhash_rust::xxh3::Xxh3;

use super::{IDS, IGNORED, LABELS, Length, Lengths, encoder::Numbers, frames};
use crate::{
    cache::Key,
    error::{Result, bad},
    number,
    store::Object,
};

pub const BODY: u32 = 0;
pub const SUMMARY: u32 = 1;
const ID: usize = size_of::<i32>();

#[derive(Deserialize, Serialize)]
pub struct Summary {
    /// Of every row.
    pub lengths: Lengths,
    pub tokens: u64,
    pub dtype: DType,
    /// The tokens whose label is ignored, if there are labels.
    pub ignored: Option<Vec<Range<u64>>>,
    /// Of each block's documents. They go into the fingerprint, and so are a stored format.
    pub digests: Vec<u64>,
}

impl Summary {
    pub fn seal(&self) -> u64 {
        self.digests.iter().fold(self.tokens, |all, &own| shardfeed_proto::mix::mix(all, own))
    }

    /// Of the body.
    pub fn bytes(&self) -> u64 {
        let arrays = 1 + u64::from(self.ignored.is_some());
        frames::extent(0..arrays * self.tokens * self.dtype.size() as u64).end
    }
}

#[derive(Clone, Copy)]
pub enum Place {
    Cache(Key),
    /// In a local token file, after a header of so many bytes.
    File(u64),
}

pub struct Segment {
    /// Of the index of rows.
    pub blocks: Range<usize>,
    pub place: Place,
    pub summary: Summary,
    pub seal: u64,
}

impl Segment {
    pub fn new(blocks: Range<usize>, place: Place, summary: Summary) -> Self {
        Self { blocks, place, seal: summary.seal(), summary }
    }

    /// Which of its numbers are the labels of these tokens, unless its ids serve as labels.
    pub fn labels(&self, tokens: Range<u64>) -> Option<Range<u64>> {
        let all = self.summary.tokens;
        self.summary.ignored.as_ref().map(|_| all + tokens.start..all + tokens.end)
    }

    pub fn has_label(&self, tokens: Range<u64>) -> bool {
        let ignored = self.summary.ignored.as_deref().unwrap_or_default();
        let around = ignored.get(ignored.partition_point(|it| it.end < tokens.end));
        !tokens.is_empty() && around.is_none_or(|it| it.start > tokens.start)
    }

    fn bytes(&self, numbers: Range<u64>) -> Range<u64> {
        let size = self.summary.dtype.size() as u64;
        numbers.start * size..numbers.end * size
    }

    /// What has to be read for these numbers.
    pub fn extent(&self, numbers: Range<u64>) -> Range<u64> {
        let bytes = self.bytes(numbers);
        match self.place {
            Place::Cache(_) => frames::extent(bytes),
            Place::File(header) => header + bytes.start..header + bytes.end,
        }
    }

    /// Writes these numbers as int64. `scratch` is only there to be used again.
    pub fn read(
        &self,
        (object, numbers): (&Object, Range<u64>),
        scratch: &mut Vec<u8>,
        mut into: &mut [u8],
    ) -> Result<()> {
        let (extent, dtype) = (self.extent(numbers.clone()), self.summary.dtype);
        let size = (extent.end - extent.start) as usize;
        scratch.resize(scratch.len().max(size), 0);
        object.fill(&mut [(extent.start, &mut scratch[..size])])?;
        if let Place::Cache(_) = self.place {
            return frames::read(&scratch[..size], self.bytes(numbers), self.seal, |part| {
                let target = into.split_off_mut(..part.len() / dtype.size() * size_of::<i64>());
                number::convert(dtype, part, DType::INT64, target.expect("it has room for all"))
            });
        }
        number::convert(dtype, &scratch[..size], DType::INT64, into)?;
        match into.as_chunks().0.iter().fold(0, |all, id| all | i64::from_le_bytes(*id)) {
            0.. => Ok(()),
            _ => Err(bad!("it has a negative id; check dtype")),
        }
    }
}

/// Collects documents one by one, as int32.
#[derive(Default)]
pub struct Builder {
    lengths: Lengths,
    ids: Vec<u8>,
    /// Up to the last document that has its own.
    labels: Option<Vec<u8>>,
    /// Where the next document starts in `ids`, and where the block did.
    document: usize,
    block: usize,
    digest: Xxh3,
    digests: Vec<u64>,
}

fn numbers(bytes: &[u8]) -> impl Iterator<Item = i32> {
    bytes.as_chunks().0.iter().map(|number| i32::from_le_bytes(*number))
}

fn narrow(name: &str, (dtype, bytes): Numbers<'_>) -> Result<Vec<u8>> {
    let mut narrow = vec![0; bytes.len() / dtype.size() * ID];
    number::convert(dtype, bytes, DType::INT32, &mut narrow)
        .map_err(|_| bad!("one of its {name} does not fit in int32"))?;
    Ok(narrow)
}

impl Builder {
    /// Adds to the document at hand.
    pub fn extend(&mut self, ids: impl Iterator<Item = u32>) {
        self.ids.extend(ids.flat_map(u32::to_le_bytes));
    }

    /// Adds a whole document.
    pub fn add(&mut self, ids: Numbers<'_>, labels: Option<Numbers<'_>>) -> Result<()> {
        self.ids.extend(narrow(IDS, ids)?);
        self.end(labels.map(|labels| narrow(LABELS, labels)).transpose()?)
    }

    pub fn end(&mut self, labels: Option<Vec<u8>>) -> Result<()> {
        let ids = &self.ids[self.document..];
        if let Some(id) = numbers(ids).min().filter(|id| *id < 0) {
            return Err(bad!("one of its {IDS} is {id}, and ids are from 0 to {}", i32::MAX));
        }
        if let Some(own) = labels {
            if own.len() != ids.len() {
                return Err(bad!(
                    "it has {} {IDS}, but {} {LABELS}",
                    ids.len() / ID,
                    own.len() / ID
                ));
            }
            if let Some(label) = numbers(&own).find(|&label| label < 0 && label != IGNORED) {
                return Err(bad!("one of its {LABELS} is {label}, and only {IGNORED} is ignored"));
            }
            self.digest.update(&own);
            let all = self.labels.get_or_insert_default();
            all.extend(&self.ids[all.len()..self.document]);
            all.extend(own);
        }
        let tokens = (ids.len() / ID) as u64;
        self.digest.update(&tokens.to_le_bytes());
        self.lengths.push(Length::Tokens(tokens));
        self.document = self.ids.len();
        Ok(())
    }

    /// In place of the document at hand.
    pub fn skip(&mut self, length: Length) {
        self.ids.truncate(self.document);
        self.digest.update(&u64::MAX.to_le_bytes());
        self.lengths.push(length);
    }

    /// Returns the block's digest.
    pub fn end_block(&mut self) -> u64 {
        self.digest.update(&self.ids[self.block..]);
        let digest = std::mem::take(&mut self.digest).digest();
        self.block = self.ids.len();
        self.digests.push(digest);
        digest
    }

    /// With the body.
    pub fn finish(self) -> (Summary, Vec<u8>) {
        let Self { lengths, mut ids, labels, digests, .. } = self;
        let (tokens, mut dtype, mut ignored) = ((ids.len() / ID) as u64, DType::INT32, None);
        if let Some(mut labels) = labels {
            labels.extend(&ids[labels.len()..]);
            let ranges: &mut Vec<Range<u64>> = ignored.insert(Vec::new());
            for (_, token) in numbers(&labels).zip(0..).filter(|(label, _)| *label == IGNORED) {
                match ranges.last_mut().filter(|last| last.end == token) {
                    Some(last) => last.end += 1,
                    None => ranges.push(token..token + 1),
                }
            }
            ids.extend(labels);
        } else if numbers(&ids).fold(0, |all, id| all | id) <= u16::MAX.into() {
            let narrow: Vec<_> = numbers(&ids).map(|id| (id as u16).to_le_bytes()).collect();
            ids = narrow.into_flattened();
            dtype = DType::UINT16;
        }
        let summary = Summary { lengths, tokens, dtype, ignored, digests };
        let body = frames::write(&ids, summary.seal());
        (summary, body)
    }
}
