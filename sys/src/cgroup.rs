//! The memory controller of this process's cgroup, in version 1 or 2.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::procfs;

#[derive(Clone, Debug)]
pub struct MemoryCgroup {
    mount: PathBuf,
    own: PathBuf,
    unified: bool,
}

impl MemoryCgroup {
    pub fn current() -> Option<Self> {
        Self::locate(&fs::read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
    }

    fn locate(membership: &str, root: &Path) -> Option<Self> {
        let entries =
            || membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let unified = root.join("cgroup.controllers").exists();
        let (mount, (_, path)) = if unified {
            (root.to_owned(), entries().find(|(controllers, _)| controllers.is_empty())?)
        } else {
            let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
            (root.join("memory"), entries().find(|(controllers, _)| has_memory(controllers))?)
        };
        // A container without a cgroup namespace is told its path on the host, but has its own
        // cgroup mounted at the top.
        let own = Some(mount.join(path.trim_start_matches('/'))).filter(|own| own.exists());
        Some(Self { own: own.unwrap_or_else(|| mount.clone()), mount, unified })
    }

    fn levels(&self) -> impl Iterator<Item = &Path> {
        self.own.ancestors().take_while(|level| level.starts_with(&self.mount))
    }

    /// The tightest limit in bytes, and the cgroup that sets it.
    fn tightest(&self) -> Option<(u64, &Path)> {
        let file = if self.unified { "memory.max" } else { "memory.limit_in_bytes" };
        let limits = self.levels().filter_map(|level| Some((number(&level.join(file))?, level)));
        // Version 1 writes "no limit" as a number near 2^63.
        limits.filter(|(limit, _)| *limit < 1 << 62).min()
    }

    pub fn limit(&self) -> Option<u64> {
        self.tightest().map(|(limit, _)| limit)
    }

    /// How many of this cgroup's processes the kernel has killed for lack of memory.
    pub fn oom_kills(&self) -> Option<u64> {
        let file = if self.unified { "memory.events" } else { "memory.oom_control" };
        self.levels().find_map(|level| total(&level.join(file), &["oom_kill"]))
    }

    /// Whether the kernel kills all of the cgroup when one process runs out of memory, as
    /// Kubernetes arranges on version 2.
    pub fn dies_as_a_group(&self) -> bool {
        self.levels().any(|level| number(&level.join("memory.oom.group")) == Some(1))
    }

    /// On version 2: the bytes that cannot be reclaimed without swap, and the limit on them.
    pub fn pressure(&self) -> Option<(u64, u64)> {
        let (limit, level) = self.tightest()?;
        Some((total(&level.join("memory.stat"), &["anon", "shmem"])?, limit))
    }
}

fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

fn total(file: &Path, keys: &[&str]) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    let values = pairs.filter(|(key, _)| keys.contains(key)).filter_map(|(_, n)| n.parse().ok());
    values.reduce(|sum: u64, value| sum + value)
}

/// The bytes of memory that this process may use.
pub fn memory_allowed() -> std::io::Result<u64> {
    let limit = MemoryCgroup::current().and_then(|cgroup| cgroup.limit());
    Ok(procfs::total_memory()?.min(limit.unwrap_or(u64::MAX)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn version_2_takes_the_limit_of_an_ancestor() {
        let root = tree(&[
            ("cgroup.controllers", "memory\n"),
            ("pod/memory.max", "1000\n"),
            ("pod/memory.stat", "anon 600\nfile 300\nshmem 100\nanon_thp 50\n"),
            ("pod/app/memory.max", "max\n"),
            ("pod/app/memory.oom.group", "1\n"),
            ("pod/app/memory.events", "oom 7\noom_kill 2\noom_group_kill 1\n"),
        ]);
        let cgroup = MemoryCgroup::locate("0::/pod/app\n", root.path()).unwrap();
        assert_eq!(cgroup.pressure(), Some((700, 1000)));
        assert_eq!(cgroup.oom_kills(), Some(2));
        assert!(cgroup.dies_as_a_group());
    }

    #[test]
    fn version_1_in_a_container_reads_the_top_of_the_mount() {
        let root = tree(&[
            ("memory/memory.limit_in_bytes", "4096\n"),
            ("memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n"),
        ]);
        let membership = "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/\n";
        let cgroup = MemoryCgroup::locate(membership, root.path()).unwrap();
        assert_eq!((cgroup.limit(), cgroup.oom_kills()), (Some(4096), Some(3)));
        assert!(!cgroup.dies_as_a_group());
    }
}
