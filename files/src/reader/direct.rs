//! Rows of local tensor files, read straight into a batch.

use std::{cell::Cell, collections::HashSet, mem, ops::Range};

use shardfeed_proto::{
    layout::Planner,
    v1::{Node, Span},
};

use super::{Misread, Reader};
use crate::{
    Block, Format, Index,
    column::{Column, Room},
    error::Result,
    gather,
    limits::Allowance,
    mappings::Mappings,
    panics::catching_bugs,
    schema::{Kind, Number, Style},
    store::Object,
    tensors,
};

const FETCHED_BLOCKS: usize = 1 << 14;
/// Each field of each sample takes a list entry, so a wide batch is read a few fields at a time.
const MOST_TARGETS: usize = 1 << 16;

/// Samples that lie side by side both in a block and in the batch.
struct Run {
    block: usize,
    /// In the file.
    rows: Range<u64>,
    /// That of its first sample in the batch.
    offset: usize,
}

impl Run {
    fn len(&self) -> usize {
        (self.rows.end - self.rows.start) as usize
    }
}

impl Index {
    /// In the order of the files.
    fn runs(&self, samples: &[u64]) -> Vec<Run> {
        let mut sorted: Vec<_> = samples.iter().copied().zip(0..).collect();
        sorted.sort_unstable_by_key(|&(sample, _)| sample);
        let (mut runs, mut block, mut end) = (Vec::<Run>::with_capacity(samples.len()), 0, 0);
        for (sample, offset) in sorted {
            if sample >= end {
                block = self.locate(sample).0;
                end = self.blocks[block].first + self.blocks[block].rows();
            }
            let row = self.blocks[block].cut.range.end - (end - sample);
            let continues = |run: &&mut Run| {
                (run.block, run.rows.end, run.offset + run.len()) == (block, row, offset)
            };
            match runs.last_mut().filter(continues) {
                Some(run) => run.rows.end += 1,
                None => runs.push(Run { block, rows: row..row + 1, offset }),
            }
        }
        runs
    }

    fn tensors(&self, file: u32) -> &tensors::Contents {
        tensors::Contents::of(self.contents(file)).expect("a direct dataset has only tensor files")
    }

    /// The name and type of each field of a [direct](Self::is_direct) dataset.
    fn direct_fields(&self) -> impl Iterator<Item = (&str, &Number)> {
        let named = self.schema.fields().iter().map(|(name, field)| (name.as_str(), field));
        named.chain([("", &self.schema)]).filter_map(|(name, field)| match &field.kind {
            Kind::Number(number) => Some((name, number)),
            _ => None,
        })
    }

    /// A collated batch of a direct dataset, and the span of each field.
    pub fn plan(&self, samples: usize) -> (Node, Planner, Vec<Span>) {
        let (mut planner, mut spans) = (Planner::default(), Vec::new());
        let mut fields = self.direct_fields().map(|(name, number)| {
            let shape = [&[samples as u64], &number.shape[..]].concat();
            let (node, span) = planner.tensor(number.dtype, shape);
            spans.push(span);
            (name.to_owned(), node)
        });
        let root = match self.schema.kind {
            Kind::Struct(_, Style::Places) => gather::list(fields.map(|(_, node)| node)),
            Kind::Struct(..) => gather::dict(fields),
            _ => fields.next().map(|(_, node)| node).unwrap_or_default(),
        };
        (root, planner, spans)
    }
}

impl Reader {
    /// Has the kernel read a block of a direct dataset in the background. Rows are then taken from
    /// the page cache, which all processes share, and the disk sees long reads.
    pub fn fetch(&mut self, block: usize) {
        let index = self.index.clone();
        if index.packed.is_some() {
            let _ = catching_bugs(|| self.enter_group(block));
        } else if index.format == Format::Images {
            // A batch asks for its own files, or each worker would open all.
        } else if !self.fetched.contains(&block) && !self.mappings.has(block) {
            // A fault is reported when a row is read.
            let _ = catching_bugs(|| {
                self.with_file(index.blocks[block].file, |object, fetched| {
                    fetch(&index, block, object, fetched);
                    Ok(())
                })
            });
        }
    }

    /// Reads samples of a direct dataset into the payload of its [plan](Index::plan). `about_to` is
    /// told a sample's offset before each file.
    pub fn fill(
        &mut self,
        samples: &[u64],
        (payload, spans): (&mut [u8], &[Span]),
        about_to: &dyn Fn(usize),
    ) -> Result<(), Misread> {
        guarded(about_to, |about_to| {
            let mut mappings = mem::take(&mut self.mappings);
            mappings.check_resident();
            if self.fill_by(Some(&mut mappings), samples, (payload, spans), about_to).is_ok() {
                self.mappings = mappings;
                return Ok(());
            }
            self.fill_by(None, samples, (payload, spans), about_to)
        })
    }

