//! One keeper and the template under it, from their start until one of them fails.

use std::{
    collections::{HashMap, VecDeque},
    fs::File,
    io,
    os::{fd::OwnedFd, unix::process::ExitStatusExt},
    process::ExitStatus,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use shardfeed_proto::{
    channel::{
        Catalog, Finish, Fork, KeeperEvent, Part, TemplateEvent, TemplateRequest, keeper_event,
        template_event, template_request,
    },
    v1::WorkerDied,
};
use shardfeed_sys::{
    channel::Channel,
    lines::printable,
    private,
    process::PidFd,
    procfs::Stat,
    shared::{self, growing_file},
    stopped,
};
use tokio::{
    sync::{mpsc, oneshot},
    task::{JoinSet, spawn_blocking},
    time::{self, MissedTickBehavior},
};

use super::{
    Pool, launch,
    link::{Link, Process},
    output::Tail,
    report::{Cause, Death, Doing, Role},
    seat::{Seat, Seating},
    stack::StackFile,
};
use crate::{
    Start,
    blocks::Memory,
    dataset::{self, Parts},
    dataset::{Build, Files},
    keeper::Keeper,
};

/// A tree that has served for this long has worked, even if nobody asked it for a batch.
const PROVEN: Duration = Duration::from_secs(10);

/// How often a tree is searched for stopped processes that nothing else would notice.
const STOP_CHECK: Duration = Duration::from_secs(1);

pub enum End {
    /// The coordinator is stopping, or the dataset is retired.
    Stopped,
    Unforkable(String),
    StuckAfterFork,
    NotBuilt(String),
    NoWorkers(String),
    Killed(Box<WorkerDied>),
}

/// What a seat asks of the template.
pub enum Request {
    Fork {
        fork: Fork,
        descriptors: Vec<OwnedFd>,
        reply: oneshot::Sender<io::Result<Child>>,
    },
    /// The template does not answer. Kill it.
    Unresponsive,
    /// A worker has built the dataset from other code or data than the rest. End the tree.
    Revised,
    /// End the tree, so that the next can spawn its workers.
    StuckAfterFork,
}

pub struct Child {
    pub pid: u32,
    pub process: Process,
    pub status: oneshot::Receiver<ExitStatus>,
}

/// Runs a tree, and tells how it ended and whether it had worked. Ending its processes is left
/// running in `sweeps`.
pub async fn run(pool: &Pool, start: Start, sweeps: &mut JoinSet<()>) -> (End, bool) {
    let mut tree = match Tree::launch(pool, start).await {
        Ok(tree) => tree,
        Err(_) if pool.is_stopping() => return (End::Stopped, false),
        Err(error) => return (End::NotBuilt(format!("cannot start its keeper: {error}")), false),
    };
    let (requests, mut asked) = mpsc::unbounded_channel();
    let seating = Seating::new(requests, start);
    let mut seats = JoinSet::new();
    let (end, death) = tree.watch(&seating, &mut seats, &mut asked).await;

    pool.seating.send_replace(None);
    let is_alive = death.is_none();
    seating.end.send_replace(Some(death.map(Arc::new)));
    seats.join_all().await;
    // The workers of lanes have their seats elsewhere.
    drop(seating.occupied.write().await);
    if is_alive && (tree.ready.is_some() || tree.refused) {
        let _ = time::timeout(pool.engine.config.grace, tree.finish_template()).await;
    }
    let proven = tree.ready.is_some_and(|since| since.elapsed() > PROVEN);
    sweeps.spawn(tree.sweep());
    (end, proven || seating.worked.load(Relaxed))
}

struct Tree {
    pool: Pool,
    keeper: Keeper,
    keeper_process: Process,
    lifeline: Link,
    /// `None` once the template has closed it.
    control: Option<Link>,
    /// Its pid, and a handle unless it was gone at once.
    template: (u32, Option<PidFd>),
    /// Where its workers share decoded blocks.
    memory: Option<File>,
    /// Those that the template has told of, until it is ready.
    parts: Vec<Part>,
    /// The same file, until the files are indexed.
    memory_for_index: Option<File>,
    stack: StackFile,
    stderr: Tail,
    ready: Option<Instant>,
    /// The template has built what it cannot serve, and waits.
    refused: bool,
    forking: VecDeque<oneshot::Sender<io::Result<Child>>>,
    children: HashMap<u32, oneshot::Sender<ExitStatus>>,
}

impl Tree {
    async fn launch(pool: &Pool, start: Start) -> io::Result<Self> {
        let (control, theirs) = Channel::pair()?;
        private::mark(&theirs);
        let (output, tail) = pool.output.capture(&pool.label("template"))?;
        let (stack, stack_file) = StackFile::create()?;
        let mut control = Link::new(control)?;
        let memory = Some(growing_file(c"shardfeed-blocks")?);
        let copy = || memory.as_ref().map(File::try_clone).transpose();
        let memory_for_index = copy()?;
        for file in memory.iter().chain(&memory_for_index) {
            private::mark(file);
        }
        let shared = copy()?.map(OwnedFd::from);
        control.send(&launch::setup(pool, start), [stack_file].into_iter().chain(shared).collect());
        let (keeper, lifeline) = launch::keeper(pool, theirs, output).await?;
        let abandon = |_: &io::Error| Keeper::abandon(keeper.pid());
        Ok(Self {
            pool: pool.clone(),
            keeper_process: Process::new(&keeper.handle).inspect_err(abandon)?,
            lifeline: Link::new(lifeline).inspect_err(abandon)?,
            keeper,
            control: Some(control),
            template: (0, None),
            memory,
            memory_for_index,
            parts: Vec::new(),
            stack,
            stderr: tail,
            ready: None,
            refused: false,
            forking: VecDeque::new(),
            children: HashMap::new(),
        })
    }

    /// Returns how the tree has ended, and the death that ended it.
    async fn watch(
        &mut self,
        seating: &Seating,
        seats: &mut JoinSet<Option<String>>,
        asked: &mut mpsc::UnboundedReceiver<Request>,
    ) -> (End, Option<Death>) {
        let mut connected = true;
        let mut checks = time::interval_at(time::Instant::now() + STOP_CHECK, STOP_CHECK);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let control = self.control.as_mut();
            // In this order, so that a process's last message is read before its end is noticed.
            tokio::select! {
                biased;
                () = self.pool.stopped() => return (End::Stopped, None),
                Some(event) = async { Some(control?.receive::<TemplateEvent>().await) } => {
                    match event.map(|event| event.kind) {
                        Ok(Some(template_event::Kind::Ready(_))) => {
                            self.join_parts(seating);
                            self.seat_workers(seating, seats);
                        }
                        Ok(Some(event)) => match self.template_said(event, seating) {
                            Some(end) => return (end, None),
                            None => continue,
                        },
                        // The keeper is about to tell why.
                        Ok(None) | Err(_) => self.control = None,
                    }
                }
                event = self.lifeline.receive::<KeeperEvent>(), if connected => match event.map(|event| event.kind) {
                    Ok(Some(keeper_event::Kind::Started(pid))) => self.started(pid),
                    Ok(Some(keeper_event::Kind::NotStarted(errno))) => {
                        return (End::NotBuilt(launch::not_started(&self.pool, errno)), None);
                    }
                    Ok(Some(keeper_event::Kind::Exited(status))) => {
                        let status = ExitStatus::from_raw(status);
                        return self.died(Role::Template, self.template.0, status).await;
                    }
                    Ok(_) => {}
                    Err(_) => connected = false,
                },
                () = self.keeper_process.ended() => {
                    let status = self.keeper.status().unwrap_or_default();
                    return self.died(Role::Keeper, self.keeper.pid(), status).await;
                }
                _ = checks.tick() => self.continue_stopped(),
                Some(request) = asked.recv() => if let Some(end) = self.asked(request) {
                    return (end, None);
                },
                Some(vacated) = seats.join_next() => if let Ok(Some(reason)) = vacated {
                    return (End::NoWorkers(reason), None);
                },
            }
        }
    }

    /// A build has no time limit, so a stopped template or indexer would hold it up for ever.
    fn continue_stopped(&self) {
        self.keeper.wake();
        if self.ready.is_none() {
            let session = self.keeper.pid();
            spawn_blocking(move || stopped::continue_all(|process| process.session == session));
        }
    }

    fn started(&mut self, pid: u32) {
        let (name, keeper) = (&self.pool.config().name, self.keeper.pid());
        let template = Stat::of(pid).filter(|template| template.parent == keeper);
        self.template = (pid, template.and_then(|template| template.handle()));
        tracing::info!("building {name:?} in template {pid}, under keeper {keeper}");
    }

    fn seat_workers(&mut self, seating: &Seating, seats: &mut JoinSet<Option<String>>) {
        self.ready = Some(Instant::now());
        for index in 0..self.pool.config().options.workers.get() as u32 {
            seats.spawn(Seat::new(self.pool.clone(), seating.clone(), index).fill());
        }
        self.pool.seating.send_replace(Some(seating.clone()));
    }

    fn asked(&mut self, request: Request) -> Option<End> {
        match (request, &mut self.control) {
            (Request::Fork { fork, descriptors, reply }, Some(control)) => {
                let kind = Some(template_request::Kind::Fork(fork));
                control.send(&TemplateRequest { kind }, descriptors);
                self.forking.push_back(reply);
            }
            (Request::Fork { .. }, None) => {}
            (Request::Revised, _) => return Some(End::NoWorkers(Build::CHANGED.into())),
            (Request::StuckAfterFork, _) => return Some(End::StuckAfterFork),
            (Request::Unresponsive, _) => {
                tracing::warn!("the template of {:?} does not answer", self.pool.config().name);
                if let Some(template) = &self.template.1 {
                    template.signal(libc::SIGKILL);
                }
            }
        }
        None
    }

    fn template_said(&mut self, event: template_event::Kind, seating: &Seating) -> Option<End> {
        use template_event::Kind;
        self.refused |= matches!(event, Kind::BuildFailed(_) | Kind::Unforkable(_));
        match event {
            Kind::Ready(_) | Kind::Finished(_) => {}
            Kind::Indexing(mut progress) => {
                for warning in &progress.warnings {
                    tracing::warn!("indexing {:?}: {warning}", self.pool.config().name);
                }
                self.pool.engine.with(|state, _| {
                    let known = &mut state.datasets[self.pool.dataset.0].indexing;
                    // The last stays, for those who ask later.
                    if progress.warnings.is_empty() {
                        progress.warnings = std::mem::take(&mut known.warnings);
                    }
                    *known = progress;
                });
            }
            Kind::Catalog(mut catalog) => {
                self.log_remarks(&mut catalog);
                let files = Files::new(catalog, self.memory_for(1)?);
                let _ = seating.indexed.set(dataset::Kind::Files(files.into()));
            }
            Kind::Part(mut part) => {
                part.catalog.iter_mut().for_each(|catalog| self.log_remarks(catalog));
                self.parts.push(part);
            }
            Kind::BuildFailed(reason) => return Some(End::NotBuilt(reason)),
            Kind::Unforkable(hazard) => return Some(End::Unforkable(hazard)),
            Kind::Forked(pid) => {
                let handle = self.control.as_mut()?.channel().descriptor();
                let (exited, status) = oneshot::channel();
                self.children.insert(pid, exited);
                let process = handle.and_then(|handle| Process::new(&handle.into()));
                let child = process.map(|process| Child { pid, process, status });
                let _ = self.forking.pop_front()?.send(child);
            }
            Kind::ForkFailed(errno) => {
                let error = io::Error::from_raw_os_error(errno);
                let _ = self.forking.pop_front()?.send(Err(error));
            }
            Kind::Exited(exited) => {
                let status = ExitStatus::from_raw(exited.wait_status);
                if self.children.remove(&exited.pid)?.send(status).is_err() {
                    tracing::info!("pid {}, a worker that was given up, has ended", exited.pid);
                }
            }
        }
        None
    }

    fn log_remarks(&self, catalog: &mut Catalog) {
        let config = self.pool.config();
        for bad in &mut catalog.bad_files {
            bad.dataset = config.name.clone();
            tracing::warn!("skipped: {}", printable(&bad.to_string()));
        }
        catalog
            .remarks
            .iter()
            .for_each(|remark| tracing::warn!("{:?}: {}", config.name, printable(remark)));
    }

    fn join_parts(&mut self, seating: &Seating) {
        let parts = std::mem::take(&mut self.parts);
        let decoded = parts.iter().filter(|it| it.catalog.as_ref().is_some_and(|it| !it.direct));
        if let Some(memory) = self.memory_for(decoded.count()).filter(|_| !parts.is_empty()) {
            let parts = Parts::new(parts, &memory, &self.pool.config().options);
            let _ = seating.indexed.set(dataset::Kind::Parts(parts.into()));
        }
    }

    /// For the blocks of so many parts.
    fn memory_for(&mut self, parts: usize) -> Option<Memory> {
        let (buffer, workers) =
            (self.pool.engine.config.buffer, self.pool.config().options.workers);
        Some(Memory::new(self.memory_for_index.take()?, buffer, workers.get(), parts))
    }

    async fn died(&mut self, role: Role, pid: u32, status: ExitStatus) -> (End, Option<Death>) {
        let building = self.ready.is_none();
        let death = Death {
            role,
            pid,
            status: Some(status),
            cause: Cause::of(&self.pool, status, None),
            doing: if building { Doing::Building } else { Doing::Nothing },
            shard: None,
            file: None,
            stack: self.stack.take(),
            stderr: self.stderr.last_words().await,
        };
        let end = if building && !death.is_from_outside() {
            End::NotBuilt(death.report(&self.pool, Default::default(), None).to_string())
        } else {
            End::Killed(Box::new(self.pool.record(&death)))
        };
        (end, Some(death))
    }

    /// Has the template run its exit steps.
    async fn finish_template(&mut self) -> Option<()> {
        let control = self.control.as_mut()?;
        let kind = Some(template_request::Kind::Finish(Finish {}));
        control.send(&TemplateRequest { kind }, Vec::new());
        // A refusal can be read before the keeper has told the template's pid.
        if let Some(template) = &self.template.1 {
            template.signal(libc::SIGCONT);
        }
        loop {
            tokio::select! {
                event = control.receive::<TemplateEvent>() => {
                    if let template_event::Kind::Finished(_) = event.ok()?.kind? {
                        return Some(());
                    }
                }
                () = self.keeper_process.ended() => return None,
            }
        }
    }

    async fn sweep(mut self) {
        self.lifeline.channel().hang_up();
        // The template's channel stays open meanwhile. If the keeper is dead, the template has to
        // be alive when the sweep first looks, or the orphans that it holds are lost from sight.
        let (keeper, memory) = (self.keeper, self.memory);
        let finish = move || {
            keeper.finish(false);
            // Old reads may hold the file for long, and so may a child that was forked meanwhile.
            memory.as_ref().map(shared::empty)
        };
        let _ = spawn_blocking(finish).await;
        while let Ok(Some(event)) = self.lifeline.channel().try_receive::<KeeperEvent>() {
            if let Some(keeper_event::Kind::Unkillable(pid)) = event.kind {
                tracing::warn!("SIGKILL has not ended pid {pid}; leaving it to the system");
            }
        }
    }
}
