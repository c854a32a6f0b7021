//! The lengths of consecutive documents, in about two bytes each.

use serde::{Deserialize, Serialize};
use shardfeed_proto::mix::mix;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    Tokens(u64),
    /// So many tokens are stored, but a split or a filter leaves them out.
    Unselected(u64),
    /// A callable has returned `None`.
    Dropped,
    /// The row cannot be tokenised, which matters only once it is selected.
    Failed,
}

impl Length {
    /// Those that are stored.
    pub fn tokens(self) -> u64 {
        match self {
            Self::Tokens(tokens) | Self::Unselected(tokens) => tokens,
            Self::Dropped | Self::Failed => 0,
        }
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Lengths(Vec<u8>);

impl Lengths {
    pub fn push(&mut self, length: Length) {
        let number = match length {
            Length::Tokens(tokens) => tokens << 2,
            Length::Unselected(tokens) => tokens << 2 | 1,
            Length::Dropped => 2,
            Length::Failed => 3,
        };
        self.0.extend(&*postcard::to_slice(&number, &mut [0; 10]).expect("ten bytes hold it"));
    }

    /// It goes into the fingerprint of a token file, and so is a stored format.
    pub fn digest(&self) -> u64 {
        self.iter().fold(0, |all, length| mix(all, length.tokens()))
    }

    pub fn iter(&self) -> impl Iterator<Item = Length> {
        self.after(0).map(|(length, _)| length)
    }

    /// Each with the offset at which the next one is found.
    pub fn after(&self, offset: usize) -> impl Iterator<Item = (Length, usize)> {
        let mut rest = &self.0[offset..];
        std::iter::from_fn(move || {
            let number: u64;
            (number, rest) = postcard::take_from_bytes(rest).ok()?;
            let length = match number & 3 {
                0 => Length::Tokens(number >> 2),
                1 => Length::Unselected(number >> 2),
                2 => Length::Dropped,
                _ => Length::Failed,
            };
            Some((length, self.0.len() - rest.len()))
        })
    }
}

impl FromIterator<Length> for Lengths {
    fn from_iter<All: IntoIterator<Item = Length>>(all: All) -> Self {
        let mut lengths = Self::default();
        all.into_iter().for_each(|length| lengths.push(length));
        lengths.0.shrink_to_fit();
        lengths
    }
}
