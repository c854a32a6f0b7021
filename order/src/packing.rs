//! Which tokens of which documents make a pack.
//!
//! Packs are formed within a *group* of consecutive documents, so they depend on no shuffle and no
//! rank. Groups and packs are a stored format, and the golden vectors below pin version 1.

use std::{borrow::Borrow, cmp::Reverse, collections::BTreeSet};

/// A group closes with the document that takes it to this many tokens, or to this many packs' worth.
const GROUP_TOKENS: u64 = 1 << 20;
const GROUP_PACKS: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// Each document is a pack by itself.
    Documents,
    /// Documents are joined, and cut after every so many tokens.
    Cut(u64),
    /// Whole documents go into packs of so many tokens: the longest first, each where it leaves the
    /// least room.
    Fit(u64, Overflow),
}

/// What comes of a document that is longer than a pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    Chunk,
    Truncate,
    Drop,
}

/// Consecutive tokens of one document.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Its place in the group.
    pub document: usize,
    pub start: u64,
    pub length: u64,
}

/// The packs of a group, by their first documents. Each has its pieces in stored order.
#[derive(Debug, Default)]
pub struct Packs {
    pieces: Vec<Piece>,
    ends: Vec<usize>,
}

impl Packs {
    pub fn count(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, pack: usize) -> &[Piece] {
        &self.pieces[pack.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[pack]]
    }

    pub fn iter(&self) -> impl Iterator<Item = &[Piece]> {
        (0..self.count()).map(|pack| self.get(pack))
    }

    /// About the bytes that they take in memory and on disk, which decide the shuffle's windows.
    pub fn weight(&self) -> u64 {
        self.pieces.iter().map(|piece| 2 * piece.length + 16).sum()
    }
}

impl<P: IntoIterator<Item: Borrow<Piece>>> FromIterator<P> for Packs {
    fn from_iter<All: IntoIterator<Item = P>>(all: All) -> Self {
        let mut packs = Self::default();
        for pieces in all {
            packs.pieces.extend(pieces.into_iter().map(|it| *it.borrow()));
            packs.ends.push(packs.pieces.len());
        }
        packs
    }
}

impl Packing {
    pub fn seq_len(self) -> Option<u64> {
        match self {
            Self::Documents => None,
            Self::Cut(seq_len) | Self::Fit(seq_len, _) => Some(seq_len),
        }
    }

    /// The tokens that close a group. An empty document counts as one.
    pub fn group_tokens(self) -> u64 {
        GROUP_TOKENS.max(GROUP_PACKS * self.seq_len().unwrap_or(0))
    }

    /// Of a group whose documents have these lengths.
    pub fn pack(self, lengths: impl Iterator<Item = u64>) -> Packs {
        let whole = lengths.zip(0..).map(|(length, document)| Piece { document, start: 0, length });
        match self {
            Self::Documents => whole.map(|piece| [piece]).collect(),
            Self::Cut(seq_len) => cut(whole, seq_len),
            Self::Fit(seq_len, overflow) => {
                fit(whole.flat_map(|piece| overflow.pieces(piece, seq_len)).collect(), seq_len)
            }
        }
    }
}

impl Overflow {
    fn pieces(self, whole: Piece, seq_len: u64) -> impl Iterator<Item = Piece> {
        let kept = match self {
            Self::Truncate => whole.length.min(seq_len),
            Self::Drop if whole.length > seq_len => 0,
            Self::Chunk | Self::Drop => whole.length,
        };
        let starts = (0..kept).step_by(seq_len as usize);
        starts.map(move |start| Piece { start, length: seq_len.min(kept - start), ..whole })
    }
}

fn cut(documents: impl Iterator<Item = Piece>, seq_len: u64) -> Packs {
    let (mut packs, mut room) = (Packs::default(), seq_len);
    for mut rest in documents {
        while rest.length > 0 {
            let length = rest.length.min(room);
            packs.pieces.push(Piece { length, ..rest });
            rest = Piece { start: rest.start + length, length: rest.length - length, ..rest };
            room -= length;
            if room == 0 {
                packs.ends.push(packs.pieces.len());
                room = seq_len;
            }
        }
    }
    if room < seq_len {
        packs.ends.push(packs.pieces.len());
    }
    packs
}

