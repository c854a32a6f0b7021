//! Where files lie: in a folder, under a prefix of a bucket, or on a web server.

mod cursor;
mod local;
mod remote;
mod revision;

use std::{
    fs::{self, File},
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use shardfeed_proto::copy;
use shardfeed_sys::mapped::MappedFile;

use self::cursor::Pace;
pub use self::{cursor::Cursor, remote::hub, revision::Revision};
use crate::{
    cache::Cache,
    error::{Error, Result, bad, truncated, usage},
    pattern::Matcher,
};

/// A file as it was when it was listed.
#[derive(Clone, Debug)]
pub struct Listed {
    /// From the store's root.
    pub path: PathBuf,
    pub size: u64,
    stamp: Stamp,
    inode: Option<Inode>,
    /// Its times are in whole seconds, and so new that it could change again and keep them.
    is_fresh: bool,
}

/// What tells a local file from one of the same size and modification time, wherever it is mounted.
#[derive(Clone, Copy, Debug)]
struct Inode {
    number: u64,
    /// Unlike the modification time, it cannot be set back.
    changed: (i64, i64),
}

#[derive(Clone, Debug, PartialEq)]
enum Stamp {
    Modified(i64, i64),
    /// An object's ETag, or what stands for it.
    Version(Option<String>),
    /// An object that is listed, but whose key no request can name.
    Unaddressable,
}

impl Listed {
    /// One that will fail to open.
    pub fn absent(path: PathBuf) -> Self {
        Self { path, size: 0, stamp: Stamp::Modified(0, 0), inode: None, is_fresh: false }
    }

    /// As a store lists it whose root is further up.
    pub fn within(self, folder: &Path) -> Self {
        Self { path: folder.join(self.path), ..self }
    }

    /// The reverse, if it is in that folder.
    pub fn seen_from(&self, folder: &Path) -> Option<Self> {
        Some(Self { path: self.path.strip_prefix(folder).ok()?.into(), ..self.clone() })
    }

    /// `None` for a remote object.
    pub fn modified(&self) -> Option<(i64, i64)> {
        if let Stamp::Modified(seconds, nanos) = self.stamp { Some((seconds, nanos)) } else { None }
    }

    pub fn is_absent(&self) -> bool {
        (self.size, &self.stamp) == (0, &Stamp::Modified(0, 0))
    }
}

pub enum Found {
    File(Listed),
    Folder,
    Nothing,
}

pub enum Store {
    Local(PathBuf),
    Remote(Box<remote::Prefix>),
}

fn is_recent(unix_seconds: i64) -> bool {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64 - unix_seconds <= 2
}

fn changed() -> Error {
    bad!("it has changed since it was indexed; start again to read it as it is now")
}

impl Store {
    /// The deepest folder that a source names without a pattern, and the rest of the source.
    pub fn of(source: &str) -> Result<(Self, String)> {
        match source.split_once("://").filter(|(scheme, _)| !scheme.contains('/')) {
            Some((scheme, address)) => remote::Prefix::of(scheme, address)
                .map(|(prefix, rest)| (Self::Remote(prefix.into()), rest)),
            None => {
                let (root, rest) = local::split(source);
                Ok((Self::Local(root), rest))
            }
        }
    }

    /// The deepest folder that holds all of these, and the path of each from there.
    pub fn around<'a>(stores: impl Iterator<Item = &'a Self>) -> Result<(Self, Vec<PathBuf>)> {
        let stores: Vec<_> = stores.collect();
        let roots: Vec<_> = stores.iter().map(|store| store.name("".as_ref())).collect();
        let first = roots.first().ok_or_else(|| usage!("the list of sources is empty"))?;
        let mut folders = first.rmatch_indices('/').map(|(slash, _)| &first[..=slash]);
        let apart =
            || usage!("the sources have to be all local, or all in one bucket or on one server");
        let common = folders.find(|folder| roots.iter().all(|root| root.starts_with(folder)));
        let common = common.ok_or_else(apart)?;
        let store = match stores[0] {
            Self::Local(_) => Self::of(common)?.0,
            Self::Remote(prefix) => {
                if stores
                    .iter()
                    .any(|it| matches!(it, Self::Remote(it) if it.query() != prefix.query()))
                {
                    return Err(usage!("the web addresses of a list have to have the same query"));
                }
                Self::Remote(prefix.ancestor(common).ok_or_else(apart)?.into())
            }
        };
        Ok((store, roots.iter().map(|root| root[common.len()..].into()).collect()))
    }

    pub fn is_local(&self) -> bool {
        matches!(self, Self::Local(_))
    }

    /// Whether release 0.1 could not read it.
    pub fn is_new(&self) -> bool {
        matches!(self, Self::Remote(prefix) if !prefix.is_s3())
    }

    /// From now on, what is fetched is kept. `scanned` is the size of the files, if indexing reads them
    /// whole.
    pub fn keep_copies(&mut self, cache: &Cache, scanned: Option<u64>) {
        if let Self::Remote(prefix) = self {
            let have_room = scanned.zip(cache.capacity()).is_some_and(|(size, room)| size <= room);
            let (cache, are_scanned) = (cache.clone(), scanned.is_some());
            prefix.copies = remote::Copies { cache, are_scanned, have_room };
        }
    }

    /// What no other file has, nor this one after a change. `None` if too little is known for that.
    pub fn identity(&self, file: &Listed) -> Option<String> {
        match self {
            _ if file.is_fresh => None,
            Self::Local(_) => local::identity(file),
            Self::Remote(prefix) => prefix.identity(file),
        }
    }

    /// The path or URL, for messages.
    pub fn name(&self, path: &Path) -> String {
        match self {
            Self::Local(root) => root.join(path).display().to_string(),
            Self::Remote(prefix) => prefix.url(path),
        }
    }

    /// Whether what looks like a pattern is a file's very name.
    pub fn has_literally(&self, name: &str) -> bool {
        matches!(self, Self::Local(root) if root.join(name).exists())
    }

    pub fn look_up(&self, names: &[String]) -> Result<Vec<Found>> {
        match self {
            Self::Local(root) => names.iter().map(|name| local::look_up(root, name)).collect(),
            Self::Remote(prefix) => prefix.look_up(names),
        }
    }

    /// The file that has this one's name with another extension, if there is one.
    pub fn beside(&self, path: &Path, extension: &str) -> Result<Option<Listed>> {
        let name = path.with_extension(extension).to_string_lossy().into_owned();
        let found = match self {
            Self::Local(root) => Some(local::look_up(root, &name)?),
            Self::Remote(prefix) => prefix.find(&[name], false)?.pop(),
        };
        Ok(if let Some(Found::File(file)) = found { Some(file) } else { None })
    }

    pub fn walk(&self, matcher: &Matcher) -> Result<Vec<Listed>> {
        match self {
            Self::Local(root) => local::walk(root, matcher),
            Self::Remote(prefix) => prefix.walk(matcher),
        }
    }

    /// The names of the folders in a local one, but for those that are hidden or a tool's.
    pub fn folders(&self, within: &Path) -> Vec<String> {
        let Self::Local(root) = self else { return Vec::new() };
        let entries = fs::read_dir(root.join(within)).into_iter().flatten().flatten();
        let names = entries
            .filter(|it| it.path().is_dir())
            .filter_map(|it| it.file_name().into_string().ok());
        names.filter(|name| !name.starts_with('.') && !name.starts_with("__")).collect()
    }

    pub fn is_empty_folder(&self, path: &Path) -> bool {
        let Self::Local(root) = self else { return false };
        let is_hidden =
            |entry: fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
        fs::read_dir(root.join(path)).is_ok_and(|entries| entries.flatten().all(is_hidden))
    }

    /// Ends its threads and connections, as is needed before a fork.
    pub fn disconnect(&self) {
        if let Self::Remote(prefix) = self {
            prefix.disconnect();
        }
    }

    pub fn open(&self, file: &Listed) -> Result<Object> {
        let data = match self {
            Self::Local(root) => Object::of_file(File::open(root.join(&file.path))?)?.data,
            Self::Remote(prefix) => Data::Remote(Box::new(prefix.open(file)?)),
        };
        Ok(Object { data, size: file.size })
    }

    /// Call after reading: what was read counts only if the file is still the same.
    pub fn check_unchanged(&self, file: &Listed) -> Result<()> {
        match self {
            Self::Local(root) => match local::look_up(root, &file.path)? {
                Found::File(now) if (now.size, &now.stamp) == (file.size, &file.stamp) => Ok(()),
                Found::File(_) => Err(changed()),
                Found::Folder | Found::Nothing => Err(bad!("it is gone, or is a link to nothing")),
            },
            // Each request has checked the ETag.
            Self::Remote(_) => Ok(()),
        }
    }
}

