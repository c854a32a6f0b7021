//! What the commands that call a server share, and `shardfeed health`.

use std::{path::PathBuf, time::Duration};

use anyhow::ensure;
use clap::Args;
use shardfeed_client::{Connection, Remote, Tls, quiet};
use shardfeed_proto::DEFAULT_ADDRESS;

#[derive(Args, Debug)]
pub struct Credentials {
    /// Use TLS, and trust the authorities in this PEM file
    #[arg(long, env = "SHARDFEED_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,

    /// This client's certificate
    #[arg(long, env = "SHARDFEED_TLS_CERT", value_name = "FILE", requires_all = ["tls_key", "tls_ca"])]
    tls_cert: Option<PathBuf>,

    /// The key of this client's certificate
    #[arg(long, env = "SHARDFEED_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl Credentials {
    pub fn connection(&self, address: &str, reconnect_timeout: Duration) -> Connection {
        let identity = self.tls_cert.clone().zip(self.tls_key.clone());
        let tls = self.tls_ca.clone().map(|ca| Tls { ca, identity });
        Connection { reconnect_timeout, tls, ..Connection::to(address) }
    }
}

/// A server that is asked once.
#[derive(Args, Debug)]
pub struct Target {
    /// HOST:PORT or unix:PATH
    #[arg(default_value = DEFAULT_ADDRESS)]
    pub address: String,

    #[command(flatten)]
    credentials: Credentials,
}

impl Target {
    pub fn remote(&self) -> anyhow::Result<Remote> {
        Ok(Remote::new(self.credentials.connection(&self.address, Duration::ZERO))?)
    }
}

#[derive(Args, Debug)]
pub struct HealthFlags {
    #[command(flatten)]
    target: Target,
}

pub fn health(HealthFlags { target }: &HealthFlags) -> anyhow::Result<()> {
    let serving = target.remote()?.is_serving("", &mut quiet)?;
    ensure!(serving, "{} is not serving; `shardfeed status` tells why", target.address);
    Ok(())
}
