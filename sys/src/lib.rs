//! The Linux interfaces that both ends of a pool use: sockets that carry descriptors, shared
//! memory, pidfds, `/proc` and cgroups.
//!
//! Nothing here uses an async runtime or a logger, so all of it is safe to call after a fork.

pub mod cgroup;
pub mod channel;
pub mod fork;
pub mod heap;
pub mod lines;
pub mod mapped;
pub mod pages;
pub mod process;
pub mod procfs;
pub mod shared;
pub mod slot;
pub mod socket_file;
pub mod sweep;
