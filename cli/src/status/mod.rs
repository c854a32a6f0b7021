//! `shardfeed status`

mod text;
mod totals;

use std::{
    io::{self, IsTerminal, Write},
    thread,
    time::Duration,
};

use clap::Args;
use serde_json::{Value, json};
use shardfeed_client::{Remote, ReplicaStatus, quiet};
use shardfeed_server::status;
use shardfeed_sys::lines::printable;

use crate::remote::Target;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args, Debug)]
#[command(mut_arg("address", |address| address.help("HOST:PORT or unix:PATH, or several with commas between them")))]
pub struct Flags {
    #[command(flatten)]
    target: Target,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    /// Print again every second
    #[arg(long)]
    watch: bool,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let remote = flags.target.replicas()?;
    let mut out = io::stdout();
    let clear = if flags.watch && !flags.json && out.is_terminal() { CLEAR_SCREEN } else { "" };
    loop {
        let text = match report(&remote, flags.json) {
            Ok(text) => text,
            Err(error) if !flags.watch => return Err(error),
            Err(error) if flags.json => json!({ "error": error.to_string() }).to_string(),
            Err(error) => printable(&format!("error: {error}")),
        };
        writeln!(out, "{clear}{text}")?;
        if !flags.watch {
            return Ok(());
        }
        thread::sleep(WATCH_INTERVAL);
    }
}

/// It fails only if no replica answers.
fn report(remote: &Remote, as_json: bool) -> anyhow::Result<String> {
    let replicas = remote.statuses(&mut quiet)?;
    let answers = replicas.iter().filter_map(|one| one.status.clone().ok());
    let total = answers.reduce(totals::sum).map_or_else(|| replicas[0].status.clone(), Ok)?;
    if !as_json {
        return Ok(printable(&text::render(&total, &replicas)?));
    }
    let mut all = status::json::server(&total);
    all["replicas"] = replicas.iter().map(replica_json).collect();
    Ok(all.to_string())
}

fn replica_json(replica: &ReplicaStatus) -> Value {
    let status = replica.status.as_ref().ok();
    json!({
        "address": replica.address,
        "error": replica.status.as_ref().err().map(ToString::to_string),
        "version": status.map(|it| &it.version),
        "host": status.map(|it| &it.host),
        "pid": status.map(|it| it.pid),
        "uptime_seconds": status.map(|it| it.uptime_seconds),
    })
}
