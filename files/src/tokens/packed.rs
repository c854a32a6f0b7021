//! A dataset whose samples are packs, or single documents. Its blocks are groups of documents.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::Arc,
};

use sha2::{Digest, Sha256};
use shardfeed_order::{Overflow, Packing, Packs, Piece, Selection};
use shardfeed_proto::DType;

use super::{
    Counts, IDS, LABELS, Length, POSITIONS, Place, Segment,
    segment::Summary,
    tokenizing::{Tokenizing, Wanted},
};
use crate::{
    Block, Index,
    error::{Result, usage},
    index::{hex, processes::Supervision, progress::Report},
    options::{Options, Pack, Token, TooLong},
    outline::Cut,
    schema::{Kind, Meaning, Number, Origin, Style, Type},
    tensors::documents::Documents,
};

pub struct Packed {
    /// The index whose rows are the documents.
    pub rows: Arc<Index>,
    /// `None` if all tokens are read where they lie.
    pub tokenizing: Option<Tokenizing>,
    /// In stored order. Each has a document that is selected.
    pub segments: Vec<Segment>,
    /// The first document and the number of documents, for each block.
    groups: Vec<(Document, usize)>,
    pub packing: Packing,
    pub padding: i64,
    pub has_labels: bool,
    pub counts: Counts,
    pub digest: String,
}

#[derive(Clone, Copy, Default)]
pub struct Document {
    pub segment: usize,
    /// Of its length, among those of the segment.
    offset: usize,
    /// Its row and its first token, from the segment's start.
    row: u64,
    start: u64,
    pub length: u64,
}

/// The packs of one group.
pub struct Layout {
    pub documents: Vec<Document>,
    pub packs: Packs,
}

impl Document {
    /// In its segment.
    pub fn tokens(&self, within: Range<u64>) -> Range<u64> {
        self.start + within.start..self.start + within.end
    }
}

impl Layout {
    /// A piece's segment, and its tokens there.
    pub fn find(&self, piece: &Piece) -> (usize, Range<u64>) {
        let document = &self.documents[piece.document];
        (document.segment, document.tokens(piece.start..piece.start + piece.length))
    }
}

fn packing(options: &Options) -> Packing {
    let overflow = match options.too_long {
        TooLong::Chunk => Overflow::Chunk,
        TooLong::Truncate => Overflow::Truncate,
        TooLong::Drop | TooLong::Raise => Overflow::Drop,
    };
    match options.pack.zip(options.seq_len) {
        Some((Pack::Cut, seq_len)) => Packing::Cut(seq_len.get()),
        Some((Pack::Fit, seq_len)) => Packing::Fit(seq_len.get(), overflow),
        None => Packing::Documents,
    }
}

impl Index {
    /// The dataset that the selected rows make as documents. It tokenises what the cache lacks.
    pub fn pack(
        self: &Arc<Self>,
        selection: &Selection,
        supervision: &Supervision,
        report: Report<'_>,
    ) -> Result<Self> {
        let selected = |blocks: &[Block]| {
            let (first, last) = (&blocks[0], &blocks[blocks.len() - 1]);
            selection.count_before(last.first + last.rows()) > selection.count_before(first.first)
        };
        let mut segments = Vec::new();
        let take = &mut |segment| segments.push(segment);
        let tokenizing = self.segments((&selected, selection), supervision, take, report)?;
        segments.sort_unstable_by_key(|segment| segment.blocks.start);

        let mut packed = Packed {
            rows: self.clone(),
            tokenizing,
            groups: Vec::new(),
            packing: packing(&self.options),
            padding: self.options.eos.as_ref().map_or(0, Token::id).into(),
            has_labels: segments.iter().any(|segment| segment.summary.ignored.is_some()),
            counts: Counts::default(),
            digest: String::new(),
            segments,
        };
        let mut digest = Sha256::new_with_prefix(format!(
            "packs 1 {} {} {}",
            self.digest(),
            selection.digest().unwrap_or_default(),
            packed.padding
        ));
        for Segment { blocks, summary, .. } in &packed.segments {
            let all = self.blocks[blocks.clone()].chunks(1).zip(&summary.digests);
            all.filter(|(it, _)| selected(it)).for_each(|(_, it)| digest.update(it.to_le_bytes()));
        }
        packed.digest = hex(&digest.finalize());
        packed.select(selection);
        let blocks = packed.group()?;

        let mut index = self.with_blocks(blocks, packed.schema());
        index.warnings.extend(packed.tokenizing.as_ref().and_then(|it| it.encoder.warning(self)));
        index.warnings.extend(packed.counts.warning());
        if index.samples() == 0 && selection.length() > 0 {
            index
                .warnings
                .push(format!("none of its {} rows is left as a sample", selection.length()));
        }
        index.packed = Some(packed.into());
        Ok(index)
    }

