//! Decides which worker decodes which block, and which decoded blocks stay. It does no I/O.
//!
//! A block is decoded once for each epoch, by the first worker that needs it or has time for it. It
//! stays while any reader of that epoch has yet to pass its window, and somewhat longer for a rank that
//! connects late. Sizes are the blocks' weights, by which the windows were cut, so a window always fits.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use shardfeed_proto::channel::Places;

use shardfeed_order::Windowed;

use super::space::Space;

/// About how far the ranks of a job drift apart, through their batches that are ready or on the way.
const DRIFT: u64 = 64 << 20;
const LIFETIME: Duration = Duration::from_secs(10);
/// A worker is given the whole of a window this small at once, and so asks only once a shard.
const SMALL_WINDOW: usize = 1024;

/// The open reads.
#[derive(Debug, Default)]
pub struct Demand {
    reads: u64,
    /// For each epoch, the lowest position that is not delivered yet.
    least: HashMap<u64, u64>,
}

impl Demand {
    pub fn add(&mut self, epoch: u64, position: u64) {
        self.reads += 1;
        self.least
            .entry(epoch)
            .and_modify(|least| *least = position.min(*least))
            .or_insert(position);
    }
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
    needed_until: u64,
    used: Instant,
}

#[derive(Debug)]
pub struct Cache {
    /// By epoch and turn.
    epochs: HashMap<u64, BTreeMap<u32, Entry>>,
    space: Space,
    weight: u64,
    /// What one job needs: this window, the next, and the drift.
    per_job: u64,
    buffer: u64,
    workers: u32,
    /// Blocks whose reading has failed. They are tried again only when they are needed.
    pub troubled: HashSet<u32>,
    /// The weight of all blocks that have ever been decoded.
    pub decoded: u64,
}

/// One worker's hold on blocks, for the length of a shard.
#[derive(Debug)]
pub struct Lease {
    windows: Arc<Windowed>,
    current: Range<u32>,
    ahead: Range<u32>,
    horizon: u32,
    pinned: HashSet<u32>,
    needed: Vec<u32>,
    /// So many of those are known to be claimed.
    claimed: usize,
    decoding: Option<(u32, Option<Range<u64>>)>,
}

pub enum Step {
    Decode(u32),
    Places(Places),
    /// Others are decoding what it needs.
    Wait,
}

impl Lease {
    /// For a shard of these positions, in a read that ends with `last`.
    pub fn new(windows: Arc<Windowed>, positions: Range<u64>, last: u64) -> Self {
        let (current, horizon) = (windows.current(positions.start), windows.horizon(last));
        let ahead = windows.ahead(positions);
        let (ahead, pinned, needed) =
            (ahead.start..ahead.end.min(horizon), HashSet::new(), Vec::new());
        Self { windows, current, ahead, horizon, pinned, needed, claimed: 0, decoding: None }
    }

    /// The block that its worker is decoding, if it does not need it yet.
    pub fn reading_ahead(&self) -> Option<u32> {
        let (turn, _) = self.decoding.as_ref().filter(|(turn, _)| !self.needed.contains(turn))?;
        Some(self.windows.block(*turn))
    }
}

impl Cache {
    pub fn new(window: u64, buffer: u64, workers: usize) -> Self {
        let (epochs, space, troubled) = Default::default();
        let (per_job, workers) = (window.saturating_mul(2).saturating_add(DRIFT), workers as u32);
        Self { epochs, space, weight: 0, per_job, buffer, workers, troubled, decoded: 0 }
    }

    /// The blocks that a shard is to read ahead.
    pub fn upcoming(&self, lease: &Lease) -> Vec<u32> {
        let blocks = lease.ahead.clone().map(|turn| lease.windows.block(turn));
        blocks.filter(|block| !self.troubled.contains(block)).collect()
    }

