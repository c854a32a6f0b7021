//! Makes a keeper and a template out of a trainer, so that the template inherits its dataset.
//!
//! The trainer forks. Its child forks the template, and then becomes the keeper by `exec`, which
//! rids it of the trainer's memory and code but leaves it the template's parent.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Command,
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::{
        prctl,
        signal::{SigSet, SigmaskHow},
    },
    unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, setsid},
};
use shardfeed_sys::{private, process::pass_descriptor, procfs::Stat, stopped};

use crate::{
    Factory, signals,
    template::{self, fork},
};

/// How long a fork waits for the trainer's other threads to come to rest.
const REST_PATIENCE: Duration = Duration::from_secs(2);

/// Returns the keeper's pid. `keeper` is the command that runs one. `threads` are the ids of the
/// trainer's other threads that [`Factory::around_fork`] keeps from starting anything new.
pub fn start(
    keeper: &[OsString],
    lifeline: OwnedFd,
    control: OwnedFd,
    output: [OwnedFd; 2],
    threads: &[u32],
    factory: &mut dyn Factory,
) -> io::Result<u32> {
    let nothing = File::open("/dev/null")?;
    let mut command = Command::new(&keeper[0]);
    pass_descriptor(command.args(&keeper[1..]), lifeline.try_clone()?);

    let forked = factory.around_fork(&mut || {
        wait_for_rest(threads);
        for inherited in [&control, &output[0], &output[1]] {
            private::unmark(inherited.as_raw_fd());
        }
        // Until they have their own handlers, neither may run one of the trainer's.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let first = fork();
        if let Ok(ForkResult::Parent { child }) = first {
            // It fails only if the child is gone already.
            let _ = stopped::continue_on_input(lifeline.as_fd(), child.as_raw() as u32);
        }
        if !matches!(first, Ok(ForkResult::Child)) {
            mask.thread_set_mask()?;
            return first;
        }
        let split = || {
            setsid()?;
            prctl::set_child_subreaper(true)?;
            dup2_stdin(&nothing)?;
            dup2_stdout(&output[0])?;
            dup2_stderr(&output[1])?;
            signals::drop_inherited_handlers();
            fork()
        };
        let error = match split() {
            Ok(ForkResult::Child) => {
                return SigSet::empty().thread_set_mask().map(|()| ForkResult::Child);
            }
            Ok(ForkResult::Parent { child }) => command.arg(child.to_string()).exec(),
            Err(errno) => errno.into(),
        };
        let _ = nix::unistd::write(
            &output[1],
            format!("cannot start the keeper: {error}\n").as_bytes(),
        );
        signals::exit(1)
    })?;
    drop((command, lifeline, nothing, output));
    match forked {
        ForkResult::Parent { child } => Ok(child.as_raw() as u32),
        ForkResult::Child => template::run(control, factory),
    }
}

/// OpenBLAS's fork handler ends its threads, and blocks for good if they are at work for another
/// thread of ours. That thread needs the interpreter lock, which we hold, to go on after its call.
/// So once it sleeps, it is out of the library and stays out.
fn wait_for_rest(threads: &[u32]) {
    let deadline = Instant::now() + REST_PATIENCE;
    for &id in threads {
        while Stat::of_thread(id).is_some_and(|stat| stat.is_busy()) && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(200));
        }
    }
}