/// Bytes that can be read at any offset.
pub struct Object {
    data: Data,
    pub size: u64,
}

pub type Opener = Box<dyn Fn() -> Result<Object> + Send>;

enum Data {
    /// Each with the file's inode.
    Local(File, u64),
    Mapped(MappedFile, u64),
    Remote(Box<remote::Object>),
    Memory(Vec<u8>),
}

impl From<Vec<u8>> for Object {
    fn from(bytes: Vec<u8>) -> Self {
        Self { size: bytes.len() as u64, data: Data::Memory(bytes) }
    }
}

impl Object {
    pub fn of_file(file: File) -> Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { size: metadata.len(), data: Data::Local(file, metadata.ino()) })
    }

    /// The range of this many bytes from `start`, if the object has it.
    pub fn range(&self, start: u64, bytes: u64) -> Result<Range<u64>> {
        start.checked_add(bytes).filter(|&end| end <= self.size).map(|end| start..end).ok_or_else(
            || bad!("it is truncated or its header is wrong: {bytes} bytes at {start} would lie past its size of {}", self.size),
        )
    }

    pub fn read(&self, start: u64, bytes: u64) -> Result<Vec<u8>> {
        self.range(start, bytes)?;
        let mut buffer = vec![0; bytes as usize];
        self.fill(&mut [(start, &mut buffer)])?;
        Ok(buffer)
    }

    pub fn head(&self, most: u64) -> Result<Vec<u8>> {
        self.read(0, most.min(self.size))
    }

    pub fn tail(&self, most: u64) -> Result<Vec<u8>> {
        self.read(self.size.saturating_sub(most), most.min(self.size))
    }

    /// Fills each buffer from its offset. A remote object does several at a time.
    pub fn fill(&self, reads: &mut [(u64, &mut [u8])]) -> Result<()> {
        match &self.data {
            Data::Local(file, _) => {
                reads.iter_mut().try_for_each(|(start, into)| Ok(file.read_exact_at(into, *start)?))
            }
            Data::Mapped(file, _) => {
                file.read(|bytes| copy::pick(bytes, reads)).flatten().ok_or_else(truncated)
            }
            Data::Remote(object) => object.fill(reads),
            Data::Memory(bytes) => copy::pick(bytes, reads).ok_or_else(truncated),
        }
    }

    /// The same file, read through a mapping. Its errors do not tell their cause, and after one it
    /// is of no further use.
    pub fn mapped(&self) -> Option<Self> {
        let Data::Local(file, inode) = &self.data else { return None };
        let data = Data::Mapped(MappedFile::new(file, self.size).ok()?, *inode);
        Some(Self { data, size: self.size })
    }

    /// Tells a local file from one that has taken its name, size and time.
    pub fn inode(&self) -> Option<u64> {
        match self.data {
            Data::Local(_, inode) | Data::Mapped(_, inode) => Some(inode),
            Data::Remote(_) | Data::Memory(_) => None,
        }
    }

    /// An object belongs to one thread. This opens it again on any.
    pub fn opener(&self) -> Result<Opener> {
        let size = self.size;
        Ok(match &self.data {
            Data::Local(file, inode) => {
                let (file, inode) = (file.try_clone()?, *inode);
                Box::new(move || Ok(Self { data: Data::Local(file.try_clone()?, inode), size }))
            }
            Data::Mapped(..) => unreachable!("blocks are not decoded from mappings"),
            Data::Remote(object) => {
                let object = object.clone();
                Box::new(move || Ok(Self { data: Data::Remote(object.clone()), size }))
            }
            Data::Memory(bytes) => {
                let bytes = bytes.clone();
                Box::new(move || Ok(bytes.clone().into()))
            }
        })
    }

    /// Fails if a remote object has changed, of which only copies have been read.
    pub fn confirm(&self) -> Result<()> {
        if let Data::Remote(object) = &self.data { object.confirm() } else { Ok(()) }
    }

    /// Makes a remote object's copies the first to leave the cache.
    pub fn demote_copies(&self) {
        if let Data::Remote(object) = &self.data {
            object.demote_copies();
        }
    }

    pub fn cursor(&self, range: Range<u64>) -> Cursor<'_> {
        let pace = if matches!(self.data, Data::Remote(_)) { Pace::REMOTE } else { Pace::LOCAL };
        Cursor::new(self, range, pace)
    }

    /// Has the kernel read these in the background, and nothing else ahead.
    pub fn will_need(&self, ranges: impl Iterator<Item = Range<u64>>) {
        // The kernel cuts a longer request short.
        const STEP: u64 = 128 << 10;
        let Data::Local(file, _) = &self.data else { return };
        let _ = posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
        for range in ranges {
            for start in range.clone().step_by(STEP as usize) {
                let (start, bytes) = (start as i64, STEP.min(range.end - start) as i64);
                let _ = posix_fadvise(file, start, bytes, PosixFadviseAdvice::POSIX_FADV_WILLNEED);
            }
        }
    }
}
