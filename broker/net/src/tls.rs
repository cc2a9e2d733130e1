//! TLS 1.2 and 1.3, by rustls and ring.

mod authority;
mod client;
mod engine;
mod files;
mod name;
mod server;
mod session;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use authority::{Authority, Issued, is_host};
pub(crate) use client::{ClientTls, Trust, connect};
pub use files::Identity;
pub use name::common_name;
use ring::digest;
use rustls::crypto::CryptoProvider;
use rustls::{AlertDescription, CertificateError, Error};
pub use server::{ClientCertificates, ServerTls};
pub use session::RECORDS_SHARE;
pub(crate) use session::Session;

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but the alternative is too large")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A server's certificate as a channel binding, in the manner of RFC 5929.
fn binding_of(certificate: &[u8]) -> [u8; 32] {
    digest::digest(&digest::SHA256, certificate).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// Says why TLS failed, in words that tell what to put right.
pub(crate) fn explain(error: &Error) -> String {
    use CertificateError::*;
    let date = |time: &rustls::pki_types::UnixTime| {
        // A certificate may give any date, and only those before the year 10000 can be shown.
        let since_1970 = std::time::Duration::from_secs(time.as_secs().min(253_402_300_799));
        humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + since_1970)
    };
    match error {
        Error::InvalidCertificate(NotValidYetContext { time, not_before }) => format!(
            "this machine's clock is probably wrong: it says {}, and the other end's certificate is valid from {}",
            date(time),
            date(not_before)
        ),
        Error::InvalidCertificate(ExpiredContext { time, not_after }) => format!(
            "the other end's certificate expired at {}, unless this machine's clock is wrong: it says {}",
            date(not_after),
            date(time)
        ),
        Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
            "the other end's certificate is not from a trusted authority; check the CA file".into()
        }
        Error::AlertReceived(AlertDescription::CertificateRequired) => {
            "the other end demands a client certificate".into()
        }
        Error::AlertReceived(
            alert @ (AlertDescription::BadCertificate
            | AlertDescription::UnknownCA
            | AlertDescription::CertificateExpired
            | AlertDescription::CertificateUnknown
            | AlertDescription::DecryptError),
        ) => format!("the other end refused this one's certificate ({alert:?})"),
        Error::InvalidMessage(_) => "the other end does not speak TLS".into(),
        // It can quote names from a certificate.
        other => other.to_string().replace(char::is_control, " "),
    }
}
