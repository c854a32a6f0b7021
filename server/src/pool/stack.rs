//! The Python stacks that `faulthandler` writes, as the frames a user cares about.

use std::{
    fs::File,
    io,
    os::{fd::OwnedFd, unix::fs::FileExt},
};

use shardfeed_proto::text::clip;
use shardfeed_sys::{lines::printable, private, shared::memory_file};

const MAX_DUMP: u64 = 1 << 20;
const MAX_STACK: usize = 8 << 10;

/// The modules from which templates start. Beyond their frames is the trainer, if anything.
const FORKING: [&str; 4] = [
    "_worker/template.py",
    "_loader/load.py",
    "_loader/loader.py",
    "_dataloader/worker_iterator.py",
];

/// The file that one process writes its stacks to.
pub struct StackFile {
    file: File,
    read: u64,
}

impl StackFile {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = memory_file(c"shardfeed-stack")?;
        private::mark(&file);
        let theirs = file.try_clone()?.into();
        Ok((Self { file, read: 0 }, theirs))
    }

    /// The last stack written since the previous call. Empty if there is none.
    pub fn take(&mut self) -> String {
        let end = self.file.metadata().map_or(0, |metadata| metadata.len());
        let start = self.read.clamp(end.saturating_sub(MAX_DUMP), end);
        let mut dump = vec![0; (end - start) as usize];
        self.read = end;
        match self.file.read_exact_at(&mut dump, start) {
            Ok(()) => frames(&String::from_utf8_lossy(&dump)),
            Err(_) => String::new(),
        }
    }
}

/// Picks the thread that crashed, or else the main thread, which is listed last.
fn frames(dump: &str) -> String {
    let (dump, fatal) = match dump.rsplit_once("Fatal Python error") {
        Some((_, last)) => (last, true),
        None => (dump, false),
    };
    let threads = || dump.split("\n\n").filter(|thread| thread.contains("\n  File \""));
    let crashed = threads().find(|thread| fatal && thread.starts_with("Current thread"));
    let thread = crashed.or_else(|| threads().last()).unwrap_or_default();

    let frames = thread.lines().filter_map(|line| {
        let (path, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
        let (number, function) = rest.split_once(" in ")?;
        Some(format!("File \"{path}\", line {number}, in {function}"))
    });
    let ours = |frame: &String| frame.contains("/shardfeed/_");
    let forks =
        |frame: &String| FORKING.iter().any(|file| frame.contains(&format!("/shardfeed/{file}")));
    let mut frames: Vec<_> = frames.rev().collect();
    frames.drain(..frames.iter().rposition(forks).unwrap_or(0));
    frames.retain(|frame| !ours(frame) && !frame.starts_with("File \"<frozen "));
    let mut stack = printable(&frames.join("\n"));
    clip(&mut stack, MAX_STACK);
    stack
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREADS: &str = r#"Current thread 0x00007f01 (most recent call first):
  File "/app/video.py", line 12 in decode
  File "/usr/lib/python3.11/threading.py", line 982 in run

Thread 0x00007f02 (most recent call first):
  File "/app/wait.py", line 3 in wait
  File "/app/data.py", line 41 in __getitem__
  File "/env/site-packages/shardfeed/_worker/template.py", line 9 in main
  File "<frozen runpy>", line 88 in _run_code
"#;

    #[test]
    fn a_hang_shows_the_main_thread_without_our_frames() {
        let expected = "File \"/app/data.py\", line 41, in __getitem__\n\
                        File \"/app/wait.py\", line 3, in wait";
        assert_eq!(frames(THREADS), expected);
    }

    #[test]
    fn a_crash_shows_the_thread_that_crashed() {
        let dump = format!("Fatal Python error: Aborted\n\n{THREADS}\nExtension modules: numpy\n");
        assert!(frames(&dump).ends_with("line 12, in decode"));
    }
}
