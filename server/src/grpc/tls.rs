//! The server's side of TLS.

use std::{path::PathBuf, sync::Arc};

use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        RootCertStore, ServerConfig,
        crypto::CryptoProvider,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};

use super::rotating::Rotating;

/// PEM files.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// The authorities that clients' certificates must come from, if they need any.
    pub client_ca: Option<PathBuf>,
}

pub struct Tls {
    config: Rotating<ServerConfig>,
    pub asks_for_certificates: bool,
}

impl Tls {
    pub fn new(TlsFiles { certificate, key, client_ca }: TlsFiles) -> Result<Self, String> {
        let asks_for_certificates = client_ca.is_some();
        let paths = [certificate, key].into_iter().chain(client_ca).collect();
        Ok(Self { config: Rotating::new(paths, configure)?, asks_for_certificates })
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.config.get().into()
    }
}

fn certificates(pem: &[u8], option: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    all.filter(|all| !all.is_empty()).ok_or_else(|| format!("{option} holds no PEM certificate"))
}

#[allow(deprecated, reason = "the other provider, aws-lc, takes minutes to build")]
fn configure(files: &[Vec<u8>]) -> Result<ServerConfig, String> {
    let provider: Arc<CryptoProvider> =
        tokio_rustls::rustls::crypto::ring::default_provider().into();
    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .expect("ring supports them");
    let builder = match files.get(2) {
        None => builder.with_no_client_auth(),
        Some(authorities) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(authorities, "tls_client_ca")?);
            // A client with no certificate may check health. `Authentication` refuses it the rest.
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
            let verifier = verifier.allow_unauthenticated().build();
            builder.with_client_cert_verifier(verifier.map_err(|e| format!("tls_client_ca: {e}"))?)
        }
    };
    let key = PrivateKeyDer::from_pem_slice(&files[1])
        .map_err(|_| "tls_key holds no unencrypted PEM key")?;
    let mut config = builder
        .with_single_cert(certificates(&files[0], "tls_cert")?, key)
        .map_err(|error| format!("tls_key does not go with tls_cert: {error}"))?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}
