//! The thread that a loader's network traffic runs on, and what a fork does to it.

use std::{
    io, process,
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::Duration,
};

use tokio::{runtime, sync::oneshot, task::AbortHandle};

use crate::{
    Error, Warning, Watch,
    watch::{SLICE, tell},
};

/// A value that only the process that made it may use or drop. A forked child has a copy of its
/// locks, in whatever state they were, but none of the threads that would release them.
#[derive(Debug)]
pub struct ProcessLocal<T> {
    value: Option<T>,
    pid: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), pid: process::id() }
    }

    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.pid == process::id())
    }

    pub fn get_mut(&mut self) -> Option<&mut T> {
        self.value.as_mut().filter(|_| self.pid == process::id())
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.get().is_none() {
            std::mem::forget(self.value.take());
        }
    }
}

/// A runtime on a thread that ends when this is dropped.
#[derive(Debug)]
pub struct Background {
    runtime: runtime::Handle,
    stop: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Background {
    pub fn start() -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel::<()>();
        let thread = thread::Builder::new().name("shardfeed-net".into()).spawn(move || {
            let _ = runtime.block_on(stopped);
            // A name lookup cannot be cancelled, and is not waited for.
            runtime.shutdown_background();
        })?;
        Ok(Self { runtime: handle, stop: Some((stop, thread)) })
    }

    pub fn spawn<T: Send + 'static, F>(&self, work: impl FnOnce(Reporter<T>) -> F) -> Task<T>
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let (sender, events) = mpsc::channel();
        let work = work(Reporter(sender.clone()));
        let task = self.runtime.spawn(async move {
            if let Err(error) = work.await {
                let _ = sender.send(Err(error));
            }
        });
        Task { events, abort: task.abort_handle() }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.stop.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

pub enum Event<T> {
    Item(T),
    Warning(Warning),
}

/// A background task's way to the thread that waits for it. If nobody does, it is about to be aborted.
pub struct Reporter<T>(mpsc::Sender<Result<Event<T>, Error>>);

impl<T> Reporter<T> {
    pub fn send(&self, item: T) {
        let _ = self.0.send(Ok(Event::Item(item)));
    }

    pub fn warn(&self, warning: Warning) {
        let _ = self.0.send(Ok(Event::Warning(warning)));
    }
}

/// Aborted when dropped.
#[derive(Debug)]
pub struct Task<T> {
    events: mpsc::Receiver<Result<Event<T>, Error>>,
    abort: AbortHandle,
}

impl<T> Task<T> {
    pub fn next(&self, watch: Watch<'_>) -> Result<T, Error> {
        loop {
            match self.poll(SLICE)? {
                Some(Event::Item(item)) => return Ok(item),
                Some(Event::Warning(warning)) => tell(watch, Some(&warning))?,
                None => tell(watch, None)?,
            }
        }
    }

    /// `None` after a wait of `timeout`.
    pub fn poll(&self, timeout: Duration) -> Result<Option<Event<T>>, Error> {
        match self.events.recv_timeout(timeout) {
            Ok(event) => event.map(Some),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(closed()),
        }
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.abort.abort();
    }
}

pub fn closed() -> Error {
    Error::Other("the loader is closed".into())
}
