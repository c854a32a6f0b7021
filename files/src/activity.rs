//! Signs of life from long reads, so that a slow one can be told from one that hangs.
//!
//! They are counted for the whole process. The read runs on a thread of its own, while the thread that
//! waits for it passes them on.

use std::{
    io, mem,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use shardfeed_sys::slot::{Activity, Position, Slot};

use crate::{
    cache,
    error::{Error, Result},
    panics::catching_bugs,
};

const INTERVAL: Duration = Duration::from_millis(100);
/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;
const MOST_WARNINGS: usize = 8;

static STEPS: AtomicU64 = AtomicU64::new(0);
static SCANNED: AtomicU64 = AtomicU64::new(0);
static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());
static SLOT: OnceLock<Slot> = OnceLock::new();

/// Says that a read is still getting somewhere.
#[derive(Default, Deserialize, Serialize)]
pub struct Heartbeat {
    /// The bytes of files that it has gone through since the wait began.
    pub bytes: u64,
    pub warnings: Vec<String>,
}

/// An error ends the wait.
pub type Listener<'a> = &'a mut dyn FnMut(Heartbeat) -> Result<()>;

/// Bytes have come, or a wait has begun that will end by itself.
pub fn step() {
    STEPS.fetch_add(1, Relaxed);
    cache::renew_claims();
}

pub fn scanned(bytes: u64) {
    SCANNED.fetch_add(bytes, Relaxed);
    step();
}

/// From now on the parent of this process can see which row it is at, even after its death.
pub fn show_rows_in(slot: Slot) {
    let _ = SLOT.set(slot);
}

/// The row of a file that is about to be tokenised, or `None` once that is over.
pub fn at_row(row: Option<u64>) {
    let position = |row: u64| Position {
        task: (row >> u16::BITS) as u32,
        activity: Activity::Sample((row as u16).into()),
    };
    if let Some(slot) = SLOT.get() {
        slot.set_position(row.map(position));
    }
    step();
}

pub fn row_in(slot: &Slot) -> Option<u64> {
    let Position { task, activity: Activity::Sample(rest) } = slot.position()? else { return None };
    Some(u64::from(task) << u16::BITS | u64::from(rest))
}

pub fn warn(text: String) {
    // After a fork, the thread that holds the lock may be gone.
    if let Ok(mut warnings) = WARNINGS.try_lock()
        && warnings.len() < MOST_WARNINGS
    {
        warnings.push(text);
    }
}

/// What reads in this process have had to say since the last call.
fn take_warnings() -> Vec<String> {
    WARNINGS.try_lock().map(|mut warnings| mem::take(&mut *warnings)).unwrap_or_default()
}

fn builder() -> thread::Builder {
    thread::Builder::new().name("shardfeed-read".into()).stack_size(STACK_BYTES)
}

fn no_thread(error: io::Error) -> Error {
    Error::Unreachable(format!("cannot start a thread: {error}"))
}

/// A job on a thread of its own. If this is dropped, the job runs on unheard.
pub struct Running<T>(Receiver<Result<T>>, JoinHandle<()>);

impl<T: Send + 'static> Running<T> {
    pub fn start(job: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let thread = builder().spawn(move || drop(sender.send(catching_bugs(job).flatten())));
        Ok(Self(receiver, thread.map_err(no_thread)?))
    }

    /// Unless the listener ends the wait, the thread is gone afterwards, so that a fork is safe.
    pub fn wait(self, listener: Listener<'_>) -> Result<T> {
        let result = listen(&self.0, listener)?;
        let _ = self.1.join();
        result
    }
}

/// Does a job that borrows, and so cannot be left behind.
pub fn watch<T: Send>(job: impl FnOnce() -> Result<T> + Send, listener: Listener<'_>) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        let job = move || drop(sender.send(catching_bugs(job).flatten()));
        builder().spawn_scoped(scope, job).map_err(no_thread)?;
        listen(&receiver, listener)?
    })
}

fn listen<T>(receiver: &Receiver<T>, listener: Listener<'_>) -> Result<T> {
    let (mut steps, start) = (STEPS.load(Relaxed), SCANNED.load(Relaxed));
    loop {
        let answer = receiver.recv_timeout(INTERVAL);
        let warnings = take_warnings();
        let has_moved = mem::replace(&mut steps, STEPS.load(Relaxed)) != steps;
        if (has_moved && answer.is_err()) || !warnings.is_empty() {
            listener(Heartbeat { bytes: SCANNED.load(Relaxed) - start, warnings })?;
        }
        match answer {
            Ok(result) => return Ok(result),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => unreachable!("a job's panic is caught"),
        }
    }
}
