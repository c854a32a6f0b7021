//! Runs a filter over every sample of a slice, in as many processes as the pool will have. One that
//! crashes or hangs is replaced, as a worker would be.

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    io,
    ops::Range,
    os::unix::process::parent_id,
    time::{Duration, Instant},
};

use shardfeed_order::{Blocks, Selection};
use shardfeed_proto::{
    channel::{FilterAnswer, FilterTask, Setup, filter_answer::Kind},
    mix::mix,
};
use shardfeed_sys::{
    channel::Channel,
    helper::{Forked, Helper},
    slot::{Activity, Position, Slot},
};

use crate::{Factory, Fault, Progress, Task, inherited, selected::Choice, template};

/// Samples that are loaded together, and share a seed.
const BATCH: u64 = 64;
/// The most batches in a task. A task is kept to a block of files, if that has fewer.
const TASK_BATCHES: u64 = 1024;
const TICK: Duration = Duration::from_millis(50);

/// Whether the filter keeps each of a task's samples.
pub type Filter<'a> = Box<dyn FnMut(&Task, Progress<'_>) -> Result<Vec<bool>, Fault> + 'a>;
/// Is called in each forked process. It gives the dataset's length and its filter to the callback,
/// which returns only with an error.
pub type Provider<'a> = &'a mut dyn FnMut(
    &mut dyn Factory,
    &mut dyn FnMut(&mut dyn Factory, u64, Filter<'_>) -> String,
) -> String;

struct Runner {
    helper: Helper,
    slot: Slot,
    /// With the tries that have failed. `None` until it has the dataset.
    task: Option<(Range<u64>, u32)>,
    seen: (Option<Position>, Instant),
}

struct Filtering<'a> {
    setup: &'a Setup,
    choice: Choice,
    blocks: Option<&'a Blocks>,
    runners: Vec<Runner>,
    /// With the dataset's length, once a runner has told it.
    slice: Option<(u64, Selection)>,
    tasks: VecDeque<(Range<u64>, u32)>,
    /// By each task's first sample, with 64 flags to a word.
    kept: BTreeMap<u64, (u64, Vec<u64>)>,
    failed_starts: u32,
}

/// Returns the dataset's length, and what is left of it.
pub fn run(
    (setup, choice): (&Setup, Choice),
    blocks: Option<&Blocks>,
    factory: &mut dyn Factory,
    provide: Provider<'_>,
) -> Result<(u64, Selection), String> {
    let (runners, tasks, kept) = Default::default();
    let mut work =
        Filtering { setup, choice, blocks, runners, slice: None, tasks, kept, failed_starts: 0 };
    let failed = |error: io::Error| format!("cannot run the filter: {error}");
    while work.slice.is_none() || !work.tasks.is_empty() || work.is_busy() {
        let wanted = if work.slice.is_none() { 1 } else { work.tasks.len() + work.busy() };
        while work.runners.len() < wanted.min(setup.workers as usize) {
            work.runners.push(Runner::start(choice, factory, provide).map_err(failed)?);
        }
        let helpers = work.runners.iter().map(|runner| &runner.helper);
        if let Some(index) = Helper::ready(helpers, Some(TICK)).map_err(failed)? {
            work.hear(index)?;
        }
        work.end_stuck()?;
    }
    let (stored, slice) = work.slice.expect("the loop has waited for it");
    let flags = work.kept.values().flat_map(|(count, words)| {
        (0..*count as usize).map(|bit| words[bit / 64] >> (bit % 64) & 1 == 1)
    });
    Ok((stored, slice.filtered(flags)))
}

