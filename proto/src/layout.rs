//! Writing and checking the payload of a batch, as `batch.proto` lays it out.

use std::ops::Range;

use prost::Message;

use crate::{
    DType,
    v1::{Node, Span, Tensor, node::Kind},
};

/// Every buffer of a payload starts at a multiple of this.
pub const ALIGNMENT: usize = 64;

/// The most levels in a batch's tree, and the most dimensions of a tensor.
pub const MAX_DEPTH: usize = 32;

impl From<Kind> for Node {
    fn from(kind: Kind) -> Self {
        Self { kind: Some(kind), labels: Vec::new() }
    }
}

impl Span {
    pub fn range(self) -> Range<usize> {
        self.offset as usize..(self.offset + self.size) as usize
    }
}

/// Gives each buffer of a batch its place, so that the payload's size is known before a byte of it
/// is written.
#[derive(Debug, Default)]
pub struct Planner {
    end: usize,
    gaps: Vec<Range<usize>>,
}

impl Planner {
    pub fn span(&mut self, size: usize) -> Span {
        let offset = self.end.next_multiple_of(ALIGNMENT);
        self.gaps.push(self.end..offset);
        self.end = offset + size;
        Span { offset: offset as u64, size: size as u64 }
    }

    pub fn tensor(&mut self, dtype: DType, shape: Vec<u64>) -> (Node, Span) {
        let span = self.span(shape.iter().product::<u64>() as usize * dtype.size());
        let tensor = Tensor { dtype: dtype.name().to_owned(), shape, data: Some(span) };
        (Kind::Tensor(tensor).into(), span)
    }

    /// The bytes of the buffers so far.
    pub fn size(&self) -> usize {
        self.end
    }

    pub fn finish(self, root: &Node) -> Layout {
        Layout { buffers: self, tree: root.encode_to_vec() }
    }
}

/// A payload but for the contents of its buffers. The default is that of an empty payload.
#[derive(Debug, Default)]
pub struct Layout {
    buffers: Planner,
    tree: Vec<u8>,
}

impl Layout {
    pub fn size(&self) -> usize {
        self.tree_offset() + self.tree.len()
    }

    pub fn tree_offset(&self) -> usize {
        self.buffers.end
    }

    /// Writes the tree, and zeros between the buffers: recycled memory holds an older batch.
    pub fn write(&self, payload: &mut [u8]) {
        for gap in &self.buffers.gaps {
            payload[gap.clone()].fill(0);
        }
        payload[self.tree_offset()..].copy_from_slice(&self.tree);
    }
}

#[derive(Debug, thiserror::Error)]
#[error("malformed batch: {0}")]
pub struct Malformed(String);

/// Decodes a payload's tree. Every node of the result has a kind, and every span lies within the
/// payload, is aligned, and is as large as its tensor.
pub fn decode(payload: &[u8], tree_offset: u64) -> Result<Node, Malformed> {
    let tree = payload
        .get(tree_offset as usize..)
        .ok_or_else(|| Malformed("its layout starts past its end".into()))?;
    let root = Node::decode(tree).map_err(|error| Malformed(error.to_string()))?;
    check(&root, tree_offset).map_err(Malformed)?;
    Ok(root)
}

fn check(node: &Node, end: u64) -> Result<(), String> {
    let all = |nodes: &[Node]| nodes.iter().try_for_each(|node| check(node, end));
    match node.kind.as_ref().ok_or("it holds a kind of value that this client does not know")? {
        Kind::Tensor(tensor) => check_tensor(tensor, end),
        Kind::Blob(span) => check_span(*span, end),
        Kind::List(sequence) | Kind::Tuple(sequence) => all(&sequence.items),
        Kind::NamedTuple(tuple) if tuple.fields.len() == tuple.items.len() => all(&tuple.items),
        Kind::Mapping(map) if map.keys.len() == map.values.len() => {
            all(&map.keys).and_then(|()| all(&map.values))
        }
        Kind::NamedTuple(_) | Kind::Mapping(_) => Err("names and values differ in number".into()),
        Kind::Null(_)
        | Kind::Boolean(_)
        | Kind::Integer(_)
        | Kind::BigInteger(_)
        | Kind::Real(_)
        | Kind::Text(_)
        | Kind::SurrogateText(_) => Ok(()),
    }
}

fn check_tensor(tensor: &Tensor, end: u64) -> Result<(), String> {
    let dtype = DType::from_name(&tensor.dtype)
        .ok_or_else(|| format!("unknown element type {:?}", tensor.dtype))?;
    let span = tensor.data.unwrap_or_default();
    let size = tensor.shape.iter().try_fold(dtype.size() as u64, |size, &n| size.checked_mul(n));
    let addressable = tensor.shape.iter().all(|&n| isize::try_from(n).is_ok());
    if size != Some(span.size) || !addressable || tensor.shape.len() > MAX_DEPTH {
        return Err(format!("{} bytes cannot be {} {:?}", span.size, tensor.dtype, tensor.shape));
    }
    check_span(span, end)
}

fn check_span(span: Span, end: u64) -> Result<(), String> {
    let inside = span.offset.checked_add(span.size).is_some_and(|last| last <= end);
    if inside && span.offset.is_multiple_of(ALIGNMENT as u64) {
        Ok(())
    } else {
        Err(format!("a buffer of {} bytes at {} is out of place", span.size, span.offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::Sequence;

    #[test]
    fn a_payload_in_dirty_memory_has_zeros_between_its_buffers() {
        let mut planner = Planner::default();
        let (flags, _) = planner.tensor(DType::BOOL, vec![3]);
        let (numbers, span) = planner.tensor(DType::INT64, vec![2, 2]);
        let root = Kind::List(Sequence { items: vec![flags, numbers] }).into();
        let layout = planner.finish(&root);
        let mut payload = vec![0xff; layout.size()];
        layout.write(&mut payload);

        assert_eq!(span.range(), 64..96);
        assert_eq!(payload[3..64], [0; 61]);
        assert_eq!(decode(&payload, layout.tree_offset() as u64).unwrap(), root);
    }

    #[test]
    fn a_tensor_that_does_not_fit_its_payload_is_refused() {
        let cases = [
            ("int64", vec![9], 0, 72, "out of place"),
            ("int64", vec![1], 8, 8, "out of place"),
            ("int64", vec![8], u64::MAX - 63, 64, "out of place"),
            ("int64", vec![2], 0, 8, "cannot be"),
            ("int64", vec![1 << 61], 0, 0, "cannot be"),
            ("int64", vec![0, u64::MAX], 0, 0, "cannot be"),
            ("object", vec![1], 0, 8, "unknown element type"),
        ];
        for (dtype, shape, offset, size, complaint) in cases {
            let tensor = Tensor { dtype: dtype.into(), shape, data: Some(Span { offset, size }) };
            let payload = [vec![0; 64], Node::from(Kind::Tensor(tensor)).encode_to_vec()].concat();
            let error = decode(&payload, 64).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
