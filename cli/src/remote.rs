//! What the commands that call a server share.

use std::{env, path::PathBuf, time::Duration};

use anyhow::ensure;
use clap::Args;
use shardfeed_client::{ClientOptions, Connection, Remote, Tls, Token};
use shardfeed_proto::DEFAULT_ADDRESS;

#[derive(Args, Debug)]
pub struct Credentials {
    /// A file whose last line is the server's token. Without one, SHARDFEED_TOKEN may hold the token
    /// itself
    #[arg(long, env = "SHARDFEED_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Use TLS, and trust the authorities in this PEM file
    #[arg(long, env = "SHARDFEED_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,

    /// The name to expect in the server's certificate, if not that of the address
    #[arg(long, env = "SHARDFEED_TLS_SERVER_NAME", value_name = "NAME")]
    tls_server_name: Option<String>,

    /// This client's certificate
    #[arg(long, env = "SHARDFEED_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,

    /// The key of this client's certificate
    #[arg(long, env = "SHARDFEED_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
}

impl Credentials {
    pub fn connection(
        &self,
        address: &str,
        reconnect_timeout: Duration,
    ) -> anyhow::Result<(Connection, ClientOptions)> {
        let identity = self.tls_cert.clone().zip(self.tls_key.clone());
        // In a server's own environment these two are the server's, and its socket file has no TLS.
        let has_part =
            (self.tls_cert.is_some() || self.tls_key.is_some()) && !address.starts_with("unix:");
        ensure!(
            !has_part || (identity.is_some() && self.tls_ca.is_some()),
            "a client certificate needs all of --tls-ca, --tls-cert and --tls-key"
        );
        let tls = self.tls_ca.clone().map(|ca| Tls { ca, identity });
        let text = env::var("SHARDFEED_TOKEN").ok().filter(|text| !text.is_empty());
        let token = self.token_file.clone().map(Token::file).or(text.map(Token::text));
        ensure!(
            self.tls_server_name.is_none() || tls.is_some(),
            "--tls-server-name needs --tls-ca"
        );
        let mut options = ClientOptions::default();
        options.tls_server_name = self.tls_server_name.clone();
        Ok((Connection { reconnect_timeout, tls, token, ..Connection::to(address) }, options))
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
        let (connection, options) = self.credentials.connection(&self.address, Duration::ZERO)?;
        Ok(Remote::with_options(connection, options)?)
    }

    /// The address may be several, with commas between them. A socket's path may have commas itself.
    pub fn replicas(&self) -> anyhow::Result<Remote> {
        let (mut connection, options) =
            self.credentials.connection(&self.address, Duration::ZERO)?;
        if !self.address.starts_with("unix:") {
            connection.addresses = self.address.split(',').map(str::to_owned).collect();
        }
        Ok(Remote::with_options(connection, options)?)
    }
}
