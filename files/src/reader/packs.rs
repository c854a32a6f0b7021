//! Packs and documents, gathered from the tokens of their segments.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use shardfeed_order::Piece;
use shardfeed_proto::v1::Span;

use super::{Misread, Reader};
use crate::{
    Index,
    activity::{Listener, Running},
    column::{Column, Room},
    error::Result,
    limits::Allowance,
    panics::catching_bugs,
    schema::position,
    store::Object,
    tokens::{IDS, IGNORED, LABELS, Layout, POSITIONS, Packed, Place},
};

const NUMBER: usize = size_of::<i64>();
/// A smaller file is not worth a mapping.
const LEAST_MAPPED: u64 = 64 << 10;
/// Past either of these a process starts over, which bounds its mappings and its page tables.
const MOST_MAPPED: usize = 1 << 14;
const MOST_WINDOWS: u64 = 8;
/// Segments that the cache does not take back stay in memory.
const MOST_RESTORED: usize = 16;

/// The layouts of the groups that have been read of late.
#[derive(Default)]
pub struct Layouts {
    known: HashMap<usize, Arc<Layout>>,
    weight: u64,
}

/// The segments that a reader has open.
#[derive(Default)]
pub struct Segments {
    open: HashMap<usize, Object>,
    mapped: HashMap<usize, Object>,
    /// Those of token files that have been read since the last check for changes.
    unchecked: Vec<usize>,
    scratch: Vec<u8>,
}

/// One call's worth of reading.
struct Reading<'a> {
    packed: &'a Arc<Packed>,
    reader: &'a mut Reader,
    /// Only a worker survives the fault of a mapped file that is cut short.
    maps: bool,
    listener: Listener<'a>,
}

impl Index {
    /// Also returns whether it is the first since all were forgotten.
    fn layout(&self, group: usize, layouts: &Mutex<Layouts>) -> (Arc<Layout>, Option<bool>) {
        let mut layouts = layouts.lock().expect("nothing panics under it");
        if let Some(known) = layouts.known.get(&group) {
            return (known.clone(), None);
        }
        let is_full = layouts.weight / MOST_WINDOWS > self.window();
        if is_full {
            *layouts = Layouts::default();
        }
        let layout = Arc::new(self.packed.as_ref().expect("it has groups").layout(group));
        layouts.weight += self.blocks[group].weight();
        layouts.known.insert(group, layout.clone());
        (layout, Some(is_full))
    }
}

impl Reader {
    /// Writes packs into the payload of a [plan](Index::plan), each at its offset in the batch.
    pub fn fill_packs(
        &mut self,
        (samples, offsets): (&[u64], &[usize]),
        (payload, spans): (&mut [u8], &[Span]),
        listener: Listener<'_>,
    ) -> Result<(), Misread> {
        let index = self.index.clone();
        let seq_len = index.seq_len().expect("they are packs") as usize;
        let span = |name| spans[position(index.schema.fields(), name, 0).expect("it has it")];
        let starts = [IDS, LABELS, POSITIONS].map(|name| span(name).offset as usize);
        self.each_pack(samples, (true, listener), |reading, place, (layout, pack)| {
            let start = |field: usize| starts[field] + offsets[place] * seq_len * NUMBER;
            let rows = [0, 1, 2].map(|field| start(field)..start(field) + seq_len * NUMBER);
            reading.write(layout, pack, payload.get_disjoint_mut(rows).expect("it was planned"))
        })
    }

    /// Packs or documents as a block of their own, in this order.
    pub fn collect_packs(
        &mut self,
        samples: &[u64],
        listener: Listener<'_>,
    ) -> Result<Vec<u8>, Misread> {
        let (index, room) = (self.index.clone(), Room::new(Allowance(u64::MAX)));
        let mut column = Column::new(&index.schema, &room);
        self.each_pack(samples, (false, listener), |reading, _, (layout, pack)| {
            column.count(1);
            if let [ids, labels, positions] = &mut column.parts[..] {
                let rows = [ids.numbers(1)?.1, labels.numbers(1)?.1, positions.numbers(1)?.1];
                return reading.write(layout, pack, rows);
            }
            let (segment, ids) = layout.find(&pack[0]);
            let labels =
                reading.packed.segments[segment].labels(ids.clone()).unwrap_or(ids.clone());
            column.parts.iter_mut().zip([ids, labels]).try_for_each(|(field, numbers)| {
                reading.read(segment, numbers, field.items()?.numbers(pack[0].length)?.1)?;
                field.end_list(field.parts[0].rows())
            })
        })?;
        Ok(column.finish().pieces().concat())
    }

    /// Has the kernel read a group's tokens in the background, if this is the first use of it.
    pub(super) fn enter_group(&mut self, group: usize) -> Arc<Layout> {
        let (layout, novelty) = self.index.layout(group, &self.shared.layouts);
        if novelty == Some(true) || self.segments.mapped.len() > MOST_MAPPED / self.readers {
            self.segments.mapped.clear();
        }
        let packed = self.index.packed.as_ref().expect("it has groups");
        let is_wanted = novelty.is_some() && self.reads_ahead;
        for own in
            layout.documents.chunk_by(|a, b| a.segment == b.segment).take_while(|_| is_wanted)
        {
            let (first, last) = (&own[0], &own[own.len() - 1]);
            let tokens = first.tokens(0..0).start..last.tokens(0..last.length).end;
            let segment = &packed.segments[first.segment];
            if let Ok(Some(object)) = open(packed, first.segment) {
                let arrays = [Some(tokens.clone()), segment.labels(tokens)].into_iter().flatten();
                object.will_need(arrays.map(|numbers| segment.extent(numbers)));
            }
        }
        layout
    }

