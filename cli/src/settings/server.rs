//! The options of the server as a whole.

use std::{
    env,
    net::{SocketAddr, ToSocketAddrs},
    num::NonZero,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use clap::{Args, builder::BoolishValueParser};
use serde::Deserialize;
use shardfeed_proto::{DEFAULT_ADDRESS, MAX_BATCH_SIZE};
use shardfeed_server::grpc::{Address, ClientConfig, Clients, Policy, TlsFiles};

use super::units::{Size, Time, count, parsed, positive, strings};
use crate::log::LogFormat;

#[derive(Args, Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ServerSettings {
    /// HOST:PORT or unix:PATH; may be repeated; port 0 picks one. SHARDFEED_DEFAULT_LISTEN changes the default [default: 127.0.0.1:7461]
    #[arg(long, env = "SHARDFEED_LISTEN", value_name = "ADDRESS", value_delimiter = ',')]
    #[serde(deserialize_with = "strings")]
    listen: Vec<String>,

    /// Answer /healthz, /readyz and /metrics here, over plain HTTP, and show a live page
    #[arg(long, env = "SHARDFEED_ADMIN", value_name = "HOST:PORT")]
    admin: Option<String>,

    /// Each call needs one of the tokens in this file, which has one on each line
    #[arg(long, env = "SHARDFEED_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Use TLS over TCP, with this PEM certificate chain
    #[arg(long, env = "SHARDFEED_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,

    /// The key of that certificate
    #[arg(long, env = "SHARDFEED_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,

    /// Each call over TCP needs a client certificate from an authority in this PEM file
    #[arg(long, env = "SHARDFEED_TLS_CLIENT_CA", value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,

    /// Listen beyond loopback with no token or client certificates, so that anyone can read the data
    #[arg(long, env = "SHARDFEED_INSECURE", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    insecure: Option<bool>,

    /// The most calls that may be open at a time [default: 8192]
    #[arg(long, env = "SHARDFEED_MAX_CALLS", value_name = "N", value_parser = positive::<NonZero<u32>>)]
    #[serde(deserialize_with = "count")]
    max_calls: Option<NonZero<u32>>,

    /// The most samples in a batch [default: 4194304]
    #[arg(long, env = "SHARDFEED_MAX_BATCH_SIZE", value_name = "N", value_parser = positive::<NonZero<u64>>)]
    #[serde(deserialize_with = "count")]
    max_batch_size: Option<NonZero<u64>>,

    /// Memory for finished batches, over all trainers [default: a quarter of the memory allowed]
    #[arg(long, env = "SHARDFEED_BUFFER", value_name = "SIZE")]
    #[serde(deserialize_with = "parsed")]
    pub buffer: Option<Size>,

    /// Time between SIGTERM and SIGKILL for workers, and for the server to exit [default: 5s]
    #[arg(long, env = "SHARDFEED_GRACE", value_name = "TIME")]
    #[serde(deserialize_with = "parsed")]
    pub grace: Option<Time>,

    /// The interpreter for Python sources; it must have shardfeed installed [default: the one
    /// that runs this command, else python3]
    #[arg(long, env = "SHARDFEED_PYTHON", value_name = "PATH")]
    pub python: Option<PathBuf>,

    /// The form of the log on stderr [default: text]
    #[arg(long, env = "SHARDFEED_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: Option<LogFormat>,
}

impl ServerSettings {
    /// Takes what is not set here from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            listen: if self.listen.is_empty() { other.listen } else { self.listen },
            admin: self.admin.or(other.admin),
            token_file: self.token_file.or(other.token_file),
            tls_cert: self.tls_cert.or(other.tls_cert),
            tls_key: self.tls_key.or(other.tls_key),
            tls_client_ca: self.tls_client_ca.or(other.tls_client_ca),
            insecure: self.insecure.or(other.insecure),
            max_calls: self.max_calls.or(other.max_calls),
            max_batch_size: self.max_batch_size.or(other.max_batch_size),
            buffer: self.buffer.or(other.buffer),
            grace: self.grace.or(other.grace),
            python: self.python.or(other.python),
            log_format: self.log_format.or(other.log_format),
        }
    }

    /// Makes its relative paths start from `folder`. A bare program name is no path.
    pub fn anchor(&mut self, folder: &Path) {
        let python = self.python.as_mut().filter(|path| path.components().count() > 1);
        let secrets =
            [&mut self.token_file, &mut self.tls_cert, &mut self.tls_key, &mut self.tls_client_ca];
        for path in secrets.into_iter().flatten().chain(python) {
            *path = folder.join(&path);
        }
        for address in &mut self.listen {
            if let Some(path) = address.strip_prefix("unix:").filter(|path| !path.is_empty()) {
                *address = format!("unix:{}", folder.join(path).display());
            }
        }
    }

    pub fn policy(&self, named: Vec<ClientConfig>) -> anyhow::Result<Policy> {
        let tls = match (self.tls_cert.clone(), self.tls_key.clone(), self.tls_client_ca.clone()) {
            (Some(certificate), Some(key), client_ca) => {
                Some(TlsFiles { certificate, key, client_ca })
            }
            (None, None, None) => None,
            _ => bail!("TLS needs both --tls-cert and --tls-key"),
        };
        let defaults = Policy::default();
        let max_batch_size = self.max_batch_size.map_or(defaults.max_batch_size, NonZero::get);
        ensure!(
            max_batch_size <= MAX_BATCH_SIZE,
            "max_batch_size is above the limit of {MAX_BATCH_SIZE}"
        );
        let max_calls = self.max_calls.map_or(defaults.clients.max_calls, NonZero::get);
        let clients = Clients { token_file: self.token_file.clone(), named, max_calls };
        Ok(Policy { clients, tls, max_batch_size })
    }

    pub fn listen(&self, has_clients: bool) -> anyhow::Result<Vec<Address>> {
        let guarded = has_clients || self.token_file.is_some() || self.tls_client_ca.is_some();
        let one = |text: &str| {
            if let Some(path) = text.strip_prefix("unix:") {
                return Ok(Address::Unix(path::absolute(path)?));
            }
            let address = resolve(text).context("an address is HOST:PORT or unix:PATH")?;
            ensure!(
                guarded || self.insecure == Some(true) || address.ip().to_canonical().is_loopback(),
                "anyone who can reach it could read the data; pass --token-file or \
                 --tls-client-ca, or --insecure if the network is trusted"
            );
            Ok(Address::Tcp(address))
        };
        // An image sets this, where SHARDFEED_LISTEN would beat the config file.
        let default = env::var("SHARDFEED_DEFAULT_LISTEN").unwrap_or(DEFAULT_ADDRESS.into());
        let given = self.listen.iter().map(String::as_str);
        let all = given.chain(self.listen.is_empty().then_some(&default[..]));
        all.map(|text| one(text).with_context(|| format!("cannot listen on {text}"))).collect()
    }

    pub fn admin(&self) -> anyhow::Result<Option<Address>> {
        let one = |text: &String| {
            resolve(text).with_context(|| format!("admin is HOST:PORT, not {text:?}"))
        };
        Ok(self.admin.as_ref().map(one).transpose()?.map(Address::Tcp))
    }
}

fn resolve(text: &str) -> anyhow::Result<SocketAddr> {
    text.to_socket_addrs()?.next().context("the name has no address")
}
