//! The positions of an epoch that a request asks for, batch by batch.

use std::{ops::Range, sync::Arc};

use shardfeed_order::{Epoch, Permutation, Windowed};
use shardfeed_proto::{
    MAX_BATCH_SIZE, MAX_RUNS,
    channel::Task,
    v1::{ReadRequest, Run},
};

use crate::{
    files::{Files, Lease},
    plan::BadRequest,
    scheduler::Cohort,
};

/// How far, in decoded bytes, a rank may get ahead of one that is short of batches.
const COHORT_SLACK: u64 = 16 << 20;

#[derive(Debug)]
pub struct Positions {
    pub batches: u64,
    /// The size of the largest batch, or 1 if there is none.
    pub batch_size: u64,
    /// For a source made of files. It takes the place of the order's own shuffle.
    pub windows: Option<Arc<Windowed>>,
    pub files: Option<Arc<Files>>,
    length: u64,
    /// Each run with the number of its first batch.
    runs: Vec<(u64, Run)>,
}

impl Positions {
    pub fn new(
        request: &ReadRequest,
        length: u64,
        epoch: Epoch,
        files: Option<Arc<Files>>,
    ) -> Result<Self, BadRequest> {
        let windows = files.as_ref().filter(|_| length > 0).map(|files| files.order(epoch));
        let mut positions =
            Self { batches: 0, batch_size: 1, windows, files, length, runs: Vec::new() };
        for run in runs(request, length)? {
            check_size(run.size, request.uncollated)?;
            positions.add(run, length)?;
        }
        Ok(positions)
    }

    fn add(&mut self, run: Run, length: u64) -> Result<(), BadRequest> {
        let Some(steps) = run.count.checked_sub(1) else {
            return Ok(());
        };
        if length == 0 {
            return Err(BadRequest("the dataset is empty, so it has no positions".into()));
        }
        let last = steps.checked_mul(run.stride).and_then(|span| span.checked_add(run.first));
        let end = last.and_then(|last| last.checked_add(run.size));
        let (Some(_), Some(batches)) = (end, self.batches.checked_add(run.count)) else {
            return Err(BadRequest(
                "positions and the number of batches must fit in 64 bits".into(),
            ));
        };
        self.runs.push((self.batches, run));
        (self.batches, self.batch_size) = (batches, self.batch_size.max(run.size));
        Ok(())
    }

    fn of(&self, batch: u64) -> Range<u64> {
        let (before, run) = self.runs[self.runs.partition_point(|(first, _)| *first <= batch) - 1];
        let first = run.first + (batch - before) * run.stride;
        first..first + run.size
    }

    /// Where a batch starts or, for any after the last, where the read ends.
    pub fn start(&self, batch: u64) -> u64 {
        match self.batches.checked_sub(1) {
            Some(last) if batch > last => self.of(last).end,
            Some(_) => self.of(batch).start,
            None => 0,
        }
    }

    pub fn task(&self, batch: u64, epoch: Epoch) -> Task {
        let Range { start, end } = self.of(batch);
        let samples = match &self.windows {
            Some(windows) => windows.samples(start..end),
            None => Permutation::new(self.length, epoch).samples(start..end),
        };
        Task { seed: epoch.batch_seed(start), samples, ..Task::default() }
    }

    /// For a source whose workers share decoded blocks.
    pub fn cohort(&self) -> Option<Cohort> {
        let windows = self
            .windows
            .as_ref()
            .filter(|_| self.files.as_ref().is_some_and(|files| !files.catalog.direct))?;
        let (_, Run { first, stride, .. }) = *self.runs.first()?;
        let slack = windows.blocks.samples_in(COHORT_SLACK).max(stride.saturating_mul(2)).max(1);
        Some(Cohort { id: windows.epoch.id(), origin: first, stride, slack })
    }

    /// For a shard of a source made of files.
    pub fn lease(&self, batches: &Range<u64>) -> Option<Lease> {
        let positions = self.start(batches.start)..self.start(batches.end);
        Some(Lease::new(self.windows.clone()?, positions, self.start(u64::MAX) - 1))
    }
}

pub fn check_size(size: u64, uncollated: bool) -> Result<(), BadRequest> {
    if !(1..=MAX_BATCH_SIZE).contains(&size) {
        return Err(BadRequest(format!("a batch holds 1 to {MAX_BATCH_SIZE} samples, not {size}")));
    }
    if uncollated && size != 1 {
        return Err(BadRequest(format!("an uncollated batch holds 1 sample, not {size}")));
    }
    Ok(())
}

fn runs(request: &ReadRequest, length: u64) -> Result<Vec<Run>, BadRequest> {
    match (request.batch_size, request.runs.len()) {
        (0, 1..=MAX_RUNS) => Ok(request.runs.clone()),
        (size @ 1.., 0) => {
            let whole = Run { first: 0, size, stride: size, count: length / size };
            let rest =
                Run { first: length - length % size, size: length % size, stride: 0, count: 1 };
            Ok(if rest.size == 0 { vec![whole] } else { vec![whole, rest] })
        }
        (0, count @ 1..) => Err(BadRequest(format!("{count} runs are more than {MAX_RUNS}"))),
        _ => Err(BadRequest("give either batch_size or runs".into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Plan;

    fn batches(request: ReadRequest, length: u64) -> Result<Vec<Vec<u64>>, String> {
        let plan = Plan::new(&request, length, None).map_err(|error| error.to_string())?;
        Ok((0..plan.positions().unwrap().batches).map(|batch| plan.task(batch).samples).collect())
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
    fn absurd_numbers_are_refused() {
        let max = u64::MAX;
        let cases = [
            (ReadRequest::default(), "either batch_size or runs"),
            (ReadRequest { batch_size: max, ..ReadRequest::default() }, "a batch holds 1 to"),
            (of_runs(&[[0, 0, 1, 1]]), "a batch holds 1 to"),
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
