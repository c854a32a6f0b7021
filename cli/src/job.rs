//! A command under a keeper, with its output passed on. Both `shardfeed run` and Python's
//! `shardfeed.run` drive one.

use std::{
    ffi::OsString,
    io::{self, PipeReader, Read},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::process::ExitStatusExt,
    },
    process::ExitStatus,
    time::{Duration, Instant},
};

use shardfeed_proto::channel::{KeeperEvent, KeeperRequest, keeper_event, keeper_request};
use shardfeed_server::keeper::{self, Keeper, WAKE_INTERVAL};
use shardfeed_sys::{
    channel::Channel,
    lines::{Splitter, Stream, prefix},
    private,
    process::readable,
};

use crate::Host;

const READ_SIZE: usize = 64 << 10;

/// How long output is still read after the keeper has gone, if something that it could not end
/// keeps writing.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

/// Takes the job's output.
pub type Console<'a> = &'a mut dyn FnMut(Stream, &[u8]);

pub struct Job {
    keeper: Keeper,
    lifeline: Channel,
    program: OsString,
    outputs: [Output; 2],
    code: Option<u8>,
}

struct Output {
    /// `None` once it has closed.
    pipe: Option<PipeReader>,
    stream: Stream,
    /// Without one, bytes are passed on as they come.
    label: Option<String>,
    splitter: Splitter,
}

impl Job {
    pub fn start(
        host: &Host,
        command: Vec<OsString>,
        environment: Vec<(OsString, OsString)>,
        label: Option<String>,
        grace: Duration,
    ) -> io::Result<Self> {
        let program = command.first().cloned().unwrap_or_default();
        let ((stdout, their_stdout), (stderr, their_stderr)) = (io::pipe()?, io::pipe()?);
        for pipe in [&stdout, &stderr] {
            private::mark(pipe);
        }
        let stdio = [None, Some(their_stdout.as_fd()), Some(their_stderr.as_fd())];
        let job = keeper::Job { command, environment, grace, ..keeper::Job::default() };
        let (keeper, lifeline) = Keeper::spawn(&host.keeper(), job, stdio)?;
        let outputs = [(stdout, Stream::Stdout), (stderr, Stream::Stderr)].map(|(pipe, stream)| {
            Output { pipe: Some(pipe), stream, label: label.clone(), splitter: Splitter::default() }
        });
        Ok(Self { keeper, lifeline, program, outputs, code: None })
    }

    /// Sends a signal to the command's process group.
    pub fn signal(&mut self, signal: i32) {
        let request = KeeperRequest { kind: Some(keeper_request::Kind::Signal(signal)) };
        // If the keeper has gone, so has the command.
        let _ = self.lifeline.send(&request, Vec::new());
    }

    /// Has the keeper end the command and all that it started.
    pub fn end(&self) {
        self.lifeline.hang_up();
    }

    /// Waits until something happens, to the job or to one of `others`, or for a moment. Returns
    /// whether the job is still going.
    pub fn step(
        &mut self,
        others: [Option<BorrowedFd<'_>>; 2],
        timeout: Option<Duration>,
        console: Console<'_>,
    ) -> io::Result<bool> {
        self.keeper.wake();
        // The rest of a long command. If the keeper has gone, that shows below.
        let _ = self.lifeline.flush();
        let [stdout, stderr] =
            self.outputs.each_ref().map(|output| output.pipe.as_ref().map(AsFd::as_fd));
        let watched = [stdout, stderr, Some(self.lifeline.as_fd()), others[0], others[1]];
        let ready = readable(watched, timeout.or(Some(WAKE_INTERVAL)))?;
        // Asked first, so that its last messages are read below.
        let alive = !self.keeper.handle.ends_within(Duration::ZERO);
        for (output, _) in self.outputs.iter_mut().zip(ready).filter(|(_, ready)| *ready) {
            output.forward(console);
        }
        loop {
            match self.lifeline.try_receive::<KeeperEvent>() {
                Ok(Some(event)) => self.hear(event, console),
                Ok(None) => return Ok(alive),
                Err(_) => return Ok(false),
            }
        }
    }

    fn hear(&mut self, event: KeeperEvent, console: Console<'_>) {
        let mut say =
            |text: String| console(Stream::Stderr, format!("shardfeed: {text}\n").as_bytes());
        match event.kind {
            Some(keeper_event::Kind::Exited(status)) => {
                self.code = Some(code(ExitStatus::from_raw(status)))
            }
            Some(keeper_event::Kind::NotStarted(errno)) => {
                say(format!(
                    "cannot run {:?}: {}",
                    self.program,
                    io::Error::from_raw_os_error(errno)
                ));
                self.code = Some(if errno == libc::ENOENT { 127 } else { 126 });
            }
            Some(keeper_event::Kind::Unkillable(pid)) => {
                say(format!("SIGKILL has not ended pid {pid}"))
            }
            Some(keeper_event::Kind::Started(_)) | None => {}
        }
    }

    /// Returns the exit code as a shell would give it, once nothing of the job is left. For
    /// `sole_child`, see [`Keeper::finish`].
    pub fn finish(mut self, sole_child: bool, console: Console<'_>) -> u8 {
        self.end();
        let kept = self.keeper.finish(sole_child);
        let deadline = Instant::now() + LAST_OUTPUT;
        for output in &mut self.outputs {
            while output.has_more() && Instant::now() < deadline {
                output.forward(console);
            }
            output.close(console);
        }
        self.code.unwrap_or_else(|| {
            console(Stream::Stderr, b"shardfeed: the keeper died, so the command was ended\n");
            kept.map_or(1, code).max(1)
        })
    }
}

/// As a shell would give it.
pub(crate) fn code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

impl Output {
    fn has_more(&self) -> bool {
        let pipe = self.pipe.as_ref().map(AsFd::as_fd);
        matches!(readable([pipe], Some(Duration::ZERO)), Ok([true]))
    }

    fn forward(&mut self, console: Console<'_>) {
        let mut bytes = [0; READ_SIZE];
        let Some(Ok(count @ 1..)) = self.pipe.as_mut().map(|pipe| pipe.read(&mut bytes)) else {
            return self.close(console);
        };
        let Some(label) = &self.label else { return console(self.stream, &bytes[..count]) };
        let (prefix, mut text) = (prefix(label, self.stream), String::new());
        self.splitter.feed(&bytes[..count], |line| text.extend([&prefix, &line, "\n"]));
        console(self.stream, text.as_bytes());
    }

    fn close(&mut self, console: Console<'_>) {
        if let (Some(_), Some(label), Some(line)) =
            (self.pipe.take(), &self.label, self.splitter.unfinished())
        {
            console(self.stream, format!("{}{line}\n", prefix(label, self.stream)).as_bytes());
        }
    }
}
