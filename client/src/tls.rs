//! The client's side of TLS.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        self, ClientConfig, ConfigBuilder, RootCertStore,
        client::WantsClientCert,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use crate::Error;

/// PEM files. They are read for each new connection, so they can be rotated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tls {
    /// The authorities that the server's certificate must come from.
    pub ca: PathBuf,
    /// This client's certificate chain and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

fn unusable(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("cannot use {}: {error}", path.display()))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = all.map_err(|error| unusable(path, error))?;
    if all.is_empty() { Err(unusable(path, "it holds no PEM certificate")) } else { Ok(all) }
}

#[allow(deprecated, reason = "the other provider, aws-lc, takes minutes to build")]
fn trusting(roots: RootCertStore) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("ring supports them")
        .with_root_certificates(roots)
}

impl Tls {
    pub(crate) fn connector(&self) -> Result<TlsConnector, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(&self.ca)?);
        let builder = trusting(roots);
        let mut config = match &self.identity {
            None => builder.with_no_client_auth(),
            Some((chain, key_file)) => {
                let key =
                    PrivateKeyDer::from_pem_file(key_file).map_err(|e| unusable(key_file, e))?;
                builder
                    .with_client_auth_cert(certificates(chain)?, key)
                    .map_err(|e| unusable(key_file, e))?
            }
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Arc::new(config).into())
    }
}

/// Trusts nobody. Its handshake fails in a way that tells whether the peer speaks TLS at all.
pub(crate) fn probe() -> TlsConnector {
    Arc::new(trusting(RootCertStore::empty()).with_no_client_auth()).into()
}

/// The TLS error behind a failed handshake. `None` if the connection itself failed.
pub(crate) fn cause(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

pub(crate) fn is_plaintext_answer(error: &rustls::Error) -> bool {
    matches!(error, rustls::Error::InvalidMessage(_))
}
