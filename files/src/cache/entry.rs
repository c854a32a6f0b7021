//! An entry on disk: its pieces, a table with the start, length and checksum of each, and their count.
//!
//! It is written as `NAME.part` and then renamed. The lock on that file is the claim to make it, which
//! the kernel drops when the maker dies. Nothing is synced: the checksums find what a crash has torn.

use std::{
    cell::{Cell, RefCell},
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use nix::sys::{stat::futimens, time::TimeSpec};

use super::{Key, space};

/// A maker that shows no sign of life for so long, as when it is stopped, loses its claim.
const STALL: Duration = Duration::from_secs(20);
const RENEWAL: Duration = Duration::from_secs(1);
const WORD: u64 = 8;
const RECORD: u64 = 3 * WORD;
pub const UNFINISHED: &str = ".part";

thread_local! {
    static CLAIMS: RefCell<Vec<Weak<File>>> = const { RefCell::new(Vec::new()) };
    static RENEWED: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Tells those who wait for the entries of this thread that it is alive.
pub fn renew_claims() {
    if RENEWED.get().is_none_or(|last| last.elapsed() >= RENEWAL) {
        RENEWED.set(Some(Instant::now()));
        CLAIMS.with_borrow(|all| all.iter().filter_map(Weak::upgrade).for_each(|it| touch(&it)));
    }
}

/// In this way anyone may who can write the file, and a network's file server uses its own clock.
pub fn touch(file: &File) {
    let _ = futimens(file, &TimeSpec::UTIME_NOW, &TimeSpec::UTIME_NOW);
}

/// It also tells a sound piece that is in the wrong place.
fn checksum(key: &Key, piece: u32, bytes: &[u8]) -> u64 {
    let mut sum = crc32fast::Hasher::new();
    [&key.digest, &piece.to_le_bytes()[..], bytes].iter().for_each(|part| sum.update(part));
    sum.finalize().into()
}

fn words<const N: usize>(file: &File, offset: Option<u64>) -> io::Result<[u64; N]> {
    let mut words = [[0; WORD as usize]; N];
    file.read_exact_at(words.as_flattened_mut(), offset.ok_or_else(damaged)?)?;
    Ok(words.map(u64::from_le_bytes))
}

fn damaged() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

pub fn read(path: &Path, key: &Key, piece: u32) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    let [count] = words(&file, size.checked_sub(WORD))?;
    let from_end = count.checked_sub(piece.into()).and_then(|after| after.checked_mul(RECORD));
    let [start, length, sum] = words(&file, from_end.and_then(|it| (size - WORD).checked_sub(it)))?;
    if start.saturating_add(length) > size {
        return Err(damaged());
    }
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, start)?;
    if checksum(key, piece, &bytes) != sum {
        return Err(damaged());
    }
    touch(&file);
    Ok(bytes)
}

pub enum Claim {
    Won(Writer),
    Taken,
}

/// The claim to make an entry. If it is dropped unfinished, nothing is left.
pub struct Writer {
    root: PathBuf,
    size: Option<u64>,
    key: Key,
    path: PathBuf,
    file: Arc<File>,
    length: u64,
    table: Vec<u8>,
}

/// Whether the path still leads to this file.
fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), fs::metadata(path)), (Ok(own), Ok(there)) if own.ino() == there.ino())
}

impl Writer {
    pub(super) fn claim(root: &Path, size: Option<u64>, key: &Key) -> io::Result<Claim> {
        let mut path = key.path(root);
        path.as_mut_os_string().push(UNFINISHED);
        let file = space::open_or_create(&path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                let idle = file.metadata()?.modified()?.elapsed().unwrap_or_default();
                if idle > STALL && is_at(&file, &path) {
                    fs::remove_file(&path)?;
                }
                return Ok(Claim::Taken);
            }
            _ if !is_at(&file, &path) => return Ok(Claim::Taken),
            // Without locks, two makers may write one file. They write the same bytes, or else the
            // checksums fail.
            Ok(()) | Err(TryLockError::Error(_)) => file.set_len(0)?,
        }
        let file = Arc::new(file);
        CLAIMS.with_borrow_mut(|all| {
            all.retain(|claim| claim.strong_count() > 0);
            all.push(Arc::downgrade(&file));
        });
        let (root, key) = (root.to_owned(), *key);
        Ok(Claim::Won(Self { root, size, key, path, file, length: 0, table: Vec::new() }))
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let end = self.length + bytes.len() as u64;
        space::grow(&self.root, self.size, &self.file, self.length..end)?;
        self.file.write_all_at(bytes, self.length)?;
        self.length = end;
        Ok(())
    }

    fn count(&self) -> u64 {
        self.table.len() as u64 / RECORD
    }

    pub fn add(&mut self, piece: &[u8]) -> io::Result<()> {
        let sum = checksum(&self.key, self.count() as u32, piece);
        self.table.extend([self.length, piece.len() as u64, sum].map(u64::to_le_bytes).concat());
        self.append(piece)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.append(&[&self.table[..], &self.count().to_le_bytes()].concat())?;
        if !is_at(&self.file, &self.path) {
            return Err(io::ErrorKind::NotFound.into());
        }
        fs::rename(&self.path, self.key.path(&self.root))
    }

    /// Stores an entry of one piece, if it can.
    pub fn put(self, piece: &[u8]) {
        self.put_all([piece]);
    }

    pub fn put_all<'a>(mut self, pieces: impl IntoIterator<Item = &'a [u8]>) {
        let _ = pieces.into_iter().try_for_each(|it| self.add(it)).and_then(|()| self.finish());
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if is_at(&self.file, &self.path) {
            let _ = fs::remove_file(&self.path);
        }
        // Closing would not do it while a fork has the file too.
        let _ = self.file.unlock();
    }
}
