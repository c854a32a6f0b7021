//! Arrow IPC files and streams. A block is a record batch.
//!
//! Neither form lists its batches' lengths, so indexing reads the header of each message.

use std::{collections::HashMap, mem, path::Path, sync::Arc};

use arrow_buffer::Buffer;
use arrow_ipc::{
    Endianness, Message,
    convert::try_fb_to_schema,
    reader::{read_dictionary, read_footer_length, read_record_batch},
};
use arrow_schema::{DataType, Schema};
use serde::{Deserialize, Serialize};

use super::{
    Sink,
    types::{self, Leaf},
};
use crate::{
    column::{Column, unexpected},
    error::{Error, Result, bad, truncated},
    limits::{self, Allowance},
    outline::{Access, Certainty, Contents, Cut, FormatReader, Input, Outline},
    store::Object,
};

pub struct Arrow;

impl FormatReader for Arrow {
    const EXTENSIONS: &[&str] = &["arrow", "feather", "ipc"];
    const ACCESS: Access = Access::InPlace;
    type Contents = Headers;

    fn outline(input: &Input<'_>) -> Result<Outline<Headers>> {
        outline(input)
    }

    /// Hugging Face's `map` leaves its results beside a saved dataset.
    fn certainty(path: &Path) -> Certainty {
        let is_cached =
            path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b"cache-");
        if is_cached { Certainty::Doubtful } else { Certainty::Sure }
    }
}

/// The header of the schema's message, and where the dictionaries lie.
#[derive(Deserialize, Serialize)]
pub struct Headers {
    schema: Arc<[u8]>,
    dictionaries: Vec<Dictionary>,
}

impl Contents for Headers {
    fn decode(&self, input: &Input<'_>, cut: &Cut, into: &mut Column<'_>) -> Result<()> {
        read(input, &self.schema, &self.dictionaries, cut, &mut |batch| {
            super::append(batch, into)?;
            into.end_struct(batch.num_rows() as u64)
        })
    }

    fn common(&mut self) -> Option<&mut Arc<[u8]>> {
        Some(&mut self.schema)
    }
}

#[derive(Deserialize, Serialize)]
struct Dictionary {
    offset: u64,
    /// The offsets of the batches that it serves. In a stream, a later one may take its place.
    serves: std::ops::Range<u64>,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    bad!("it is not an Arrow IPC file, or is damaged: {}", cause.to_string().trim_end())
}

/// A message's header, and where its body lies.
struct Envelope {
    header: Vec<u8>,
    body: std::ops::Range<u64>,
}

impl Envelope {
    /// `None` at the end of a stream.
    fn read(object: &Object, mut offset: u64) -> Result<Option<Self>> {
        if offset == object.size {
            return Ok(None);
        }
        let prefix = object.read(offset, 8.min(object.size.saturating_sub(offset)).max(4))?;
        // Before version 0.15 the length had no marker before it.
        let length = prefix.strip_prefix(&[0xff; 4]).inspect(|_| offset += 4).unwrap_or(&prefix);
        let length = u32::from_le_bytes(*length.first_chunk().ok_or_else(truncated)?).into();
        if length == 0 {
            return Ok(None);
        }
        limits::check_piece("a header", length).map_err(damaged)?;
        let header = object.read(offset + 4, length)?;
        let size = arrow_ipc::root_as_message(&header).map_err(damaged)?.bodyLength() as u64;
        Ok(Some(Self { header, body: object.range(offset + 4 + length, size)? }))
    }

    fn at(object: &Object, offset: u64) -> Result<Self> {
        Self::read(object, offset)?.ok_or_else(truncated)
    }