    /// Without `mappings` it is slower, but an error has its true cause and sample.
    fn fill_by(
        &mut self,
        mut mappings: Option<&mut Mappings>,
        samples: &[u64],
        (payload, spans): (&mut [u8], &[Span]),
        about_to: &dyn Fn(usize),
    ) -> Result<(), Misread> {
        let index = self.index.clone();
        let (fields, runs): (Vec<_>, _) =
            (index.direct_fields().zip(spans).enumerate().collect(), index.runs(samples));
        // The number and the length of the run that starts at each offset.
        let mut starting = vec![(0, 0); samples.len()];
        runs.iter().enumerate().for_each(|(nth, run)| starting[run.offset] = (nth, run.len()));
        for fields in fields.chunks((MOST_TARGETS / samples.len().max(1)).max(1)) {
            // For each field, in the order of the runs: copying soon pushes this list out of the cache.
            let (mut targets, mut rest, mut end) = (Vec::new(), &mut *payload, 0);
            for (_, ((_, number), span)) in fields {
                let mut take = |size| rest.split_off_mut(..size).expect("it was planned");
                take(span.offset as usize - end);
                let (size, mut own) = (number.bytes(), Vec::new());
                own.resize_with(runs.len(), Default::default);
                for &(nth, length) in starting.iter().filter(|(_, length)| *length > 0) {
                    own[nth] = take(length * size);
                }
                targets.push(own.into_iter());
                end = span.range().end;
            }
            let mut plain = Vec::new();
            self.each_block(&runs, mappings.as_deref_mut(), about_to, |contents, object, runs| {
                for (&(guess, ((name, number), _)), targets) in fields.iter().zip(&mut targets) {
                    let runs = runs.iter().map(|run| run.rows.clone()).zip(targets);
                    contents.read(object, (name, guess), number.dtype, runs, &mut plain)?;
                }
                object.fill(&mut plain).map(|()| plain.clear())
            })?;
        }
        Ok(())
    }

    /// Samples of a direct dataset as a block of their own, and the row of each in it.
    pub fn collect(
        &mut self,
        samples: &[u64],
        about_to: &dyn Fn(usize),
    ) -> Result<(Vec<u8>, Vec<usize>), Misread> {
        guarded(about_to, |about_to| {
            let (index, room) = (self.index.clone(), Room::new(Allowance(u64::MAX)));
            let (mut column, mut places) =
                (Column::new(&index.schema, &room), vec![0; samples.len()]);
            self.each_block(&index.runs(samples), None, about_to, |contents, object, runs| {
                runs.iter().try_for_each(|run| {
                    let own = places[run.offset..].iter_mut().take(run.len());
                    own.zip(column.rows() as usize..).for_each(|(place, row)| *place = row);
                    contents.decode_rows(object, run.rows.clone(), &mut column)
                })
            })?;
            Ok((column.finish().pieces().concat(), places))
        })
    }

    /// Goes through runs one by one or, with `mappings`, many at a time.
    fn each_block(
        &mut self,
        runs: &[Run],
        mut mappings: Option<&mut Mappings>,
        about_to: &dyn Fn(usize),
        mut read: impl FnMut(&tensors::Contents, &Object, &[Run]) -> Result<()>,
    ) -> Result<(), Misread> {
        let (index, reads_ahead) = (self.index.clone(), self.reads_ahead);
        let file_of = |run: &Run| index.blocks[run.block].file;
        for runs in runs.chunk_by(|a, b| file_of(a) == file_of(b)) {
            let (file, mut offset) = (file_of(&runs[0]), runs[0].offset);
            about_to(offset);
            let result = self.with_file(file, |object, fetched| {
                let (contents, blocks) =
                    (index.tensors(file), runs.chunk_by(|a, b| a.block == b.block));
                for block in blocks.clone().map(|runs| runs[0].block) {
                    if reads_ahead && !mappings.as_ref().is_some_and(|mappings| mappings.has(block))
                    {
                        fetch(&index, block, object, fetched);
                    }
                }
                let Some(mappings) = &mut mappings else {
                    return runs.chunks(1).try_for_each(|run| {
                        offset = run[0].offset;
                        read(contents, object, run)
                    });
                };
                // Neighbours that are read in the same way go together, so that their waits overlap.
                let mut stretches = Vec::<(bool, usize)>::new();
                for own in blocks {
                    let extents = contents.extents(index.blocks[own[0].block].cut.range.clone());
                    let is_mapped = mappings.charge((own[0].block, extents), own.len());
                    match stretches.last_mut().filter(|last| last.0 == is_mapped) {
                        Some((_, length)) => *length += own.len(),
                        None => stretches.push((is_mapped, own.len())),
                    }
                }
                let mut rest = runs;
                stretches.into_iter().try_for_each(|(is_mapped, length)| {
                    let own = rest.split_off(..length).expect("they were counted");
                    read(contents, if is_mapped { mappings.of(file, object) } else { object }, own)
                })
            });
            result.map_err(|error| Misread { offset, error })?;
        }
        Ok(())
    }
}

/// Makes a panic in `read` an error of the sample that it has last announced to `about_to`.
fn guarded<T>(
    about_to: &dyn Fn(usize),
    read: impl FnOnce(&dyn Fn(usize)) -> Result<T, Misread>,
) -> Result<T, Misread> {
    let last = Cell::new(0);
    let announce = |offset| {
        last.set(offset);
        about_to(offset);
    };
    catching_bugs(|| read(&announce)).map_err(|error| Misread { offset: last.get(), error })?
}

fn fetch(index: &Index, block: usize, object: &Object, fetched: &mut HashSet<usize>) {
    if fetched.len() >= FETCHED_BLOCKS {
        fetched.clear();
    }
    if fetched.insert(block) {
        let Block { file, cut, .. } = &index.blocks[block];
        object.will_need(index.tensors(*file).extents(cut.range.clone()));
    }
}
