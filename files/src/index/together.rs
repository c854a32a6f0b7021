//! The parts of one dataset, whose rows go into one batch.

use super::Index;
use crate::schema::{self, Type};

impl Index {
    /// Gives them one schema, so that the rows of all can be gathered together. Returns false, and
    /// changes nothing, if one of them would get fields or lose digits that way, or if they decode
    /// images differently.
    pub fn unify(all: &mut [&mut Self]) -> bool {
        let mut joined = Type::default();
        let with_rows = || all.iter().filter(|index| !index.blocks.is_empty());
        let count = |of: &Type| (of.count_fields(), of.altered_fields().count());
        let images = Vec::from_iter(with_rows().map(|index| &index.image));
        if images.windows(2).any(|pair| pair[0] != pair[1])
            || with_rows().any(|index| joined.join(index.schema.clone()).is_err())
            || with_rows().any(|index| count(&index.schema) != count(&joined))
        {
            return false;
        }
        joined.settle(None, &mut 0);
        for index in all {
            let place =
                |own: &usize| schema::position(joined.fields(), &index.schema.fields()[*own].0, 0);
            index.partitions = index.partitions.iter().filter_map(place).collect();
            index.schema = joined.clone();
        }
        true
    }
}
