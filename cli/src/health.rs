//! `shardfeed health`

use std::{
    io::{Read, Write},
    net::{TcpStream, ToSocketAddrs},
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::Args;
use shardfeed_client::quiet;
use shardfeed_sys::lines::printable;

use crate::remote::Target;

const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Args, Debug)]
#[command(mut_arg("address", |address| address.help("HOST:PORT, unix:PATH, or http://HOST:PORT of the admin port")))]
pub struct Flags {
    #[command(flatten)]
    target: Target,
}

pub fn run(Flags { target }: &Flags) -> anyhow::Result<()> {
    let address = &target.address;
    if let Some(admin) = address.strip_prefix("http://") {
        let answer = ask_admin(admin.trim_end_matches("/readyz").trim_end_matches('/'))
            .with_context(|| format!("cannot reach {address}"))?;
        let (head, body) = answer.split_once("\r\n\r\n").unwrap_or_default();
        ensure!(
            head.split(' ').nth(1) == Some("200"),
            "{address} is not serving\n{}",
            printable(body)
        );
        return Ok(());
    }
    let serving = target.remote()?.is_serving("", &mut quiet)?;
    ensure!(serving, "{address} is not serving; `shardfeed status` tells why");
    Ok(())
}

fn ask_admin(address: &str) -> anyhow::Result<String> {
    let mut attempts =
        address.to_socket_addrs()?.map(|one| TcpStream::connect_timeout(&one, PATIENCE));
    let first = attempts.next().context("the name has no address")?;
    let mut stream = attempts.fold(first, Result::or)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n")?;
    let mut answer = String::new();
    stream.take(64 << 10).read_to_string(&mut answer)?;
    Ok(answer)
}
