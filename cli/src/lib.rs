//! The `shardfeed` command. It is a library because the Python wheel runs it too.

mod check;
mod demo;
mod health;
mod init;
mod inspect;
pub mod job;
mod log;
mod prepare;
mod profile;
mod progress;
mod read;
mod remote;
mod run;
mod serve;
pub mod settings;
mod socket_keeper;
mod status;

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    os::fd::RawFd,
    path::PathBuf,
    sync::Arc,
    thread,
};

use anyhow::Context;
use clap::{Parser, Subcommand};
use shardfeed_files::{Callable, FileSource, Supervision};
pub use shardfeed_server::status::json::death_json;
use shardfeed_sys::{lines::log_entry, process::take_descriptor};

/// How this program was installed.
#[derive(Clone, Debug)]
pub struct Host {
    /// The command that runs it again. In a wheel, the current executable is Python's.
    pub relaunch: Vec<OsString>,
    /// The interpreter for Python sources, unless the user names another.
    pub python: OsString,
    /// Finds a tokeniser that is Python code by its name, if this program has an interpreter.
    pub tokenizer: Option<FindTokenizer>,
    /// The folder of the `sitecustomize` module that patches torch, if this program has one.
    pub patch_folder: Option<PathBuf>,
}

type FindTokenizer = fn(&str) -> Arc<dyn Callable>;

impl Host {
    /// With no interpreter of its own.
    pub fn of(relaunch: Vec<OsString>) -> Self {
        Self { relaunch, python: "python3".into(), tokenizer: None, patch_folder: None }
    }

    /// How this process itself tokenises these files.
    fn supervision(&self, source: &FileSource) -> anyhow::Result<Supervision> {
        let find = |name| {
            let lack =
                "a tokenizer that is Python code needs the shardfeed command that pip installs";
            self.tokenizer.map(|find| find(name)).context(lack)
        };
        let callable = source.options.callable().map(find).transpose()?;
        Ok(Supervision { callable, ..Supervision::of(thread::available_parallelism()?.get()) })
    }

    fn command(&self, subcommand: &str) -> Vec<OsString> {
        self.relaunch.iter().cloned().chain([subcommand.into()]).collect()
    }

    /// The command that runs a template with no Python.
    fn template(&self) -> Vec<OsString> {
        self.command("template")
    }

    /// The command that runs a keeper.
    pub fn keeper(&self) -> Vec<OsString> {
        self.command("keep")
    }
}

/// Serve datasets to trainers over gRPC, with the same batches whatever crashes
#[derive(Parser)]
#[command(name = "shardfeed", bin_name = "shardfeed", version, max_term_width = 100)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve built-in data, read it, kill a worker on the way, and check that no sample is lost
    Demo,
    /// Serve datasets
    Serve(Box<settings::Flags>),
    /// Show the datasets, workers, jobs and recent failures of a server and its replicas
    Status(status::Flags),
    /// Show where a server's workers spend their time, by line of your code
    Profile(profile::Flags),
    /// Show the length, fields and bad files of a source made of files, without a server
    Inspect(Box<inspect::Flags>),
    /// Index, fetch and tokenise files into the cache, so that later starts are fast
    Prepare(Box<prepare::Flags>),
    /// Read one epoch, and print its count, rate and checksum
    Read(read::Flags),
    /// Exit with 0 if a server is ready, and otherwise with 1
    Health(health::Flags),
    /// Run a command, label its output, and leave none of its processes behind
    Run(run::Flags),
    #[command(hide = true)]
    Keep { lifeline: RawFd, adopted: Option<u32> },
    #[command(hide = true)]
    Template { control: RawFd },
}

/// Runs the command line of a native executable, and returns the exit code.
pub fn standalone() -> u8 {
    let own = env::current_exe().map_or_else(|_| "shardfeed".into(), OsString::from);
    main(env::args_os().skip(1).collect(), &Host::of(vec![own]))
}

/// Runs a command line, given without the program's name, and returns the exit code.
pub fn main(arguments: Vec<OsString>, host: &Host) -> u8 {
    let command =
        match Arguments::try_parse_from([OsString::new()].into_iter().chain(arguments.clone())) {
            Ok(arguments) => arguments.command,
            Err(error) => {
                let _ = error.print();
                return error.exit_code() as u8;
            }
        };
    let result =
        if std::process::id() == 1 { init::run(&arguments, host) } else { execute(command, host) };
    let _ = io::stdout().flush();
    result.unwrap_or_else(|error| {
        let reader_left =
            error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe);
        if !reader_left {
            let _ = io::stderr().write_all(log_entry(&format!("error: {error:#}")).as_bytes());
        }
        1
    })
}

fn execute(command: Command, host: &Host) -> anyhow::Result<u8> {
    match command {
        Command::Demo => demo::run(host)?,
        Command::Serve(flags) => return Ok(serve::run(*flags, host)),
        Command::Status(flags) => status::run(&flags)?,
        Command::Profile(flags) => profile::run(&flags)?,
        Command::Inspect(flags) => inspect::run(*flags, host)?,
        Command::Prepare(flags) => prepare::run(*flags, host)?,
        Command::Read(flags) => read::run(&flags)?,
        Command::Health(flags) => health::run(&flags)?,
        Command::Run(flags) => return run::run(flags, host),
        Command::Keep { lifeline, adopted } => {
            shardfeed_worker::keeper::run(take_descriptor(lifeline)?, adopted)
                .context("the keeper failed")?;
        }
        Command::Template { control } => shardfeed_worker::template::run(
            take_descriptor(control)?,
            &mut shardfeed_worker::Native,
        ),
    }
    Ok(0)
}
