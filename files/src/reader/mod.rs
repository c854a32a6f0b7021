//! Reads an indexed dataset in one process: whole blocks, or single rows of tensor files.

mod direct;
mod labels;
mod packs;
mod picker;
mod recoded;

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

use shardfeed_proto::{layout::Layout, v1::Node};

pub use self::picker::{Picked, Picker};
use self::{
    packs::{Layouts, Segments},
    recoded::Spares,
};
use crate::{
    Block, Decoded, Form, Format, Gathered, Index, Options, Row,
    activity::{Listener, Running},
    column::{Column, Room},
    error::{Error, Result, bad},
    index::partitions,
    limits::Allowance,
    mappings::Mappings,
    outline::{Contents, Input},
    panics::{catching_bugs, parsing},
    store::Object,
};

/// Few enough for a low limit on descriptors.
const OPEN_FILES: usize = 128;

pub struct Reader {
    index: Arc<Index>,
    open: HashMap<u32, Object>,
    /// In this process.
    readers: usize,
    most_open: usize,
    reads_ahead: bool,
    /// The blocks that the kernel has been asked to read ahead.
    fetched: HashSet<usize>,
    mappings: Mappings,
    segments: Segments,
    /// The blocks that threads have begun to decode.
    begun: HashMap<usize, Running<Decoded>>,
    shared: Arc<Shared>,
}

/// What a reader's threads have in common.
#[derive(Default)]
struct Shared {
    /// For each object, whether the store has said in this epoch that it is unchanged.
    confirmed: Mutex<HashMap<u32, Arc<Mutex<bool>>>>,
    spares: Mutex<Spares>,
    layouts: Mutex<Layouts>,
}

impl Shared {
    fn confirm(&self, file: u32, object: &Object) -> Result<()> {
        let own = self.confirmed.lock().unwrap().entry(file).or_default().clone();
        let mut is_confirmed = own.lock().unwrap();
        if !*is_confirmed {
            object.confirm()?;
            *is_confirmed = true;
        }
        Ok(())
    }
}

pub type Draws<'a> = (u64, &'a dyn Fn(usize) -> usize);

/// Why a sample cannot be read.
#[derive(Debug)]
pub struct Misread {
    /// Its offset among those that were asked for.
    pub offset: usize,
    pub error: Error,
}

impl Index {
    /// The block that a sample is in, and its row there.
    pub fn locate(&self, sample: u64) -> (usize, usize) {
        let block = self.blocks.partition_point(|block| block.first <= sample) - 1;
        (block, (sample - self.blocks[block].first) as usize)
    }

    /// The file that a sample is in, and its row there. For a pack, those of its first document.
    pub fn origin(&self, sample: u64) -> (String, u64) {
        let (block, row) = self.locate(sample);
        if let Some(packed) = &self.packed {
            let layout = packed.layout(block);
            return packed.origin(&layout.documents[layout.packs.get(row)[0].document]);
        }
        (self.name(self.blocks[block].file), self.row_in_file(sample))
    }

    pub(crate) fn row_in_file(&self, sample: u64) -> u64 {
        let file = self.blocks[self.locate(sample).0].file;
        sample - self.blocks[self.blocks.partition_point(|block| block.file < file)].first
    }

