//! A run's policy: every setting of the command line, gathered from layers, each with its origin.
//!
//! [`key`] is the table of settings, [`file`] reads the TOML format, [`layers`] stacks the files,
//! [`profile`] turns a profile into plain settings, [`learn`] makes a policy from a log, and
//! [`store`] keeps what the user has trusted or allowed. The result goes back to the command line as flags.

mod file;
mod key;
mod layers;
mod learn;
mod place;
mod profile;
mod registry;
mod store;
#[cfg(test)]
mod tests;

use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

pub(crate) use self::file::Reader;
use self::key::Shape;
pub(crate) use self::key::{Key, Kind};
pub(crate) use self::layers::{Resolved, project_file, resolve, user_file};
pub(crate) use self::learn::learn;
pub(crate) use self::place::Place;
pub(crate) use self::profile::{NONE as NO_PROFILE, Profile};
pub(crate) use self::store::{Scope, files_in_use, note_in_use, remember_for, set_trust};
use crate::text::{display, is_unsafe};

/// The newest format of a policy file.
const VERSION: u32 = 1;

/// One value of a key. A relative path starts at the project's top.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) key: Key,
    pub(crate) value: OsString,
    /// Where it came from, such as a file and line.
    pub(crate) origin: String,
}

impl Entry {
    /// The name and value of a table's entry.
    fn pair(&self) -> (&OsStr, &OsStr) {
        let mut parts = self.value.as_bytes().splitn(2, |byte| *byte == b'=');
        let mut next = || OsStr::from_bytes(parts.next().unwrap_or_default());
        (next(), next())
    }

    fn replaces(&self, earlier: &Entry) -> bool {
        match (self.key, earlier.key) {
            (Key::PassEnv, Key::SetEnv) => self.value == earlier.pair().0,
            (own, other) if own != other => false,
            _ => match self.key.row().shape {
                Shape::List => false,
                Shape::Table => self.pair().0 == earlier.pair().0,
                Shape::Single => true,
            },
        }
    }
}

/// Settings, in the order of their layers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    entries: Vec<Entry>,
}

impl Policy {
    /// Adds a value on top of those so far. `origin` becomes its comment in [`Self::to_toml`].
    pub(crate) fn add(&mut self, key: Key, value: impl Into<OsString>, origin: &str) {
        let entry = Entry { key, value: value.into(), origin: origin.to_owned() };
        // In these two lists the order matters, so a repeat is news.
        let is_known = !matches!(key, Key::Arguments | Key::Profiles)
            && self.values(key).any(|known| known == entry.value);
        // No layer takes back what another requires.
        let is_required =
            matches!(key, Key::RequireLandlock | Key::RequireCgroups) && self.is_on(key);
        if !is_known && !is_required {
            self.entries.retain(|earlier| !entry.replaces(earlier));
            self.entries.push(entry);
        }
    }

    /// Puts `layer` on top.
    pub(crate) fn extend(&mut self, layer: Policy) {
        for Entry { key, value, origin } in layer.entries {
            self.add(key, value, &origin);
        }
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    fn entries_of(&self, key: Key) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| entry.key == key)
    }

    pub(crate) fn values(&self, key: Key) -> impl Iterator<Item = &OsStr> {
        self.entries_of(key).map(|entry| &*entry.value)
    }

    fn texts(&self, key: Key) -> impl Iterator<Item = &str> {
        self.values(key).filter_map(OsStr::to_str)
    }

    /// A switch's position, if a layer has set it.
    pub(crate) fn switch(&self, key: Key) -> Option<bool> {
        self.values(key).next().map(|value| value == "true")
    }

    pub(crate) fn is_on(&self, key: Key) -> bool {
        self.switch(key) == Some(true)
    }

    /// A policy file that says the same, in inert text, with each origin as a comment.
    pub(crate) fn to_toml(&self) -> String {
        let mut text = format!("version = {VERSION}\n");
        let mut section = "";
        for &key in Key::ALL.iter().filter(|&&key| self.values(key).next().is_some()) {
            let row = key.row();
            if row.section != section {
                section = row.section;
                let _ = write!(text, "\n[{section}]\n");
            }
            let lines: String = self.entries_of(key).map(line).collect();
            let _ = match row.shape {
                Shape::List => write!(text, "{} = [\n{lines}]\n", row.name),
                Shape::Table | Shape::Single => text.write_str(&lines),
            };
        }
        text
    }
}

fn line(entry: &Entry) -> String {
    let row = entry.key.row();
    let Some(value) = entry.value.to_str() else {
        return format!("# not UTF-8, so only a flag can name it: {}\n", display(&entry.value));
    };
    let setting = match (row.shape, row.kind) {
        (Shape::List, _) => format!("    {},", quote(value)),
        (Shape::Table, _) => {
            let (name, value) = value.split_once('=').unwrap_or((value, ""));
            format!("{}.{} = {}", row.name, quote(name), quote(value))
        }
        (Shape::Single, Kind::Switch | Kind::Count | Kind::Number) => {
            format!("{} = {value}", row.name)
        }
        (Shape::Single, _) => format!("{} = {}", row.name, quote(value)),
    };
    match display(&entry.origin) {
        origin if origin.is_empty() => format!("{setting}\n"),
        origin => format!("{setting:<43} # {origin}\n"),
    }
}

/// A TOML string. Beyond what TOML asks, all that a terminal would act on is escaped.
fn quote(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if is_unsafe(c) => format!("\\U{:08X}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