    /// Has the cache keep the tokens of the `chosen` files, and returns their number.
    pub(crate) fn keep_tokens(
        self: &Arc<Self>,
        chosen: &dyn Fn(usize) -> bool,
        supervision: &Supervision,
        report: Report<'_>,
    ) -> Result<u64> {
        // The filter, which is not run here, may be there for the rows that cannot be tokenised.
        let required = if self.options.has_filter { 0 } else { self.samples() };
        let required = Selection::new(self.samples(), 0..required, None);
        let (wanted, mut tokens) = (|blocks: &[Block]| chosen(blocks[0].file as usize), 0);
        let take = &mut |segment: Segment| tokens += segment.summary.tokens;
        self.segments((&wanted, &required), supervision, take, report)?;
        Ok(tokens)
    }

    /// As [`Tokenizing::run`], but a local token file is a segment as it is.
    fn segments(
        self: &Arc<Self>,
        (wanted, required): (Wanted<'_>, &Selection),
        supervision: &Supervision,
        take: &mut dyn FnMut(Segment),
        report: Report<'_>,
    ) -> Result<Option<Tokenizing>> {
        let documents = |block: &Block| Documents::of(self.contents(block.file));
        if self.blocks.first().is_some_and(|it| self.is_remote() || documents(it).is_none()) {
            let tokenizing = Tokenizing::new(self.clone(), supervision, report)?;
            tokenizing.run((wanted, required), supervision, take, report)?;
            return Ok(Some(tokenizing));
        }
        let mut end = 0;
        for blocks in self.blocks.chunk_by(|a, b| a.file == b.file) {
            end += blocks.len();
            let Some(file) = documents(&blocks[0]).filter(|_| wanted(blocks)) else { continue };
            let summary = Summary {
                lengths: blocks.iter().flat_map(|block| file.lengths(&block.cut).iter()).collect(),
                tokens: blocks[blocks.len() - 1].cut.range.end,
                dtype: file.dtype,
                ignored: None,
                digests: blocks.iter().map(|block| file.lengths(&block.cut).digest()).collect(),
            };
            take(Segment::new(end - blocks.len()..end, Place::File(file.header), summary));
        }
        Ok(None)
    }

    /// Fails if the tokens of these parts cannot all be in their cache at once.
    pub fn check_room_for_tokens<'a>(all: impl Iterator<Item = &'a Self>) -> Result<()> {
        let (mut seen, mut needed) = (HashSet::new(), HashMap::new());
        for index in all {
            let sum: &mut u64 = needed.entry(index.cache.folder()).or_default();
            for segment in index.packed.iter().flat_map(|packed| &packed.segments) {
                if matches!(segment.place, Place::Cache(key) if seen.insert(key)) {
                    *sum += segment.summary.bytes();
                }
            }
            if index.packed.is_some() && index.cache.capacity().is_some_and(|it| *sum > it) {
                return Err(index.no_room_for_tokens(*sum));
            }
        }
        Ok(())
    }
}

impl Packed {
    fn select(&mut self, selection: &Selection) {
        for Segment { blocks, summary, .. } in &mut self.segments {
            let rows = self.rows.blocks[blocks.clone()].iter();
            let flags = rows.flat_map(|it| selection.flags(it.first..it.first + it.rows()));
            let select = |(length, is_selected): (Length, bool)| {
                self.counts.dropped_by_tokenizer +=
                    u64::from(is_selected && length == Length::Dropped);
                if is_selected { length } else { Length::Unselected(length.tokens()) }
            };
            summary.lengths = summary.lengths.iter().zip(flags).map(select).collect();
        }
    }

    /// Those that are selected, starting with this one.
    fn documents(&self, first: Document) -> impl Iterator<Item = Document> {
        (first.segment..self.segments.len()).flat_map(move |segment| {
            let mut next = if segment == first.segment {
                first
            } else {
                Document { segment, ..Document::default() }
            };
            self.segments[segment].summary.lengths.after(next.offset).filter_map(
                move |(length, offset)| {
                    let own = Document { length: length.tokens(), ..next };
                    next =
                        Document { offset, row: own.row + 1, start: own.start + own.length, ..own };
                    matches!(length, Length::Tokens(_)).then_some(own)
                },
            )
        })
    }