    /// Images stay as they are stored unless there are `draws`: the batch's seed, and what gives a row's
    /// offset in the batch.
    pub fn gather<'a>(
        &'a self,
        rows: &'a [Row<'a>],
        form: Form,
        draws: Option<Draws<'_>>,
    ) -> Result<Gathered<'a>, Misread> {
        let images = self.image.as_ref().zip(draws).map(|(it, draws)| it.batch(self, rows, draws));
        Ok(Gathered::new(&self.schema, rows, form, images.transpose()?))
    }

    /// These rows as a list, and the bytes that its spans refer to.
    pub fn list(
        &self,
        rows: &[Row<'_>],
        draws: Option<Draws<'_>>,
        about_to: &dyn Fn(usize),
    ) -> Result<(Node, Vec<u8>), Misread> {
        catching_bugs(|| self.gather(rows, Form::Listed, draws)?.into_parts(about_to))
            .map_err(|error| Misread { offset: 0, error })?
    }

    pub(crate) fn contents(&self, file: u32) -> &dyn Contents {
        self.files[file as usize].1.as_deref().expect("a bad file has no blocks")
    }

    fn input<'a>(&'a self, file: u32, object: &'a Object) -> Input<'a> {
        let (path, options) = (&self.files[file as usize].0.path, &self.options);
        let (is_alone, store) = (self.files.len() == 1, Some(&*self.store));
        Input { object, path, number: file, is_alone, options, store }
    }

    /// Opens the file itself, so that any thread can do it.
    fn decode_apart(&self, number: usize, shared: &Shared) -> Result<Decoded> {
        let block = &self.blocks[number];
        let file = &self.files[block.file as usize].0;
        let decoded = self.store.open(file).and_then(|object| {
            let piece = block.cut.piece.map(|it| self.piece((number, it), &object, &shared.spares));
            let decoded = self.decode(block, &object, piece.transpose()?)?;
            shared.confirm(block.file, &object)?;
            Ok(decoded)
        });
        self.store.check_unchanged(file).and(decoded)
    }

    /// `piece` is the block's bytes, if it is one of a run.
    fn decode(&self, block: &Block, object: &Object, piece: Option<Vec<u8>>) -> Result<Decoded> {
        let Block { file, cut, .. } = block;
        // Short values take up to eight times as much here as in a text.
        let Allowance(most) = Allowance::of_block(object.size.min(cut.weight), self.window());
        let room = Room::new(Allowance(most.saturating_add(8 * cut.weight)));
        let (input, contents) = (self.input(*file, object), self.contents(*file));
        let mut column = Column::new(&self.schema, &room);
        parsing(|| match piece {
            Some(piece) => contents.decode_piece(&input, cut, piece, &mut column),
            None => contents.decode(&input, cut, &mut column),
        })?;
        if column.rows() != cut.rows {
            return Err(bad!("a block has {} rows in place of {}", column.rows(), cut.rows));
        }
        for &place in &self.partitions {
            let (key, of) = &self.schema.fields()[place];
            column.parts[place] = Column::new(of, &room);
            partitions::fill(input.path, key, cut.rows, &mut column.parts[place])?;
        }
        Ok(column.finish())
    }
}

impl Reader {
    pub fn new(index: Arc<Index>) -> Self {
        Self {
            index,
            open: HashMap::new(),
            readers: 1,
            most_open: OPEN_FILES,
            reads_ahead: true,
            fetched: HashSet::new(),
            mappings: Mappings::default(),
            segments: Segments::default(),
            begun: HashMap::new(),
            shared: Arc::default(),
        }
    }

    /// As one of so many in a process.
    pub fn among(self, readers: usize) -> Self {
        Self { readers, most_open: OPEN_FILES / readers, ..self }
    }

    /// Closes its files, and forgets what it has had read ahead.
    pub fn start_over(&mut self) {
        (self.open, self.fetched, self.begun, self.shared, self.segments) = Default::default();
    }

    /// What `read` makes of a file, if that is still as it was indexed.
    fn with_file<T>(
        &mut self,
        file: u32,
        read: impl FnOnce(&Object, &mut HashSet<usize>) -> Result<T>,
    ) -> Result<T> {
        let (store, listed) = (&self.index.store, &self.index.files[file as usize].0);
        if self.open.len() >= self.most_open.max(1) && !self.open.contains_key(&file) {
            let any = *self.open.keys().next().expect("it is full");
            self.open.remove(&any);
        }
        let object = self.open.remove(&file).map_or_else(|| store.open(listed), Ok);
        let result = object.and_then(|object| Ok((read(&object, &mut self.fetched)?, object)));
        let (value, object) = store.check_unchanged(listed).and(result)?;
        if self.most_open > 0 {
            self.open.insert(file, object);
        }
        Ok(value)
    }

