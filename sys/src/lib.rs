//! The Linux interfaces that both ends of a pool use: sockets that carry descriptors, shared
//! memory, pidfds, `/proc` and cgroups.
//!
//! Nothing here uses an async runtime or a global lock, so all of it is safe to call after a fork.

pub mod cgroup;
pub mod channel;
pub mod fork;
pub mod heap;
pub mod helper;
pub mod lines;
pub mod log;
pub mod mapped;
pub mod pages;
pub mod preempt;
pub mod private;
pub mod process;
pub mod procfs;
pub mod seccomp;
pub mod shared;
pub mod slot;
pub mod socket;
pub mod socket_file;
pub mod spawn;
pub mod stopped;
pub mod sweep;
pub mod ticks;
