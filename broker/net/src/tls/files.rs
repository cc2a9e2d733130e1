//! Certificates and keys in PEM files. No error quotes a file's contents.

use std::io;
use std::path::{Path, PathBuf};

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// The files by which one end proves who it is.
#[derive(Clone, Debug)]
pub struct Identity {
    /// Its certificate, followed by any intermediate ones.
    pub certificate: PathBuf,
    /// Its private key, without a passphrase.
    pub key: PathBuf,
}

impl Identity {
    pub(super) fn read(&self) -> io::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let key = PrivateKeyDer::from_pem_slice(crate::secret::read_private(&self.key)?.as_bytes()).map_err(
            |_| io::Error::other(format!("{:?} holds no PEM private key without a passphrase", self.key)),
        )?;
        Ok((certificates(&self.certificate)?, key))
    }

    pub(super) fn unusable(&self, error: rustls::Error) -> io::Error {
        let Self { certificate, key } = self;
        io::Error::other(match error {
            rustls::Error::InconsistentKeys(_) => format!("{key:?} is not the key of {certificate:?}"),
            error => format!("cannot use {certificate:?} with {key:?}: {error}"),
        })
    }
}

pub(super) fn authorities(path: &Path) -> io::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(certificates(path)?) {
        (0, _) => Err(io::Error::other(format!("{path:?} holds no usable certificate"))),
        _ => Ok(roots),
    }
}

fn certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let all: Option<Vec<_>> =
        CertificateDer::pem_slice_iter(crate::secret::read_text(path)?.as_bytes()).map(Result::ok).collect();
    all.filter(|all| !all.is_empty())
        .ok_or_else(|| io::Error::other(format!("{path:?} holds no PEM certificate")))
}
