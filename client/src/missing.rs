use std::{collections::BTreeMap, ops::Range};

/// The steps of a pass that are still to come. Unless batches come out of order, it is one range.
#[derive(Clone, Debug)]
pub struct Missing(BTreeMap<u64, u64>);

impl Missing {
    pub fn all(steps: u64) -> Self {
        Self((steps > 0).then_some((0, steps)).into_iter().collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|(&start, &end)| start..end)
    }

    /// The missing step that has `index` missing steps before it.
    pub fn nth(&self, mut index: u64) -> Option<u64> {
        self.ranges().find_map(|range| {
            let within = (index < range.end - range.start).then(|| range.start + index);
            index = index.wrapping_sub(range.end - range.start);
            within
        })
    }

    /// Returns whether the step was missing.
    pub fn remove(&mut self, step: u64) -> bool {
        let Some((&start, &end)) = self.0.range(..=step).next_back().filter(|r| step < *r.1) else {
            return false;
        };
        self.0.remove(&start);
        self.0.extend([(start, step), (step + 1, end)].into_iter().filter(|(from, to)| from < to));
        true
    }
}