    fn message(&self) -> Message<'_> {
        arrow_ipc::root_as_message(&self.header).expect("it was verified when it was read")
    }

    fn body(&self, object: &Object) -> Result<Buffer> {
        Ok(Buffer::from_vec(object.read(self.body.start, self.body.end - self.body.start)?))
    }

    /// Its decoded size, once that is found within the limit. A compressed buffer starts with its own.
    fn weigh(&self, input: &Input<'_>, batch: arrow_ipc::RecordBatch<'_>) -> Result<u64> {
        let stored = self.body.end - self.body.start;
        let buffers =
            batch.buffers().filter(|_| batch.compression().is_some()).into_iter().flatten();
        let starts =
            buffers.filter(|buffer| buffer.length() >= 8).map(|buffer| buffer.offset() as u64);
        let mut sizes: Vec<_> =
            starts.map(|start| (self.body.start.saturating_add(start), [0; 8])).collect();
        sizes.iter().try_for_each(|&(start, _)| input.object.range(start, 8).map(drop))?;
        input.object.fill(
            &mut sizes.iter_mut().map(|(at, size)| (*at, &mut size[..])).collect::<Vec<_>>(),
        )?;
        let inflated = sizes.iter().map(|(_, size)| i64::from_le_bytes(*size).max(0) as u64);
        let longest = batch.nodes().into_iter().flatten().map(|node| node.length() as u64).max();
        let weight = inflated.fold(0, u64::saturating_add).max(stored);
        let weight = weight.max(batch.length() as u64).max(longest.unwrap_or(0));
        Allowance::of_block(stored, input.options.shuffle_window).check(weight).map(|()| weight)
    }
}

fn parse_schema(header: &[u8]) -> Result<Schema> {
    let schema = arrow_ipc::root_as_message(header).map_err(damaged)?.header_as_schema();
    let schema = schema.ok_or_else(|| damaged("it starts with no schema"))?;
    if schema.endianness() != Endianness::Little {
        return Err(bad!("it is big-endian, which cannot be read"));
    }
    Ok(try_fb_to_schema(schema)?)
}

/// Where the messages after the schema lie.
enum Messages {
    /// A file lists their offsets.
    Listed(std::vec::IntoIter<u64>),
    /// In a stream each follows the last, and this is the offset of the next.
    Stream(u64),
}

impl Messages {
    /// The next message, and its offset.
    fn next(&mut self, object: &Object) -> Result<Option<(u64, Envelope)>> {
        match self {
            Self::Listed(offsets) => {
                offsets.next().map(|offset| Ok((offset, Envelope::at(object, offset)?))).transpose()
            }
            Self::Stream(next) => match Envelope::read(object, *next)? {
                Some(envelope) => Ok(Some((mem::replace(next, envelope.body.end), envelope))),
                // Its end marker has 8 bytes.
                None if object.size - *next <= 8 => Ok(None),
                None => Err(damaged(format_args!(
                    "it goes on after the end of its stream at byte {next}"
                ))),
            },
        }
    }
}

/// The header of the schema's message, and the other messages.
fn front(object: &Object) -> Result<(Vec<u8>, Messages)> {
    let head = object.head(72)?;
    let Some(padded) = head.strip_prefix(b"ARROW1") else {
        let first = Envelope::at(object, 0)?;
        return Ok((first.header, Messages::Stream(first.body.end)));
    };
    let tail = object.tail(10)?.try_into().ok().and_then(|tail| read_footer_length(tail).ok());
    let length = tail.ok_or_else(|| bad!("it is truncated: it has no footer"))? as u64;
    limits::check_piece("its footer", length)?;
    let bytes = object.read(object.size.saturating_sub(10 + length), length)?;
    let footer = arrow_ipc::root_as_footer(&bytes).map_err(damaged)?;
    let blocks = [footer.dictionaries(), footer.recordBatches()].into_iter().flatten().flatten();
    let offsets: Vec<_> = blocks.map(|block| block.offset() as u64).collect();

    let start = (6 + padded.iter().take_while(|&&byte| byte == 0).count() as u64) / 8 * 8;
    let header = match Envelope::at(object, start) {
        Ok(first) => first.header,
        // Polars writes this header with no length before it.
        Err(Error::Bad(_)) => {
            let end = offsets.iter().min().map_or(object.size, |&first| first);
            object.read(start, end.saturating_sub(start).min(limits::PIECE))?
        }
        Err(error) => return Err(error),
    };
    Ok((header, Messages::Listed(offsets.into_iter())))
}

