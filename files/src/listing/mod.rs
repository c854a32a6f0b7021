//! From a source to its files and their format.

mod classes;
mod doubts;
mod manifests;
mod names;
mod splits;

use std::path::{Path, PathBuf};

pub use self::manifests::read_card;
use self::{classes::Classes, splits::Splits};
use crate::{
    error::{Result, usage},
    format,
    options::{BadFiles, Format, Options},
    outline::{
        Certainty::{Doubtful, Sure},
        Empty, extension,
    },
    pattern::{Matcher, expand_braces, is_glob},
    store::{Found, Listed, Store},
};

const MOST_WARNINGS: usize = 8;

pub struct Listing {
    pub store: Store,
    /// In the bytewise order of their paths, but for a split that lists them.
    pub files: Vec<Listed>,
    pub format: Format,
    /// Files that are there, but of another kind.
    pub ignored: Vec<PathBuf>,
    /// Where the files that are taken may not be those that are meant.
    pub warnings: Vec<String>,
    /// For a read that is not shuffled.
    pub order_warning: Option<String>,
    /// Of a folder of images.
    pub classes: Classes,
}

/// What a pattern gives.
#[derive(Default)]
struct Search {
    /// The files that it names one by one.
    named: Vec<Listed>,
    found: Vec<Listed>,
    /// Those that would be found, but for an underscore at the start of a name.
    passed_over: Vec<Listed>,
}

/// The files of each source in turn.
pub fn list(sources: &[String], options: &Options) -> Result<Listing> {
    let all = sources.iter().map(|source| list_one(source, options)).collect::<Result<Vec<_>>>()?;
    let mut listing =
        if all.len() == 1 { all.into_iter().next().expect("there is one") } else { join(all)? };
    listing.warnings.extend(listing.classes.doubt.take());
    // Whoever skips bad files finds the empty ones among those.
    if options.bad_files == BadFiles::Raise {
        listing.leave_out_empty_files();
    }
    Ok(listing)
}

fn join(mut all: Vec<Listing>) -> Result<Listing> {
    let (store, folders) = Store::around(all.iter().map(|listing| &listing.store))?;
    let mut joined = Listing::new(store, Vec::new(), all[0].format, Vec::new());
    let classes = Vec::from_iter(all.iter_mut().map(|it| std::mem::take(&mut it.classes)));
    for (listing, folder) in all.into_iter().zip(folders) {
        if listing.format != joined.format {
            let (one, other, name) =
                (joined.format, listing.format, listing.store.name(&listing.files[0].path));
            return Err(usage!("the first source has {one} files, but {name:?} is {other}"));
        }
        joined.files.extend(listing.files.into_iter().map(|file| file.within(&folder)));
        joined.ignored.extend(listing.ignored.iter().map(|path| folder.join(path)));
        joined.warnings.extend(listing.warnings);
        joined.order_warning = joined.order_warning.or(listing.order_warning);
    }
    joined.warnings.truncate(MOST_WARNINGS);
    Ok(Listing { classes: Classes::join(&classes)?, ..joined })
}

fn list_one(source: &str, options: &Options) -> Result<Listing> {
    let (store, pattern) = Store::of(source)?;
    let search = search(&store, &pattern)?;
    if classes::are_wanted(&store, &search, options) {
        return classes::list(store, search, pattern.is_empty(), options);
    }
    let all = search.named.iter().chain(&search.found).chain(&search.passed_over);
    let splits = Splits::of(&store, all.collect(), pattern.is_empty(), options.format);
    let mut listing = match &options.split {
        Some(name) => of_split(store, splits, name, options),
        None => of_all(store, search, &splits, options),
    }?;
    listing.store.disconnect();
    listing.order_warning = doubts::of_order(&listing.store, &listing.files);
    // A `.npy` file of tokens is a token file with a header.
    if listing.format == Format::Npy && options.seq_len.is_some() && options.dtype.is_none() {
        listing.format = Format::Tokens;
    }
    Ok(listing)
}

fn of_split(store: Store, splits: Splits, name: &str, options: &Options) -> Result<Listing> {
    let unassigned = (name == "all").then(|| splits.doubt_of_all(&store)).flatten();
    let files = splits.files(name)?;
    let format = choose(files.iter(), options)?;
    let is_taken = |file: &Listed| {
        format::of(&file.path, format).is_some() && !names::is_ambiguous(&file.path)
    };
    let any = files.iter().any(is_taken);
    if !any {
        check_one_extension(&files)?;
    }
    let (files, ignored): (Vec<_>, Vec<_>) = files.into_iter().partition(|it| is_taken(it) == any);
    let warnings = doubts::of_ignored(&store, &ignored, &files, format, options)
        .into_iter()
        .chain(unassigned)
        .collect();
    Ok(Listing { warnings, ..Listing::new(store, files, format, ignored) })
}