fn fit(pieces: Vec<Piece>, seq_len: u64) -> Packs {
    let mut longest_first: Vec<_> = (0..pieces.len()).collect();
    longest_first.sort_by_key(|&piece| Reverse(pieces[piece].length));
    // Each pack that has room, with that room first.
    let (mut open, mut packs) = (BTreeSet::new(), Vec::<Vec<usize>>::new());
    for piece in longest_first {
        let length = pieces[piece].length;
        let (room, pack) = open.range((length, 0)..).next().copied().unwrap_or_else(|| {
            packs.push(Vec::new());
            (seq_len, packs.len() - 1)
        });
        open.remove(&(room, pack));
        if room > length {
            open.insert((room - length, pack));
        }
        packs[pack].push(piece);
    }
    packs.iter_mut().for_each(|pack| pack.sort_unstable());
    packs.sort_unstable_by_key(|pack| pack[0]);
    packs.iter().map(|pack| pack.iter().map(|&piece| pieces[piece])).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
    use shardfeed_proto::mix::mix;

    use super::*;

    /// The offsets of each document's tokens, as the packs have them.
    fn unpacked(packs: &Packs, documents: usize) -> Vec<Vec<u64>> {
        let mut all = vec![Vec::new(); documents];
        for piece in packs.iter().flatten() {
            all[piece.document].extend(piece.start..piece.start + piece.length);
        }
        all
    }

    fn filled(pack: &[Piece]) -> u64 {
        pack.iter().map(|piece| piece.length).sum()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn cutting_keeps_every_token_in_order_and_fills_all_but_the_last_pack(
            lengths in vec(0..50u64, 0..40), seq_len in 2..30u64,
        ) {
            let packs = Packing::Cut(seq_len).pack(lengths.iter().copied());
            let whole: Vec<_> = lengths.iter().map(|&length| Vec::from_iter(0..length)).collect();
            prop_assert_eq!(unpacked(&packs, lengths.len()), whole);
            prop_assert!(packs.iter().flatten().is_sorted_by_key(|piece| piece.document));
            prop_assert_eq!(packs.count() as u64, lengths.iter().sum::<u64>().div_ceil(seq_len));
            prop_assert!(packs.iter().all(|pack| filled(pack) <= seq_len));
        }

        #[test]
        fn fitting_loses_only_what_it_is_told_to_and_splits_only_what_is_too_long(
            lengths in vec(0..50u64, 0..40), seq_len in 2..40u64,
        ) {
            for overflow in [Overflow::Chunk, Overflow::Truncate, Overflow::Drop] {
                let packs = Packing::Fit(seq_len, overflow).pack(lengths.iter().copied());
                for (mut tokens, &length) in unpacked(&packs, lengths.len()).into_iter().zip(&lengths) {
                    tokens.sort_unstable();
                    let kept = match overflow {
                        Overflow::Truncate if length > seq_len => seq_len,
                        Overflow::Drop if length > seq_len => 0,
                        _ => length,
                    };
                    prop_assert!(tokens.into_iter().eq(0..kept));
                }
                let is_whole = |it: &Piece| it.length == lengths[it.document];
                prop_assert!(packs.iter().flatten().all(|it| is_whole(it) || lengths[it.document] > seq_len));
                prop_assert!(packs.iter().all(|pack| (1..=seq_len).contains(&filled(pack))));
            }
        }

        #[test]
        fn short_documents_fill_over_98_percent(seed: u64, shortest in 1..100u64, spread in 20..300u64) {
            let lengths = (0..2000).map(|number| shortest + mix(seed, number) % spread);
            let packs = Packing::Fit(2048, Overflow::Drop).pack(lengths);
            // A real group has hundreds of packs, so its last one counts for little.
            let tokens: u64 = packs.iter().map(filled).sum();
            prop_assert!(tokens as f64 > 0.98 * 2048.0 * (packs.count() - 1) as f64);
        }
    }

    #[test]
    fn version_1_is_unchanged() {
        let all =
            [Overflow::Chunk, Overflow::Truncate, Overflow::Drop].map(|it| Packing::Fit(10, it));
        let lines = [Packing::Documents, Packing::Cut(10)].into_iter().chain(all).map(|packing| {
            let packs = packing.pack([3, 7, 0, 23, 4, 4, 10, 1, 6, 2, 11, 5, 3].into_iter());
            let piece = |it: &Piece| format!("{}:{}+{}", it.document, it.start, it.length);
            let pack = |pieces: &[Piece]| Vec::from_iter(pieces.iter().map(piece)).join(" ");
            let listed = Vec::from_iter(packs.iter().map(pack)).join(" | ");
            format!("{packing:?} weighs {}: {listed}", packs.weight())
        });
        insta::assert_snapshot!(Vec::from_iter(lines).join("\n"));
        let groups = [Packing::Documents, Packing::Cut(4096), Packing::Cut(8192)];
        assert_eq!(groups.map(Packing::group_tokens), [1 << 20, 1 << 20, 1 << 21]);
    }
}
