//! The seconds of each stack, within the size of one response.

use std::collections::HashMap;

use prost::Message;
use shardfeed_proto::v1::{ProfileFrame, ProfileResponse, ProfileStack, ProfileStage};

/// Below gRPC's usual limit of 4 MiB, by more than one stack.
const MAX_BYTES: usize = 3 << 20;
/// Upper bounds for what a message adds to the list that it is in, and for a frame's number.
const ENTRY_BYTES: usize = 24;
const NUMBER_BYTES: usize = 3;
/// Less is only what rounding has left over.
const LEAST_SECONDS: f64 = 1e-6;

#[derive(Default)]
pub struct Tally {
    pub worker_seconds: f64,
    pub busy_seconds: f64,
    pub cpu_seconds: f64,
    /// Each with its place in the response.
    frames: HashMap<ProfileFrame, u32>,
    stacks: HashMap<(ProfileStage, Vec<u32>), f64>,
    bytes: usize,
}

impl Tally {
    /// Once the response is full, a stack that is new counts under [`ProfileStage::Other`].
    pub fn add(&mut self, stage: ProfileStage, frames: Vec<ProfileFrame>, seconds: f64) {
        if seconds < LEAST_SECONDS {
            return;
        }
        let stack = if self.bytes < MAX_BYTES || frames.is_empty() {
            (stage, frames.into_iter().map(|frame| self.number(frame)).collect())
        } else {
            let numbers: Option<_> = frames.iter().map(|it| self.frames.get(it).copied()).collect();
            let known = numbers.map(|it| (stage, it)).filter(|it| self.stacks.contains_key(it));
            known.unwrap_or((ProfileStage::Other, Vec::new()))
        };
        *self.stacks.entry(stack).or_insert_with_key(|(_, numbers)| {
            self.bytes += ENTRY_BYTES + NUMBER_BYTES * numbers.len();
            0.0
        }) += seconds;
    }

    fn number(&mut self, frame: ProfileFrame) -> u32 {
        let next = self.frames.len() as u32;
        *self.frames.entry(frame).or_insert_with_key(|frame| {
            self.bytes += ENTRY_BYTES + frame.encoded_len();
            next
        })
    }

    pub fn into_response(self) -> ProfileResponse {
        let mut frames = Vec::from_iter(self.frames);
        frames.sort_unstable_by_key(|&(_, number)| number);
        let stack =
            |((stage, frames), seconds)| ProfileStack { stage: stage as _, frames, seconds };
        let mut stacks: Vec<_> = self.stacks.into_iter().map(stack).collect();
        stacks.sort_unstable_by(|a, b| b.seconds.total_cmp(&a.seconds));
        ProfileResponse {
            worker_seconds: self.worker_seconds,
            busy_seconds: self.busy_seconds,
            cpu_seconds: self.cpu_seconds,
            frames: frames.into_iter().map(|(frame, _)| frame).collect(),
            stacks,
            ..ProfileResponse::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_response_stays_below_4_mib_and_loses_no_time() {
        let frame = |line| ProfileFrame { file: "x".repeat(300), line, ..ProfileFrame::default() };
        let mut tally = Tally::default();
        for first in (0..400).chain([0]) {
            tally.add(ProfileStage::Load, (100 * first..).take(100).map(frame).collect(), 1.0);
        }
        let response = tally.into_response();
        assert!(response.encoded_len() < 4 << 20);
        assert_eq!(response.stacks.iter().map(|stack| stack.seconds).sum::<f64>(), 401.0);
        assert_eq!(response.stacks[0].stage(), ProfileStage::Other);
        let repeated = &response.stacks[1];
        assert_eq!((repeated.seconds, response.frames[repeated.frames[7] as usize].line), (2.0, 7));
    }
}
