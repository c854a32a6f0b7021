//! The seeds that follow from a reader's seed and epoch. They are part of version 1 of the shuffle.

use shardfeed_proto::mix::mix;

// What a hash of seed and epoch is used for.
const SHUFFLE: u64 = 1;
const SET_EPOCH: u64 = 2;
const BATCHES: u64 = 3;
const PARTS: u64 = 4;
const GROUPS: u64 = 5;
const PASSES: u64 = 7;

/// What a reader says about the order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Epoch {
    pub seed: u64,
    pub number: u64,
    pub shuffle: bool,
}

impl Epoch {
    fn key(self, purpose: u64) -> u64 {
        mix(mix(self.seed, self.number), purpose)
    }

    pub(crate) fn shuffle_key(self) -> Option<u64> {
        self.shuffle.then(|| self.key(SHUFFLE))
    }

    /// For one of several things that an epoch shuffles.
    pub(crate) fn of_part(self, part: u64) -> Self {
        Self { seed: self.key(PARTS), number: part, ..self }
    }

    /// For the runs of blocks, which are number 0, or for the blocks in a group of them.
    pub(crate) fn of_group(self, number: u64) -> Self {
        Self { seed: self.key(GROUPS), number, ..self }
    }

    /// For a pass through the part of a mix that has this name. With no name it is an ordinary epoch.
    pub(crate) fn of_pass(self, name: &str, number: u64) -> Self {
        let named =
            || name.bytes().fold(mix(self.seed, PASSES), |seed, byte| mix(seed, byte.into()));
        Self { seed: if name.is_empty() { self.seed } else { named() }, number, ..self }
    }

    /// Tells the orders of one dataset apart.
    pub fn id(self) -> u64 {
        self.key(self.shuffle.into())
    }

    /// Seeds the random draws of the dataset's `set_epoch`.
    pub fn set_epoch_seed(self) -> u64 {
        self.key(SET_EPOCH)
    }

    /// Seeds the random draws of the batch that starts at this position.
    pub fn batch_seed(self, first_position: u64) -> u64 {
        mix(self.key(BATCHES), first_position)
    }
}
