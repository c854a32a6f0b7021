//! Finds the reader of a format, and the format of a file.

use std::path::Path;

use crate::{
    error::{Result, bad},
    options::Format,
    outline::{Access, Certainty, Contents, FormatReader, Input, Outline, extension},
    stream::Compression,
};

/// A file's [`Contents`] as bytes, in which they can pass from one process to another.
pub type Packed = Vec<u8>;

/// A [`FormatReader`] as a value.
struct Entry {
    extensions: &'static [&'static str],
    access: Access,
    certainty: fn(&Path) -> Certainty,
    outline: fn(&Input<'_>) -> Result<Outline<Packed>>,
    unpack: fn(&[u8]) -> Box<dyn Contents>,
}

impl Entry {
    fn new<R: FormatReader>() -> Self {
        Self {
            extensions: R::EXTENSIONS,
            access: R::ACCESS,
            certainty: R::certainty,
            outline: |input| {
                let pack = |contents| postcard::to_stdvec(&contents).expect("it is plain data");
                Ok(R::outline(input)?.map_contents(pack))
            },
            unpack: |bytes| {
                Box::new(postcard::from_bytes::<R::Contents>(bytes).expect("indexing packed it"))
            },
        }
    }
}

macro_rules! entries {
    ($($format:ident => $($reader:ident)::+,)*) => {
        fn entry(format: Format) -> Entry {
            match format {
                $(Format::$format => Entry::new::<crate::$($reader)::+>(),)*
            }
        }
    };
}
shardfeed_options::with_formats!(entries);

/// The format that a file's name suggests.
pub fn of(path: &Path) -> Option<(Format, Certainty)> {
    let extension = extension(path);
    let has_it = |format: &&Format| entry(**format).extensions.contains(&extension.as_str());
    let &format = Format::ALL.iter().find(has_it)?;
    Some((format, (entry(format).certainty)(path)))
}

pub fn outline(format: Format, input: &Input<'_>) -> Result<Outline<Packed>> {
    let entry = entry(format);
    let head = input.object.head(64)?;
    if head.is_empty() {
        return Err(bad!("it is empty"));
    }
    if head.starts_with(b"version https://git-lfs") {
        return Err(bad!("it is a Git LFS pointer, and not the data; run `git lfs pull`"));
    }
    let named = input.path.extension().is_some_and(|end| end == "gz" || end == "zst");
    if entry.access == Access::InPlace && named && Compression::of(&head).is_some() {
        return Err(bad!("it is compressed, and {format} files are read in place; unpack it"));
    }
    (entry.outline)(input)
}

pub fn unpack(format: Format, contents: &[u8]) -> Box<dyn Contents> {
    (entry(format).unpack)(contents)
}