    /// `None` if there is no such block.
    pub fn need(&mut self, lease: &mut Lease, blocks: &[u32], now: Instant) -> Option<()> {
        lease.needed =
            blocks.iter().map(|&block| lease.windows.turn(block)).collect::<Option<_>>()?;
        lease.claimed = 0;
        // Or it could wait for a block that it has given up itself.
        self.settle(lease, false, true);
        lease.needed.clone().into_iter().for_each(|turn| self.pin(lease, turn, now));
        Some(())
    }

    fn pin(&mut self, lease: &mut Lease, turn: u32, now: Instant) {
        let windows = &lease.windows;
        let entry =
            self.epochs.entry(windows.epoch.id()).or_default().entry(turn).or_insert_with(|| {
                let (weight, needed_until) = (windows.weight(turn), windows.needed_until(turn));
                Entry { state: State::Absent, pins: 0, weight, needed_until, used: now }
            });
        entry.pins += u32::from(lease.pinned.insert(turn));
        entry.used = now;
    }

    fn state(&self, lease: &Lease, turn: u32) -> &State {
        let entry =
            self.epochs.get(&lease.windows.epoch.id()).and_then(|entries| entries.get(&turn));
        entry.map_or(&State::Absent, |entry| &entry.state)
    }

    fn set(&mut self, lease: &Lease, turn: u32, state: State) {
        let entry = self
            .epochs
            .get_mut(&lease.windows.epoch.id())
            .and_then(|entries| entries.get_mut(&turn));
        entry.expect("it is pinned").state = state;
    }

    /// What a worker that has said what it needs is to do next.
    pub fn step(&mut self, lease: &mut Lease, demand: &Demand, now: Instant) -> Step {
        let absent =
            |this: &Self, lease: &Lease, turn| matches!(this.state(lease, turn), State::Absent);
        let unclaimed =
            lease.needed[lease.claimed..].iter().position(|&turn| absent(self, lease, turn));
        // If there is none, all are looked at again: their decoders may have died.
        lease.claimed = unclaimed.map_or(0, |index| lease.claimed + index);
        if let Some(&turn) =
            lease.needed[lease.claimed..].iter().find(|&&turn| absent(self, lease, turn))
        {
            self.make_room(lease.windows.weight(turn), demand, true);
            return self.claim(lease, turn, now);
        }

        let waits =
            lease.needed.iter().any(|&turn| matches!(self.state(lease, turn), State::Decoding));
        let idle = lease.current.start..(lease.current.end + 2 * self.workers).min(lease.horizon);
        let spare = lease.ahead.clone().chain(idle.filter(|_| waits)).find(|&turn| {
            absent(self, lease, turn) && !self.troubled.contains(&lease.windows.block(turn))
        });
        match spare.filter(|&turn| self.make_room(lease.windows.weight(turn), demand, false)) {
            Some(turn) => self.claim(lease, turn, now),
            None if waits => Step::Wait,
            None => Step::Places(self.places(lease, now)),
        }
    }

    fn claim(&mut self, lease: &mut Lease, turn: u32, now: Instant) -> Step {
        self.pin(lease, turn, now);
        self.set(lease, turn, State::Decoding);
        self.weight += lease.windows.weight(turn);
        lease.decoding = Some((turn, None));
        Step::Decode(lease.windows.block(turn))
    }

