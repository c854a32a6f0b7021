//! A coordinator inside the trainer's process, on a thread of its own.

use std::{
    env,
    ffi::OsString,
    fmt, io,
    num::NonZero,
    sync::{Mutex, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use pyo3::prelude::*;
use shardfeed_cli::settings::{DEFAULT_GRACE, default_buffer};
use shardfeed_client::{
    Error,
    local::{ProcessLocal, closed},
};
use shardfeed_server::{
    Config, Coordinator, DatasetConfig, HostRequest, Inheritance, Pickled, Template, keeper::Keeper,
};
use shardfeed_sys::{
    lines::Stream,
    log::{Entry, Log, print},
    seccomp,
};
use tokio::{runtime, sync::oneshot};

use crate::source::PythonFactory;

/// How long the thread that writes the workers' output waits for more.
const LOG_LINGER: Duration = Duration::from_millis(200);

pub struct Embedded {
    dataset: DatasetConfig,
    heritage: Option<Heritage>,
    keeper: Vec<OsString>,
    state: Mutex<State>,
}

/// For a template that is a fork of this process.
#[derive(FromPyObject)]
pub struct Heritage {
    recipe: Py<PyAny>,
    /// Returns the source from which a new program can build the same, or `None`.
    to_source: Py<PyAny>,
}

enum State {
    Unused,
    /// In a forked child this counts as unused.
    Running(ProcessLocal<Running>),
    Closed,
}

impl State {
    fn running(&self) -> Option<&Running> {
        if let Self::Running(running) = self { running.get() } else { None }
    }
}

/// When it is dropped, the thread ends the pool and then itself.
struct Running {
    coordinator: Coordinator,
    requests: mpsc::Receiver<HostRequest>,
    stop: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl fmt::Debug for Embedded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedded").field("dataset", &self.dataset.name).finish_non_exhaustive()
    }
}

/// The log of all loaders in this process, so that a stream that nobody reads blocks one thread,
/// and not one for each loader.
fn log() -> Log {
    static LOG: Mutex<Option<ProcessLocal<Log>>> = Mutex::new(None);
    let new = || {
        Log::new(LOG_LINGER, |entry| match entry {
            Entry::Printed(stream, lines) => print(*stream, lines),
            Entry::Own(lines) => print(Stream::Stderr, lines),
            Entry::Notice(message) => print(Stream::Stderr, &format!("shardfeed: {message}\n")),
        })
    };
    // A fork may have copied the lock in the locked state.
    let Ok(mut shared) = LOG.try_lock() else { return new() };
    let log = shared.as_ref().and_then(ProcessLocal::get).cloned().unwrap_or_else(new);
    *shared = Some(ProcessLocal::new(log.clone()));
    log
}

/// The kernel's ids of Python's threads, but for this one.
fn other_threads(py: Python<'_>) -> PyResult<Vec<u32>> {
    let threading = py.import("threading")?;
    let own: u32 = threading.call_method0("get_native_id")?.extract()?;
    let mut ids = Vec::new();
    for thread in threading.call_method0("enumerate")?.try_iter()? {
        let id: Option<u32> = thread?.getattr("native_id")?.extract()?;
        ids.extend(id.filter(|&id| id != own));
    }
    Ok(ids)
}

/// The trainers on this machine, as torchrun tells them. Each has a service of its own.
fn ranks_here() -> u64 {
    let count = env::var("LOCAL_WORLD_SIZE").ok().and_then(|count| count.parse().ok());
    count.map_or(1, NonZero::<u64>::get)
}

impl Embedded {
    pub fn new(dataset: DatasetConfig, heritage: Option<Heritage>, keeper: Vec<OsString>) -> Self {
        Self { dataset, heritage, keeper, state: Mutex::new(State::Unused) }
    }

    fn start(&self) -> io::Result<Running> {
        let (asking, requests) = mpsc::channel();
        let mut dataset = self.dataset.clone();
        if self.heritage.is_some() {
            dataset.template = Template::Fork(asking);
        }
        let config = Config {
            buffer: default_buffer().map_err(io::Error::other)? / ranks_here(),
            grace: DEFAULT_GRACE,
            keeper: self.keeper.clone(),
            output: log(),
            pickles: true,
        };
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let coordinator = {
            let _entered = runtime.enter();
            Coordinator::start(config, vec![dataset])
        };
        let ((stop, stopped), own) = (oneshot::channel(), coordinator.clone());
        let thread = thread::Builder::new().name("shardfeed".into()).spawn(move || {
            let _ = runtime.block_on(stopped);
            runtime.block_on(own.stop());
        })?;
        Ok(Running { coordinator, requests, stop: Some((stop, thread)) })
    }

    /// The coordinator, started if need be. If its pool is waiting for a fork, that is done here, on
    /// a thread that Python knows. Call it without the interpreter lock.
    pub fn tend(&self) -> Result<Coordinator, Error> {
        let mut state = self.state.lock().unwrap();
        if !matches!(*state, State::Closed) && state.running().is_none() {
            let running = self.start().map_err(|e| {
                Error::Other(seccomp::explain(format!("cannot start workers: {e}")))
            })?;
            *state = State::Running(ProcessLocal::new(running));
        }
        let running = state.running().ok_or_else(closed)?;
        let (coordinator, wanted) = (running.coordinator.clone(), running.requests.try_recv());
        drop(state);
        match (wanted, &self.heritage) {
            (Ok(HostRequest::Fork(request)), Some(heritage)) => self.fork(request, heritage),
            (Ok(HostRequest::Pickle(reply)), Some(heritage)) => {
                drop(reply.send(self.pickle(heritage)))
            }
            _ => {}
        }
        Ok(coordinator)
    }

    fn fork(
        &self,
        Inheritance { lifeline, control, output, reply }: Inheritance,
        heritage: &Heritage,
    ) {
        let recipe = Some(Python::attach(|py| heritage.recipe.clone_ref(py)));
        let threads = Python::attach(other_threads).unwrap_or_default();
        let factory = &mut PythonFactory { recipe };
        let forked = shardfeed_worker::embedded::start(
            &self.keeper,
            lifeline,
            control,
            output,
            &threads,
            factory,
        );
        // If it was closed meanwhile, the keeper finds its lifeline shut, and is reaped here.
        if let Err(Ok(pid)) = reply.send(forked) {
            Keeper::abandon(pid);
        }
    }

    fn pickle(&self, heritage: &Heritage) -> Option<Pickled> {
        let Template::Command(command) = self.dataset.template.clone() else { return None };
        let source = Python::attach(|py| heritage.to_source.call0(py).ok()?.extract(py).ok())?;
        Some(Pickled { source, command })
    }

    /// The number of workers, and whether each builds its own dataset. `None` unless it is running.
    pub fn pool(&self) -> Option<(usize, bool)> {
        let spawns = self.state.lock().unwrap().running()?.coordinator.spawns();
        Some((self.dataset.options.workers.get(), spawns))
    }

    pub fn stop(&self, wait: bool) {
        let state = std::mem::replace(&mut *self.state.lock().unwrap(), State::Closed);
        if let State::Running(mut running) = state
            && let Some((stop, thread)) = running.get_mut().and_then(|running| running.stop.take())
        {
            drop(stop);
            if wait {
                let _ = thread.join();
            }
        }
    }

    /// Sleeps until a read that this thread has polled has something, or at most this long.
    pub fn park(&self, timeout: Duration) -> Result<(), Error> {
        self.tend().map(|_| thread::park_timeout(timeout))
    }
}
