//! From a source to its files and their format.

use std::path::PathBuf;

use crate::{
    error::{Result, usage},
    format,
    options::{Format, Options},
    outline::{
        Certainty::{Doubtful, Sure},
        extension,
    },
    pattern::{Matcher, expand_braces, is_glob},
    store::{Found, Listed, Store},
};

pub struct Listing {
    pub store: Store,
    /// In the bytewise order of their paths.
    pub files: Vec<Listed>,
    pub format: Format,
    /// Files that are there, but of another kind.
    pub ignored: Vec<PathBuf>,
}

pub fn list(source: &str, options: &Options) -> Result<Listing> {
    let (store, pattern) = Store::of(source)?;
    let listed = find(&store, &pattern);
    store.disconnect();
    let (named, found) = listed?;

    let format = match options.format {
        Some(format) => format,
        None => choose(named.iter().chain(&found), options)?,
    };
    // Only the files that are most surely of that format are taken.
    let certainty = |file: &Listed| {
        format::of(&file.path).filter(|(own, _)| *own == format).map(|(_, certainty)| certainty)
    };
    let surest = found.iter().filter_map(certainty).min();
    if surest.is_none() {
        check_one_extension(&found)?;
    }
    let (mut files, ignored): (Vec<_>, _) =
        found.into_iter().partition(|file| certainty(file) == surest);
    files.extend(named);
    let bytes = |file: &Listed| file.path.as_os_str().as_encoded_bytes().to_vec();
    files.sort_by_cached_key(bytes);
    files.dedup_by(|a, b| a.path == b.path);
    Ok(Listing { store, files, format, ignored: ignored.into_iter().map(|f| f.path).collect() })
}

/// The files that the pattern names one by one, and those that a search finds.
fn find(store: &Store, pattern: &str) -> Result<(Vec<Listed>, Vec<Listed>)> {
    let (mut named, mut found) = (Vec::new(), Vec::new());
    let (mut globs, names): (Vec<_>, Vec<_>) = match pattern {
        "" => (vec!["*".into()], Vec::new()),
        _ if store.has_literally(pattern) => (Vec::new(), vec![pattern.into()]),
        _ => expand_braces(pattern)?.into_iter().partition(|name| is_glob(name)),
    };
    for (name, entry) in names.iter().zip(store.look_up(&names)?) {
        match entry {
            Found::File(file) => named.push(file),
            Found::Folder => globs.push(globset::escape(name)),
            Found::Nothing => return Err(usage!("there is no {}", store.name(name.as_ref()))),
        }
    }
    if !globs.is_empty() {
        found = store.walk(&Matcher::new(&globs)?)?;
    }
    if named.is_empty() && found.is_empty() {
        return Err(usage!("there are no files in {}", store.name(pattern.as_ref())));
    }
    Ok((named, found))
}

fn choose<'a>(
    files: impl Iterator<Item = &'a Listed> + Clone,
    options: &Options,
) -> Result<Format> {
    let with = |certainty| {
        let formats = files.clone().filter_map(|file| Some((format::of(&file.path)?, file)));
        formats.filter(move |((_, own), _)| *own == certainty).map(|((format, _), f)| (format, f))
    };
    let raw = options.dtype.is_some() || options.seq_len.is_some();
    let has_tokens = with(Doubtful).any(|(format, _)| format == Format::Tokens);
    let has_sure = with(Sure).next().is_some();
    let mut known = with(if has_sure { Sure } else { Doubtful });
    match known.next() {
        _ if raw && has_tokens => Ok(Format::Tokens),
        None if raw => Ok(Format::Tokens),
        None => Err(usage!(
            "the format of {} cannot be told from its extension; pass format",
            files.clone().next().expect("there are files").path.display()
        )),
        // Whoever gives no dtype for tokens beside their description is told so later.
        Some(_) if has_tokens && !has_sure => Ok(Format::Tokens),
        Some((format, file)) => match known.find(|(other, _)| *other != format) {
            None => Ok(format),
            Some((other, its)) => Err(usage!(
                "it has both {format} files, such as {}, and {other} files, such as {}; pick one \
                 kind with format or with a glob",
                file.path.display(),
                its.path.display()
            )),
        },
    }
}

/// Or a README would be read as tokens. A number, as in `part.001`, is no extension.
fn check_one_extension(files: &[Listed]) -> Result<()> {
    let kind = |file: &Listed| extension(&file.path).replace(|c: char| c.is_ascii_digit(), "");
    match files.iter().find(|file| kind(file) != kind(&files[0])) {
        None => Ok(()),
        Some(other) => Err(usage!(
            "it has files of several kinds, such as {:?} and {:?}; pick one kind with a glob",
            files[0].path,
            other.path
        )),
    }
}
