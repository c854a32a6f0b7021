//! Warnings that a source's files may not be those that are meant.

use std::{collections::HashMap, path::Path};

use super::{bytes, names};
use crate::{
    format,
    options::{Format, Options},
    outline::Certainty,
    store::{Listed, Store},
};

/// A `.json` or `.bin` file beside other data is taken for notes on it, up to this size.
const NOTES: u64 = 1 << 20;

/// The first by name, and how many more there are.
pub fn name_some<'a>(store: &Store, files: impl IntoIterator<Item = &'a Listed>) -> Option<String> {
    let mut files = files.into_iter();
    let first = store.name(&files.next()?.path);
    Some(match files.count() {
        0 => format!("{first:?}"),
        more => format!("{first:?} and {more} more"),
    })
}

pub fn of_ignored(
    store: &Store,
    ignored: &[Listed],
    taken: &[Listed],
    format: Format,
    options: &Options,
) -> Option<String> {
    let smallest = taken.iter().map(|file| file.size).min().unwrap_or(0);
    let is_alike = |path: &Path| format::of(path, format).is_some();
    let is_data = |file: &&Listed| match format::detect(&file.path) {
        _ if names::is_ambiguous(&file.path) && is_alike(&file.path) => true,
        _ if names::is_description(&file.path) || names::is_cache(&file.path) => false,
        _ if is_alike(&file.path) || names::without_suffix(&file.path).is_some_and(is_alike) => {
            true
        }
        _ if options.format.is_some() => false,
        Some((_, Certainty::Doubtful)) => file.size > NOTES.max(smallest),
        Some((_, Certainty::Sure)) => true,
        None => names::foreign_format(&file.path).is_some(),
    };
    let files = name_some(store, ignored.iter().filter(is_data))?;
    Some(format!(
        "{files}: it may be data, but is left out for its name; name the files to read with a \
         narrower glob or with Files([...])"
    ))
}

pub fn of_passed_over(store: &Store, files: &[Listed], format: Format) -> Option<String> {
    let is_in = |file: &Listed, folder: &str| file.path.iter().any(|name| name == folder);
    if let Some(log) = files.iter().find(|file| is_in(file, "_delta_log")) {
        return Some(format!(
            "{:?}: the log of a Delta table is not read, so files that were removed from the table are read too; name the \
             files to read with Files([...])",
            store.name(&log.path)
        ));
    }
    let is_data =
        |file: &&Listed| format::of(&file.path, format).is_some() && !is_in(file, "_temporary");
    let files = name_some(store, files.iter().filter(is_data))?;
    Some(format!(
        "{files}: it is left out, since a name in its path starts with an underscore; a glob such as \
         \"{{*,_*}}\" takes it, and \"[!_]*\" does not"
    ))
}

pub fn of_description(store: &Store, taken: &[Listed]) -> Option<String> {
    let files = name_some(store, taken.iter().filter(|file| names::is_description(&file.path)))?;
    Some(format!(
        "{files}: it is read as data, but is named like a metadata file; pass split, or a narrower glob"
    ))
}

pub fn of_empty(store: &Store, files: &[Listed]) -> Option<String> {
    Some(format!(
        "{}: it is empty, and gives no sample; remove it if that is right",
        name_some(store, files)?
    ))
}

/// A second export with another count of shards does not replace the first.
pub fn of_shard_counts(store: &Store, taken: &[Listed]) -> Option<String> {
    let mut firsts = HashMap::new();
    taken.iter().find_map(|file| {
        let (split, count) = names::shard(&file.path)?;
        let (known, first) = *firsts.entry((file.path.parent(), split)).or_insert((count, file));
        (known != count).then(|| {
            let [one, other] = [first, file].map(|file| store.name(&file.path));
            format!("{one:?} and {other:?} come from two different exports, and both are read; pass split, or a narrower glob")
        })
    })
}

/// Where braces name files in another order than they are read in, which is not that of numbers.
pub fn of_named(store: &Store, named: &[Listed]) -> Option<String> {
    let is_swapped =
        |(a, b): &(&Listed, &Listed)| bytes(&a.path) > bytes(&b.path) && numeric(a) > numeric(b);
    let (second, first) = named.iter().zip(named.iter().skip(1)).find(is_swapped)?;
    Some(in_order(store, first, second))
}

/// Where `part10` is read before `part2`.
pub fn of_order(store: &Store, files: &[Listed]) -> Option<String> {
    let form = |file: &Listed| numeric(file).into_iter().step_by(2).collect::<Vec<_>>();
    let is_swapped = |(a, b): &(&Listed, &Listed)| numeric(a) > numeric(b) && form(a) == form(b);
    let (first, second) = files.iter().zip(files.iter().skip(1)).find(is_swapped)?;
    Some(in_order(store, first, second))
}

fn in_order(store: &Store, first: &Listed, second: &Listed) -> String {
    let [first, second] = [first, second].map(|file| store.name(&file.path));
    format!(
        "{first:?} is read before {second:?}, in the order of their names; Files([...]) reads files in the order given"
    )
}

/// A key that sorts numbers by their value. Its parts are text and digits in turn.
fn numeric(file: &Listed) -> Vec<(usize, Vec<u8>)> {
    let path = [b"/", bytes(&file.path)].concat();
    let parts = path.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let key = |part: &[u8]| {
        let digits: Vec<_> = part.iter().copied().skip_while(|&byte| byte == b'0').collect();
        (if part[0].is_ascii_digit() { digits.len() } else { 0 }, digits)
    };
    parts.map(key).collect()
}
