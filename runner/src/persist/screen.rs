//! Decides what of a persisted file may reach the host, where nobody reviews it.
//!
//! No file with a secret's placeholder does. In a *screened* path an agent keeps its login and its
//! conversations, and nothing gets through that it would later obey.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use memchr::memmem::find;
use review::Screening;
use review::repository::read_small_file;
use serde_json::Value;

use crate::secrets::PLACEHOLDER_START;

/// The largest file that is rewritten.
const MAX_REWRITTEN: u64 = 256 << 20;
/// What a conversation says in place of [`PLACEHOLDER_START`].
const REMOVED: &[u8; PLACEHOLDER_START.len()] = b"removed-credential";

pub(super) struct Screen {
    pub(super) persisted: Vec<PathBuf>,
    pub(super) screened: Vec<PathBuf>,
}

impl Screen {
    pub(super) fn judge(&self, path: &Path, mut file: &File) -> io::Result<Screening> {
        let is_screened = self.screened.iter().any(|top| path.starts_with(top));
        let top = self.persisted.iter().find(|top| path.starts_with(top));
        let inside = top.and_then(|top| path.strip_prefix(top).ok()).unwrap_or(path);
        let has_extension = |extension| path.extension() == Some(OsStr::new(extension));
        let is_named = inside.as_os_str().is_empty();
        if is_screened
            && !is_named
            && (has_extension("md") || inside.iter().any(|it| it == "memory"))
        {
            return Ok(Screening::Leave);
        }
        let is_login = is_screened && is_named && has_extension("json");
        if !is_login && !has_placeholder(file)? {
            return Ok(Screening::Copy);
        }
        let mut text = Vec::new();
        if is_screened {
            file.rewind()?;
            file.take(MAX_REWRITTEN + 1).read_to_end(&mut text)?;
        }
        Ok(if !is_screened || text.len() as u64 > MAX_REWRITTEN {
            tracing::warn!("{path:?} is not persisted, since it holds a placeholder for a secret");
            Screening::Leave
        } else if is_login {
            login(path, &text, &read_small_file(path).unwrap_or_default())
        } else {
            let starts: Vec<_> = memchr::memmem::find_iter(&text, PLACEHOLDER_START).collect();
            starts.into_iter().for_each(|at| text[at..][..REMOVED.len()].copy_from_slice(REMOVED));
            Screening::Replace(text)
        })
    }
}

fn has_placeholder(mut file: &File) -> io::Result<bool> {
    let mut window = Vec::new();
    file.rewind()?;
    while file.by_ref().take(1 << 20).read_to_end(&mut window)? > 0 {
        if find(&window, PLACEHOLDER_START.as_bytes()).is_some() {
            return Ok(true);
        }
        window.drain(..window.len().saturating_sub(PLACEHOLDER_START.len()));
    }
    Ok(false)
}

/// A login file may gain tokens. An entry that gains anything else stays as the host has it.
fn login(path: &Path, guests: &[u8], hosts: &[u8]) -> Screening {
    let Ok(Value::Object(mut entries)) = serde_json::from_slice(guests) else {
        // The agent's parser may take what this one does not.
        let is_inert =
            !guests.contains(&b'{') && find(guests, PLACEHOLDER_START.as_bytes()).is_none();
        return if is_inert { Screening::Copy } else { Screening::Leave };
    };
    let hosts: Value = serde_json::from_slice(hosts).unwrap_or_default();
    let refused =
        entries.iter().filter(|(name, value)| gains_setting(name, value, hosts.get(name)));
    let refused: Vec<String> = refused.map(|(name, _)| name.clone()).collect();
    if refused.is_empty() {
        return Screening::Copy;
    }
    tracing::warn!("{path:?} is persisted without {refused:?}: that is more than a login");
    // The rest of a login that was made with a placeholder, such as its kind, is no better.
    if find(guests, PLACEHOLDER_START.as_bytes()).is_some() && entries[&refused[0]].is_string() {
        return Screening::Leave;
    }
    for name in refused {
        match hosts.get(&name) {
            Some(value) => entries.insert(name, value.clone()),
            None => entries.remove(&name),
        };
    }
    Screening::Replace(format!("{:#}\n", Value::Object(entries)).into_bytes())
}

/// Whether `value` has a text that `before` lacks and that an agent would fetch, run or believe.
fn gains_setting(name: &str, value: &Value, before: Option<&Value>) -> bool {
    if before == Some(value) {
        return false;
    }
    let lower = name.to_ascii_lowercase();
    let is_active = |text: &str| {
        text.starts_with(['!', '$'])
            || text.contains(PLACEHOLDER_START)
            || text == "wellknown"
            || text.contains("://") && !lower.starts_with("scope")
            || ["url", "uri", "host", "command", "endpoint"].iter().any(|it| lower.ends_with(it))
    };
    let at = |name: &str| before.and_then(|before| before.get(name));
    before.is_none() && (name.contains("://") || lower == "env")
        || match value {
            Value::String(text) => is_active(text),
            Value::Array(items) => items.iter().any(|item| gains_setting(name, item, None)),
            Value::Object(all) => {
                lower == "env" || all.iter().any(|(name, it)| gains_setting(name, it, at(name)))
            }
            _ => false,
        }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn kept(guests: &Value, hosts: &Value) -> Option<Value> {
        match login(
            Path::new("auth.json"),
            guests.to_string().as_bytes(),
            hosts.to_string().as_bytes(),
        ) {
            Screening::Copy => Some(guests.clone()),
            Screening::Replace(text) => serde_json::from_slice(&text).ok(),
            Screening::Leave => None,
        }
    }

    #[test]
    fn a_login_gains_tokens_and_nothing_else() {
        let hosts = json!({"a": {"refresh": "1", "enterpriseUrl": "a.test"}, "b": {"key": "2"}});
        let refreshed = json!({
            "a": {"refresh": "3", "enterpriseUrl": "a.test"},
            "b": {"key": "2"},
            "scope": "https://a.test/all",
        });
        assert_eq!(kept(&refreshed, &hosts), Some(refreshed.clone()));
        for (name, entry) in [
            ("https://c.test", json!({"token": "4"})),
            ("c.test", json!({"type": "wellknown"})),
            ("b", json!({"key": "!touch x"})),
            ("b", json!({"key": "usrun-placeholder-KEY-only"})),
            ("b", json!({"key": "2", "enterpriseUrl": "c.test"})),
            ("b", json!({"key": "2", "env": {"NODE_OPTIONS": "x"}})),
        ] {
            let mut guests = refreshed.clone();
            guests[name] = entry;
            assert_eq!(kept(&guests, &hosts), Some(refreshed.clone()), "{guests}");
        }
        let with_placeholder = json!({"auth_mode": "apikey", "KEY": "usrun-placeholder-KEY-only"});
        assert_eq!(kept(&with_placeholder, &hosts), None);
    }
}
