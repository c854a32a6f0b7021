//! Decides which worker decodes which block, and which decoded blocks stay. It does no I/O.
//!
//! A block is decoded by the first worker that needs it or has time for it, and then serves every
//! seed and epoch. It stays while any reader has yet to pass its window, and afterwards until its room
//! is needed. Sizes are the blocks' weights, by which the windows were cut, so a window always fits.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use shardfeed_proto::channel::Places;

use super::{
    claims::{Claim, Claims, ReadPositions},
    lease::Lease,
    space::Space,
};

/// About how far the ranks of a job drift apart, through their batches that are ready or on the way.
const DRIFT: u64 = 64 << 20;
const LIFETIME: Duration = Duration::from_secs(10);
/// A worker is given the whole of a window this small at once, and so asks only once a shard.
const SMALL_WINDOW: usize = 1024;

/// Of remote blocks, a worker is given so many at a time, or so many bytes.
const BATCH: usize = 64;
const BATCH_WEIGHT: u64 = 32 << 20;

/// When a block is needed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Now,
    InThisWindow,
    Later,
}

#[derive(Debug)]
enum State {
    Absent,
    Decoding,
    Ready(Range<u64>),
}

#[derive(Debug)]
struct Entry {
    state: State,
    /// The leases that hold it.
    pins: u32,
    weight: u64,
    used: Instant,
}

#[derive(Debug)]
pub struct Cache {
    /// By block.
    entries: HashMap<u32, Entry>,
    claims: Claims,
    /// The caches of a dataset's parts have it in common.
    space: Arc<Mutex<Space>>,
    weight: u64,
    window: u64,
    /// What one job needs: this window, the next, and the drift.
    per_job: u64,
    drift: u64,
    buffer: u64,
    workers: u32,
    gives_batches: bool,
    /// Blocks whose reading has failed. They are tried again only when they are needed.
    pub troubled: HashSet<u32>,
}

pub enum Step {
    /// With the blocks that it will be given next.
    Decode(u32, Vec<u32>),
    Places(Places),
    /// Others are decoding what it needs.
    Wait,
}

/// Asked only when memory is short, since it looks at every read.
type Reads<'a> = &'a dyn Fn() -> ReadPositions;

impl Cache {
    pub(super) fn new(window: u64, buffer: u64, workers: usize) -> Self {
        Self {
            entries: HashMap::new(),
            claims: Claims::default(),
            space: Arc::default(),
            weight: 0,
            window,
            gives_batches: false,
            per_job: window.saturating_mul(2).saturating_add(DRIFT),
            drift: DRIFT,
            buffer,
            workers: workers as u32,
            troubled: HashSet::new(),
        }
    }

    /// As that of one of so many parts.
    pub(super) fn among(self, parts: u64, space: Arc<Mutex<Space>>) -> Self {
        let (drift, buffer) = (DRIFT / parts, self.buffer / parts);
        Self { space, drift, buffer, per_job: self.per_job - DRIFT + drift, ..self }
    }

    pub(super) fn with_batches(self, gives_batches: bool) -> Self {
        Self { gives_batches, ..self }
    }

    /// How many jobs read and what their windows take together, if that is more than they may.
    pub fn shortage(&self, reads: &ReadPositions, dataset_weight: u64) -> Option<(u64, u64)> {
        let needed = self.window.saturating_mul(reads.jobs()).min(dataset_weight);
        (needed > self.buffer.max(self.per_job)).then(|| (reads.jobs(), needed))
    }

    /// The blocks that a shard is to read ahead.
    pub fn upcoming(&self, lease: &Lease) -> Vec<u32> {
        let blocks = lease.ahead.clone().filter(|&turn| lease.demand.has(turn));
        let blocks = blocks.map(|turn| lease.order.block(turn));
        blocks.filter(|block| !self.troubled.contains(block)).collect()
    }

    /// `None` if there is no such block.
    pub fn need(&mut self, lease: &mut Lease, blocks: &[u32], now: Instant) -> Option<()> {
        lease.needed =
            blocks.iter().map(|&block| lease.order.turn(block)).collect::<Option<_>>()?;
        lease.covered = 0;
        // Or it could wait for a block that it has given up itself.
        self.give_up(lease, true);
        for turn in lease.needed.clone() {
            self.pin(lease, turn, now);
        }
        // Another epoch may have left them here.
        for turn in lease.ahead.clone() {
            self.claims.add(&lease.order, turn, now);
        }
        Some(())
    }

