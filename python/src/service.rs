//! A coordinator inside the trainer's process, on a thread of its own.

use std::{
    env,
    ffi::OsString,
    fmt, io,
    num::NonZero,
    os::fd::AsFd,
    sync::{Arc, Mutex, mpsc},
    task::{Context, Poll, Wake, Waker},
    thread::{self, JoinHandle, Thread},
    time::Duration,
};

use pyo3::{exceptions::PyValueError, prelude::*};
use shardfeed_cli::{
    Host,
    settings::{DEFAULT_GRACE, DatasetSettings, default_buffer},
};
use shardfeed_client::{
    Error,
    local::{self, ProcessLocal, Recycler, Responses, closed},
};
use shardfeed_proto::v1::{
    DatasetState, DeathId, DescribeRequest, DescribeResponse, ReadRequest, Worker,
    read_response::Kind,
};
use shardfeed_server::{Config, Coordinator, DatasetConfig, Inheritance, Read, Refusal, Template};
use shardfeed_sys::lines::Stream;
use tokio::{runtime, sync::oneshot};

use crate::{
    errors::{blocking, exception},
    source::PythonFactory,
};

/// The index, pid and host of each.
pub type Workers = Vec<(u32, u32, String)>;

pub fn workers(described: Vec<Worker>) -> Workers {
    described.into_iter().map(|worker| (worker.index, worker.pid, worker.host)).collect()
}

#[pyclass(frozen, module = "shardfeed._native")]
pub struct Service(pub Arc<Embedded>);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Arguments {
    name: String,
    /// The dataset's options, as JSON.
    settings: String,
    /// A source and the command that builds it, or else a recipe for a fork of this process.
    source: String,
    command: Vec<OsString>,
    recipe: Option<Py<PyAny>>,
    pinned: bool,
    relaunch: Vec<OsString>,
}

#[pymethods]
impl Service {
    /// Nothing is started until it is used.
    #[new]
    fn new(arguments: Arguments) -> PyResult<Self> {
        let Arguments { name, settings, source, command, recipe, pinned, relaunch } = arguments;
        let invalid = |error: String| PyValueError::new_err(error);
        let options = DatasetSettings::from_json(&settings).and_then(DatasetSettings::into_options);
        let options = options.map_err(|error| invalid(format!("{error:#}")))?;
        let dataset =
            DatasetConfig { name, source, template: Template::Command(command), options, pinned };
        Ok(Self(Arc::new(Embedded {
            dataset,
            recipe,
            keeper: Host { relaunch, python: OsString::new() }.keeper(),
            recycler: Arc::new(Recycler::lending()),
            state: Mutex::new(State::Unused),
        })))
    }

    /// Its workers, and its deaths after the first `seen`, each with its number.
    fn describe(&self, py: Python<'_>, seen: u64) -> PyResult<(Workers, Vec<(u64, PyErr)>)> {
        let answer = blocking(py, |_| {
            let coordinator = self.0.tend()?;
            let ask = |deaths_after| {
                let request = DescribeRequest { deaths_after, ..Default::default() };
                coordinator.describe(&request).map_err(refused)
            };
            ask(ask(None)?.last_death.map(|last| DeathId { sequence: seen, ..last }))
        })?;
        let deaths = answer.deaths.into_iter().map(|death| {
            (death.id.unwrap_or_default().sequence, exception(py, &Error::WorkerDied(death.into())))
        });
        Ok((workers(answer.dataset.unwrap_or_default().workers), deaths.collect()))
    }

    /// Whether the dataset is still being built, how many files have been indexed, and how many there are.
    fn indexing(&self, py: Python<'_>) -> PyResult<(bool, u64, u64)> {
        let answer = blocking(py, |_| {
            self.0.tend()?.describe(&DescribeRequest::default()).map_err(refused)
        })?;
        let dataset = answer.dataset.unwrap_or_default();
        let (building, files) =
            (dataset.state() == DatasetState::Starting, dataset.files.unwrap_or_default());
        Ok((building, files.indexed, files.count))
    }

    /// Ends its processes. With `wait`, returns when they are gone.
    fn close(&self, py: Python<'_>, wait: bool) {
        py.detach(|| self.0.stop(wait));
    }
}

pub struct Embedded {
    dataset: DatasetConfig,
    recipe: Option<Py<PyAny>>,
    keeper: Vec<OsString>,
    pub recycler: Arc<Recycler>,
    state: Mutex<State>,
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
    forks: mpsc::Receiver<Inheritance>,
    stop: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl fmt::Debug for Embedded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedded").field("dataset", &self.dataset.name).finish_non_exhaustive()
    }
}

pub fn refused(refusal: Refusal) -> Error {
    match refusal {
        Refusal::Failed(failure) => (*failure).into(),
        Refusal::BadRequest(error) => Error::Invalid(error.to_string()),
        Refusal::Stopping(_) => closed(),
        other => Error::Other(other.to_string()),
    }
}