impl Filtering<'_> {
    fn busy(&self) -> usize {
        self.runners.iter().filter(|runner| runner.task.is_some()).count()
    }

    fn is_busy(&self) -> bool {
        self.busy() > 0
    }

    fn plan(&mut self, stored: u64) -> Result<(), String> {
        let slice = self.choice.of(stored)?;
        let spans: Vec<_> = match self.blocks {
            Some(blocks) => blocks.selected(&slice).each().map(|(samples, _)| samples).collect(),
            None => std::iter::once(0..slice.length()).collect(),
        };
        // Whole batches, so that no seed depends on the number of workers.
        let share = slice.length() / BATCH / (16 * u64::from(self.setup.workers));
        let step =
            BATCH * if self.blocks.is_some() { TASK_BATCHES } else { share.clamp(1, TASK_BATCHES) };
        for span in spans {
            let firsts = span.clone().step_by(step as usize);
            self.tasks.extend(firsts.map(|first| (first..span.end.min(first + step), 0)));
        }
        self.slice = Some((stored, slice));
        Ok(())
    }

    fn hear(&mut self, index: usize) -> Result<(), String> {
        let mut runner = self.runners.swap_remove(index);
        match (runner.helper.channel.receive::<FilterAnswer>().map(|it| it.kind), &self.slice) {
            (Ok(Some(Kind::Length(length))), None) => self.plan(length)?,
            (Ok(Some(Kind::Length(length))), Some((first, _))) if length != *first => {
                return Err(format!(
                    "it has {first} samples in one worker and {length} in another"
                ));
            }
            (Ok(Some(Kind::Length(_))), _) => {}
            (Ok(Some(Kind::Kept(flags))), _) => {
                let (samples, _) = runner.task.take().expect("it has answered one");
                let word =
                    |flags: &[u8]| flags.iter().rfold(0, |word, &it| word << 1 | u64::from(it));
                self.kept.insert(
                    samples.start,
                    (flags.len() as u64, flags.chunks(64).map(word).collect()),
                );
            }
            (Ok(Some(Kind::Failure(reason))), _) => return Err(reason),
            _ => return self.replace(runner, None),
        }
        if let Some((samples, tries)) = self.tasks.pop_front() {
            // If it is dead, its answer says so.
            let task = FilterTask { first: samples.start, end: samples.end };
            let _ = runner.helper.channel.send(&task, Vec::new());
            runner.task = Some((samples, tries));
            self.runners.push(runner);
        } else {
            runner.helper.dismiss(Duration::from_millis(self.setup.grace_ms));
        }
        Ok(())
    }

    fn end_stuck(&mut self) -> Result<(), String> {
        let Some(timeout) = self.setup.sample_timeout_ms.map(Duration::from_millis) else {
            return Ok(());
        };
        let is_stuck = |runner: &mut Runner| {
            let position = runner.slot.position();
            if position.is_none() || position != runner.seen.0 {
                runner.seen = (position, Instant::now());
            }
            runner.seen.1.elapsed() > timeout
        };
        let stuck: Vec<_> = self.runners.extract_if(.., is_stuck).collect();
        stuck.into_iter().try_for_each(|runner| self.replace(runner, Some(timeout)))
    }

    fn replace(&mut self, runner: Runner, timeout: Option<Duration>) -> Result<(), String> {
        let (position, death) = (runner.slot.position(), runner.helper.end());
        let how = timeout
            .map_or(death, |it| format!("was stuck for longer than sample_timeout ({it:?})"));
        let attempts = self.setup.retries + 1;
        let Some((samples, tries)) = runner.task else {
            self.failed_starts += 1;
            return match self.failed_starts < attempts {
                true => Ok(()),
                false => Err(format!("a process that was to run the filter {how} as it started")),
            };
        };
        if tries + 1 < attempts {
            eprintln!("shardfeed: a process that ran the filter {how}; another takes over");
            self.tasks.push_front((samples, tries + 1));
            return Ok(());
        }
        let (_, slice) = self.slice.as_ref().expect("there are tasks");
        let (place, offset) = match position {
            Some(Position { task, activity: Activity::Sample(offset) }) => {
                ("at", u64::from(task) * BATCH + u64::from(offset))
            }
            Some(Position { task, .. }) => ("at or soon after", u64::from(task) * BATCH),
            None => ("at or after", 0),
        };
        let index = slice.stored_index((samples.start + offset).min(samples.end - 1));
        Err(format!(
            "the process that ran the filter {how}, {place} stored sample {index} ({attempts} of \
             {attempts} attempts)"
        ))
    }
}

impl Runner {
    fn start(choice: Choice, factory: &mut dyn Factory, provide: Provider<'_>) -> io::Result<Self> {
        let (slot, _) = Slot::create()?;
        match Helper::fork(|| factory.around_fork(&mut template::fork))? {
            Forked::Parent(helper) => {
                Ok(Self { helper, slot, task: None, seen: (None, Instant::now()) })
            }
            Forked::Child(child) => child.live(|channel| {
                inherited::separate_offsets()?;
                let channel = RefCell::new(channel);
                let reason = provide(factory, &mut |factory, stored, filter| {
                    factory.start_worker(0, parent_id());
                    let Err(reason) = serve((stored, filter), choice, &slot, &channel);
                    reason
                });
                let answered = answer(&channel, Kind::Failure(template::clipped(reason)));
                factory.run_exit_steps();
                answered
            }),
        }
    }
}

fn answer(channel: &RefCell<Channel>, kind: Kind) -> io::Result<()> {
    channel.borrow_mut().send(&FilterAnswer { kind: Some(kind) }, Vec::new())
}

fn serve(
    (stored, mut filter): (u64, Filter<'_>),
    choice: Choice,
    slot: &Slot,
    channel: &RefCell<Channel>,
) -> Result<std::convert::Infallible, String> {
    let (slice, mut said) = (choice.of(stored)?, Kind::Length(stored));
    loop {
        slot.set_position(None);
        let asked = answer(channel, said).and_then(|()| channel.borrow_mut().receive());
        let FilterTask { first, end } = asked.map_err(|error| error.to_string())?;
        let mut kept = Vec::new();
        for (first, task) in (first..end).step_by(BATCH as usize).zip(0..) {
            let samples =
                (first..end.min(first + BATCH)).map(|it| slice.stored_index(it)).collect();
            let progress = Progress::of_helper(slot, channel, task);
            let flags = filter(&Task { seed: mix(0, first), samples, ..Task::default() }, progress);
            kept.extend(flags.map_err(explain)?.into_iter().map(u8::from));
        }
        said = Kind::Kept(kept);
    }
}

fn explain(fault: Fault) -> String {
    match fault {
        Fault::Worker(error) => format!("cannot run the filter: {error}"),
        Fault::Sample { error, .. } => {
            let sample = error.sample.map_or("a batch".into(), |it| format!("stored sample {it}"));
            let file = error.file.map_or(String::new(), |file| format!(" in {file:?}"));
            let report = format!("{}: {}\n{}", error.r#type, error.message, error.traceback);
            format!("filtering {sample}{file} raised {}", report.trim_end())
        }
    }
}
