//! A listener's certificate, and whose it trusts.

use std::cell::RefCell;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use rustls::ServerConfig;
use rustls::crypto::ring::Ticketer;
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;

use super::{Identity, binding_of, files, provider};

/// Whether clients show certificates, and the PEM file of the authorities that must have signed them.
#[derive(Clone, Debug)]
pub enum ClientCertificates {
    /// They are not asked to.
    NotAsked,
    /// Those that show none must get in some other way.
    Optional(PathBuf),
    /// The handshake fails without one.
    Required(PathBuf),
}

/// The TLS of a [`Listener`](crate::Listener). Clones share it.
#[derive(Clone)]
pub struct ServerTls(Rc<(Identity, ClientCertificates, RefCell<Loaded>)>);

#[derive(Clone)]
pub(super) struct Loaded {
    config: Arc<ServerConfig>,
    pub(super) binding: [u8; 32],
    /// The size of the certificates, which each handshake copies.
    pub(super) chain_bytes: usize,
}

/// Notes the name that one client asks for, which rustls does not tell otherwise.
#[derive(Debug)]
pub(super) struct NameNoter {
    certificates: Arc<dyn ResolvesServerCert>,
    pub(super) name: OnceLock<Option<String>>,
}

impl ResolvesServerCert for NameNoter {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.name.get_or_init(|| hello.server_name().map(String::from));
        self.certificates.resolve(hello)
    }
}

impl Loaded {
    pub(super) fn for_one_client(&self) -> (Arc<ServerConfig>, Arc<NameNoter>) {
        let mut config = ServerConfig::clone(&self.config);
        let noter = Arc::new(NameNoter { certificates: config.cert_resolver, name: OnceLock::new() });
        config.cert_resolver = noter.clone();
        (Arc::new(config), noter)
    }
}

impl ServerTls {
    /// Reads the files.
    pub fn load(identity: Identity, clients: ClientCertificates) -> io::Result<Self> {
        let loaded = RefCell::new(read(&identity, &clients)?);
        Ok(Self(Rc::new((identity, clients, loaded))))
    }

    /// Reads the files again, for connections from now on. If that fails, the old ones stay in use.
    pub fn reload(&self) -> io::Result<()> {
        let (identity, clients, loaded) = &*self.0;
        loaded.replace(read(identity, clients)?);
        Ok(())
    }

    pub(super) fn current(&self) -> Loaded {
        self.0.2.borrow().clone()
    }
}

fn read(identity: &Identity, clients: &ClientCertificates) -> io::Result<Loaded> {
    let verifier = |path| {
        files::authorities(path)
            .map(|roots| WebPkiClientVerifier::builder_with_provider(roots.into(), provider()))
    };
    let verifier = match clients {
        ClientCertificates::NotAsked => Ok(WebPkiClientVerifier::no_client_auth()),
        ClientCertificates::Optional(path) => verifier(path)?.allow_unauthenticated().build(),
        ClientCertificates::Required(path) => verifier(path)?.build(),
    };
    let (chain, key) = identity.read()?;
    let (binding, chain_bytes) = (binding_of(&chain[0]), chain.iter().map(|it| it.len()).sum());
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_client_cert_verifier(verifier.map_err(io::Error::other)?)
        .with_single_cert(chain, key)
        .map_err(|error| identity.unusable(error))?;
    // Clients keep what resumption needs, so it costs no memory here.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.ticketer = Ticketer::new().map_err(io::Error::other)?;
    config.send_tls13_tickets = 1;
    Ok(Loaded { config: Arc::new(config), binding, chain_bytes })
}
