//! The serialised form of a [`Spec`].

use std::path::Path;

use serde::de::{Error as _, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Assignment, Entry, Key, Setting, Spec};
use crate::overlay::Bytes;
use crate::text::display;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    #[serde(default)]
    settings: T,
}

#[derive(Serialize, Deserialize)]
struct StoredEntry {
    key: String,
    value: Bytes,
    /// Where a pattern starts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    folder: Option<Bytes>,
    origin: String,
}

/// The version of a [`Spec`] in JSON, if only a newer usrun can read it.
pub(crate) fn newer_version(json: &[u8]) -> Option<u32> {
    let stored: Stored<IgnoredAny> = serde_json::from_slice(json).ok()?;
    (stored.version > VERSION).then_some(stored.version)
}

impl StoredEntry {
    fn new(Entry { setting, origin }: &Entry) -> StoredEntry {
        let (value, folder) = match setting {
            Setting::SetEnv(assignment) => (assignment.name.clone(), None),
            Setting::Hide(pattern) => (pattern.text.clone(), Some(Bytes::new(&pattern.folder))),
            // A pasted URL may hold a password.
            Setting::AllowNet(rule) | Setting::DenyNet(rule) if rule.to_string().contains('@') => {
                (rule.parsed.to_string().into(), None)
            }
            _ => (setting.text(), None),
        };
        StoredEntry {
            key: setting.key().full_name(),
            value: Bytes(value),
            folder: folder.filter(|folder| !folder.0.is_empty()),
            origin: origin.clone(),
        }
    }

    fn into_entry(self) -> Result<Entry, String> {
        // A key that is not known here may be a restriction, so it is never skipped.
        let key = Key::ALL.iter().find(|key| key.full_name() == self.key);
        let key = key.ok_or_else(|| format!("the setting {} needs a newer usrun", self.key))?;
        let mut setting = match key {
            Key::SetEnv => Setting::SetEnv(Assignment { name: self.value.0, value: None }),
            _ => key.read(&self.value.0).map_err(|problem| format!("{}: {problem}", self.key))?,
        };
        if let Some(folder) = &self.folder {
            setting.as_value_mut().start_at(Path::new(&folder.0));
        }
        Ok(Entry { setting, origin: self.origin })
    }
}

impl Serialize for Spec {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let settings: Vec<StoredEntry> = self.entries.iter().map(StoredEntry::new).collect();
        Stored { version: VERSION, settings }.serialize(to)
    }
}

impl<'de> Deserialize<'de> for Spec {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Spec, D::Error> {
        // The version is checked first, since a newer one may shape its settings otherwise.
        let Stored::<serde_json::Value> { version, settings } = Stored::deserialize(from)?;
        if version > VERSION {
            return Err(D::Error::custom(format!(
                "settings of format {version} need a newer usrun; this one reads {VERSION}"
            )));
        }
        let stored = Vec::<StoredEntry>::deserialize(settings).map_err(D::Error::custom)?;
        let entries: Result<_, _> = stored.into_iter().map(StoredEntry::into_entry).collect();
        Ok(Spec { entries: entries.map_err(|problem| D::Error::custom(display(problem)))? })
    }
}