/// Takes the nodes of a column, and notes what they say of its leaves.
fn note(
    arrow: &DataType,
    nodes: &mut dyn Iterator<Item = &arrow_ipc::FieldNode>,
    mut nulls: bool,
    leaf: &mut dyn FnMut(u64, bool),
) -> Result<()> {
    let node = nodes.next().ok_or_else(|| damaged("a batch lacks a column"))?;
    nulls |= node.null_count() > 0;
    match &types::parts(arrow)[..] {
        [] => leaf(node.length() as u64, nulls),
        parts => parts.iter().try_for_each(|part| note(part, nodes, nulls, leaf))?,
    }
    Ok(())
}

fn outline(input: &Input<'_>) -> Result<Outline<Headers>> {
    let (head, mut messages) = front(input.object)?;
    let arrow = parse_schema(&head)?;
    let (mut leaves, mut cuts) = (Vec::<Leaf>::new(), Vec::new());
    let (mut dictionaries, mut live) =
        (Vec::<Dictionary>::new(), HashMap::<i64, Vec<usize>>::new());
    while let Some((offset, envelope)) = messages.next(input.object)? {
        let message = envelope.message();
        if let Some(dictionary) = message.header_as_dictionary_batch() {
            envelope
                .weigh(input, dictionary.data().ok_or_else(|| damaged("a dictionary is empty"))?)?;
            let earlier = live.entry(dictionary.id()).or_default();
            if !dictionary.isDelta() {
                earlier.drain(..).for_each(|index| dictionaries[index].serves.end = offset);
            }
            earlier.push(dictionaries.len());
            let first = match messages {
                Messages::Listed(_) => 0,
                Messages::Stream(_) => offset,
            };
            dictionaries.push(Dictionary { offset, serves: first..u64::MAX });
            continue;
        }
        let batch = message
            .header_as_record_batch()
            .ok_or_else(|| damaged("a message is not a record batch"))?;
        let (rows, weight) = (batch.length() as u64, envelope.weigh(input, batch)?);
        if rows == 0 {
            continue;
        }
        let (mut nodes, mut index) = (batch.nodes().into_iter().flatten(), 0);
        for field in arrow.fields() {
            let wanted = input.options.wants(field.name());
            note(field.data_type(), &mut nodes, false, &mut |values, nulls| {
                if wanted {
                    leaves.resize(leaves.len().max(index + 1), Leaf::default());
                    leaves[index].note_block(rows, values, nulls);
                    index += 1;
                }
            })?;
        }
        cuts.push(Cut::new(rows, weight, offset..envelope.body.end));
    }

    let probe = |cut: &Cut, sink: Sink<'_>| read(input, &head, &dictionaries, cut, sink);
    let (schema, unwanted) = super::row_type(input, &arrow, leaves, &cuts, probe)?;
    Ok(Outline {
        warnings: super::warnings(input, &arrow),
        schema,
        unwanted,
        cuts,
        contents: Headers { schema: head.into(), dictionaries },
    })
}

fn read(
    input: &Input<'_>,
    schema: &[u8],
    dictionaries: &[Dictionary],
    cut: &Cut,
    sink: Sink<'_>,
) -> Result<()> {
    let (schema, mut values) = (Arc::new(parse_schema(schema)?), HashMap::new());
    for dictionary in dictionaries.iter().filter(|own| own.serves.contains(&cut.range.start)) {
        let envelope = Envelope::at(input.object, dictionary.offset)?;
        let (message, body) = (envelope.message(), envelope.body(input.object)?);
        let batch = message.header_as_dictionary_batch().ok_or_else(unexpected)?;
        read_dictionary(&body, batch, &schema, &mut values, &message.version())?;
    }
    let envelope = Envelope::at(input.object, cut.range.start)?;
    let (message, body) = (envelope.message(), envelope.body(input.object)?);
    let batch = message.header_as_record_batch().ok_or_else(unexpected)?;
    let wanted = super::projection(input, &schema);
    sink(&read_record_batch(&body, batch, schema, &values, Some(&wanted), &message.version())?)
}
