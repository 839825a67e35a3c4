//! What the HTTP and TLS targets share: a client's stream, fed to an inspector in pieces.

use netstack::Inspector;

pub const SITE: &str = "example.test";

pub fn is_site(name: &[u8]) -> bool {
    name.strip_suffix(b".").unwrap_or(name).eq_ignore_ascii_case(SITE.as_bytes())
}

/// What the server receives, and whether the inspector had no objection. A `piece` of 0 feeds the
/// stream whole.
pub fn feed(mut inspector: Inspector, stream: &[u8], piece: u8) -> (Vec<u8>, bool) {
    let piece = if piece == 0 { usize::MAX } else { piece.into() };
    let mut cleared = Vec::new();
    let verdict = stream.chunks(piece).try_for_each(|part| inspector.feed(part, &mut cleared));
    if let Some(named) = verdict.as_ref().err().and_then(|violation| violation.named.as_ref()) {
        assert!(!named.contains(char::is_control), "{named:?} would reach the user's terminal");
    }
    (cleared, verdict.is_ok())
}
