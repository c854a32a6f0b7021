//! What a token file says of itself: in a header, or in the index beside it.

use std::io::Read;

use shardfeed_proto::DType;

use super::numpy;
use crate::{
    error::{Result, bad, usage},
    outline::Input,
    store::Object,
};

const MAGIC: &[u8] = b"MMIDIDX\0\0";
/// The bytes before the lengths in Megatron's index, and in fairseq's.
const HEADER: u64 = 34;
const FAIRSEQ_HEADER: u64 = 26;

pub struct Stated {
    /// Who says so, for messages.
    by: &'static str,
    pub dtype: DType,
    pub header_bytes: u64,
    tokens: Option<u64>,
}

impl Stated {
    /// A warning, if the options say otherwise.
    pub fn conflict(&self, dtype: DType, header_bytes: u64) -> Option<String> {
        let is_within_tokens = header_bytes >= self.header_bytes;
        (dtype != self.dtype || !is_within_tokens).then(|| {
            format!(
                "{} says that it has {} from byte {} on, but it is read as {} from byte \
                 {header_bytes} on; leave out dtype to read it as it says",
                self.by,
                self.dtype.name(),
                self.header_bytes,
                dtype.name()
            )
        })
    }

    /// That the file is as long as it says, and that nothing speaks against it.
    pub fn check(&self, input: &Input<'_>) -> Result<()> {
        let Self { by, dtype, header_bytes, tokens } = *self;
        if ![0, header_bytes].contains(&input.options.header_bytes) {
            return Err(usage!(
                "{by} says that its tokens start at byte {header_bytes}; leave out header_bytes"
            ));
        }
        let found = input.object.size.saturating_sub(header_bytes) / dtype.size() as u64;
        match tokens {
            Some(tokens) if tokens != found => Err(bad!(
                "{by} says that it has {tokens} tokens, but it has {found}, so it is truncated or was written to since"
            )),
            _ => Ok(()),
        }
    }
}

pub fn read(input: &Input<'_>) -> Result<Option<Stated>> {
    let head = input.object.head(12)?;
    if head.starts_with(b"\x93NUMPY") {
        return of_npy(input.object).map(Some);
    }
    if let Some(stated) = of_llm_c(&head) {
        return Ok(Some(stated));
    }
    let index = input.beside("idx")?;
    index.map_or(Ok(None), |index| of_index(&index).map_err(|error| error.at("its .idx file")))
}

fn of_npy(file: &Object) -> Result<Stated> {
    let array = numpy::array(file.cursor(0..file.size), 0)?;
    match array.tensor().filter(|view| view.text.is_none() && !view.big_endian) {
        Some(view) if view.dimensions.len() == 1 => Ok(Stated {
            by: "its .npy header",
            dtype: view.dtype,
            header_bytes: view.offset,
            tokens: Some(view.dimensions[0].0),
        }),
        _ => Err(usage!(
            "seq_len needs a little-endian vector of numbers, and this array is not one"
        )),
    }
}

/// 256 numbers of int32: one for the format, its version, and the count of tokens.
fn of_llm_c(head: &[u8]) -> Option<Stated> {
    let numbers: Vec<_> =
        head.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect();
    let (name, tokens) = match numbers[..] {
        [20_240_520, 1, tokens] => ("uint16", tokens),
        [20_240_801, 7, tokens] => ("uint32", tokens),
        _ => return None,
    };
    let (dtype, tokens) = (DType::from_name(name)?, Some(tokens.into()));
    Some(Stated { by: "its llm.c header", dtype, header_bytes: 1024, tokens })
}

/// For the fuzzer.
pub fn read_token_index(bytes: &[u8]) -> Result<()> {
    let index = bytes.to_vec().into();
    of_index(&index)?.map_or(Ok(()), |stated| documents(&index, stated.dtype, &mut drop).map(drop))
}

/// Megatron's has a magic text, a version, the type's code, and the counts of sequences and of
/// documents. Then come an int32 length and an int64 offset for each sequence, and an int64 for each
/// document. fairseq's starts alike, and has no documents.
fn of_index(index: &Object) -> Result<Option<Stated>> {
    let number = |offset, bytes| next(&mut index.cursor(offset..index.size), bytes);
    if index.head(9)? != MAGIC {
        return Ok(None);
    }
    // The two disagree on 6 and 7, which are floating-point types.
    let name = match (number(9, 8)?, number(17, 1)?) {
        (1, code @ 1..=5) => ["uint8", "int8", "int16", "int32", "int64"][code as usize - 1],
        (1, code @ 8..=10) => ["uint16", "uint32", "uint64"][code as usize - 8],
        (version, code) => {
            return Err(usage!("its version {version} or its type {code} is unknown; pass dtype"));
        }
    };
    let dtype = DType::from_name(name).expect("it is a type");
    let (sequences, documents) = (number(18, 8)?, number(26, 8).unwrap_or(0));
    let size = u128::from(HEADER) + 12 * u128::from(sequences) + 8 * u128::from(documents);
    let mut tokens = None;
    if sequences > 0 && size <= index.size.into() {
        let last_length = number(HEADER + 4 * (sequences - 1), 4)?;
        let last_offset = number(HEADER + 12 * sequences - 8, 8)?;
        tokens = Some((last_offset / dtype.size() as u64).saturating_add(last_length));
    }
    Ok(Some(Stated { by: "its .idx file", dtype, header_bytes: 0, tokens }))
}

fn next(from: &mut impl Read, bytes: usize) -> Result<u64> {
    let mut number = [0; 8];
    from.read_exact(&mut number[..bytes])?;
    Ok(u64::from_le_bytes(number))
}

/// Gives `each` the length of every document. Returns false if the index is of no known kind.
pub fn documents(index: &Object, dtype: DType, each: &mut dyn FnMut(u64)) -> Result<bool> {
    if index.head(9)? != MAGIC {
        return Ok(false);
    }
    let from = |offset: u64| index.cursor(offset.min(index.size)..index.size).greedy();
    let sequences = next(&mut from(18), 8)?.min(index.size);
    let is_fairseq = index.size == FAIRSEQ_HEADER + 12 * sequences;
    let header = if is_fairseq { FAIRSEQ_HEADER } else { HEADER };
    let [mut lengths, mut offsets, mut ends] = [0, 4, 12].map(|it| from(header + it * sequences));
    let count = if is_fairseq { sequences } else { next(&mut from(FAIRSEQ_HEADER), 8)? };
    let (mut sequence, mut tokens) = (0, 0);
    for number in 0..count {
        let (end, start) = (if is_fairseq { number + 1 } else { next(&mut ends, 8)? }, tokens);
        if !(sequence..=sequences).contains(&end) {
            return Err(bad!("its documents are out of order"));
        }
        for _ in std::mem::replace(&mut sequence, end)..end {
            if next(&mut offsets, 8)? != tokens * dtype.size() as u64 {
                return Err(bad!("its sequences do not follow each other as {}", dtype.name()));
            }
            tokens += next(&mut lengths, 4)?;
        }
        // Megatron lists the start of the first too.
        if end > 0 {
            each(tokens - start);
        }
    }
    Ok(true)
}
