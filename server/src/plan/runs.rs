//! The positions of an epoch that a request asks for, batch by batch.

use std::ops::Range;

use shardfeed_proto::{
    MAX_RUNS,
    v1::{ReadRequest, Run},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Runs {
    /// The dataset's.
    pub length: u64,
    pub batches: u64,
    /// The size of the largest batch, or 1 if there is none.
    pub batch_size: u64,
    /// Each run with the number of its first batch.
    runs: Vec<(u64, Run)>,
}

impl Runs {
    /// The sizes of the request's batches must have been checked.
    pub fn new(request: &ReadRequest, length: u64) -> Result<Self, String> {
        let mut runs = Self { length, batches: 0, batch_size: 1, runs: Vec::new() };
        for run in listed(request, length)? {
            runs.add(run)?;
        }
        Ok(runs)
    }

    fn add(&mut self, run: Run) -> Result<(), String> {
        let Some(steps) = run.count.checked_sub(1) else {
            return Ok(());
        };
        if self.length == 0 {
            return Err("the dataset is empty, so it has no positions".into());
        }
        let last = steps.checked_mul(run.stride).and_then(|span| span.checked_add(run.first));
        let end = last.and_then(|last| last.checked_add(run.size));
        let (Some(_), Some(batches)) = (end, self.batches.checked_add(run.count)) else {
            return Err("positions and the number of batches must fit in 64 bits".into());
        };
        self.runs.push((self.batches, run));
        self.batches = batches;
        self.batch_size = self.batch_size.max(run.size);
        Ok(())
    }

    /// Each with the number of its first batch.
    pub fn all(&self) -> &[(u64, Run)] {
        &self.runs
    }

    pub fn first(&self) -> Option<Run> {
        self.runs.first().map(|(_, run)| *run)
    }

    /// The runs from the one that holds this batch on.
    fn from(&self, batch: u64) -> &[(u64, Run)] {
        &self.runs[self.runs.partition_point(|(first, _)| *first <= batch) - 1..]
    }

    pub fn positions(&self, batch: u64) -> Range<u64> {
        let (before, run) = self.from(batch)[0];
        let first = run.first + (batch - before) * run.stride;
        first..first + run.size
    }

    /// The first of the read's positions in this span that follow each other.
    pub fn first_within(&self, span: Range<u64>) -> Option<Range<u64>> {
        let of_run = |(_, run): &(u64, Run)| {
            let passed = (span.start + 1).saturating_sub(run.first + run.size);
            let batch = passed.div_ceil(run.stride.max(1));
            let first = (batch < run.count).then(|| run.first + batch * run.stride)?;
            let is_dense = run.stride <= run.size;
            let last = if is_dense { run.first + (run.count - 1) * run.stride } else { first };
            Some(first.max(span.start)..span.end.min(last + run.size)).filter(|it| !it.is_empty())
        };
        self.runs.iter().filter_map(of_run).min_by_key(|own| own.start)
    }

    /// Where a batch starts or, for any after the last, where the read ends.
    pub fn start(&self, batch: u64) -> u64 {
        match self.batches.checked_sub(1) {
            Some(last) if batch > last => self.positions(last).end,
            Some(_) => self.positions(batch).start,
            None => 0,
        }
    }

    /// Runs of just these batches, of which there must be some.
    pub fn slice(&self, batches: Range<u64>) -> Vec<Run> {
        let touched = self.from(batches.start).iter().take_while(|(first, _)| *first < batches.end);
        let cut = |&(first, run): &(u64, Run)| {
            let (start, end) = (batches.start.max(first), batches.end.min(first + run.count));
            Run { first: run.first + (start - first) * run.stride, count: end - start, ..run }
        };
        touched.map(cut).collect()
    }
}

fn listed(request: &ReadRequest, length: u64) -> Result<Vec<Run>, String> {
    match (request.batch_size, request.runs.len()) {
        (0, 1..=MAX_RUNS) => Ok(request.runs.clone()),
        (size @ 1.., 0) => {
            let whole = Run { first: 0, size, stride: size, count: length / size };
            let rest =
                Run { first: length - length % size, size: length % size, stride: 0, count: 1 };
            Ok(if rest.size == 0 { vec![whole] } else { vec![whole, rest] })
        }
        (0, count @ 1..) => Err(format!("{count} runs are more than {MAX_RUNS}")),
        _ => Err("give either batch_size or runs".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batches(request: ReadRequest, length: u64) -> Result<Vec<Vec<u64>>, String> {
        let runs = Runs::new(&request, length)?;
        let samples = |batch| runs.positions(batch).map(|position| position % length).collect();
        Ok((0..runs.batches).map(samples).collect())
    }

    fn of_runs(runs: &[[u64; 4]]) -> ReadRequest {
        let run = |&[first, size, stride, count]: &[u64; 4]| Run { first, size, stride, count };
        ReadRequest { runs: runs.iter().map(run).collect(), ..ReadRequest::default() }
    }

    #[test]
    fn a_batch_size_alone_reads_the_epoch() {
        let request = || ReadRequest { batch_size: 2, ..ReadRequest::default() };
        assert_eq!(batches(request(), 5).unwrap(), [vec![0, 1], vec![2, 3], vec![4]]);
        assert_eq!(batches(request(), 1).unwrap(), [[0]]);
        assert_eq!(batches(request(), 0).unwrap().len(), 0);
    }

    #[test]
    fn runs_follow_each_other_and_wrap_around() {
        let request = of_runs(&[[2, 2, 4, 2], [0, 1, 0, 0], [9, 3, 0, 1]]);
        assert_eq!(batches(request, 10).unwrap(), [vec![2, 3], vec![6, 7], vec![9, 0, 1]]);
    }

    #[test]
    fn every_slice_has_the_positions_of_its_batches() {
        let request = of_runs(&[[2, 2, 4, 3], [0, 1, 0, 0], [9, 3, 0, 1], [1, 1, 5, 4]]);
        let (whole, all) = (Runs::new(&request, 99).unwrap(), batches(request, 99).unwrap());
        for (start, end) in (0..8).flat_map(|start| (start + 1..=8).map(move |end| (start, end))) {
            let slice = ReadRequest { runs: whole.slice(start..end), ..ReadRequest::default() };
            assert_eq!(batches(slice, 99).unwrap(), all[start as usize..end as usize]);
        }
    }

    #[test]
    fn absurd_numbers_are_refused() {
        let max = u64::MAX;
        let cases = [
            (ReadRequest::default(), "either batch_size or runs"),
            (of_runs(&[[max, 1, 0, 1]]), "64 bits"),
            (of_runs(&[[0, 1, max, 3]]), "64 bits"),
            (of_runs(&[[0, 1, 0, max], [0, 1, 0, max]]), "64 bits"),
            (of_runs(&vec![[0, 1, 0, 1]; MAX_RUNS + 1]), "runs are more than"),
        ];
        for (request, complaint) in cases {
            assert!(batches(request, 10).unwrap_err().contains(complaint), "{complaint}");
        }
    }
}
