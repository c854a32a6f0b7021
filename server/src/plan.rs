//! A read as a numbered list of batches.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use shardfeed_proto::{
    MAX_BATCH_SIZE, MAX_RUNS, ORDER_VERSION,
    channel::Task,
    v1::{ReadRequest, Run, read_request},
};

use crate::{
    files::{Files, Lease, Windows},
    lane::{Lane, LaneStart},
    order::Order,
    scheduler::Cohort,
};

/// How far, in decoded bytes, a rank may get ahead of one that is short of batches.
const COHORT_SLACK: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadRequest(pub(crate) String);

/// A read by a DataLoader in this process, or of one lane. Unless it is an unmetered lane, its
/// batches are added as it goes, with [`Reading::supply`](crate::Reading::supply).
#[derive(Clone, Debug, Default)]
pub struct Direct {
    pub seed: u64,
    pub epoch: u64,
    pub uncollated: bool,
    pub unordered: bool,
    pub max_skipped: u64,
    pub lane: Option<LaneStart>,
    /// A lane of an iterable dataset is to run ahead as far as memory allows.
    pub unmetered: bool,
}

#[derive(Debug)]
pub struct Plan {
    pub epoch: u64,
    pub uncollated: bool,
    /// If their number is known from the start.
    pub batches: Option<u64>,
    /// The size of the largest batch, or 1 if there is no telling.
    pub batch_size: u64,
    pub lane: Option<Lane>,
    /// For a source made of files. It takes the place of the order's own shuffle.
    pub windows: Option<Arc<Windows>>,
    order: Order,
    /// Each run with the number of its first batch.
    runs: Vec<(u64, Run)>,
    /// The tasks that have been supplied and are not delivered yet.
    supplied: Mutex<BTreeMap<u64, Task>>,
}

impl Plan {
    pub fn direct(read: &Direct, id: u64) -> Self {
        Self {
            epoch: read.epoch,
            uncollated: read.uncollated,
            batches: None,
            batch_size: read.lane.as_ref().map_or(1, |lane| lane.batch_size.max(1)),
            lane: read.lane.clone().map(|start| Lane::new(id, start)),
            windows: None,
            order: Order::new(1, read.seed, read.epoch, false),
            runs: Vec::new(),
            supplied: Mutex::default(),
        }
    }

    /// Gives tasks the numbers from `first` on. Each one's `seed` is to hold its place in the epoch.
    pub fn supply(&self, first: u64, tasks: Vec<Task>) {
        let seeded =
            tasks.into_iter().map(|task| Task { seed: self.order.batch_seed(task.seed), ..task });
        self.supplied.lock().unwrap().extend((first..).zip(seeded));
    }

    pub fn forget(&self, batch: u64) {
        if self.batches.is_none() {
            self.supplied.lock().unwrap().remove(&batch);
        }
    }

    pub fn new(
        request: &ReadRequest,
        length: u64,
        files: Option<&Files>,
    ) -> Result<Self, BadRequest> {
        if request.deal.is_some() {
            return Err(BadRequest(
                "deal is for an iterable dataset; split this one with runs".into(),
            ));
        }
        let shuffle = match request.order {
            None | Some(read_request::Order::Sequential(_)) => false,
            Some(read_request::Order::Shuffled(order)) if order.version <= ORDER_VERSION => true,
            Some(read_request::Order::Shuffled(order)) => {
                return Err(BadRequest(format!(
                    "this server knows shuffles up to version {ORDER_VERSION}, not {}; upgrade it",
                    order.version
                )));
            }
        };
        let order = Order::new(length, request.seed, request.epoch, shuffle);
        let mut plan = Self {
            epoch: request.epoch,
            uncollated: request.uncollated,
            batches: Some(0),
            lane: None,
            supplied: Mutex::default(),
            batch_size: 1,
            windows: files.filter(|_| length > 0).map(|files| files.order(&order)),
            order,
            runs: Vec::new(),
        };
        for run in runs(request, length)? {
            plan.add(run, length).map_err(BadRequest)?;
        }
        Ok(plan)
    }

    fn add(&mut self, run: Run, length: u64) -> Result<(), String> {
        check_size(run.size, self.uncollated)?;
        let Some(steps) = run.count.checked_sub(1) else {
            return Ok(());
        };
        if length == 0 {
            return Err("the dataset is empty, so it has no positions".into());
        }
        let before = self.batches.unwrap_or(0);
        let last = steps.checked_mul(run.stride).and_then(|span| span.checked_add(run.first));
        let end = last.and_then(|last| last.checked_add(run.size));
        let (Some(_), Some(batches)) = (end, before.checked_add(run.count)) else {
            return Err("positions and the number of batches must fit in 64 bits".into());
        };
        self.runs.push((before, run));
        self.batches = Some(batches);
        self.batch_size = self.batch_size.max(run.size);
        Ok(())
    }

    pub fn epoch_seed(&self) -> u64 {
        self.order.epoch_seed()
    }

    /// The first position of a batch, and its size.
    fn positions(&self, batch: u64) -> (u64, u64) {
        let (before, run) = self.runs[self.runs.partition_point(|(first, _)| *first <= batch) - 1];
        (run.first + (batch - before) * run.stride, run.size)
    }

    /// Where a batch starts or, for the one after the last, where the read ends.
    pub fn position(&self, batch: u64) -> u64 {
        match self.batches.and_then(|batches| batches.checked_sub(1)) {
            Some(last) if batch > last => self.positions(last).0 + self.positions(last).1,
            Some(_) => self.positions(batch).0,
            None => 0,
        }
    }

    /// For a source whose workers share decoded blocks.
    pub fn cohort(&self) -> Option<Cohort> {
        let windows = self.windows.as_ref().filter(|windows| !windows.blocks.listed.direct)?;
        let (_, Run { first, stride, .. }) = *self.runs.first()?;
        let slack = windows.blocks.samples_in(COHORT_SLACK).max(stride.saturating_mul(2)).max(1);
        Some(Cohort { id: windows.id, origin: first, stride, slack })
    }

    /// For a shard of a source made of files.
    pub fn lease(&self, batches: &Range<u64>) -> Option<Lease> {
        let positions = self.position(batches.start)..self.position(batches.end);
        Some(Lease::new(self.windows.clone()?, positions, self.position(u64::MAX) - 1))
    }

    pub fn task(&self, batch: u64) -> Task {
        if self.batches.is_none() {
            let supplied = self.supplied.lock().unwrap().get(&batch).cloned();
            return supplied.or_else(|| Some(self.lane.as_ref()?.task(batch))).unwrap_or_default();
        }
        let (first, size) = self.positions(batch);
        let samples = match &self.windows {
            Some(windows) => windows.samples(first, size),
            None => (first..first + size).map(|position| self.order.sample(position)).collect(),
        };
        Task { seed: self.order.batch_seed(first), samples, ..Task::default() }
    }
}

pub fn check_size(size: u64, uncollated: bool) -> Result<(), String> {
    if !(1..=MAX_BATCH_SIZE).contains(&size) {
        return Err(format!("a batch holds 1 to {MAX_BATCH_SIZE} samples, not {size}"));
    }
    if uncollated && size != 1 {
        return Err(format!("an uncollated batch holds 1 sample, not {size}"));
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

    fn batches(request: ReadRequest, length: u64) -> Result<Vec<Vec<u64>>, String> {
        let plan = Plan::new(&request, length, None).map_err(|error| error.to_string())?;
        Ok((0..plan.batches.unwrap()).map(|batch| plan.task(batch).samples).collect())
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
