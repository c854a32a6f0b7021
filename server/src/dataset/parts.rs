//! A dataset of named parts, as one template has put it together.

use std::sync::Arc;

use bytesize::ByteSize;
use shardfeed_options::DatasetOptions;
use shardfeed_order::{Mixed, Part};
use shardfeed_proto::{channel, v1};

use super::Files;
use crate::blocks::Memory;

/// A trainer is told no more of its parts' files.
const MOST_WARNINGS: usize = 16;

#[derive(Debug)]
pub struct Parts {
    /// As orders see them.
    pub list: Arc<[Part]>,
    /// For each that is made of files.
    pub files: Vec<Option<Arc<Files>>>,
    /// As clients see them.
    pub described: Vec<v1::Part>,
    buffer: u64,
}

impl Parts {
    pub fn new(parts: Vec<channel::Part>, memory: &Memory, options: &DatasetOptions) -> Self {
        let describe = |part: &channel::Part| v1::Part {
            name: part.name.clone(),
            samples: part.samples,
            fingerprint: options.part_fingerprint(part.samples, &part.identity),
        };
        let described: Vec<_> = parts.iter().map(describe).collect();
        let files = |part: channel::Part| Some(Arc::new(Files::new(part.catalog?, memory.clone())));
        let files: Vec<_> = parts.into_iter().map(files).collect();
        let list = described.iter().zip(&files).map(|(part, files)| {
            (part.name.clone(), part.samples, files.as_ref().map(|files| files.blocks.clone()))
        });
        Self { list: Part::list(list), files, described, buffer: memory.buffer }
    }

    /// For the dataset's fingerprint.
    pub fn digest(&self) -> String {
        self.described.iter().map(|part| format!("{:?}{}", part.name, part.fingerprint)).collect()
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let catalogs = self.files.iter().flatten().map(|files| &files.catalog);
        let all = catalogs.flat_map(|catalog| {
            let bad = catalog.bad_files.first().map(|bad| {
                format!("left out {} bad files, such as this: {bad}", catalog.bad_files.len())
            });
            let of_shuffle = Some(catalog.shuffle_warning.clone()).filter(|it| !it.is_empty());
            bad.into_iter().chain(catalog.warnings.iter().cloned()).chain(of_shuffle)
        });
        all.take(MOST_WARNINGS)
    }

    pub fn file_of_sample(&self, sample: u64) -> Option<&String> {
        let part = Part::of_sample(&self.list, sample);
        self.files.get(part)?.as_ref()?.file_of_sample(sample - self.list[part].samples.start)
    }

    /// Each part that is read has two windows of its own. Those of one are always allowed.
    pub fn check_memory(&self, mixed: &Mixed) -> Result<(), String> {
        let files = mixed.weighted().filter_map(|part| self.files[part].as_ref());
        let decoded = files.filter(|files| !files.catalog.direct).map(|files| &files.blocks);
        let needs: Vec<_> =
            decoded.map(|it| it.weight().min(it.shuffle_window().saturating_mul(2))).collect();
        let needed = needs.iter().sum();
        if needed <= self.buffer || needs.len() < 2 {
            return Ok(());
        }
        Err(format!(
            "the shuffle windows of {} parts take {} together, which is more than the buffer of {}; \
             lower shuffle_window, or give a server more --buffer",
            needs.len(),
            ByteSize(needed),
            ByteSize(self.buffer)
        ))
    }
}
