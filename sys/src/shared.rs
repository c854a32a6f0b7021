//! Memory that two processes share. It has no name, so it needs no `/dev/shm` and cannot be left
//! behind, and once mapped it needs no descriptor.
#![allow(unsafe_code)]

use std::{ffi::CStr, fs::File, io, os::fd::OwnedFd, sync::Arc};

use memmap2::{Mmap, MmapOptions, MmapRaw, RemapOptions};
use nix::{
    fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl},
    sys::memfd::{MFdFlags, memfd_create},
};

/// An empty file in memory.
pub fn memory_file(label: &CStr) -> io::Result<File> {
    Ok(memfd_create(label, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?.into())
}

/// A writable mapping of a memory file. Pages take up memory only once they are touched.
#[derive(Debug)]
pub struct SharedMemory(MmapRaw);

impl SharedMemory {
    /// New zeroed memory, and the descriptor by which another process can map it. The size is
    /// sealed, so that neither process can make the other's reads fault.
    pub fn create(label: &CStr, size: usize) -> io::Result<(Self, OwnedFd)> {
        let file = memory_file(label)?;
        file.set_len(size as u64)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        Ok((Self(MmapRaw::map_raw(&file)?), file.into()))
    }

    pub fn open(descriptor: OwnedFd) -> io::Result<Self> {
        MmapRaw::map_raw(&descriptor).map(Self)
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// The contents. The two processes must have agreed that it is not the other's turn to write.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping is as long as `self` lives, and any bytes are valid.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }

    /// The contents. The two processes must have agreed that it is this one's turn to write.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `bytes`, and `&mut self` excludes other references in this process.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr(), self.0.len()) }
    }

    pub(crate) fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr()
    }
}

/// A read-only mapping of as much of a growing memory file as has been needed.
pub struct Prefix {
    file: Arc<File>,
    map: Option<Mmap>,
}

impl Prefix {
    pub fn new(file: Arc<File>) -> Self {
        Self { file, map: None }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Maps at least this many bytes.
    pub fn reach(&mut self, end: usize) -> io::Result<()> {
        let size = end.next_multiple_of(16 << 20);
        match &mut self.map {
            Some(map) if map.len() >= end => {}
            // SAFETY: the file is sealed against shrinking, callers read only what has been written,
            // and `&mut self` shows that nothing refers to the old mapping.
            Some(map) => unsafe { map.remap(size, RemapOptions::new().may_move(true)) }?,
            // SAFETY: as above.
            None => self.map = Some(unsafe { MmapOptions::new().len(size).map(&*self.file) }?),
        }
        Ok(())
    }

    /// Only the ranges that nobody is writing may be read.
    pub fn bytes(&self) -> &[u8] {
        self.map.as_deref().unwrap_or_default()
    }
}

/// Frees all pages of a memory file now, whoever else still has it open or mapped.
pub fn empty(file: &File) -> io::Result<()> {
    let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    // A page that the range covers only in part would stay.
    let size = (file.metadata()?.len() + 1).next_multiple_of(1 << 30);
    Ok(fallocate(file, mode, 0, size as i64)?)
}

/// A memory file for a [`Prefix`].
pub fn growing_file(label: &CStr) -> io::Result<File> {
    let file = memory_file(label)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
    Ok(file)
}
