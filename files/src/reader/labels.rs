//! A look at the labels of a few samples.

use std::sync::Arc;

use super::Reader;
use crate::{Index, Row, schema::Kind};

const NAMES: [&str; 6] = ["label", "labels", "class", "cls", "target", "category"];
/// It is only for a warning, so it may not cost much.
const MOST_WEIGHT: u64 = 256 << 20;

impl Index {
    /// The bytes of each one's label, if there is such a field and it is cheap to get at. The samples
    /// rise.
    pub fn labels(self: &Arc<Self>, samples: &[u64]) -> Option<Vec<Vec<u8>>> {
        if self.packed.is_some() {
            return None;
        }
        let is_label = |name: &str| NAMES.iter().any(|it| it.eq_ignore_ascii_case(name));
        let (_, of) = self.schema.fields().iter().find(|(name, _)| is_label(name))?;
        let located: Vec<_> = samples.iter().map(|&sample| self.locate(sample)).collect();
        let by_block = || located.chunk_by(|a, b| a.0 == b.0);
        let blocks = || by_block().map(|rows| &self.blocks[rows[0].0]);
        if blocks().any(|block| block.cut.piece.is_some())
            || blocks().map(|block| block.weight()).sum::<u64>() > MOST_WEIGHT
        {
            return None;
        }
        let label = |row: Row<'_>| match &of.kind {
            Kind::Number(number) if number.shape.is_empty() => {
                Some(row.values(of)[row.index * number.bytes()..][..number.bytes()].to_vec())
            }
            Kind::Text | Kind::Bytes => Some(row.values(of)[row.extent(of)].to_vec()),
            _ => None,
        };
        let (mut reader, mut labels) = (Reader::new(self.clone()), Vec::new());
        reader.begin(by_block().map(|rows| rows[0].0).filter(|_| self.is_remote()));
        for rows in by_block() {
            let block = reader.decode(rows[0].0, &mut |_| Ok(()));
            // The caller may be about to fork, so no thread is left running.
            let block = block.ok().map(|block| block.pieces().concat());
            labels.extend(
                rows.iter().map(|&(_, index)| label(Row { block: block.as_ref()?, index })),
            );
        }
        drop(reader);
        self.store.disconnect();
        labels.into_iter().collect()
    }
}
