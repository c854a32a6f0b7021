//! Forwards what a pool's processes print, and remembers how each one's stderr ended.

use std::{
    collections::VecDeque,
    io,
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
    time::Duration,
};

use shardfeed_proto::text::clip;
use shardfeed_sys::{
    lines::{Splitter, Stream, prefix},
    log::Log,
    private,
};
use tokio::{net::unix::pipe, sync::mpsc, task::JoinHandle, time::sleep};

const READ_SIZE: usize = 4 << 10;
const TAIL_LINES: usize = 12;
const TAIL_LINE_BYTES: usize = 300;

/// How long to wait for a dead process's last words. Its pipe closes at once, unless a child of its
/// own holds it open.
const LAST_WORDS: Duration = Duration::from_millis(50);

/// How soon a log that is busy is looked at again.
const RETRY: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct Forwarder {
    log: Log,
    /// Nothing is sent: the channel closes with the last forwarder.
    _alive: mpsc::Sender<()>,
}

#[derive(Default)]
struct Lines {
    splitter: Splitter,
    last: VecDeque<String>,
}

/// The end of one process's stderr.
pub struct Tail {
    lines: Arc<Mutex<Lines>>,
    reader: JoinHandle<()>,
}

impl Forwarder {
    /// The future ends once every forwarder and pipe is gone and all lines are written.
    pub fn start(log: Log) -> (Self, impl Future<Output = ()> + use<>) {
        let (alive, mut gone) = mpsc::channel(1);
        let forwarder = Self { log: log.clone(), _alive: alive };
        let written = async move {
            gone.recv().await;
            while log.is_writing() {
                sleep(RETRY).await;
            }
        };
        (forwarder, written)
    }

    /// The stdout and stderr for a new process.
    pub fn capture(&self, label: &str) -> io::Result<([OwnedFd; 2], Tail)> {
        let (stdout, _) = self.pipe(label, Stream::Stdout)?;
        let (stderr, tail) = self.pipe(label, Stream::Stderr)?;
        Ok(([stdout, stderr], tail))
    }

    fn pipe(&self, label: &str, stream: Stream) -> io::Result<(OwnedFd, Tail)> {
        let (writing, reading) = pipe::pipe()?;
        private::mark(&writing);
        private::mark(&reading);
        let lines = Arc::<Mutex<Lines>>::default();
        let reader =
            tokio::spawn(self.clone().forward(reading, label.into(), stream, lines.clone()));
        Ok((writing.into_blocking_fd()?, Tail { lines, reader }))
    }

    async fn forward(
        self,
        pipe: pipe::Receiver,
        label: String,
        stream: Stream,
        lines: Arc<Mutex<Lines>>,
    ) {
        let mut bytes = vec![0; READ_SIZE];
        while pipe.readable().await.is_ok() {
            let text = match pipe.try_read(&mut bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Ok(0) | Err(_) => break,
                Ok(count) => lines.lock().unwrap().feed(&bytes[..count], &prefix(&label, stream)),
            };
            self.pass_on(stream, &text).await;
        }
        let unfinished = lines.lock().unwrap().splitter.unfinished();
        if let Some(line) = unfinished {
            self.pass_on(stream, &format!("{}{line}\n", prefix(&label, stream))).await;
        }
    }

    /// A process that prints faster than the log is written waits, unless the log is far behind.
    async fn pass_on(&self, stream: Stream, lines: &str) {
        while !lines.is_empty() && !self.log.offer_printed(stream, lines) {
            sleep(RETRY).await;
        }
        // Reading a pipe that is never empty would not let other tasks run.
        tokio::task::coop::consume_budget().await;
    }
}

impl Lines {
    fn feed(&mut self, bytes: &[u8], prefix: &str) -> String {
        let mut text = String::new();
        self.splitter.feed(bytes, |line| {
            text.extend([prefix, &line, "\n"]);
            if self.last.len() == TAIL_LINES {
                self.last.pop_front();
            }
            self.last.push_back(line);
        });
        text
    }
}

impl Tail {
    /// The last lines of a process that has ended. Call it once.
    pub async fn last_words(&mut self) -> String {
        let _ = tokio::time::timeout(LAST_WORDS, &mut self.reader).await;
        let lines = self.lines.lock().unwrap();
        let mut last: Vec<_> =
            lines.last.iter().cloned().chain(lines.splitter.unfinished()).collect();
        last.iter_mut().for_each(|line| clip(line, TAIL_LINE_BYTES));
        last.join("\n").trim_matches('\n').to_owned()
    }
}
