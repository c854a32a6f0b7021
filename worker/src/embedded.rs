//! Makes a keeper and a template out of a trainer, so that the template inherits its dataset.
//!
//! The trainer forks. Its child forks the template, and then becomes the keeper by `exec`, which
//! rids it of the trainer's memory and code but leaves it the template's parent.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::Command,
};

use nix::{
    sys::{
        prctl,
        signal::{SigSet, SigmaskHow},
    },
    unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, setsid},
};
use shardfeed_sys::process::pass_descriptor;

use crate::{
    Factory, signals,
    template::{self, fork},
};

/// Returns the keeper's pid. `keeper` is the command that runs one.
pub fn start(
    keeper: &[OsString],
    lifeline: OwnedFd,
    control: OwnedFd,
    output: [OwnedFd; 2],
    factory: &mut dyn Factory,
) -> io::Result<u32> {
    let nothing = File::open("/dev/null")?;
    let mut command = Command::new(&keeper[0]);
    pass_descriptor(command.args(&keeper[1..]), lifeline);

    let forked = factory.around_fork(&mut || {
        // Until they have their own handlers, neither may run one of the trainer's.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let first = fork();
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
    drop((command, nothing, output));
    match forked {
        ForkResult::Parent { child } => Ok(child.as_raw() as u32),
        ForkResult::Child => template::run(control, factory),
    }
}