    fn pin(&mut self, lease: &mut Lease, turn: u32, now: Instant) -> &mut Entry {
        self.claims.add(&lease.order, turn, now);
        let new =
            Entry { state: State::Absent, pins: 0, weight: lease.order.weight(turn), used: now };
        let entry = self.entries.entry(lease.order.block(turn)).or_insert(new);
        entry.pins += u32::from(lease.pinned.insert(turn));
        entry.used = now;
        entry
    }

    fn state(&self, lease: &Lease, turn: u32) -> &State {
        self.entries.get(&lease.order.block(turn)).map_or(&State::Absent, |entry| &entry.state)
    }

    fn is_absent(&self, lease: &Lease, turn: u32) -> bool {
        matches!(self.state(lease, turn), State::Absent)
    }

    /// What a worker that has said what it needs is to do next.
    pub fn step(&mut self, lease: &mut Lease, reads: Reads<'_>, now: Instant) -> Step {
        if let Some(turn) = lease.reserved.pop_front() {
            lease.decoding = Some((turn, None));
            return Step::Decode(lease.order.block(turn), Vec::new());
        }
        let absent = |index: &usize| self.is_absent(lease, lease.needed[*index]);
        // If none is left, all are looked at again: their decoders may have died.
        if let Some(index) =
            (lease.covered..lease.needed.len()).chain(0..lease.covered).find(absent)
        {
            let turn = lease.needed[index];
            lease.covered = index;
            self.make_room(lease.order.weight(turn), reads, Need::Now);
            return self.decode(lease, turn, reads, now);
        }

        let waits =
            lease.needed.iter().any(|&turn| matches!(self.state(lease, turn), State::Decoding));
        let is_spare = |&turn: &u32| self.is_spare(lease, turn);
        let spare = lease.ahead.clone().find(is_spare).or_else(|| match self.gives_batches {
            _ if !waits => None,
            true => lease.within_reach().find(is_spare),
            false => {
                let end = (lease.current.end + 2 * self.workers).min(lease.horizon);
                (lease.current.start..end).find(is_spare)
            }
        });
        match spare.filter(|&turn| self.has_spare_room(lease, turn, reads)) {
            Some(turn) => self.decode(lease, turn, reads, now),
            None if waits => Step::Wait,
            None => Step::Places(self.places(lease, now)),
        }
    }

    /// Whether it is worth decoding before it is asked for.
    fn is_spare(&self, lease: &Lease, turn: u32) -> bool {
        self.is_absent(lease, turn)
            && !self.troubled.contains(&lease.order.block(turn))
            && (lease.demand.has(turn) || lease.pinned.contains(&turn))
    }

    fn has_spare_room(&mut self, lease: &Lease, turn: u32, reads: Reads<'_>) -> bool {
        let need = if lease.current.contains(&turn) { Need::InThisWindow } else { Need::Later };
        self.make_room(lease.order.weight(turn), reads, need)
    }

    fn assign(&mut self, lease: &mut Lease, turn: u32, now: Instant) {
        self.pin(lease, turn, now).state = State::Decoding;
        self.weight += lease.order.weight(turn);
    }

    fn decode(&mut self, lease: &mut Lease, turn: u32, reads: Reads<'_>, now: Instant) -> Step {
        self.assign(lease, turn, now);
        lease.decoding = Some((turn, None));
        let block = lease.order.block(turn);
        // One that may have crashed a worker is decoded alone, so that it is known if it does again.
        if self.gives_batches && !self.troubled.contains(&block) {
            let others = lease.needed.iter().copied().chain(lease.within_reach());
            let others = others.filter(|&turn| self.is_spare(lease, turn)).take(2 * BATCH);
            let mut weight = lease.order.weight(turn);
            for turn in others.collect::<Vec<_>>() {
                if !self.is_absent(lease, turn) {
                    continue;
                }
                weight += lease.order.weight(turn);
                let is_full = weight > BATCH_WEIGHT || lease.reserved.len() + 1 == BATCH;
                if is_full || !self.has_spare_room(lease, turn, reads) {
                    break;
                }
                self.assign(lease, turn, now);
                lease.reserved.push_back(turn);
            }
        }
        Step::Decode(block, lease.reserved.iter().map(|&turn| lease.order.block(turn)).collect())
    }

    fn places(&mut self, lease: &mut Lease, now: Instant) -> Places {
        let others = if lease.current.len() <= SMALL_WINDOW { lease.current.clone() } else { 0..0 };
        let mut places =
            Places { runs_ahead: std::mem::take(&mut lease.runs_ahead), ..Places::default() };
        for turn in std::mem::take(&mut lease.needed).into_iter().chain(others) {
            if let State::Ready(range) = self.state(lease, turn) {
                places.blocks.push(lease.order.block(turn));
                places.offsets.push(range.start);
                places.sizes.push(range.end - range.start);
                self.pin(lease, turn, now);
            }
        }
        places
    }

