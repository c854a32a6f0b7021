//! The template builds the dataset once and forks workers from it, so that replacing a worker
//! takes milliseconds. As their parent, it reports how each ends.

use std::{
    collections::HashSet,
    io::{self, Read},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    panic::{AssertUnwindSafe, catch_unwind},
    process,
    time::Duration,
};

use nix::{
    sys::{
        prctl,
        signal::{Signal, killpg},
    },
    unistd::{ForkResult, Pid, dup2_stderr, dup2_stdout, getppid, getsid, setpgid},
};
use shardfeed_proto::{
    channel::{
        Exited, Finish, Fork, Ready, Setup, TemplateEvent, TemplateRequest, template_event::Kind,
        template_request, worker_event,
    },
    text::clip,
};
use shardfeed_sys::{
    channel::Channel,
    process::{PidFd, readable, reap},
    slot::Slot,
    sweep::{PASS_INTERVAL, Progress, Sweep, Target},
};

use crate::{
    Factory,
    building::{Dataset, prepare},
    inherited, sampler, signals, work,
};

/// Runs the template, and in forked children the workers. Ends the process.
pub fn run(control: OwnedFd, factory: &mut dyn Factory) -> ! {
    // A panic must not unwind into the code of the process that we were forked from.
    match catch_unwind(AssertUnwindSafe(|| live(Channel::new(control), factory))) {
        Ok(Ok(())) => signals::exit(0),
        Ok(Err(error)) if Channel::is_hang_up(&error) => signals::exit(0),
        Ok(Err(error)) => eprintln!("shardfeed: {error}"),
        Err(_) => {}
    }
    signals::exit(1)
}

fn live(mut control: Channel, factory: &mut dyn Factory) -> io::Result<()> {
    // While it builds, the template does not watch its channel, and only this ends it if keeper and
    // owner are killed together.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if keeper_is_gone() {
        return Ok(());
    }
    // What a dead worker leaves behind stays below us, where a sweep finds it without the keeper.
    prctl::set_child_subreaper(true)?;
    inherited::separate_offsets()?;
    let setup: Setup = control.receive()?;
    let stack_file = control.descriptor()?;
    signals::become_template(setup.owner_pid, getppid().as_raw() as u32);
    factory.write_stacks_to(stack_file.as_fd());

    let dataset = match prepare(&setup, &mut control, factory)? {
        Ok(dataset) => dataset,
        Err(refusal) => {
            tell(&mut control, refusal, Vec::new())?;
            control.receive::<TemplateRequest>()?;
            return finish(&mut control, factory);
        }
    };
    signals::take_over();
    // From here on it ends when its channel closes, which it cannot see while it is stopped.
    prctl::set_pdeathsig(Signal::SIGCONT)?;

    let template = Template {
        pid: process::id(),
        control,
        alarm: signals::child_alarm()?,
        grace: Duration::from_millis(setup.grace_ms),
        workers: HashSet::new(),
        sweeps: Vec::new(),
    };
    let Some(newborn) = template.fork_workers(factory)? else { return Ok(()) };
    let ended = newborn.work(dataset, &setup, factory);
    factory.run_exit_steps();
    ended
}

/// Runs the template's exit steps, and waits to be ended.
fn finish(control: &mut Channel, factory: &mut dyn Factory) -> io::Result<()> {
    // As while it builds.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    factory.run_exit_steps();
    prctl::set_pdeathsig(Signal::SIGCONT)?;
    tell(control, Kind::Finished(Finish {}), Vec::new())?;
    control.receive::<TemplateRequest>().map(drop)
}

/// The keeper leads our session. It need not be our parent, since `python` may be a wrapper.
fn keeper_is_gone() -> bool {
    let Ok(keeper) = getsid(None) else { return false };
    match PidFd::open(keeper.as_raw() as u32) {
        Ok(keeper) => keeper.ends_within(Duration::ZERO),
        Err(error) => error.raw_os_error() == Some(libc::ESRCH),
    }
}

pub(crate) fn clipped(mut reason: String) -> String {
    clip(&mut reason, work::TEXT_LIMIT);
    reason
}

#[allow(unsafe_code)]
pub(crate) fn fork() -> nix::Result<ForkResult> {
    // SAFETY: the child uses none of the runtimes, loggers or locks of any other thread, and glibc
    // keeps its allocator usable. What the user's code relies on is the user's to know.
    unsafe { nix::unistd::fork() }
}

