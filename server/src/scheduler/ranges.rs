use std::{collections::BTreeMap, ops::Range};

/// A set of batch numbers. Its size in memory follows its gaps, not its count.
#[derive(Debug, Default)]
pub struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    /// The lowest unbroken range.
    pub fn first(&self) -> Option<Range<u64>> {
        self.0.first_key_value().map(|(&start, &end)| start..end)
    }

    /// The lowest number within these bounds.
    pub fn first_within(&self, bounds: &Range<u64>) -> Option<u64> {
        let before =
            self.0.range(..=bounds.start).next_back().filter(|(_, end)| **end > bounds.start);
        let (&start, _) = before.or_else(|| self.0.range(bounds.clone()).next())?;
        Some(start.max(bounds.start))
    }

    /// Adds numbers, none of which may be in the set.
    pub fn insert(&mut self, Range { mut start, mut end }: Range<u64>) {
        if start == end {
            return;
        }
        if let Some((&before, _)) = self.0.range(..start).next_back().filter(|r| *r.1 == start) {
            start = before;
        }
        end = self.0.remove(&end).unwrap_or(end);
        self.0.insert(start, end);
    }

    /// Removes the lowest `count` numbers, which must be unbroken.
    pub fn remove_first(&mut self, count: u64) {
        if let Some((start, end)) = self.0.pop_first() {
            self.insert(start + count..end);
        }
    }
}
