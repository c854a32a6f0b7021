//! One call to a queue: it claims the next batch, and ends.
//!
//! A call that gives its claim a number stays open until the consumer confirms that number. If it
//! breaks first, the consumer counts as dead. With `ack` the batch then goes to another, and without
//! it the loss is logged.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, ready},
};

use shardfeed_proto::v1::{SampleError, failure, read_response::Kind};

use super::{Registry, SharedRead, State, registry::Key, wakers::WakerSet};
use crate::{
    client::Caller,
    engine::Engine,
    read::{
        planning::plan,
        source::{Event, Source, WholeBatch},
        spec::{Batches, ReadSpec},
    },
    refusal::Refusal,
};

/// So many batches, and so many samples of each, are named in a message.
const NAMED: usize = 8;

/// What a queue knows of the batches that have left its source.
#[derive(Default)]
pub struct Unsettled {
    pub ack: bool,
    /// With `ack`: how many are with consumers, and those that are to go to another.
    out: u64,
    returned: VecDeque<Item>,
    /// How many have used up their retries, and what the first few were.
    given_up: (u64, Vec<String>),
    /// For the next consumer.
    warning: Option<String>,
}

#[derive(Clone)]
struct Item {
    batch: WholeBatch,
    deaths: u32,
}

#[derive(Default)]
pub struct Confirmation {
    given: AtomicBool,
    wakers: Arc<WakerSet>,
}

impl Confirmation {
    pub fn give(&self) {
        self.given.store(true, Relaxed);
        self.wakers.clone().wake();
    }
}

pub struct Claim {
    engine: Arc<Engine>,
    registry: Arc<Registry>,
    key: Key,
    caller: Caller,
    /// 0 if no confirmation will come.
    number: u64,
    /// `None` once there is nothing more to take or to wait for.
    queue: Option<Arc<SharedRead>>,
    held: Option<(Item, Arc<Confirmation>)>,
}

impl State {
    /// The error is any other event.
    fn next_item(&mut self, cx: &mut Context<'_>) -> Poll<Result<Result<Item, Event>, Refusal>> {
        if let Some(warning) = self.unsettled.warning.take() {
            return Poll::Ready(Ok(Err(Event::Notice(Kind::Warning(warning)))));
        }
        let item = match self.unsettled.returned.pop_front() {
            Some(item) => item,
            None => match ready!(self.pull(cx))? {
                Event::Batch(batch) => Item { batch, deaths: 0 },
                Event::End(_) | Event::Failed(_) if self.unsettled.out > 0 => return Poll::Pending,
                event => return Poll::Ready(Ok(Err(event))),
            },
        };
        self.unsettled.out += u64::from(self.unsettled.ack);
        Poll::Ready(Ok(Ok(item)))
    }
}

impl Claim {
    pub(super) fn new(
        (engine, registry): (&Arc<Engine>, &Arc<Registry>),
        (key, queue): (Key, Option<Arc<SharedRead>>),
        caller: Caller,
        number: u64,
    ) -> Self {
        let (engine, registry) = (engine.clone(), registry.clone());
        Self { engine, registry, key, caller, number, queue, held: None }
    }

    /// The end of a queue that has given up on some batches is a failure, which every consumer hears.
    fn end(&self, queue: &SharedRead) -> Event {
        let (count, first) = queue.state().unsettled.given_up.clone();
        if count == 0 {
            self.registry.finish(&self.key);
            return Event::End(None);
        }
        let error = SampleError {
            dataset: queue.spec.build.name.clone(),
            r#type: "ConsumerDied".into(),
            message: format!(
                "{} is done except for {count} of its batches, whose consumers kept dying: {}",
                self.key,
                first.join("; ")
            ),
            hint:
                "the consumers' logs tell why they died; `retries` sets how often a batch is tried"
                    .into(),
            ..SampleError::default()
        };
        Event::Failed(Box::new(failure::Kind::SampleError(error).into()))
    }

    fn settle(&mut self) {
        let (Some((mut item, confirmation)), Some(queue)) = (self.held.take(), self.queue.take())
        else {
            return;
        };
        self.registry.forget_claim(&self.caller, self.number);
        let mut state = queue.state();
        let unsettled = &mut state.unsettled;
        unsettled.out -= u64::from(unsettled.ack);
        if !confirmation.given.load(Relaxed) && self.engine.check_served(queue.spec.dataset).is_ok()
        {
            item.deaths += 1;
            self.note_death(&queue.spec, unsettled, item);
        }
        drop(state);
        queue.wakers.clone().wake();
    }

    fn note_death(&self, spec: &ReadSpec, unsettled: &mut Unsettled, item: Item) {
        let what = describe(spec, item.batch.header.index);
        let is_retried = self.engine.with(|state, _| {
            let dataset = &mut state.datasets[spec.dataset.0];
            let is_retried = unsettled.ack && item.deaths <= dataset.config.options.retries;
            dataset.counts.redelivered += u64::from(is_retried);
            dataset.counts.lost += u64::from(!is_retried);
            is_retried
        });
        let outcome = match (is_retried, unsettled.ack) {
            (true, _) => "it goes to another".into(),
            (false, true) => {
                format!("{} consumers have now left it, so it is given up", item.deaths)
            }
            (false, false) => "it may be lost; with ack=True it would go to another".into(),
        };
        let text = format!(
            "the consumer {} left {} of {:?} without finishing {what}; {outcome}",
            self.caller.describe(),
            self.key,
            spec.build.name
        );
        tracing::warn!("{text}");
        if is_retried {
            unsettled.returned.push_back(item);
        } else if unsettled.ack {
            unsettled.warning = Some(text);
            let (count, first) = &mut unsettled.given_up;
            *count += 1;
            first.extend(Some(what).filter(|_| first.len() < NAMED));
        }
    }
}

fn describe(spec: &ReadSpec, batch: u64) -> String {
    let (Batches::Runs(_) | Batches::Indices(_)) = spec.batches else {
        return format!("batch {batch}");
    };
    let samples = plan(spec, None).samples(batch);
    let named: Vec<_> = samples.iter().take(NAMED).map(u64::to_string).collect();
    let more = if samples.len() > NAMED { " and more" } else { "" };
    format!("batch {batch} (samples {}{more})", named.join(", "))
}

impl Source for Claim {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Refusal>> {
        if let Some((_, confirmation)) = &self.held {
            confirmation.wakers.join(cx.waker());
            if confirmation.given.load(Relaxed) {
                self.settle();
            }
        }
        let Some(queue) = self.queue.clone() else { return Poll::Ready(Ok(Event::End(None))) };
        self.engine.check_served(queue.spec.dataset)?;
        if self.held.is_some() {
            return Poll::Pending;
        }
        let item = match ready!(queue.poll(cx, State::next_item))? {
            Ok(item) => item,
            Err(Event::End(_)) => return Poll::Ready(Ok(self.end(&queue))),
            Err(event) => return Poll::Ready(Ok(event)),
        };
        let mut batch = item.batch.clone();
        batch.header.index = 0;
        match self.number {
            0 => self.queue = None,
            number => self.held = Some((item, self.registry.await_claim(&self.caller, number))),
        }
        Poll::Ready(Ok(Event::Batch(batch)))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.settle();
    }
}