/// Without the standard library's lock, which a forked child would inherit in the locked state.
fn print(stream: Stream, lines: &str) {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let target = if stream == Stream::Stdout { stdout.as_fd() } else { stderr.as_fd() };
    let mut rest = lines.as_bytes();
    while let Ok(count @ 1..) = nix::unistd::write(target, rest) {
        rest = &rest[count..];
    }
}

/// The trainers on this machine, as torchrun tells them. Each has a service of its own.
fn ranks_here() -> u64 {
    let count = env::var("LOCAL_WORLD_SIZE").ok().and_then(|count| count.parse().ok());
    count.map_or(1, NonZero::<u64>::get)
}

impl Embedded {
    fn start(&self) -> io::Result<Running> {
        let (asking, forks) = mpsc::channel();
        let mut dataset = self.dataset.clone();
        if self.recipe.is_some() {
            dataset.template = Template::Fork(asking);
        }
        let config = Config {
            datasets: vec![dataset],
            buffer: default_buffer().map_err(io::Error::other)? / ranks_here(),
            grace: DEFAULT_GRACE,
            keeper: self.keeper.clone(),
            socket_files: Vec::new(),
            output: Arc::new(print),
            private: true,
        };
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let coordinator = {
            let _entered = runtime.enter();
            Coordinator::start(config)?
        };
        let ((stop, stopped), own) = (oneshot::channel(), coordinator.clone());
        let thread = thread::Builder::new().name("shardfeed".into()).spawn(move || {
            let _ = runtime.block_on(stopped);
            runtime.block_on(own.stop());
        })?;
        Ok(Running { coordinator, forks, stop: Some((stop, thread)) })
    }

    /// The coordinator, started if need be. If its pool is waiting for a fork, that is done here, on
    /// a thread that Python knows. Call it without the interpreter lock.
    pub fn tend(&self) -> Result<Coordinator, Error> {
        let mut state = self.state.lock().unwrap();
        if !matches!(*state, State::Closed) && state.running().is_none() {
            let running =
                self.start().map_err(|e| Error::Other(format!("cannot start workers: {e}")))?;
            *state = State::Running(ProcessLocal::new(running));
        }
        let running = state.running().ok_or_else(closed)?;
        let (coordinator, wanted) = (running.coordinator.clone(), running.forks.try_recv());
        drop(state);
        if let Ok(Inheritance { lifeline, control, output, reply }) = wanted {
            let recipe =
                Python::attach(|py| self.recipe.as_ref().map(|recipe| recipe.clone_ref(py)));
            let factory = &mut PythonFactory { recipe };
            let forked =
                shardfeed_worker::embedded::start(&self.keeper, lifeline, control, output, factory);
            // If it was closed meanwhile, the keeper finds its lifeline shut, and is reaped here.
            if let Err(Ok(pid)) = reply.send(forked) {
                thread::spawn(move || {
                    nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(pid as i32), None)
                });
            }
        }
        Ok(coordinator)
    }

    fn stop(&self, wait: bool) {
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

    /// Sleeps until a read that was polled [`with_context`] has something, or at most this long.
    pub fn park(&self, timeout: Duration) -> Result<(), Error> {
        self.tend().map(|_| thread::park_timeout(timeout))
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// With a waker that unparks this thread.
pub fn with_context<T>(poll: impl FnOnce(&mut Context<'_>) -> T) -> T {
    thread_local!(static WAKER: Waker = Arc::new(Unparker(thread::current())).into());
    WAKER.with(|waker| poll(&mut Context::from_waker(waker)))
}

/// An [`Embedded`] as the client sees it.
#[derive(Debug)]
pub struct Local(pub Arc<Embedded>);

impl local::Service for Local {
    fn describe(&self, request: &DescribeRequest) -> Result<DescribeResponse, Error> {
        self.0.tend()?.describe(request).map_err(refused)
    }

    fn read(&self, request: &ReadRequest) -> Result<Box<dyn Responses>, Error> {
        let read = self.0.tend()?.read_now(request, "").map_err(refused)?;
        Ok(Box::new(Reader { service: self.0.clone(), read }))
    }

    fn recycler(&self) -> Arc<Recycler> {
        self.0.recycler.clone()
    }

    fn close(&self) {
        self.0.stop(true);
    }
}

struct Reader {
    service: Arc<Embedded>,
    read: Box<dyn Read>,
}

impl Responses for Reader {
    fn next(&mut self, timeout: Duration) -> Result<Option<Kind>, Error> {
        match with_context(|cx| self.read.poll(cx, u64::MAX)) {
            Poll::Ready(response) => response.map(Some).map_err(|_| closed()),
            Poll::Pending => self.service.park(timeout).map(|()| None),
        }
    }
}
