//! `shardfeed profile`

mod flames;
mod names;
mod table;

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::Args;
use shardfeed_client::{Remote, quiet};
use shardfeed_sys::lines::printable;

use crate::{remote::Credentials, settings::units::Time};

#[derive(Args, Debug)]
pub struct Flags {
    /// HOST:PORT or unix:PATH
    address: String,

    /// The dataset; may be left out if the server has only one
    name: Option<String>,

    /// How long to watch the workers, from 0.1 to 300 seconds
    #[arg(long, default_value = "10", value_name = "N")]
    seconds: Time,

    /// Also write a flame graph to this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    #[command(flatten)]
    credentials: Credentials,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let (connection, options) = flags.credentials.connection(&flags.address, Duration::ZERO)?;
    let remote = Remote::with_options(connection, options)?;
    let name = flags.name.as_deref().unwrap_or_default();
    let profile = remote.profile(name, flags.seconds.0, &mut quiet)?;
    // The file is written also if nobody reads the whole table.
    let printed = writeln!(io::stdout(), "{}", printable(&table::of(&profile)));
    if let Some(path) = &flags.svg {
        let file = path.display();
        ensure!(!profile.stacks.is_empty(), "{file} was not written, since no worker was busy");
        fs::write(path, flames::of(&profile)?).with_context(|| format!("cannot write {file}"))?;
    }
    Ok(printed?)
}
