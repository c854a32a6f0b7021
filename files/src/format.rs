//! Finds the reader of a format, and the format of a file.

use std::path::Path;

use crate::{
    error::{Result, bad},
    options::{Format, Options},
    outline::{Access, Certainty, Contents, Empty, FormatReader, Input, Outline, extension},
    stream::{self, Compression},
    tensors::documents::Documents,
};

/// A file's [`Contents`] as bytes, in which they can pass from one process to another.
pub type Packed = Vec<u8>;

/// A [`FormatReader`] as a value.
struct Entry {
    extensions: &'static [&'static str],
    access: Access,
    when_empty: Empty,
    is_detected: bool,
    certainty: fn(&Path) -> Certainty,
    outline: fn(&Input<'_>) -> Result<Outline<Packed>>,
    unpack: fn(&[u8]) -> Box<dyn Contents>,
}

impl Entry {
    fn new<R: FormatReader>() -> Self {
        Self {
            extensions: R::EXTENSIONS,
            access: R::ACCESS,
            when_empty: R::WHEN_EMPTY,
            is_detected: R::IS_DETECTED,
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

/// A token file's rows are windows or, where it is packed, documents.
fn reader(format: Format, options: &Options) -> Entry {
    match format {
        Format::Tokens if options.pack.is_some() => Entry::new::<Documents>(),
        _ => entry(format),
    }
}

/// How surely a file is of this format, by its name.
pub fn of(path: &Path, format: Format) -> Option<Certainty> {
    let entry = entry(format);
    entry.extensions.contains(&extension(path).as_str()).then(|| (entry.certainty)(path))
}

/// The format that a file's name suggests.
pub fn detect(path: &Path) -> Option<(Format, Certainty)> {
    let mut formats = Format::ALL.iter().copied().filter(|&format| entry(format).is_detected);
    formats.find_map(|format| Some((format, of(path, format)?)))
}

pub fn access(format: Format) -> Access {
    entry(format).access
}

pub fn when_empty(format: Format) -> Empty {
    entry(format).when_empty
}

pub fn outline(format: Format, input: &Input<'_>) -> Result<Outline<Packed>> {
    let entry = reader(format, input.options);
    let head = input.object.head(64)?;
    if head.is_empty() && entry.when_empty != Empty::Read {
        return Err(bad!("it is empty"));
    }
    if head.starts_with(b"version https://git-lfs") {
        return Err(bad!("it is a Git LFS pointer, and not the data; run `git lfs pull`"));
    }
    let named = input.path.extension().is_some_and(|end| end == "gz" || end == "zst");
    if entry.access == Access::InPlace && named && Compression::of(&head).is_some() {
        return Err(bad!("it is compressed, and {format} files are read in place; unpack it"));
    }
    if let (Access::Stream, Some(name)) = (entry.access, stream::foreign_compression(&head)) {
        return Err(bad!(
            "it is packed with {name}, and only gzip and zstd can be read; unpack it"
        ));
    }
    (entry.outline)(input)
}

pub fn unpack(format: Format, options: &Options, contents: &[u8]) -> Box<dyn Contents> {
    (reader(format, options).unpack)(contents)
}