fn of_all(store: Store, search: Search, splits: &Splits, options: &Options) -> Result<Listing> {
    let Search { named, mut found, passed_over } = search;
    let prose: Vec<_> = found.extract_if(.., |file| is_prose(&store, file)).collect();
    if named.is_empty() && found.is_empty() {
        return Err(usage!("it has no data, but only metadata files such as {:?}", prose[0].path));
    }
    let format = choose(named.iter().chain(&found), options)?;
    // Only the files that are most surely of that format are taken.
    let certainty = |file: &Listed| format::of(&file.path, format);
    let surest = found.iter().filter_map(certainty).min();
    if surest.is_none() {
        check_one_extension(&found)?;
    }
    let (mut files, mut ignored): (Vec<_>, Vec<_>) =
        found.into_iter().partition(|file| certainty(file) == surest);
    ignored.extend(prose);
    let warnings = [
        splits.doubt(&store, &files).or_else(|| doubts::of_shard_counts(&store, &files)),
        doubts::of_description(&store, &files),
        doubts::of_ignored(&store, &ignored, &files, format, options),
        doubts::of_passed_over(&store, &passed_over, format),
        doubts::of_named(&store, &named),
    ];
    files.extend(named);
    sort(&mut files);
    files.dedup_by(|a, b| a.path == b.path);
    let warnings = warnings.into_iter().flatten().collect();
    Ok(Listing { warnings, ..Listing::new(store, files, format, ignored) })
}

impl Listing {
    pub fn new(store: Store, files: Vec<Listed>, format: Format, ignored: Vec<Listed>) -> Self {
        let ignored = ignored.into_iter().map(|file| file.path).collect();
        Self {
            store,
            files,
            format,
            ignored,
            warnings: Vec::new(),
            order_warning: None,
            classes: Classes::default(),
        }
    }

    /// If all are empty, they stay, and are bad.
    fn leave_out_empty_files(&mut self) {
        if format::when_empty(self.format) == Empty::NoRows
            && self.files.iter().any(|it| it.size > 0)
        {
            let empty: Vec<_> =
                self.files.extract_if(.., |it| it.size == 0 && !it.is_absent()).collect();
            self.warnings.extend(doubts::of_empty(&self.store, &empty));
        }
    }
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_encoded_bytes()
}

fn sort(files: &mut [Listed]) {
    files.sort_by(|a, b| bytes(&a.path).cmp(bytes(&b.path)));
}

/// Whether it is a description in JSON of several lines. One on a single line is a record, which saved
/// states count.
fn is_prose(store: &Store, file: &Listed) -> bool {
    let head = || store.open(file).and_then(|object| object.head(3));
    names::is_description(&file.path)
        && extension(&file.path) == "json"
        && head().is_ok_and(|head| matches!(head[..], [b'{', b'\r' | b'\n', ..]))
}

fn search(store: &Store, pattern: &str) -> Result<Search> {
    let mut search = Search::default();
    let (mut globs, names): (Vec<_>, Vec<_>) = match pattern {
        "" => (vec!["*".into()], Vec::new()),
        _ if store.has_literally(pattern) => (Vec::new(), vec![pattern.into()]),
        _ => expand_braces(pattern)?.into_iter().partition(|name| is_glob(name)),
    };
    for (name, entry) in names.iter().zip(store.look_up(&names)?) {
        match entry {
            Found::File(file) => search.named.push(file),
            Found::Folder => globs.push(globset::escape(name)),
            Found::Nothing => return Err(usage!("there is no {}", store.name(name.as_ref()))),
        }
    }
    if !globs.is_empty() {
        let matcher = Matcher::new(&globs)?;
        let mut all = store.walk(&matcher)?;
        sort(&mut all);
        (search.passed_over, search.found) =
            all.into_iter().partition(|it| matcher.passes_over(&it.path));
    }
    if search.named.is_empty() && search.found.is_empty() {
        return Err(usage!("there are no files in {}", store.name(pattern.as_ref())));
    }
    Ok(search)
}

fn choose<'a>(
    files: impl Iterator<Item = &'a Listed> + Clone,
    options: &Options,
) -> Result<Format> {
    if let Some(format) = options.format {
        return Ok(format);
    }
    let with = |certainty| {
        let formats = files.clone().filter_map(|file| Some((format::detect(&file.path)?, file)));
        formats.filter(move |((_, own), _)| *own == certainty).map(|((format, _), f)| (format, f))
    };
    let raw = options.dtype.is_some() || (options.seq_len.is_some() && options.pack.is_none());
    let has_tokens = with(Doubtful).any(|(format, _)| format == Format::Tokens);
    let has_sure = with(Sure).next().is_some();
    let mut known = with(if has_sure { Sure } else { Doubtful });
    match known.next() {
        _ if raw && has_tokens => Ok(Format::Tokens),
        None if raw => Ok(Format::Tokens),
        None => Err(names::refuse(files.map(|file| &*file.path))),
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
