use std::{collections::BTreeMap, ops::Range};

/// Some of the steps of a pass. Unless batches come out of order, they are one range.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Missing(BTreeMap<u64, u64>);

impl FromIterator<Range<u64>> for Missing {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut steps = Self::default();
        for range in ranges {
            steps.insert(range);
        }
        steps
    }
}

impl Missing {
    pub fn all(steps: u64) -> Self {
        std::iter::once(0..steps).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.ranges().map(|range| range.end - range.start).sum()
    }

    pub fn first(&self) -> Option<u64> {
        self.0.keys().next().copied()
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|(&start, &end)| start..end)
    }

    /// The first unbroken run of steps within these bounds.
    pub fn first_within(&self, bounds: Range<u64>) -> Option<Range<u64>> {
        let before = self.0.range(..bounds.start).next_back();
        let runs = before.into_iter().chain(self.0.range(bounds.start..).take(1));
        runs.map(|(&start, &end)| start.max(bounds.start)..end.min(bounds.end))
            .find(|run| !run.is_empty())
    }

    /// The missing step that has `index` missing steps before it.
    pub fn nth(&self, mut index: u64) -> Option<u64> {
        self.ranges().find_map(|range| {
            let within = (index < range.end - range.start).then(|| range.start + index);
            index = index.wrapping_sub(range.end - range.start);
            within
        })
    }

    pub fn insert(&mut self, mut steps: Range<u64>) {
        if steps.is_empty() {
            return;
        }
        while let Some((&start, &end)) =
            self.0.range(..=steps.end).next_back().filter(|r| *r.1 >= steps.start)
        {
            self.0.remove(&start);
            steps = steps.start.min(start)..steps.end.max(end);
        }
        self.0.insert(steps.start, steps.end);
    }

    /// Returns whether any of them was missing.
    pub fn remove_all(&mut self, steps: Range<u64>) -> bool {
        let mut any = false;
        while let Some((&start, &end)) =
            self.0.range(..steps.end).next_back().filter(|r| *r.1 > steps.start)
        {
            self.0.remove(&start);
            self.0.extend(
                [(start, steps.start), (steps.end, end)].into_iter().filter(|(from, to)| from < to),
            );
            any = true;
        }
        any
    }

    pub fn remove(&mut self, step: u64) -> bool {
        self.remove_all(step..step + 1)
    }
}
