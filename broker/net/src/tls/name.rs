//! Finds the name that a certificate gives its owner.

use rustls::pki_types::CertificateDer;

/// The object identifier 2.5.4.3.
const COMMON_NAME: &[u8] = &[0x55, 4, 3];
/// UTF8String, PrintableString and IA5String.
const TEXT_TAGS: [u8; 3] = [0x0c, 0x13, 0x16];

/// The common name (CN) in the subject of a DER certificate, if it has exactly one.
pub fn common_name(certificate: &[u8]) -> Option<String> {
    let certificate = CertificateDer::from(certificate);
    let certificate = webpki::EndEntityCert::try_from(&certificate).ok()?;
    let (mut sets, mut name) = (certificate.subject(), None);
    while !sets.is_empty() {
        let (_, mut attributes) = take_element(&mut sets)?;
        while !attributes.is_empty() {
            let (_, mut attribute) = take_element(&mut attributes)?;
            let ((_, kind), value) = (take_element(&mut attribute)?, take_element(&mut attribute)?);
            if kind == COMMON_NAME && name.replace(value).is_some() {
                return None;
            }
        }
    }
    let (_, text) = name.filter(|(tag, _)| TEXT_TAGS.contains(tag))?;
    String::from_utf8(text.to_vec()).ok()
}

/// The tag and the contents of the next DER element.
fn take_element<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (tag, length, rest) = match *bytes {
        &[tag, length @ ..=0x7f, ref rest @ ..] | &[tag, 0x81, length, ref rest @ ..] => {
            (tag, length.into(), rest)
        }
        &[tag, 0x82, high, low, ref rest @ ..] => (tag, u16::from_be_bytes([high, low]).into(), rest),
        _ => return None,
    };
    let (contents, rest) = rest.split_at_checked(length)?;
    *bytes = rest;
    Some((tag, contents))
}
