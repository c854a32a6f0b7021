//! A log that nobody waits for: a bounded queue, and a thread that writes it out. What does not fit
//! is dropped and counted.

use std::{
    collections::VecDeque,
    io,
    os::fd::AsFd,
    sync::{Arc, Condvar, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};

use crate::lines::Stream;

/// The bytes that may wait. Children's output gets only half, so that it cannot crowd out our own.
const CAPACITY: usize = 1 << 20;
/// A log whose oldest line has waited this long is behind, and nobody waits for it any more.
const PATIENCE: Duration = Duration::from_secs(2);
/// How often a log that stays behind says what it has dropped.
const NOTICE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// Whole lines of our own.
    Own(Arc<str>),
    /// Whole, labelled lines that a child has printed.
    Printed(Stream, Arc<str>),
    /// Says that lines were dropped, and how many.
    Notice(String),
}

impl Entry {
    fn text(&self) -> &str {
        match self {
            Self::Own(text) | Self::Printed(_, text) => text,
            Self::Notice(text) => text,
        }
    }
}

type Write = Box<dyn Fn(&Entry) -> io::Result<()> + Send + Sync>;

#[derive(Clone)]
pub struct Log(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    filled: Condvar,
    write: Write,
    linger: Duration,
}

#[derive(Default)]
struct Queue {
    /// Each with the time when it came. The first stays here while it is being written.
    entries: VecDeque<(Entry, Instant)>,
    bytes: usize,
    dropped: u64,
    /// How many of the dropped lines a notice has told of.
    told: u64,
    has_writer: bool,
}

impl Queue {
    fn is_moving(&self) -> bool {
        self.entries.front().is_some_and(|(_, since)| since.elapsed() < PATIENCE)
    }

    fn count_as_dropped(&mut self, entry: &Entry) {
        self.dropped += entry.text().lines().count() as u64;
    }
}

impl Log {
    /// `write` may block for ever. Its thread starts when there is something to write, and ends
    /// after `linger` with nothing.
    pub fn new(
        linger: Duration,
        write: impl Fn(&Entry) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let write = Box::new(write);
        Self(Arc::new(Shared { queue: Mutex::default(), filled: Condvar::new(), write, linger }))
    }

    pub fn add_own(&self, lines: &str) {
        self.add(self.0.queue(), Entry::Own(lines.into()), CAPACITY);
    }

    /// Returns false if the queue is full but moving, so that the caller may try again shortly.
    #[must_use]
    pub fn offer_printed(&self, stream: Stream, lines: &str) -> bool {
        let queue = self.0.queue();
        if queue.bytes >= CAPACITY / 2 && queue.is_moving() {
            return false;
        }
        self.add(queue, Entry::Printed(stream, lines.into()), CAPACITY / 2);
        true
    }

    /// The number of lines that did not fit, or could not be written.
    pub fn dropped(&self) -> u64 {
        self.0.queue().dropped
    }

    /// Whether lines are left to write that are worth waiting for. It turns false within 2 s of the
    /// last line.
    pub fn is_writing(&self) -> bool {
        self.0.queue().is_moving()
    }

    fn add(&self, mut queue: MutexGuard<'_, Queue>, entry: Entry, limit: usize) {
        if queue.bytes < limit {
            queue.bytes += entry.text().len();
            queue.entries.push_back((entry, Instant::now()));
            self.0.filled.notify_one();
        } else {
            queue.count_as_dropped(&entry);
        }
        if !queue.has_writer {
            let shared = self.0.clone();
            let writer = thread::Builder::new().name("shardfeed-log".into());
            // If no thread can be made now, the next line tries again.
            queue.has_writer = writer.spawn(move || shared.write_all()).is_ok();
        }
    }
}

impl Shared {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap()
    }

    fn write_all(&self) {
        let mut next_notice = Instant::now();
        while let Some(entry) = self.next() {
            let written = (self.write)(&entry).is_ok();
            let is_last = self.queue().entries.len() == 1;
            if written && (is_last || Instant::now() >= next_notice) {
                self.tell_of_dropped();
                next_notice = Instant::now() + NOTICE_INTERVAL;
            }
            let mut queue = self.queue();
            queue.entries.pop_front();
            queue.bytes -= entry.text().len();
            if !written {
                queue.count_as_dropped(&entry);
            }
        }
    }

    fn next(&self) -> Option<Entry> {
        let is_empty = |queue: &mut Queue| queue.entries.is_empty();
        let (mut queue, _) =
            self.filled.wait_timeout_while(self.queue(), self.linger, is_empty).unwrap();
        queue.has_writer = !queue.entries.is_empty();
        queue.entries.front().map(|(entry, _)| entry.clone())
    }

    fn tell_of_dropped(&self) {
        let queue = self.queue();
        let count = queue.dropped - queue.told;
        drop(queue);
        if count == 0 {
            return;
        }
        let notice = format!("dropped {count} lines, because the log was not read fast enough");
        if (self.write)(&Entry::Notice(notice)).is_ok() {
            self.queue().told += count;
        }
    }
}

/// Writes to our stdout or stderr without the standard library's lock. A blocked writer would hold
/// that lock at the exit, and a forked child would inherit it in the locked state.
pub fn print(stream: Stream, text: &str) -> io::Result<()> {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let target = if stream == Stream::Stdout { stdout.as_fd() } else { stderr.as_fd() };
    let mut rest = text.as_bytes();
    while !rest.is_empty() {
        match nix::unistd::write(target, rest) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => rest = &rest[count..],
            Err(Errno::EINTR) => {}
            // Another process that shares the file has made it non-blocking.
            Err(Errno::EAGAIN) => {
                let _ = poll(&mut [PollFd::new(target, PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn each_line_is_written_or_told_of_and_our_own_come_first() {
        let (sender, written) = mpsc::sync_channel(0);
        let write = move |entry: &Entry| sender.send(entry.clone()).map_err(io::Error::other);
        let log = Log::new(Duration::ZERO, write);
        let line = "x".repeat(1023) + "\n";
        for _ in 0..2000 {
            while !log.offer_printed(Stream::Stdout, &line) {
                thread::sleep(Duration::from_millis(10));
            }
        }
        log.add_own("ours\n");
        assert_eq!(log.dropped(), 2000 - 512);
        drop(log);

        let entries: Vec<_> = written.iter().collect();
        let notice = "dropped 1488 lines, because the log was not read fast enough";
        assert_eq!(entries[1], Entry::Notice(notice.into()));
        assert_eq!(entries[513..], [Entry::Own("ours\n".into())]);
    }
}
