//! A folder of what is costly to make again, which processes and machines share.
//!
//! Nothing here is needed for a right answer. Whatever fails, from a full disk to a damaged entry,
//! counts as a miss.

mod entry;
mod space;
#[cfg(test)]
mod tests;

use std::{
    env,
    fs::{self, DirBuilder, File},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, SystemTime},
};

use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use self::entry::Claim;
pub use self::entry::{Writer, renew_claims};
use crate::activity;

/// Of the layout of the folder and of an entry.
const LAYOUT: &str = "v1";
/// How often an entry is looked for while another process makes it.
pub const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct CacheOptions {
    /// [`OFF`](Self::OFF) or an absolute path. By default, a folder in the user's cache folder.
    pub dir: Option<PathBuf>,
    /// By default, half of the space that is free or the cache's own.
    pub size: Option<u64>,
}

impl CacheOptions {
    pub const OFF: &str = "none";

    pub fn off() -> Self {
        Self { dir: Some(Self::OFF.into()), size: None }
    }
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Kind {
    /// What indexing has learnt of a file.
    Index,
    /// The blocks of a compressed file or a row group, each compressed by itself.
    Blocks,
    /// A range of a remote object, or a file from the hub.
    Copy,
    /// The tokens of some blocks of a file.
    Tokens,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Index, Self::Blocks, Self::Copy, Self::Tokens];

    fn extension(self) -> &'static str {
        match self {
            Self::Index => "index",
            Self::Blocks => "blocks",
            Self::Copy => "copy",
            Self::Tokens => "tokens",
        }
    }
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Key {
    kind: Kind,
    digest: [u8; Self::BYTES],
}

impl Key {
    const BYTES: usize = 20;

    /// `facts` has to cover all that the entry's bytes depend on, but for our own code.
    pub fn new(kind: Kind, facts: &impl Serialize) -> Self {
        let code = match kind {
            Kind::Index | Kind::Blocks | Kind::Tokens => {
                concat!(env!("CARGO_PKG_VERSION"), env!("READERS_DIGEST"))
            }
            Kind::Copy => "",
        };
        let all = postcard::to_stdvec(&(kind.extension(), code, facts)).expect("it is plain data");
        Self { kind, digest: *Sha256::digest(all).first_chunk().expect("it is longer") }
    }

    fn path(&self, root: &Path) -> PathBuf {
        let name: String = self.digest.iter().map(|byte| format!("{byte:02x}")).collect();
        root.join(&name[..2]).join(format!("{name}.{}", self.kind.extension()))
    }
}

pub enum Lookup {
    Found(Vec<u8>),
    /// It is the caller's to make, and to store if there is a writer.
    Missing(Option<Writer>),
}

#[derive(Clone, Debug, Default)]
pub struct Cache {
    /// `None` if it is off.
    root: Option<PathBuf>,
    size: Option<u64>,
}

impl Cache {
    pub fn new(CacheOptions { dir, size }: &CacheOptions) -> Self {
        let folder = match dir {
            Some(dir) if dir.as_os_str() == CacheOptions::OFF => None,
            Some(dir) => Some(dir.clone()),
            None => default_folder(),
        };
        let root = folder.map(|folder| folder.join(LAYOUT));
        if let Some(root) = &root {
            // Nobody has chosen to share the default, and it may come to hold private data.
            let mode = if dir.is_some() { 0o777 } else { 0o700 };
            let _ = DirBuilder::new().recursive(true).mode(mode).create(root);
        }
        Self { root, size: *size }
    }

    pub fn is_on(&self) -> bool {
        self.root.is_some()
    }

    pub fn folder(&self) -> Option<&Path> {
        self.root.as_ref()?.parent()
    }

    /// The bytes that it may hold, or `None` if nothing can be written.
    pub fn capacity(&self) -> Option<u64> {
        let root = self.root.as_ref().filter(|root| access(*root, AccessFlags::W_OK).is_ok())?;
        space::capacity(root, self.size).ok()
    }

    pub fn has(&self, key: &Key) -> bool {
        self.root.as_ref().is_some_and(|root| key.path(root).exists())
    }

    /// One piece of an entry, if that is there and sound.
    pub fn read(&self, key: &Key, piece: u32) -> Option<Vec<u8>> {
        entry::read(&key.path(self.root.as_ref()?), key, piece).ok()
    }

    /// `None` if another thread or process is making the entry.
    pub fn look_up(&self, key: &Key, piece: u32) -> Option<Lookup> {
        let Some(root) = &self.root else { return Some(Lookup::Missing(None)) };
        if let Some(bytes) = self.read(key, piece) {
            return Some(Lookup::Found(bytes));
        }
        match Writer::claim(root, self.size, key) {
            // Its maker may have finished just now.
            Ok(Claim::Won(writer)) => {
                Some(self.read(key, piece).map_or(Lookup::Missing(Some(writer)), Lookup::Found))
            }
            Ok(Claim::Taken) => None,
            Err(_) => Some(Lookup::Missing(None)),
        }
    }

    /// Waits for as long as another maker of the entry shows signs of life.
    pub fn wait_for(&self, key: &Key, piece: u32) -> Lookup {
        loop {
            if let Some(lookup) = self.look_up(key, piece) {
                return lookup;
            }
            activity::step();
            thread::sleep(POLL);
        }
    }

    /// For a reader that has checksums of its own. The pieces follow each other from the start.
    pub fn open(&self, key: &Key) -> Option<File> {
        File::open(key.path(self.root.as_ref()?)).ok().inspect(entry::touch)
    }

    /// Whoever has it open reads on.
    pub fn remove(&self, key: &Key) {
        let _ = self.root.as_ref().map(|root| fs::remove_file(key.path(root)));
    }

    /// Makes an entry the first to go.
    pub fn demote(&self, key: &Key) {
        if let Some(Ok(file)) = self.root.as_ref().map(|root| File::open(key.path(root))) {
            let _ = file.set_modified(SystemTime::UNIX_EPOCH);
        }
    }
}

fn default_folder() -> Option<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("shardfeed"))
}
