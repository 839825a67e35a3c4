//! SHA-256 digests, as OCI writes them.

use ring::digest::{Digest, SHA256};

const PREFIX: &str = "sha256:";

pub(crate) fn of(bytes: &[u8]) -> String {
    text(&ring::digest::digest(&SHA256, bytes))
}

pub(crate) fn text(digest: &Digest) -> String {
    digest.as_ref().iter().fold(PREFIX.to_owned(), |text, byte| text + &format!("{byte:02x}"))
}

/// The digits of a whole digest, which are safe as a file's name.
pub(crate) fn digits(digest: &str) -> Option<&str> {
    digest.strip_prefix(PREFIX).filter(|digits| digits.len() == 64 && is_hex(digits))
}

pub(crate) fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