    /// Where the block that the worker has decoded is to go. `None` if it was given none.
    pub fn room(&mut self, lease: &mut Lease, size: u64) -> Option<u64> {
        let (_, room) = lease.decoding.as_mut().filter(|(_, room)| room.is_none() && size > 0)?;
        Some(room.insert(self.space.lock().unwrap().take(size)).start)
    }

    /// Ends the decoding of a block, and returns its weight if it is `stored`. The room of one that is
    /// not is used again only if its worker is sure to have `stopped` writing.
    pub(super) fn settle(&mut self, lease: &mut Lease, stored: bool, stopped: bool) -> u64 {
        let Some((turn, room)) = lease.decoding.take() else { return 0 };
        let block = lease.order.block(turn);
        let entry = self.entries.get_mut(&block).expect("it is pinned");
        match room {
            Some(room) if stored => {
                entry.state = State::Ready(room);
                return entry.weight;
            }
            Some(room) if stopped => self.space.lock().unwrap().give_back(room),
            _ => {}
        }
        entry.state = State::Absent;
        self.weight -= entry.weight;
        self.troubled.insert(block);
        0
    }

    fn give_up(&mut self, lease: &mut Lease, stopped: bool) {
        self.settle(lease, false, stopped);
        while let Some(turn) = lease.reserved.pop_front() {
            lease.decoding = Some((turn, None));
            self.settle(lease, false, stopped);
        }
    }

    pub fn release(&mut self, mut lease: Lease, stopped: bool) {
        self.give_up(&mut lease, stopped);
        for block in lease.pinned.iter().map(|&turn| lease.order.block(turn)) {
            let entry = self.entries.get_mut(&block).expect("it is pinned");
            entry.pins -= 1;
            if entry.pins == 0 && matches!(entry.state, State::Absent) {
                self.entries.remove(&block);
            }
        }
    }

    /// Returns whether there is room. Only for a block that is needed now are others dropped that
    /// may be needed again, and that one gets its room in any case.
    fn make_room(&mut self, weight: u64, reads: Reads<'_>, need: Need) -> bool {
        if self.weight + weight <= self.per_job {
            return true;
        }
        let reads = reads();
        while self.weight + weight > self.per_job {
            let lapsed = self.claims.lapsed(&reads).find(|claim| self.may_remove(claim));
            let Some(claim) = lapsed else { break };
            self.remove(claim);
        }

        let mut limit = self.per_job.saturating_mul(reads.reads).min(self.buffer).max(self.per_job);
        let jobs = reads.jobs();
        if jobs > 1 && self.per_job.saturating_mul(jobs) > limit {
            // What one job reads ahead would push out the window of another.
            if need == Need::Later {
                return false;
            }
            // Where their windows just fit, each still has to be able to move on to its next.
            if self.window.saturating_mul(jobs) <= limit {
                limit = limit.max(self.window.saturating_mul(jobs + 1) + self.drift);
            }
        }
        if need == Need::Now && self.weight + weight > limit {
            let unpinned = self.entries.iter().filter(|(_, entry)| entry.pins == 0);
            let mut unused: Vec<_> = unpinned.map(|(&block, entry)| (entry.used, block)).collect();
            unused.sort_unstable();
            // Somewhat more than it takes, so that this search is rare.
            for (_, block) in unused {
                if self.weight + weight > limit - self.drift / 2 {
                    self.evict(block);
                }
            }
        }
        self.weight + weight <= limit
    }

    /// A block goes with its last claim, so a pinned one keeps that.
    fn may_remove(&self, claim: &Claim) -> bool {
        self.claims.count(claim.block) > 1
            || self.entries.get(&claim.block).is_none_or(|entry| entry.pins == 0)
    }

    fn remove(&mut self, claim: Claim) {
        self.claims.remove(claim);
        if self.claims.count(claim.block) == 0 {
            self.evict(claim.block);
        }
    }

    fn evict(&mut self, block: u32) {
        if let Some(Entry { state: State::Ready(range), weight, .. }) = self.entries.remove(&block)
        {
            self.space.lock().unwrap().give_back(range);
            self.weight -= weight;
        }
    }

    /// Drops the blocks of epochs that nobody has read for a while. Returns whether there were any.
    pub(super) fn expire(&mut self, reads: &ReadPositions, now: Instant) -> bool {
        let Some(before) = now.checked_sub(LIFETIME) else { return false };
        let abandoned = self.claims.abandoned(reads, before);
        for claim in &abandoned {
            if self.may_remove(claim) {
                self.remove(*claim);
            }
        }
        !abandoned.is_empty()
    }
}

#[cfg(test)]
mod tests;
