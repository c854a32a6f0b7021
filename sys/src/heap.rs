//! How the C library's allocator treats freed memory.
#![allow(unsafe_code)]

/// Has the allocator keep up to 64 MiB of freed memory, which is the most that it would keep of its
/// own accord. A process that frees and takes the same megabytes again and again otherwise spends
/// more time on page faults than on its work. Settings in the environment are left to stand.
pub fn keep_freed_memory() {
    let settings = ["GLIBC_TUNABLES", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"];
    if settings.iter().any(|name| std::env::var_os(name).is_some()) {
        return;
    }
    #[cfg(target_env = "gnu")]
    // SAFETY: these calls only set limits.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
    }
}

/// Has all threads share two heaps. Many threads that live for one block each would otherwise take
/// fresh pages, and each heap would keep its own freed memory.
pub fn share_among_threads() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this call only sets a limit.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}
