use shardfeed_proto::v1::{Node, SampleTime, Span};

use crate::Payload;

/// A tree of values over one block of memory.
#[derive(Debug)]
pub struct Batch {
    pub(crate) samples: u64,
    pub(crate) slowest: Vec<SampleTime>,
    pub(crate) root: Box<Node>,
    pub(crate) payload: Payload,
}

impl Batch {
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// The few of its samples whose Python code took longest.
    pub fn slowest(&self) -> &[SampleTime] {
        &self.slowest
    }

    /// The tree. Its spans have been checked against the payload.
    pub fn root(&self) -> &Node {
        &self.root
    }

    /// The contents of one of the tree's tensors or byte strings.
    pub fn bytes(&self, span: Span) -> &[u8] {
        &self.payload[span.range()]
    }

    /// All of its bytes, the serialized tree included. Equal batches have equal payloads.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    pub fn into_parts(self) -> (Node, Payload) {
        (*self.root, self.payload)
    }
}
