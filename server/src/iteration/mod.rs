//! Reads of iterable datasets.
//!
//! Which batch is whose depends on when each lane ends, so no rank can make its own alone. The
//! readers of one epoch therefore share a [`Merge`] of the lanes. It is only a cache: a reader that
//! wants a batch which it no longer holds gets another, which starts over.

mod merge;

use std::{
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use shardfeed_proto::v1::{
    Batch, Deal, End, ReadRequest, Tail, read_request::Order, read_response::Kind,
};

use self::merge::{Found, Key, Merge};
use crate::{
    Read, Stopping, plan::BadRequest, positions::check_size, reading::Opening, sharing::Outbox,
};

/// A merge without readers is kept for this long, for ranks that come late or come back.
const LINGER: Duration = Duration::from_secs(10);
const MAX_LINGERING: usize = 2;

/// A merge holds up to three batches for each.
const MAX_RANKS: u32 = 1 << 16;

#[derive(Default)]
pub struct Iterations(Mutex<Vec<(Arc<Merge>, Instant)>>);

impl Iterations {
    pub fn read(
        self: &Arc<Self>,
        opening: Opening<'_>,
        request: &ReadRequest,
        lanes: u32,
    ) -> Result<Dealt, BadRequest> {
        check_size(request.batch_size, request.uncollated)?;
        let mut deal = request.deal.unwrap_or_default();
        deal.world_size = deal.world_size.max(1);
        if !request.runs.is_empty() || matches!(request.order, Some(Order::Shuffled(_))) {
            return Err(BadRequest(
                "an iterable dataset has no positions to choose or shuffle".into(),
            ));
        }
        if deal.rank >= deal.world_size || deal.world_size > MAX_RANKS || deal.first >= 1 << 62 {
            return Err(BadRequest(
                "the deal's rank, world size or first batch is out of range".into(),
            ));
        }
        let key = Key {
            pool: opening.pool,
            fingerprint: request.fingerprint.clone(),
            lanes,
            seed: request.seed,
            epoch: request.epoch,
            batch_size: request.batch_size,
            uncollated: request.uncollated,
            drop_last: deal.tail() == Tail::Drop,
        };
        let outbox = Outbox::new(opening.engine, opening.pool, opening.deaths_after);
        Ok(Dealt {
            iterations: self.clone(),
            key,
            deal,
            sent: 0,
            padding: None,
            merge: None,
            outbox,
        })
    }

    /// A merge that has, or will have, this batch.
    fn find(&self, reader: &Dealt, batch: u64) -> Arc<Merge> {
        let start = || Arc::new(Merge::start(&reader.outbox.engine, reader.key.clone()));
        if reader.outbox.engine.config.pickles {
            return start();
        }
        let mut merges = self.0.lock().unwrap();
        let known = merges
            .iter()
            .rev()
            .find(|(merge, _)| merge.key == reader.key && merge.can_serve(batch));
        known.map(|(merge, _)| merge.clone()).unwrap_or_else(|| {
            merges.push((start(), Instant::now()));
            merges[merges.len() - 1].0.clone()
        })
    }

    /// Call a few times a second.
    pub fn expire(&self) {
        let (mut merges, mut lingering) = (self.0.lock().unwrap(), 0);
        merges.reverse();
        merges.retain_mut(|(merge, last_read)| {
            if Arc::strong_count(merge) > 1 {
                *last_read = Instant::now();
                return true;
            }
            lingering += 1;
            lingering <= MAX_LINGERING && last_read.elapsed() < LINGER
        });
        merges.reverse();
    }
}

/// One rank's batches.
pub struct Dealt {
    iterations: Arc<Iterations>,
    key: Key,
    deal: Deal,
    sent: u64,
    /// The batch that stands in for this rank's last, and the count of those sent before it.
    padding: Option<(u64, u64)>,
    merge: Option<Arc<Merge>>,
    outbox: Outbox,
}

impl Read for Dealt {
    fn poll(&mut self, cx: &mut Context<'_>, chunk: u64) -> Poll<Result<Kind, Stopping>> {
        if let Some(response) = self.outbox.pop(chunk) {
            return Poll::Ready(Ok(response));
        }
        if let Poll::Ready(response) = self.next(cx)? {
            self.outbox.push(response);
        }
        self.outbox.pop(chunk).map_or(Poll::Pending, |response| Poll::Ready(Ok(response)))
    }
}

impl Dealt {
    fn next(&mut self, cx: &Context<'_>) -> Result<Poll<Kind>, Stopping> {
        let (ranks, tail) = (u64::from(self.deal.world_size), self.deal.tail());
        let end = Poll::Ready(Kind::End(End { batches: self.sent }));
        let round = self.deal.first + self.sent * ranks;
        let own = round + u64::from(self.deal.rank);
        loop {
            let wanted = match self.padding {
                None => own,
                Some((batch, sent)) if sent == self.sent => batch,
                Some(_) => return Ok(end),
            };
            let needed = if tail == Tail::Drop { round + ranks - 1 } else { wanted };
            let merge = self.merge.take().unwrap_or_else(|| self.iterations.find(self, wanted));
            match self.merge.insert(merge).get(wanted, needed, ranks, cx)? {
                Found::Gone => self.merge = None,
                Found::NotYet => return Ok(Poll::Pending),
                Found::Notice(notice) => return Ok(Poll::Ready(notice)),
                Found::Batch(batch) => {
                    self.sent += 1;
                    return Ok(Poll::Ready(Kind::Batch(Batch { index: self.sent - 1, ..batch })));
                }
                Found::End { batches }
                    if tail == Tail::Pad && round < batches && self.padding.is_none() =>
                {
                    self.padding = Some((own % batches, self.sent));
                }
                Found::End { .. } => return Ok(end),
            }
        }
    }
}
