//! Where a sample is, for a user who looks for the cause of a bad batch.

use std::io;

use shardfeed_proto::{
    layout::Planner,
    v1::{Node, Null, Sequence, node::Kind},
};

use crate::Output;

#[derive(Default)]
pub struct Location {
    pub part: Option<String>,
    /// The part's own.
    pub index: u64,
    /// With the row in it.
    pub file: Option<(String, u64)>,
}

impl Location {
    fn node(self) -> Node {
        let (file, row) = self.file.unzip();
        let number = |value: u64| Kind::Integer(value as i64);
        let items = [
            self.part.map(Kind::Text),
            Some(number(self.index)),
            file.map(Kind::Text),
            row.map(number),
        ];
        let items = items.map(|kind| kind.unwrap_or(Kind::Null(Null {})).into()).into();
        Kind::Tuple(Sequence { items }).into()
    }
}

/// As one batch.
pub(crate) fn write(
    all: impl Iterator<Item = Location>,
    output: &mut Output<'_>,
) -> io::Result<()> {
    let items: Vec<_> = all.map(Location::node).collect();
    let count = items.len();
    let root = output.envelop(Kind::List(Sequence { items }).into());
    output.add(&Planner::default().finish(&root), count).map(drop)
}
