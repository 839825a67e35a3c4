//! Swaps placeholders for values in a request's headers, and nowhere else. No I/O.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{HOST, HeaderMap, HeaderValue};

use super::Secret;

/// Returns the spellings of values that the request now holds.
pub(super) fn substitute(headers: &mut HeaderMap, secrets: &[&Secret]) -> Vec<String> {
    let mut sent = Vec::new();
    for (_, header) in headers.iter_mut().filter(|(name, _)| **name != HOST) {
        let Ok(text) = header.to_str() else { continue };
        let changed = match basic_login(text) {
            Some(login) => replace(&login, secrets, &mut sent).map(|login| {
                let encoded = STANDARD.encode(login);
                sent.push(encoded.clone());
                format!("Basic {encoded}")
            }),
            None => replace(text, secrets, &mut sent),
        };
        if let Some(mut value) = changed.and_then(|text| HeaderValue::try_from(text).ok()) {
            value.set_sensitive(true);
            *header = value;
        }
    }
    sent
}

/// `USER:PASSWORD`, in which git and `curl -u` encode a token.
fn basic_login(header: &str) -> Option<String> {
    let (_, token) =
        header.split_once(' ').filter(|(word, _)| word.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(STANDARD.decode(token.trim()).ok()?).ok()
}

fn replace(text: &str, secrets: &[&Secret], sent: &mut Vec<String>) -> Option<String> {
    let mut changed = None;
    for secret in secrets.iter().filter(|secret| text.contains(&secret.placeholder)) {
        changed =
            Some(changed.as_deref().unwrap_or(text).replace(&secret.placeholder, &secret.value));
        sent.push(secret.value.clone());
    }
    changed
}
