//! Keeps the cache within its size.
//!
//! The file `used` holds the bytes that have been taken, and is locked while an entry grows. It may
//! count too many, as after a kill. So when it says that the cache is full, the entries are counted
//! anew, and those that were used least recently go.

use std::{
    fs::{self, File, TryLockError},
    io,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use nix::sys::statvfs::statvfs;
use walkdir::WalkDir;

use super::{Key, Kind, entry::UNFINISHED};
use crate::activity;

/// What even the smallest file takes on a disk.
const PAGE: u64 = 4 << 10;
/// A process that is stopped may hold the lock for good. Others then store nothing.
const LOCK_WAIT: Duration = Duration::from_secs(5);
/// An index is tiny for what it saves, and so counts as used this many seconds later. That holds for
/// the latest, up to a tenth of the cache.
const INDEX_BONUS: i64 = 7 * 24 * 3600;

/// Makes its folder too, which may have been deleted at any time.
pub fn open_or_create(path: &Path) -> io::Result<File> {
    let open = || File::options().read(true).write(true).create(true).truncate(false).open(path);
    open().or_else(|_| {
        fs::create_dir_all(path.parent().expect("it is in the cache"))?;
        open()
    })
}

fn on_disk(bytes: u64) -> u64 {
    bytes.next_multiple_of(PAGE)
}

struct Ledger(File);

impl Ledger {
    fn lock(root: &Path) -> io::Result<Self> {
        let (file, start) = (open_or_create(&root.join("used"))?, Instant::now());
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            if start.elapsed() > LOCK_WAIT {
                return Err(io::ErrorKind::TimedOut.into());
            }
            activity::step();
            thread::sleep((start.elapsed() / 4).max(Duration::from_micros(100)));
        }
        Ok(Self(file))
    }

    /// The number stands twice, the second time inverted, so that damage shows.
    fn used(&self, root: &Path) -> u64 {
        let mut words = [[0; 8]; 2];
        match (self.0.read_exact_at(words.as_flattened_mut(), 0), words.map(u64::from_le_bytes)) {
            (Ok(()), [used, inverted]) if used == !inverted => used,
            _ => stored(root).map(|entry| entry.bytes).sum(),
        }
    }

    fn set(&self, used: u64) -> io::Result<()> {
        self.0.write_all_at([used, !used].map(u64::to_le_bytes).as_flattened(), 0)
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

fn limit(root: &Path, size: Option<u64>, used: u64) -> io::Result<u64> {
    if let Some(size) = size {
        return Ok(size);
    }
    let disk = statvfs(root)?;
    Ok((disk.blocks_available() * disk.fragment_size() + used) / 2)
}

pub fn capacity(root: &Path, size: Option<u64>) -> io::Result<u64> {
    size.map_or_else(|| limit(root, None, Ledger::lock(root)?.used(root)), Ok)
}

/// Lengthens an unfinished entry, at the cost of others if need be.
pub fn grow(root: &Path, size: Option<u64>, file: &File, by: Range<u64>) -> io::Result<()> {
    let more = on_disk(by.end) - on_disk(by.start);
    if more == 0 {
        return Ok(());
    }
    let ledger = Ledger::lock(root)?;
    let mut used = ledger.used(root);
    let limit = limit(root, size, used)?;
    if used + more > limit && on_disk(by.end) <= limit {
        // A tenth more than it takes, so that the count is rare.
        used = evict(root, limit - more, (limit - limit / 10).saturating_sub(more));
        ledger.set(used)?;
    }
    if used + more > limit {
        return Err(io::ErrorKind::QuotaExceeded.into());
    }
    ledger.set(used + more)?;
    file.set_len(by.end)
}

struct Stored {
    path: PathBuf,
    bytes: u64,
    kind: Kind,
    is_finished: bool,
    last_use: (i64, i64),
}

/// Our own files, as their names and places tell.
fn stored(root: &Path) -> impl Iterator<Item = Stored> {
    WalkDir::new(root).min_depth(2).max_depth(2).into_iter().filter_map(|entry| {
        activity::step();
        let entry = entry.ok().filter(|entry| entry.file_type().is_file())?;
        let name = entry.file_name().to_str()?;
        let (digest, extension) = name.strip_suffix(UNFINISHED).unwrap_or(name).split_once('.')?;
        let kind = Kind::ALL.into_iter().find(|kind| kind.extension() == extension)?;
        let is_digest = digest.len() == 2 * Key::BYTES
            && digest.bytes().all(|byte| byte.is_ascii_hexdigit())
            && entry.path().parent()?.ends_with(&digest[..2]);
        let metadata = entry.metadata().ok().filter(|_| is_digest)?;
        Some(Stored {
            bytes: on_disk(metadata.len()),
            kind,
            is_finished: !name.ends_with(UNFINISHED),
            last_use: (metadata.mtime(), metadata.mtime_nsec()),
            path: entry.into_path(),
        })
    })
}

/// Removes what dead makers have left. If more than `most` bytes remain, it removes entries down to
/// `goal`. Returns the bytes that remain. Whoever has an entry open reads on.
fn evict(root: &Path, most: u64, goal: u64) -> u64 {
    let is_cleared = |entry: &Stored| {
        let file = File::options().write(true).open(&entry.path);
        file.is_ok_and(|file| file.try_lock().is_ok() && fs::remove_file(&entry.path).is_ok())
    };
    let mut entries: Vec<_> = stored(root).filter(|it| it.is_finished || !is_cleared(it)).collect();
    let mut used = entries.iter().map(|entry| entry.bytes).sum();
    if used > most {
        entries.sort_unstable_by_key(|entry| entry.last_use);
        let mut favoured = 0;
        for index in entries.iter_mut().rev().filter(|entry| entry.kind == Kind::Index) {
            index.last_use.0 += if favoured < most / 10 { INDEX_BONUS } else { 0 };
            favoured += index.bytes;
        }
        entries.sort_by_key(|entry| entry.last_use);
        for entry in entries.iter().filter(|entry| entry.is_finished) {
            if used > goal && fs::remove_file(&entry.path).is_ok() {
                used -= entry.bytes;
            }
        }
    }
    used
}
