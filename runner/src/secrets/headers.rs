//! Puts values into a request, at the places where their services take them. No I/O.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::http::uri::{PathAndQuery, Uri};
use hyper::{Method, Request};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Secret;
use super::rules::{Slot, is_unclear};

/// A header with one of these in its name is one that servers keep out of logs and replies.
const CREDENTIAL_WORDS: [&str; 7] =
    ["auth", "cookie", "credential", "key", "password", "secret", "token"];
/// These only read so.
const OTHER_WORDS: [&str; 7] =
    ["authority", "cache", "csrf", "idempotency", "proxy-", "sec-websocket", "xsrf"];
/// GitHub wants this name with a token, and most others take any.
const GIT_USER: &str = "x-access-token";

/// Returns the spellings of values that the request now holds.
pub(super) fn substitute<B>(request: &mut Request<B>, secrets: &[&Secret]) -> Vec<String> {
    let mut sent = Vec::new();
    let (for_git, secrets): (Vec<&Secret>, Vec<_>) = secrets.iter().partition(|it| it.is_for_git);
    for (name, header) in request.headers_mut() {
        let Ok(text) = header.to_str() else { continue };
        let changed = match basic_login(text) {
            Some(login) => {
                replace(name, &login, &secrets, &mut sent).map(|it| basic(&it, &mut sent))
            }
            None => replace(name, text, &secrets, &mut sent),
        };
        if let Some(value) = changed.and_then(sensitive) {
            *header = value;
        }
    }
    if let Some(uri) = with_query(request.uri(), &secrets, &mut sent) {
        *request.uri_mut() = uri;
    }
    if let Some(Secret { git_user, value, .. }) = for_git.first().filter(|_| is_gits(request)) {
        let login = format!("{}:{value}", git_user.as_deref().unwrap_or(GIT_USER));
        let header = sensitive(basic(&login, &mut sent));
        header.map(|header| request.headers_mut().insert(AUTHORIZATION, header));
    }
    sent
}

fn sensitive(text: String) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// What the paths of forges' other services have.
const API_PARTS: [&str; 5] = ["/api/v1/", "/api/v3/", "/api/v4/", "/rest/api/", "/_apis/"];

/// Whether it is a request of git's or of Git LFS's, and none for the rest of the host's API.
fn is_gits<B>(request: &Request<B>) -> bool {
    let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
    let services = ["git-upload-pack", "git-receive-pack"];
    let kind =
        request.headers().get(CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
    // A file in a repository may have any name, and an API puts that at the end of a path.
    let is_api = path.starts_with("/api/") || API_PARTS.iter().any(|part| path.contains(part));
    let lfs = [".git/info/lfs/", ".git/gitlab-lfs/"].iter().find_map(|it| path.split_once(it));
    let is_object = |rest: &str| {
        let id = rest.strip_prefix("objects/").and_then(|rest| rest.split('/').next());
        id.is_some_and(|id| id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
    };
    !is_unclear(path)
        && !is_api
        && match (request.method(), lfs) {
            (&Method::GET, Some((_, rest))) => rest == "locks" || is_object(rest),
            (&Method::PUT, Some((_, rest))) => is_object(rest),
            (&Method::POST, Some(_)) => kind.starts_with("application/vnd.git-lfs+json"),
            (&Method::GET, None) => {
                path.ends_with("/info/refs")
                    && services.iter().any(|it| query == format!("service={it}"))
            }
            (&Method::POST, None) => services.iter().any(|service| {
                path.ends_with(&format!("/{service}"))
                    && kind == format!("application/x-{service}-request")
            }),
            _ => false,
        }
}

/// `USER:PASSWORD`, in which git and `curl -u` encode a token.
fn basic_login(header: &str) -> Option<String> {
    let (_, token) =
        header.split_once(' ').filter(|(word, _)| word.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(STANDARD.decode(token.trim()).ok()?).ok()
}

fn basic(login: &str, sent: &mut Vec<String>) -> String {
    let encoded = STANDARD.encode(login);
    sent.push(encoded.clone());
    format!("Basic {encoded}")
}

fn may_go_in(secret: &Secret, header: &str) -> bool {
    match &secret.binding.slots[..] {
        [] => {
            CREDENTIAL_WORDS.iter().any(|word| header.contains(word))
                && !OTHER_WORDS.iter().any(|word| header.contains(word))
        }
        slots => slots.iter().any(|slot| matches!(slot, Slot::Header(name) if name == header)),
    }
}

fn replace(
    header: &HeaderName,
    text: &str,
    secrets: &[&Secret],
    sent: &mut Vec<String>,
) -> Option<String> {
    let mut changed: Option<String> = None;
    for secret in secrets.iter().filter(|secret| text.contains(&secret.placeholder)) {
        if may_go_in(secret, header.as_str()) {
            let text = changed.as_deref().unwrap_or(text);
            changed = Some(text.replace(&secret.placeholder, &secret.value));
            sent.push(secret.value.clone());
        } else if !secrets
            .iter()
            .any(|it| it.value == secret.value && may_go_in(it, header.as_str()))
        {
            secret.is_misplaced.call_once(|| {
                let binding = &secret.binding;
                let name = &binding.variable;
                tracing::warn!(
                    "{name} is not put into the header {header}; \
                     if its service takes it there, write --secret '{binding}#{header}'"
                );
            });
        }
    }
    changed
}

/// `uri` with values for the parameters that are nothing but a placeholder, where that is meant.
fn with_query(uri: &Uri, secrets: &[&Secret], sent: &mut Vec<String>) -> Option<Uri> {
    let count = sent.len();
    let parameters = uri.query()?.split('&').map(|parameter| {
        let (name, given) = parameter.split_once('=').unwrap_or_default();
        let is_due =
            |secret: &&&Secret| secret.placeholder == given && secret.binding.takes_query(name);
        let Some(secret) = secrets.iter().find(is_due) else { return parameter.to_owned() };
        const ESCAPED: &percent_encoding::AsciiSet =
            &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
        let value = utf8_percent_encode(&secret.value, ESCAPED).to_string();
        sent.push(value.clone());
        format!("{name}={value}")
    });
    let target = format!("{}?{}", uri.path(), parameters.collect::<Vec<_>>().join("&"));
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(PathAndQuery::try_from(target).ok()?);
    Uri::from_parts(parts).ok().filter(|_| sent.len() > count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gits_own_requests_get_its_credential() {
        let object = format!("/o/r.git/info/lfs/objects/{}", "a".repeat(64));
        let (pack, lfs) = ("application/x-git-upload-pack-request", "application/vnd.git-lfs+json");
        for (method, path, kind, expected) in [
            ("GET", "/o/api/info/refs?service=git-upload-pack", "", true),
            ("POST", "/o/r.git/git-upload-pack", pack, true),
            ("POST", "/o/r.git/info/lfs/objects/batch", lfs, true),
            ("PUT", &object, "", true),
            ("DELETE", &object, "", false),
            ("PUT", "/repos/o/r/contents/a.git/info/lfs/b", lfs, false),
            ("POST", "/o/r/git-upload-pack", "application/json", false),
            ("POST", "/api/v1/repos/o/r/contents/git-upload-pack", pack, false),
        ] {
            let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, kind);
            assert_eq!(is_gits(&request.body(()).unwrap()), expected, "{method} {path}");
        }
    }
}