    fn start(&self, block: usize) -> Result<Running<Decoded>> {
        let (index, shared) = (self.index.clone(), self.shared.clone());
        Running::start(move || index.decode_apart(block, &shared))
    }

    /// Begins on blocks that are about to be asked for, so that their requests are in flight together.
    pub fn begin(&mut self, blocks: impl Iterator<Item = usize>) {
        self.begun = blocks.filter_map(|block| Some((block, self.start(block).ok()?))).collect();
    }

    /// Recodes in the background the run that starts with this block.
    pub fn recode_ahead(&self, first: usize) {
        let index = self.index.clone();
        // A fault is reported when a block is read.
        let _ = Running::start(move || index.recode_ahead(first));
    }

    /// The block of each of these samples of a local folder of images. The disk is asked for several
    /// files at once.
    pub fn decode_images(
        &self,
        samples: &[u64],
        about_to: &dyn Fn(usize),
    ) -> Result<Vec<Vec<u8>>, Misread> {
        let (index, mut blocks) = (&*self.index, Vec::new());
        let open = |&sample: &u64| {
            let block = &index.blocks[sample as usize];
            let file = &index.files[block.file as usize].0;
            let object =
                index.store.open(file).inspect(|it| it.will_need(std::iter::once(0..it.size)));
            (block, file, object)
        };
        for some in samples.chunks(OPEN_FILES / 2) {
            about_to(blocks.len());
            for (block, file, object) in Vec::from_iter(some.iter().map(open)) {
                about_to(blocks.len());
                let decoded = catching_bugs(|| index.decode(block, &object?, None)).flatten();
                let decoded = index.store.check_unchanged(file).and(decoded);
                let decoded = decoded.map_err(|error| Misread { offset: blocks.len(), error })?;
                blocks.push(decoded.pieces().concat());
            }
        }
        Ok(blocks)
    }

    pub fn decode(&mut self, number: usize, listener: Listener<'_>) -> Result<Decoded> {
        let index = self.index.clone();
        let block = &index.blocks[number];
        if index.is_remote() || block.cut.piece.is_some() {
            return self
                .begun
                .remove(&number)
                .map_or_else(|| self.start(number), Ok)?
                .wait(listener);
        }
        catching_bugs(|| self.with_file(block.file, |object, _| index.decode(block, object, None)))?
    }
}

/// Indexes a file that is in memory, and makes batches of its first blocks. Returns their payloads.
/// It lets our own panics through, for the fuzzer to find.
pub fn read_bytes(
    format: Format,
    bytes: &[u8],
    options: &Options,
) -> Result<Vec<(Layout, Vec<u8>)>> {
    let object = Object::from(bytes.to_vec());
    let (index, mut batches) = (Index::of_bytes(format, &object, options)?, Vec::new());
    for (number, block) in index.blocks.iter().enumerate().take(4) {
        let piece = block.cut.piece.map(|it| index.piece((number, it), &object, &Mutex::default()));
        let decoded = index.decode(block, &object, piece.transpose()?)?.pieces().concat();
        let rows = (0..block.rows().min(64) as usize).map(|index| Row { block: &decoded, index });
        let rows: Vec<_> = rows.collect();
        for form in [Form::Collated, Form::Listed] {
            let mut gathered =
                index.gather(&rows, form, Some((0, &|row| row))).map_err(|it| it.error)?;
            let layout = gathered.layout();
            let mut payload = vec![0; layout.size()];
            layout.write(&mut payload);
            gathered.write(&mut payload, &|_| {}).map_err(|it| it.error)?;
            batches.push((layout, payload));
        }
    }
    Ok(batches)
}
