use std::{collections::BTreeMap, ops::Range};

/// Hands out ranges of a file, the lowest first, so that its pages are used again and again.
#[derive(Debug, Default)]
pub struct Space {
    /// From start to end. None touches another.
    free: BTreeMap<u64, u64>,
    end: u64,
}

impl Space {
    pub fn take(&mut self, size: u64) -> Range<u64> {
        let fits = self.free.iter().find(|&(start, end)| end - start >= size || *end == self.end);
        let (start, end) = fits.map_or((self.end, self.end), |(start, end)| (*start, *end));
        self.free.remove(&start);
        self.free.extend((start + size < end).then_some((start + size, end)));
        self.end = self.end.max(start + size);
        start..start + size
    }

    pub fn give_back(&mut self, Range { mut start, mut end }: Range<u64>) {
        if let Some((&before, _)) = self.free.range(..start).next_back().filter(|r| *r.1 == start) {
            start = before;
        }
        end = self.free.remove(&end).unwrap_or(end);
        self.free.insert(start, end);
    }

    pub fn free(&self) -> impl Iterator<Item = Range<u64>> {
        self.free.iter().map(|(&start, &end)| start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_join_and_are_used_again() {
        let mut space = Space::default();
        let [a, b, c, d] = [10; 4].map(|size| space.take(size));
        [a, c, b].into_iter().for_each(|range| space.give_back(range));
        assert_eq!([space.take(25), space.take(6), space.take(5)], [0..25, 40..46, 25..30]);
        [d, 40..46].into_iter().for_each(|range| space.give_back(range));
        assert_eq!(space.take(100), 30..130);
    }
}
