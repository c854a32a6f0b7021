//! The responses to a `Read` call, without a copy of their chunks.
//!
//! tonic joins the frames of a message in a buffer before it decodes it. A chunk needs no joining,
//! since its parts can be added to the batch one by one. So those are taken out of the body, and tonic
//! gets an empty chunk in the place of each.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use hyper::body::{Body, Frame};
use shardfeed_proto::{
    CHUNK_KEY, VERSION_HEADER,
    v1::{ReadRequest, ReadResponse, feed_service_client::FeedServiceClient, read_response::Kind},
};
use tonic::{Request, Status, Streaming};
use tower::ServiceExt;

use crate::dial::Channel;

/// Before each message, gRPC has a flag for compression and the length.
const PREFIX: usize = 5;
const EMPTY_CHUNK: &[u8] = &[0, 0, 0, 0, 2, CHUNK_KEY, 0];

pub struct Responses {
    /// Its server is of release 0.1.
    pub is_old: bool,
    messages: Streaming<ReadResponse>,
    /// One for each empty chunk that tonic has been given, however far it reads ahead.
    taken_out: Arc<Mutex<VecDeque<Bytes>>>,
}

impl Responses {
    pub async fn call(channel: Channel, request: Request<ReadRequest>) -> Result<Self, Status> {
        let taken_out = Arc::<Mutex<VecDeque<Bytes>>>::default();
        let shared = taken_out.clone();
        let channel = channel.map_response(move |response| {
            response.map(|body| Sifted { body, sieve: Sieve::default(), taken_out: shared })
        });
        let response = FeedServiceClient::new(channel).read(request).await?;
        let is_old = !response.metadata().contains_key(VERSION_HEADER);
        Ok(Self { is_old, messages: response.into_inner(), taken_out })
    }

    pub async fn next(&mut self) -> Result<Option<ReadResponse>, Status> {
        let mut response = self.messages.message().await?;
        if let Some(ReadResponse { kind: Some(Kind::Chunk(chunk)) }) = &mut response
            && chunk.is_empty()
        {
            *chunk = self.taken_out.lock().unwrap().pop_front().unwrap_or_default();
        }
        Ok(response)
    }
}

struct Sifted {
    body: tonic::body::Body,
    sieve: Sieve,
    taken_out: Arc<Mutex<VecDeque<Bytes>>>,
}

impl Body for Sifted {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let data = loop {
            match self.sieve.next() {
                Some(Piece::Other(bytes)) => break bytes,
                Some(Piece::OfChunk(bytes)) => {
                    self.taken_out.lock().unwrap().push_back(bytes);
                    break Bytes::from_static(EMPTY_CHUNK);
                }
                None => {}
            }
            let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?;
            match frame.map(Frame::into_data) {
                Some(Ok(data)) => self.sieve.rest = data,
                trailers => return Poll::Ready(trailers.and_then(Result::err).map(Ok)),
            }
        };
        Poll::Ready(Some(Ok(Frame::data(data))))
    }
}

enum Piece {
    OfChunk(Bytes),
    Other(Bytes),
}

/// Cuts frames at the ends of messages.
#[derive(Default)]
struct Sieve {
    rest: Bytes,
    /// As much of a prefix as has come, if a frame has ended within it.
    prefix: Vec<u8>,
    /// The bytes that the message still lacks.
    left: usize,
    in_chunk: bool,
}

impl Iterator for Sieve {
    type Item = Piece;

    fn next(&mut self) -> Option<Piece> {
        let mut size = 0;
        if self.left == 0 {
            let chunk = chunk_at(&self.rest).filter(|_| self.prefix.is_empty());
            self.in_chunk = chunk.is_some();
            if let Some((head, length)) = chunk {
                self.rest.advance(head);
                self.left = length;
            } else {
                size = self.rest.len().min(PREFIX - self.prefix.len());
                self.prefix.extend(&self.rest[..size]);
                if let [_, a, b, c, d] = self.prefix[..] {
                    self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                    self.prefix.clear();
                }
            }
        }
        let content = self.left.min(self.rest.len() - size);
        self.left -= content;
        let piece = Some(self.rest.split_to(size + content)).filter(|piece| !piece.is_empty())?;
        Some(if self.in_chunk { Piece::OfChunk(piece) } else { Piece::Other(piece) })
    }
}

/// If these bytes start a message that is a chunk and nothing else: its head's size, and its own.
fn chunk_at(bytes: &[u8]) -> Option<(usize, usize)> {
    let &[0, a, b, c, d, CHUNK_KEY, ref after_key @ ..] = bytes else { return None };
    let mut content = after_key;
    let length = prost::decode_length_delimiter(&mut content).ok()?;
    let head = bytes.len() - content.len();
    let whole = (u32::from_be_bytes([a, b, c, d]) as usize).checked_sub(head - PREFIX);
    (length > 0 && whole == Some(length)).then_some((head, length))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
    use prost::Message;
    use shardfeed_proto::v1::Batch;

    use super::*;

    /// What a client makes of messages: the batches' bytes, with a mark where each starts.
    fn contents(mut stream: &[u8]) -> Vec<Option<u8>> {
        let mut contents = Vec::new();
        while let [0, a, b, c, d, rest @ ..] = stream {
            let (message, rest) = rest.split_at(u32::from_be_bytes([*a, *b, *c, *d]) as usize);
            match ReadResponse::decode(message).unwrap().kind {
                Some(Kind::Chunk(bytes)) => contents.extend(bytes.into_iter().map(Some)),
                Some(Kind::Batch(batch)) => {
                    contents.extend([None].into_iter().chain(batch.data.into_iter().map(Some)));
                }
                _ => {}
            }
            stream = rest;
        }
        assert!(stream.is_empty());
        contents
    }

    fn framed(kind: Option<Kind>) -> Vec<u8> {
        let message = ReadResponse { kind }.encode_to_vec();
        [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn the_same_bytes_arrive_wherever_frames_end(
            messages in vec((0..4u8, vec(prop_oneof![Just(0), Just(CHUNK_KEY), 0..9u8], 0..200)), 1..9),
            frame in prop_oneof![1..12usize, 12..2000usize],
        ) {
            let stream: Vec<u8> = messages.iter().flat_map(|(kind, data)| framed(match kind {
                0 => None,
                1 => Some(Kind::Batch(Batch { data: data.clone().into(), ..Batch::default() })),
                _ => Some(Kind::Chunk(data.clone().into())),
            })).collect();
            let (mut sieve, mut sifted, mut taken_out) = (Sieve::default(), Vec::new(), 0);
            for frame in stream.chunks(frame) {
                sieve.rest = Bytes::copy_from_slice(frame);
                for piece in &mut sieve {
                    match piece {
                        Piece::Other(bytes) => sifted.extend(bytes),
                        Piece::OfChunk(bytes) => {
                            taken_out += bytes.len();
                            sifted.extend(framed(Some(Kind::Chunk(bytes))));
                        }
                    }
                }
                prop_assert!(sieve.rest.is_empty());
            }
            prop_assert_eq!(contents(&sifted), contents(&stream));
            if frame >= stream.len() {
                let chunks = messages.iter().filter(|(kind, _)| *kind > 1);
                prop_assert_eq!(taken_out, chunks.map(|(_, data)| data.len()).sum::<usize>());
            }
        }
    }
}