    /// Divides the documents into groups, and returns a block for each that has a pack.
    fn group(&mut self) -> Result<Vec<Block>> {
        let (mut blocks, mut groups, mut counts) = (Vec::new(), Vec::new(), self.counts.clone());
        let (mut rest, mut delivered) = (self.documents(Document::default()).peekable(), 0);
        let (seq_len, mut first_too_long) = (self.packing.seq_len().unwrap_or(0), None);
        while let Some(&first) = rest.peek() {
            let (mut documents, mut tokens) = (Vec::new(), 0);
            while let Some(document) = rest.next_if(|_| tokens < self.packing.group_tokens()) {
                tokens += document.length.max(1);
                counts.tokens += document.length;
                documents.push(document);
                let count = match self.packing {
                    Packing::Fit(_, Overflow::Drop) => &mut counts.dropped,
                    Packing::Fit(_, Overflow::Truncate) => &mut counts.truncated,
                    _ => continue,
                };
                if document.length > seq_len {
                    *count += 1;
                    first_too_long.get_or_insert(document);
                }
            }
            let (Layout { documents, packs }, left_out) = self.lay_out(documents);
            counts.documents += documents.len() as u64;
            counts.packs_without_labels += left_out;
            delivered += packs.iter().flatten().map(|piece| piece.length).sum::<u64>();
            if packs.count() > 0 {
                let cut = Cut::new(packs.count() as u64, packs.weight(), 0..0);
                blocks.push(Block { file: self.file(first.segment), first: counts.packs, cut });
                groups.push((first, documents.len()));
                counts.packs += packs.count() as u64;
            }
        }
        drop(rest);
        if let Some(document) =
            first_too_long.filter(|_| self.rows.options.too_long == TooLong::Raise)
        {
            let (file, row) = self.origin(&document);
            return Err(usage!(
                "{file}: row {row} has {} tokens, and seq_len is {seq_len}; {} of {} documents are \
                 too long, so pass too_long=\"chunk\", \"truncate\" or \"drop\", or raise seq_len",
                document.length,
                counts.dropped,
                counts.documents
            ));
        }
        let slots = counts.packs * seq_len;
        counts.padding = slots.saturating_sub(delivered) as f64 / slots.max(1) as f64;
        counts.lost_tokens = counts.tokens - delivered;
        (self.groups, self.counts) = (groups, counts);
        Ok(blocks)
    }

    /// With the number of packs that are left out for want of a label.
    fn lay_out(&self, documents: Vec<Document>) -> (Layout, u64) {
        let packs = self.packing.pack(documents.iter().map(|document| document.length));
        let mut layout = Layout { documents, packs };
        let has_label = |pack: &&[Piece]| {
            pack.iter().map(|piece| layout.find(piece)).any(|(segment, tokens)| {
                self.segments[segment].has_label(tokens.start + 1..tokens.end)
            })
        };
        let all = layout.packs.count();
        if self.packing != Packing::Documents && !layout.packs.iter().all(|it| has_label(&it)) {
            layout.packs = layout.packs.iter().filter(has_label).collect();
        }
        let left_out = all - layout.packs.count();
        (layout, left_out as u64)
    }

    pub fn layout(&self, group: usize) -> Layout {
        let (first, count) = self.groups[group];
        self.lay_out(self.documents(first).take(count).collect()).0
    }

    pub fn file(&self, segment: usize) -> u32 {
        self.rows.blocks[self.segments[segment].blocks.start].file
    }

    /// Its file, and its row there.
    pub fn origin(&self, document: &Document) -> (String, u64) {
        let first = self.rows.blocks[self.segments[document.segment].blocks.start].first;
        self.rows.origin(first + document.row)
    }

    fn schema(&self) -> Type {
        let of = |kind| Type::new(kind, Origin::default());
        let (field, names) = match self.packing.seq_len() {
            Some(seq_len) => {
                let row =
                    Number { dtype: DType::INT64, shape: vec![seq_len], meaning: Meaning::Row };
                (of(Kind::Number(row)), &[IDS, LABELS, POSITIONS][..])
            }
            None => {
                let item = of(Kind::Number(Number::plain(DType::INT64)));
                (
                    of(Kind::List(item.into(), None)),
                    &[IDS, LABELS][..1 + usize::from(self.has_labels)],
                )
            }
        };
        let fields = names.iter().map(|&name| (name.into(), field.clone())).collect();
        let mut schema = of(Kind::Struct(fields, Style::Dict));
        schema.settle(None, &mut 0);
        schema
    }
}
