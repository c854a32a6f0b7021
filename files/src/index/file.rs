//! Indexes one file, or takes its index from the cache.

use serde::{Deserialize, Serialize};

use crate::{
    cache::{Cache, Key, Kind, Lookup},
    error::Result,
    format::Packed,
    listing::Listing,
    options::{Format, Image, Options, TooLong},
    outline::{Input, Outline, extension},
    panics::{catching_bugs, parsing},
    store::{Listed, Revision},
};

/// What a format's reader makes of a file.
pub type Outliner<'a> = &'a dyn Fn(&Input<'_>) -> Result<Outline<Packed>>;

/// What indexing learns of a good file.
#[derive(Deserialize, Serialize)]
pub struct Indexed {
    pub outline: Outline<Packed>,
    pub revision: Revision,
}

/// The options that shape what is made of one file.
pub fn shaping(options: &Options, format: Format) -> String {
    // Some that leave the rows as they are settle a warning.
    let settling = (options.header, options.quote, &options.encoding);
    if options.pack.is_none() {
        // Images are decoded later, and only a tar's classes depend on that.
        let image =
            options.image.as_ref().filter(|_| format == Format::Tar).map(|_| Image::default());
        return format!("{}{settling:?}", Options { image, ..options.clone() }.facts(format));
    }
    // How documents are packed changes none of them.
    let unpacked =
        Options { seq_len: None, pack: None, too_long: TooLong::Raise, ..options.clone() };
    let ends = options.eos.as_ref().filter(|_| format == Format::Tokens);
    shaping(&unpacked, format) + &ends.map_or(String::new(), |eos| format!("{eos:?}"))
}

fn key(listing: &Listing, number: usize, options: &Options) -> Result<Option<Key>> {
    let Listing { store, files, format, .. } = listing;
    let file = &files[number];
    // What a reader looks at besides the file itself.
    let others = match format {
        Format::Parquet | Format::Arrow => Some((number == 0).to_string()),
        Format::Pt | Format::Safetensors | Format::Npy | Format::Npz => {
            Some((files.len() == 1).to_string())
        }
        Format::Jsonl => Some((files.len() == 1 && extension(&file.path) == "json").to_string()),
        Format::Tokens => match store.beside(&file.path, "idx")? {
            Some(beside) => store.identity(&beside),
            None => Some(String::new()),
        },
        Format::Csv | Format::Tar | Format::Text | Format::Images => Some(String::new()),
    };
    let facts = store.identity(file).zip(others);
    Ok(facts.map(|facts| Key::new(Kind::Index, &(facts, shaping(options, *format)))))
}

impl Indexed {
    /// Of the file at this place in the list. `None` if another process is at it, unless this `waits`.
    pub fn obtain(
        listing: &Listing,
        number: usize,
        (options, cache): (&Options, &Cache),
        waits: bool,
        outline: Outliner<'_>,
    ) -> Result<Option<Self>> {
        let key = if cache.is_on() { key(listing, number, options)? } else { None };
        let lookup = match key {
            None => Some(Lookup::Missing(None)),
            Some(key) if waits => Some(cache.wait_for(&key, 0)),
            Some(key) => cache.look_up(&key, 0),
        };
        let mut indexed: Self = match lookup {
            None => return Ok(None),
            Some(Lookup::Found(bytes)) => postcard::from_bytes(&bytes).expect("this code wrote it"),
            Some(Lookup::Missing(writer)) => {
                let indexed = Self::read(listing, number, options, outline)?;
                if let Some(writer) = writer {
                    writer.put(&postcard::to_stdvec(&indexed).expect("it is plain data"));
                }
                indexed
            }
        };
        indexed.outline.schema.set_file(number as u32);
        Ok(Some(indexed))
    }

    fn read(
        Listing { store, files, .. }: &Listing,
        number: usize,
        options: &Options,
        outline: Outliner<'_>,
    ) -> Result<Self> {
        let file = &files[number];
        catching_bugs(|| {
            let indexed = store.open(file).and_then(|object| {
                let (number, is_alone) = (number as u32, files.len() == 1);
                let input = Input {
                    object: &object,
                    path: &file.path,
                    number,
                    is_alone,
                    options,
                    store: Some(store),
                };
                Self::new(file, &input, outline)
            });
            store.check_unchanged(file).and(indexed)
        })?
    }

    pub fn new(file: &Listed, input: &Input<'_>, outline: Outliner<'_>) -> Result<Self> {
        Ok(Self { outline: parsing(|| outline(input))?, revision: file.revision(input.object)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{index::sum::Sum, listing};

    #[test]
    fn our_panic_in_a_reader_stops_indexing_and_names_the_file() {
        let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
        let options = Options::default();
        let listing = listing::list(&[file.path().to_str().unwrap().into()], &options).unwrap();
        let indexed = Indexed::read(&listing, 0, &options, &|_| panic!("oops"));

        let mut sum = Sum::default();
        let error = sum.add(Format::Csv, 0, indexed, &|_| "a.csv".into()).unwrap_err().to_string();
        let start = "a.csv: a bug in shardfeed stopped the read at files/src/index/file.rs:";
        assert!(error.starts_with(start), "{error}");
    }
}