pub(crate) fn tell(control: &mut Channel, kind: Kind, descriptors: Vec<OwnedFd>) -> io::Result<()> {
    control.send(&TemplateEvent { kind: Some(kind) }, descriptors)
}

struct Template {
    pid: u32,
    control: Channel,
    alarm: UnixStream,
    grace: Duration,
    workers: HashSet<u32>,
    /// Of the process groups of dead workers.
    sweeps: Vec<Sweep>,
}

impl Template {
    /// Returns in each new worker, and with `None` when the template is to end.
    fn fork_workers(mut self, factory: &mut dyn Factory) -> io::Result<Option<Newborn>> {
        tell(&mut self.control, Kind::Ready(Ready {}), Vec::new())?;
        loop {
            let timeout = (!self.sweeps.is_empty()).then_some(5 * PASS_INTERVAL);
            let watched = [Some(self.control.as_fd()), Some(self.alarm.as_fd())];
            let [mut asked, _] = readable(watched, timeout)?;
            self.bury_children()?;
            self.sweeps.retain_mut(|sweep| sweep.pass() == Progress::Pending);

            while asked {
                let request: TemplateRequest = self.control.receive()?;
                let Some(template_request::Kind::Fork(request)) = request.kind else {
                    return finish(&mut self.control, factory).map(|()| None);
                };
                let newborn = Newborn::receive(self.pid, request, &mut self.control)?;
                match factory.around_fork(&mut fork) {
                    Ok(ForkResult::Child) => return Ok(Some(newborn)),
                    Ok(ForkResult::Parent { child }) => self.announce(child)?,
                    Err(errno) => {
                        tell(&mut self.control, Kind::ForkFailed(errno as i32), Vec::new())?;
                    }
                }
                asked = self.control.has_unread();
            }
        }
    }

    fn announce(&mut self, child: Pid) -> io::Result<()> {
        let pid = child.as_raw() as u32;
        self.workers.insert(pid);
        // Opened before we reap the child, so it cannot be another process.
        let handle = PidFd::open(pid)?;
        tell(&mut self.control, Kind::Forked(pid), vec![handle.into()])
    }

    fn bury_children(&mut self) -> io::Result<()> {
        while self.alarm.read(&mut [0; 64]).is_ok_and(|count| count > 0) {}
        while let Ok(Some((pid, wait_status))) = reap(None) {
            if self.workers.remove(&pid) {
                tell(&mut self.control, Kind::Exited(Exited { pid, wait_status }), Vec::new())?;
                if killpg(Pid::from_raw(pid as i32), None).is_ok() {
                    self.sweeps.push(Sweep::new(Target::Group(pid), self.grace));
                }
            }
        }
        Ok(())
    }
}

/// What a worker starts with.
struct Newborn {
    template: u32,
    request: Fork,
    socket: OwnedFd,
    slot: OwnedFd,
    stack_file: OwnedFd,
    stdout: OwnedFd,
    stderr: OwnedFd,
}

impl Newborn {
    fn receive(template: u32, request: Fork, control: &mut Channel) -> io::Result<Self> {
        Ok(Self {
            template,
            request,
            socket: control.descriptor()?,
            slot: control.descriptor()?,
            stack_file: control.descriptor()?,
            stdout: control.descriptor()?,
            stderr: control.descriptor()?,
        })
    }

    fn work(self, dataset: Dataset, setup: &Setup, factory: &mut dyn Factory) -> io::Result<()> {
        dup2_stdout(self.stdout)?;
        dup2_stderr(self.stderr)?;
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid().as_raw() as u32 != self.template {
            return Ok(());
        }
        shardfeed_sys::procfs::die_first();
        shardfeed_sys::heap::keep_freed_memory();
        let slot = signals::become_worker(self.template, Slot::open(self.slot)?);
        factory.write_stacks_to(self.stack_file.as_fd());

        let mut channel = Channel::new(self.socket);
        inherited::separate_offsets()?;
        let source = dataset.take(setup, factory);
        match source {
            Ok(mut source) => {
                // Building may have replaced the handlers.
                signals::take_over();
                factory.write_stacks_to(self.stack_file.as_fd());
                signals::explain_faults();
                factory.start_worker(self.request.worker, setup.owner_pid);
                sampler::install(slot, factory.interpreter());
                let description = source.describe(self.request.try_splitting);
                channel.send(&work::event(worker_event::Kind::Ready(description)), Vec::new())?;
                work::serve(source, channel, slot, setup.pickles)
            }
            Err(reason) => {
                channel.send(&work::event(worker_event::Kind::BuildFailed(reason)), Vec::new())
            }
        }
    }
}
