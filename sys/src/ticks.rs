//! The part of a worker's slot through which it is profiled: the coordinator asks for ticks, and the
//! worker writes them into a ring. Reading takes nothing out, so any number of profiles can follow one
//! worker, and the worker waits for none of them. The ring takes up memory only once it is used.

use std::{
    sync::atomic::{
        AtomicU8, AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
        fence,
    },
    time::Duration,
};

use nix::time::ClockId;
use prost::Message;

/// The name of the thread that writes ticks.
pub const SAMPLER: &str = "shardfeed-prof";

/// The most bytes of one tick, with its length.
const MAX_TICK: usize = 64 << 10;
const RING: usize = 4 * MAX_TICK;

/// All zeros are its first state, and any bits are valid.
#[repr(C)]
pub struct Ticks {
    /// In microseconds of the monotonic clock, or 0.
    wanted_until: AtomicU64,
    /// How many bytes have ever been written.
    written: AtomicU64,
    may_preempt: AtomicU32,
    ring: [AtomicU8; RING],
}

fn now() -> u64 {
    ClockId::CLOCK_MONOTONIC.now().map_or(0, |time| Duration::from(time).as_micros() as u64)
}

impl Ticks {
    /// The request runs out by itself, so whoever goes away has nothing to undo.
    pub fn want_for(&self, time: Duration, may_preempt: bool) {
        self.may_preempt.store(may_preempt.into(), Relaxed);
        self.wanted_until.fetch_max(now() + time.as_micros() as u64, Release);
    }

    /// One load, unless they have been asked for.
    #[inline]
    pub fn are_wanted(&self) -> bool {
        let until = self.wanted_until.load(Acquire);
        until != 0
            && (now() < until
                || self.wanted_until.compare_exchange(until, 0, Relaxed, Relaxed).is_err())
    }

    /// Whether the sampler may call [`crate::preempt::ask`].
    pub fn may_preempt(&self) -> bool {
        self.may_preempt.load(Relaxed) != 0
    }

    fn byte(&self, at: u64) -> &AtomicU8 {
        &self.ring[(at % RING as u64) as usize]
    }

    /// For one thread at a time. A tick that is too long is left out.
    pub fn write(&self, tick: &impl Message) {
        let (bytes, start) = (tick.encode_length_delimited_to_vec(), self.end());
        if bytes.len() <= MAX_TICK {
            // Whoever sees one of these bytes also sees `written` at `start` or later.
            fence(Release);
            for (at, &byte) in (start..).zip(&bytes) {
                self.byte(at).store(byte, Relaxed);
            }
            self.written.store(start + bytes.len() as u64, Release);
        }
    }

    /// The cursor of a reader that starts now.
    pub fn end(&self) -> u64 {
        self.written.load(Acquire)
    }

    /// The ticks since `cursor`, which it moves past them. A reader that has been overtaken gets none.
    pub fn read<T: Message + Default>(&self, cursor: &mut u64) -> Vec<T> {
        let start = std::mem::replace(cursor, self.end());
        let is_intact = |end: u64| end.wrapping_sub(start) <= (RING - MAX_TICK) as u64;
        if !is_intact(*cursor) {
            return Vec::new();
        }
        let bytes: Vec<_> = (start..*cursor).map(|at| self.byte(at).load(Relaxed)).collect();
        fence(Acquire);
        let mut rest = if is_intact(self.end()) { &bytes[..] } else { &[] };
        std::iter::from_fn(|| T::decode_length_delimited(&mut rest).ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slot::Slot;

    #[test]
    fn a_reader_that_keeps_up_gets_every_tick_and_one_that_is_overtaken_starts_again() {
        let (slot, _) = Slot::create().unwrap();
        let (ticks, mut quick, mut slow) = (slot.ticks(), 0, 0);
        for number in 0..1000 {
            let tick = "x".repeat(number);
            ticks.write(&tick);
            assert_eq!(ticks.read::<String>(&mut quick), [tick]);
        }
        assert!(ticks.read::<String>(&mut slow).is_empty());
        ticks.write(&"x".repeat(MAX_TICK));
        ticks.write(&"last".to_owned());
        assert_eq!(ticks.read::<String>(&mut slow), ["last"]);
    }

    #[test]
    fn the_longest_request_counts() {
        let (slot, _) = Slot::create().unwrap();
        slot.ticks().want_for(Duration::ZERO, false);
        assert!(!slot.ticks().are_wanted());
        slot.ticks().want_for(Duration::from_secs(3600), false);
        slot.ticks().want_for(Duration::ZERO, false);
        assert!(slot.ticks().are_wanted());
    }
}
