//! The batches of one epoch of an iterable dataset, taken from its lanes in turn.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use shardfeed_proto::v1::{Batch, read_response::Kind};

use crate::{
    Direct, LaneStart, Read, Reading, Stopping, engine::Engine, ids::PoolId, reading::Opening,
    sharing::Crowd,
};

/// For each rank: about what its client and connection fetch ahead, and so how far apart ranks that
/// train in step can be here.
const WINDOW: u64 = 48 << 20;
const BATCH_OVERHEAD: u64 = 256;

/// All that the batches depend on.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    pub pool: PoolId,
    pub fingerprint: String,
    pub lanes: u32,
    pub seed: u64,
    pub epoch: u64,
    pub batch_size: u64,
    pub uncollated: bool,
    pub drop_last: bool,
}

pub enum Found {
    Batch(Batch),
    NotYet,
    /// It has left the window.
    Gone,
    End {
        batches: u64,
    },
    /// A warning or a failure.
    Notice(Kind),
}

pub struct Merge {
    pub key: Key,
    /// The most bytes in the window. 0 if no batch may be handed out twice.
    limit: u64,
    crowd: Arc<Crowd>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Those that have not ended, the one whose turn it is first.
    lanes: VecDeque<Reading>,
    /// The latest batches, from number `start` on.
    window: VecDeque<Batch>,
    start: u64,
    bytes: u64,
    failure: Option<Kind>,
}

impl Merge {
    pub fn start(engine: &Arc<Engine>, key: Key) -> Self {
        let Key { pool, lanes: count, seed, epoch, batch_size, uncollated, drop_last, .. } = key;
        let lane = |index| {
            let lane =
                Some(LaneStart { index, count, batch_size, drop_last, ..LaneStart::default() });
            let read =
                Direct { seed, epoch, uncollated, lane, unmetered: true, ..Direct::default() };
            Opening::new(engine, pool, format!("lane {index}")).direct(&read)
        };
        let state = State { lanes: (0..count).map(lane).collect(), ..State::default() };
        let limit = if engine.config.pickles { 0 } else { engine.config.buffer / 4 };
        Self { key, limit, crowd: Arc::default(), state: Mutex::new(state) }
    }

    pub fn can_serve(&self, batch: u64) -> bool {
        let state = self.state.lock().unwrap();
        state.start <= batch && state.failure.is_none()
    }

    /// Batch `wanted`, once it is known that there is a batch `needed`, which is not before it.
    pub fn get(
        &self,
        wanted: u64,
        needed: u64,
        ranks: u64,
        cx: &Context<'_>,
    ) -> Result<Found, Stopping> {
        let found = self.look(wanted, needed, ranks, &self.crowd.join(cx.waker()));
        if !matches!(found, Ok(Found::NotYet)) {
            self.crowd.leave(cx.waker());
        }
        found
    }

    fn look(&self, wanted: u64, needed: u64, ranks: u64, waker: &Waker) -> Result<Found, Stopping> {
        let mut state = self.state.lock().unwrap();
        loop {
            let Some(offset) = wanted.checked_sub(state.start) else { return Ok(Found::Gone) };
            let batches = state.start + state.window.len() as u64;
            if needed < batches {
                let batch = state.window[offset as usize].clone();
                if self.limit == 0 {
                    state.trim(0, wanted + 1);
                }
                return Ok(Found::Batch(batch));
            }
            if let Some(failure) = &state.failure {
                return Ok(Found::Notice(failure.clone()));
            }
            let Some(lane) = state.lanes.front_mut() else { return Ok(Found::End { batches }) };
            let Poll::Ready(response) = lane.poll(&mut Context::from_waker(waker), u64::MAX)?
            else {
                return Ok(Found::NotYet);
            };
            match response {
                Kind::Batch(batch) => {
                    state.lanes.rotate_left(1);
                    state.bytes += batch.size + BATCH_OVERHEAD;
                    state.window.push_back(batch);
                    // The other ranks' batches of this round stay, however large they are.
                    let keep_from = if self.limit == 0 {
                        wanted
                    } else {
                        wanted.saturating_sub(2 * (ranks - 1))
                    };
                    state.trim(self.limit.min(WINDOW * ranks), keep_from);
                }
                Kind::End(_) => drop(state.lanes.pop_front()),
                Kind::Failure(_) => {
                    (state.failure, state.lanes) = (Some(response), VecDeque::new())
                }
                Kind::Stall(_) => return Ok(Found::Notice(response)),
                // Each reader hears of deaths by itself.
                Kind::Death(_) | Kind::Skipped(_) | Kind::Chunk(_) => {}
            }
        }
    }
}

impl State {
    fn trim(&mut self, limit: u64, keep_from: u64) {
        while self.bytes > limit && self.start < keep_from {
            let Some(oldest) = self.window.pop_front() else { return };
            self.bytes -= oldest.size + BATCH_OVERHEAD;
            self.start += 1;
        }
    }
}