    fn each_pack(
        &mut self,
        samples: &[u64],
        (maps, listener): (bool, Listener<'_>),
        mut each: impl FnMut(&mut Reading<'_>, usize, (&Layout, &[Piece])) -> Result<()>,
    ) -> Result<(), Misread> {
        let index = self.index.clone();
        let packed = index.packed.as_ref().expect("they are packs");
        let (mut reading, mut offset) = (Reading { packed, reader: self, maps, listener }, 0);
        let result = catching_bugs(|| {
            let mut touched = Vec::new();
            for (place, &sample) in samples.iter().enumerate() {
                offset = place;
                let (group, pack) = index.locate(sample);
                let layout = reading.reader.enter_group(group);
                each(&mut reading, place, (&layout, layout.packs.get(pack)))?;
                touched.extend(reading.reader.segments.unchecked.drain(..).map(|it| (it, place)));
            }
            touched.sort_unstable();
            touched.dedup_by_key(|(segment, _)| *segment);
            touched.into_iter().try_for_each(|(segment, place)| {
                offset = place;
                check_unchanged(packed, segment)
            })
        });
        result.flatten().map_err(|error| Misread { offset, error })
    }
}

fn check_unchanged(packed: &Packed, segment: usize) -> Result<()> {
    let (rows, file) = (&packed.rows, packed.file(segment));
    rows.store.check_unchanged(&rows.files[file as usize].0).map_err(|it| it.at(rows.name(file)))
}

/// `None` if its entry is gone.
fn open(packed: &Packed, segment: usize) -> Result<Option<Object>> {
    let rows = &packed.rows;
    match &packed.segments[segment].place {
        Place::Cache(key) => rows.cache.open(key).map(Object::of_file).transpose(),
        Place::File(_) => rows.store.open(&rows.files[packed.file(segment) as usize].0).map(Some),
    }
}

fn fill(target: &mut [u8], numbers: impl Iterator<Item = i64>) {
    target.as_chunks_mut().0.iter_mut().zip(numbers).for_each(|(it, own)| *it = own.to_le_bytes());
}

impl Reading<'_> {
    fn write(&mut self, layout: &Layout, pack: &[Piece], mut rows: [&mut [u8]; 3]) -> Result<()> {
        let ignored = std::iter::repeat(IGNORED.into());
        for piece in pack {
            let size = piece.length as usize * NUMBER;
            let [ids, labels, positions] =
                rows.each_mut().map(|row| row.split_off_mut(..size).expect("a pack fits"));
            let (segment, tokens) = layout.find(piece);
            self.read(segment, tokens.clone(), ids)?;
            match self.packed.segments[segment].labels(tokens) {
                Some(numbers) => self.read(segment, numbers, labels)?,
                None => labels.copy_from_slice(ids),
            }
            fill(labels, ignored.clone().take(1));
            fill(positions, 0..i64::MAX);
        }
        let [ids, labels, positions] = rows;
        fill(ids, std::iter::repeat(self.packed.padding));
        fill(labels, ignored);
        fill(positions, 0..i64::MAX);
        Ok(())
    }

    fn read(&mut self, number: usize, numbers: Range<u64>, into: &mut [u8]) -> Result<()> {
        let (segment, own) = (&self.packed.segments[number], &mut self.reader.segments);
        if matches!(segment.place, Place::File(_)) {
            own.unchecked.push(number);
        }
        if let Some(object) = own.mapped.get(&number).or_else(|| own.open.get(&number))
            && segment.read((object, numbers.clone()), &mut own.scratch, into).is_ok()
        {
            return Ok(());
        }
        let name = || self.packed.rows.name(self.packed.file(number));
        self.read_anew(number, numbers, into).map_err(|error| error.at(name()))
    }

    /// Opens the segment, or else makes it again. An error here has its true cause.
    fn read_anew(&mut self, number: usize, numbers: Range<u64>, into: &mut [u8]) -> Result<()> {
        let (segment, own) = (&self.packed.segments[number], &mut self.reader.segments);
        let mut read = |object: Object| {
            segment.read((&object, numbers.clone()), &mut own.scratch, into).map(|()| object)
        };
        let mut most_open = self.reader.most_open;
        let object = match (open(self.packed, number)?.map(&mut read), segment.place) {
            (Some(result), Place::File(_)) => result?,
            (Some(Ok(object)), _) => object,
            _ => {
                let packed = self.packed.clone();
                let restoring = Running::start(move || {
                    let tokenizing = packed.tokenizing.as_ref().expect("it has made the entry");
                    tokenizing.restore(&packed.segments[number])
                });
                let body = restoring?.wait(self.listener)?;
                open(self.packed, number)?.and_then(|it| read(it).ok()).map_or_else(
                    || {
                        most_open = most_open.min(MOST_RESTORED);
                        read(body.into())
                    },
                    Ok,
                )?
            }
        };
        own.mapped.remove(&number);
        match (self.maps && object.size >= LEAST_MAPPED).then(|| object.mapped()).flatten() {
            Some(mapped) => drop(own.mapped.insert(number, mapped)),
            None if most_open == 0 => {}
            None => {
                if own.open.len() >= most_open {
                    own.open.clear();
                }
                own.open.insert(number, object);
            }
        }
        Ok(())
    }
}
