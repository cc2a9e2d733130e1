//! The client's end of TLS.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use futures_rustls::TlsConnector;
use futures_rustls::client::TlsStream;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use smol::io::{AsyncRead, AsyncWrite};

use super::{Identity, binding_of, files, provider};

/// Whose certificates a client accepts.
#[derive(Clone, Debug)]
pub(crate) enum Trust {
    System,
    File(PathBuf),
    /// Only for a login that covers the certificate.
    Anyone,
}

/// When each file was last changed.
type Stamps = Vec<Option<SystemTime>>;

/// A client's TLS. It remembers sessions to resume them, and reads its files again once they change.
#[derive(Debug)]
pub(crate) struct ClientTls {
    trust: Trust,
    identity: Option<Identity>,
    loaded: Mutex<Option<(Stamps, Arc<ClientConfig>)>>,
}

impl ClientTls {
    pub(crate) fn new(trust: Trust, identity: Option<Identity>) -> Self {
        Self { trust, identity, loaded: Mutex::new(None) }
    }

    pub(crate) fn config(&self) -> io::Result<Arc<ClientConfig>> {
        let authorities = if let Trust::File(path) = &self.trust { Some(path) } else { None };
        let files = self.identity.iter().flat_map(|it| [&it.certificate, &it.key]).chain(authorities);
        let stamps: Stamps = files.map(|path| path.metadata().and_then(|it| it.modified()).ok()).collect();
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        match &*loaded {
            Some((then, config)) if *then == stamps => Ok(config.clone()),
            _ => Ok(loaded.insert((stamps, Arc::new(self.read()?))).1.clone()),
        }
    }

    /// Has the files read again, the system's too, in case they have been put right.
    pub(crate) fn forget(&self) {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    fn read(&self) -> io::Result<ClientConfig> {
        let by_authorities = |roots: RootCertStore| {
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build().map_err(|_| {
                io::Error::other(
                    "this system trusts no authority; install ca-certificates, or give a CA file",
                )
            })
        };
        let verifier: Arc<dyn ServerCertVerifier> = match &self.trust {
            Trust::File(path) => by_authorities(files::authorities(path)?)?,
            Trust::System => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                by_authorities(roots)?
            }
            Trust::Anyone => Arc::new(AnyHolder(provider().signature_verification_algorithms)),
        };
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(verifier);
        let Some(identity) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        let (chain, key) = identity.read()?;
        builder.with_client_auth_cert(chain, key).map_err(|error| identity.unusable(error))
    }
}

/// Shakes hands with `host`. Returns the channel binding too.
pub(crate) async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
    config: Arc<ClientConfig>,
    host: &str,
    stream: S,
) -> io::Result<(TlsStream<S>, Vec<u8>)> {
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    let stream = TlsConnector::from(config).connect(name, stream).await?;
    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let binding = binding_of(certificate.ok_or(io::ErrorKind::InvalidData)?).to_vec();
    Ok((stream, binding))
}

/// Accepts any certificate from a server that holds its key.
#[derive(Debug)]
struct AnyHolder(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyHolder {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
