//! A small certificate authority, for a first set-up.

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, Error, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, date_time_ymd,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};

use super::{binding_of, common_name};

/// An authority's key. Its certificates are valid from 1970 to 2099, since a board's clock may say anything.
pub struct Authority(KeyPair);

/// A certificate and its private key, in PEM.
pub struct Issued {
    /// It may be shown to anybody.
    pub certificate: String,
    /// It is a secret.
    pub key: String,
}

impl Authority {
    /// A new authority, and its own certificate and key.
    pub fn create() -> Result<(Self, Issued), Error> {
        let authority = Self(KeyPair::generate()?);
        let certificate = authority.description().self_signed(&authority.0)?.pem();
        let key = authority.0.serialize_pem();
        Ok((authority, Issued { certificate, key }))
    }

    /// The authority for which [`create`](Self::create) returned these. Any other is refused.
    pub fn restore(own: &Issued) -> Option<Self> {
        let authority = Self(KeyPair::from_pem(&own.key).ok()?);
        let certificate = CertificateDer::from_pem_slice(own.certificate.as_bytes()).ok()?;
        (common_name(&certificate)? == authority.name()).then_some(authority)
    }

    /// A certificate for a server that is reached by these names and addresses.
    pub fn for_server(&self, hosts: &[String]) -> Result<Issued, Error> {
        self.issue(
            described("Dormouse gateway", CertificateParams::new(hosts)?),
            ExtendedKeyUsagePurpose::ServerAuth,
        )
    }

    /// A certificate by which `user` logs in.
    pub fn for_user(&self, user: &str) -> Result<Issued, Error> {
        self.issue(described(user, CertificateParams::default()), ExtendedKeyUsagePurpose::ClientAuth)
    }

    fn issue(
        &self,
        mut description: CertificateParams,
        purpose: ExtendedKeyUsagePurpose,
    ) -> Result<Issued, Error> {
        description.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        description.extended_key_usages = vec![purpose];
        (description.is_ca, description.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        let key = KeyPair::generate()?;
        let certificate = description.signed_by(&key, &Issuer::new(self.description(), &self.0))?.pem();
        Ok(Issued { certificate, key: key.serialize_pem() })
    }

    /// It follows from the key, so the authority's certificate need not be parsed in order to issue another.
    fn description(&self) -> CertificateParams {
        let mut description = described(&self.name(), CertificateParams::default());
        description.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        description.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        description
    }

    fn name(&self) -> String {
        let [a, b, c, d, ..] = binding_of(self.0.public_key_raw());
        format!("Dormouse authority {:08x}", u32::from_be_bytes([a, b, c, d]))
    }
}

/// Whether a certificate can be for `text`: a host's name or an IP address.
pub fn is_host(text: &str) -> bool {
    ServerName::try_from(text).is_ok()
}

fn described(name: &str, mut description: CertificateParams) -> CertificateParams {
    description.distinguished_name = DistinguishedName::new();
    description.distinguished_name.push(DnType::CommonName, name);
    (description.not_before, description.not_after) =
        (date_time_ymd(1970, 1, 1), date_time_ymd(2099, 12, 31));
    description
}
