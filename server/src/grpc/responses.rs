//! The body of a `Read` call. It is framed here, since tonic's encoder would copy every batch.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{BufMut, Bytes};
use http::HeaderMap;
use hyper::body::{Body, Frame};
use prost::Message;
use shardfeed_proto::{
    CHUNK_KEY,
    v1::{Failure, ReadResponse, read_response::Kind},
};
use tokio::time::{Instant, Sleep, sleep};
use tonic::Status;

use crate::{read::Read, refusal::Refusal};

/// A stalled call holds on to about two chunks. So the open calls share this many bytes, within these
/// bounds for a chunk.
const ALL_CHUNKS: u64 = 8 << 20;
const LEAST_CHUNK: u64 = 32 << 10;
const MOST_CHUNK: u64 = 512 << 10;

/// Messages are joined in one frame up to this size, and a longer payload gets a frame of its own.
const JOINED: usize = 32 << 10;

/// A call that has been silent for this long gets an empty message, since proxies end idle ones.
const HEARTBEAT: Duration = Duration::from_secs(5);
const EMPTY_MESSAGE: &[u8] = &[0; 5];

/// Its clones count the open calls.
#[derive(Clone, Default)]
pub struct Calls(Arc<()>);

/// A failure goes out twice: whole as a message, and then shortened as the status.
pub enum Stage {
    Open(Box<Read>),
    Report(Box<Failure>),
    Status(Status),
    Done,
}

pub struct Responses {
    stage: Stage,
    /// The content of the message that the last frame has begun.
    chunk: Option<Bytes>,
    calls: Calls,
    last_sent: Instant,
    heartbeat: Pin<Box<Sleep>>,
}

/// Takes [`Responses`] through tonic, as an extension of a response with no messages.
#[derive(Clone)]
pub struct Carried(Arc<Mutex<Option<Responses>>>);

impl Carried {
    pub fn new(stage: Stage, calls: Calls) -> Self {
        let (last_sent, heartbeat) = (Instant::now(), Box::pin(sleep(HEARTBEAT)));
        Self(Arc::new(Some(Responses { stage, chunk: None, calls, last_sent, heartbeat }).into()))
    }

    pub fn unload(
        mut response: http::Response<tonic::body::Body>,
    ) -> http::Response<tonic::body::Body> {
        let carried = response.extensions_mut().remove::<Self>();
        if let Some(responses) = carried.and_then(|carried| carried.0.lock().unwrap().take()) {
            *response.body_mut() = tonic::body::Body::new(responses);
        }
        response
    }
}

impl Responses {
    /// Ready when a heartbeat is due. The timer is set again only when it fires, not for each frame.
    fn poll_silence(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            ready!(self.heartbeat.as_mut().poll(cx));
            let due = self.last_sent + HEARTBEAT;
            if due <= Instant::now() {
                self.last_sent = Instant::now();
                return Poll::Ready(());
            }
            self.heartbeat.as_mut().reset(due);
        }
    }

    /// `None` if there is none for now, or none any more.
    fn message(&mut self, cx: &mut Context<'_>) -> Option<Kind> {
        let share = ALL_CHUNKS / Arc::strong_count(&self.calls.0) as u64;
        let message = match &mut self.stage {
            Stage::Open(read) => match read.poll(cx, share.clamp(LEAST_CHUNK, MOST_CHUNK)) {
                Poll::Ready(Ok(response)) => response.into(),
                Poll::Ready(Err(Refusal::Failed(failure))) => Kind::Failure(failure),
                Poll::Ready(Err(refusal)) => {
                    self.stage = Stage::Status(refusal.into());
                    return None;
                }
                Poll::Pending => return None,
            },
            Stage::Report(failure) => Kind::Failure(failure.clone()),
            Stage::Status(_) | Stage::Done => return None,
        };
        match &message {
            Kind::Failure(failure) => self.stage = Stage::Status((**failure).clone().into()),
            Kind::End(_) => self.stage = Stage::Status(Status::ok("")),
            _ => {}
        }
        Some(message)
    }
}

/// Adds a message to a frame. Returns the bytes that are to follow the frame, if it ends within it.
fn append(frame: &mut Vec<u8>, mut message: Kind) -> Option<Bytes> {
    let prefix = |frame: &mut Vec<u8>, length: usize| {
        frame.put_u8(0);
        frame.put_u32(length as u32);
    };
    let chunk = match &mut message {
        Kind::Batch(batch) if batch.data.len() >= JOINED => Some(std::mem::take(&mut batch.data)),
        Kind::Chunk(chunk) if !chunk.is_empty() => Some(std::mem::take(chunk)),
        _ => None,
    };
    if !matches!(message, Kind::Chunk(_)) {
        let message = ReadResponse { kind: Some(message) };
        prefix(frame, message.encoded_len());
        message.encode(frame).expect("a Vec grows as needed");
    }
    let length = chunk.as_ref()?.len();
    prefix(frame, 1 + prost::length_delimiter_len(length) + length);
    frame.put_u8(CHUNK_KEY);
    prost::encode_length_delimiter(length, frame).expect("a Vec grows as needed");
    chunk
}

impl Body for Responses {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(chunk) = self.chunk.take() {
            return Poll::Ready(Some(Ok(Frame::data(chunk))));
        }
        let mut frame = Vec::new();
        while frame.len() < JOINED
            && self.chunk.is_none()
            && let Some(message) = self.message(cx)
        {
            self.chunk = append(&mut frame, message);
        }
        if !frame.is_empty() {
            self.last_sent = Instant::now();
            return Poll::Ready(Some(Ok(Frame::data(frame.into()))));
        }
        let mut trailers = HeaderMap::new();
        match &self.stage {
            Stage::Open(_) | Stage::Report(_) => {
                ready!(self.poll_silence(cx));
                return Poll::Ready(Some(Ok(Frame::data(Bytes::from_static(EMPTY_MESSAGE)))));
            }
            Stage::Status(status) => status.add_header(&mut trailers)?,
            Stage::Done => return Poll::Ready(None),
        }
        self.stage = Stage::Done;
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }
}