    fn places(&mut self, lease: &mut Lease, now: Instant) -> Places {
        let others = if lease.current.len() <= SMALL_WINDOW { lease.current.clone() } else { 0..0 };
        let mut places = Places::default();
        for turn in std::mem::take(&mut lease.needed).into_iter().chain(others) {
            if let State::Ready(range) = self.state(lease, turn) {
                places.blocks.push(lease.windows.block(turn));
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
        Some(room.insert(self.space.take(size)).start)
    }

    /// Ends the decoding of a block, whether or not it is `stored`. The room of one that is not is used
    /// again only if its worker is sure to have `stopped` writing.
    pub fn settle(&mut self, lease: &mut Lease, stored: bool, stopped: bool) {
        let Some((turn, room)) = lease.decoding.take() else { return };
        let weight = lease.windows.weight(turn);
        match room {
            Some(room) if stored => {
                self.decoded += weight;
                self.set(lease, turn, State::Ready(room));
            }
            room => {
                room.filter(|_| stopped).into_iter().for_each(|room| self.space.give_back(room));
                self.weight -= weight;
                self.troubled.insert(lease.windows.block(turn));
                self.set(lease, turn, State::Absent);
            }
        }
    }

    pub fn release(&mut self, mut lease: Lease, stopped: bool) {
        self.settle(&mut lease, false, stopped);
        let Some(entries) = self.epochs.get_mut(&lease.windows.epoch.id()) else { return };
        for turn in lease.pinned {
            let entry = entries.get_mut(&turn).expect("it is pinned");
            entry.pins -= 1;
            if entry.pins == 0 && matches!(entry.state, State::Absent) {
                entries.remove(&turn);
            }
        }
    }

    /// Returns whether there is room. Only for a block that is `needed` now are others dropped that
    /// may be needed again, and that one gets its room in any case.
    fn make_room(&mut self, weight: u64, demand: &Demand, needed: bool) -> bool {
        let mut excess = (self.weight + weight).saturating_sub(self.per_job);
        let mut passed = Vec::new();
        // Epochs that nobody reads go first.
        let mut epochs: Vec<_> =
            self.epochs.iter().map(|(id, e)| (demand.least.get(id), *id, e)).collect();
        epochs.sort_by_key(|&(least, id, _)| (least.is_some(), id));
        for (least, epoch, entries) in epochs {
            let behind =
                entries.iter().take_while(|(_, e)| least.is_none_or(|&at| e.needed_until <= at));
            for (&turn, entry) in behind.filter(|(_, entry)| entry.pins == 0) {
                if excess == 0 {
                    break;
                }
                excess = excess.saturating_sub(entry.weight);
                passed.push((epoch, turn));
            }
        }
        passed.into_iter().for_each(|(epoch, turn)| self.evict(epoch, turn));

        let limit = self.per_job.saturating_mul(demand.reads).min(self.buffer).max(self.per_job);
        if needed && self.weight + weight > limit {
            let mut unused: Vec<_> = self.unpinned().map(|(at, entry)| (entry.used, at)).collect();
            unused.sort_unstable();
            // Somewhat more than it takes, so that this search is rare.
            for (_, (epoch, turn)) in unused {
                if self.weight + weight > limit - DRIFT / 2 {
                    self.evict(epoch, turn);
                }
            }
        }
        self.weight + weight <= limit
    }

    fn unpinned(&self) -> impl Iterator<Item = ((u64, u32), &Entry)> {
        let all = self.epochs.iter().flat_map(|(&epoch, entries)| {
            entries.iter().map(move |(&turn, entry)| ((epoch, turn), entry))
        });
        all.filter(|(_, entry)| entry.pins == 0)
    }

    fn evict(&mut self, epoch: u64, turn: u32) {
        let entries = self.epochs.get_mut(&epoch).expect("it was just seen");
        if let Some(Entry { state: State::Ready(range), weight, .. }) = entries.remove(&turn) {
            self.space.give_back(range);
            self.weight -= weight;
        }
        if entries.is_empty() {
            self.epochs.remove(&epoch);
        }
    }

    /// Drops the blocks of epochs that nobody has read for a while. If there were any, returns the
    /// ranges that are free now.
    pub fn expire(&mut self, demand: &Demand, now: Instant) -> Vec<Range<u64>> {
        let is_old = |entry: &Entry| entry.pins == 0 && now.duration_since(entry.used) > LIFETIME;
        let unread = self.epochs.iter().filter(|(epoch, _)| !demand.least.contains_key(epoch));
        let old: Vec<_> =
            unread.filter(|(_, e)| e.values().all(is_old)).map(|(&id, _)| id).collect();
        for epoch in &old {
            let turns: Vec<_> = self.epochs[epoch].keys().copied().collect();
            turns.into_iter().for_each(|turn| self.evict(*epoch, turn));
            self.epochs.remove(epoch);
        }
        self.space.free().filter(|_| !old.is_empty()).collect()
    }
}

#[cfg(test)]
mod tests;
