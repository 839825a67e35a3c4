//! Profiles: policies that adapt to the user's machine. The built-in ones are in `profiles/`.
//!
//! In a profile, what the user lacks is left out rather than an error: a path to show, or a
//! secret's variable. Its `[profile]` section says how to find the rest.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Entry, Key, Place, Policy, Reader, file, registry, store};
use crate::error::{Error, Result};
use crate::secrets::{Binding, Site};
use crate::text::display;

/// In place of a profile's name: none of those named so far, and none by the command's name.
pub(crate) const NONE: &str = "none";
/// How far into a conversation's file its working folder is looked for.
const HISTORY_HEAD: u64 = 8 << 10;

macro_rules! built_in {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../profiles/", $name, ".toml")))),*]
    };
}

/// Chosen by the command's name.
pub(super) const AGENTS: &[(&str, &str)] =
    built_in!("aider", "claude", "codex", "gemini", "opencode");
pub(super) const TOOLS: &[(&str, &str)] = built_in!("apt", "cargo", "github", "npm", "pip");

pub(super) fn is_agent(name: &str) -> bool {
    AGENTS.iter().any(|(agent, _)| *agent == name)
}

pub(crate) struct Profile<'a> {
    origin: String,
    data: Policy,
    place: &'a Place,
}

impl<'a> Profile<'a> {
    /// The user's profile of this name, or else the built-in one.
    pub(crate) fn load(name: &str, place: &'a Place, reader: &mut Reader) -> Result<Self> {
        let origin = format!("profile {}", display(name));
        let own = place.settings().map(|folder| folder.join(format!("profiles/{name}.toml")));
        let built_in = || AGENTS.iter().chain(TOOLS);
        let data = if let Some(path) = own.filter(|path| !name.contains('/') && path.exists()) {
            reader.read(&path)?
        } else if let Some((_, text)) = built_in().find(|(known, _)| *known == name) {
            file::parse(text.as_bytes(), &origin, true)?
        } else {
            let names: Vec<&str> = built_in().map(|(name, _)| *name).collect();
            return Err(Error::BadOption(format!(
                "there is no {origin}; there are {}, and {NONE}",
                names.join(", ")
            )));
        };
        Ok(Profile { origin, data, place })
    }

    pub(super) fn arguments(&self) -> impl Iterator<Item = &OsStr> {
        self.data.values(Key::Arguments)
    }

    pub(super) fn learns_registries(&self) -> bool {
        self.data.values(Key::RegistryLines).next().is_some()
    }

    /// Its plain settings on this machine, for a run whose other layers are `stated`.
    pub(super) fn settings(&self, stated: &Policy) -> Policy {
        let mut policy = Policy::default();
        for entry in &self.data.entries {
            let value = match entry.key {
                Key::Show => self.path(&entry.value).filter(|path| path.exists()).map(Into::into),
                Key::Persist => self.path(&entry.value).map(Into::into),
                Key::AllowNet => Some(
                    match self.endpoint(entry.value.to_string_lossy().trim_end_matches(":443")) {
                        Some(site) => site.net_rule().into(),
                        None => entry.value.clone(),
                    },
                ),
                Key::Secrets => self.secret(entry, stated),
                key => (!key.is_for_profiles()).then(|| entry.value.clone()),
            };
            value.into_iter().for_each(|value| policy.add(entry.key, value, &self.origin));
        }
        for folder in self.data.values(Key::SharedHistory).filter_map(|path| self.path(path)) {
            let origin = format!("{}: another project's conversation", self.origin);
            // Each is distinct, and there may be thousands.
            let hide = |path: PathBuf| Entry {
                key: Key::Hide,
                value: path.into(),
                origin: origin.clone(),
            };
            policy.entries.extend(others_history(&folder, &self.place.project).map(hide));
            policy.add(Key::Persist, folder, &self.origin);
        }
        let files = self.data.values(Key::RegistryFiles).filter_map(|path| self.path(path));
        for (site, source) in registry::learn(&self.data, files, self.place) {
            policy.add(Key::AllowNet, site.net_rule(), &format!("{}, from {source}", self.origin));
        }
        policy
    }

    /// The variables that `key`'s table names, each with what it stands in for, if they are set.
    fn overrides(&self, key: Key) -> impl Iterator<Item = (&OsStr, OsString)> {
        self.data.entries_of(key).filter_map(|entry| {
            let (variable, usual) = entry.pair();
            Some((usual, std::env::var_os(variable).filter(|value| !value.is_empty())?))
        })
    }

    /// Where a path of the profile lies here, unless a symlink in the project diverts it.
    fn path(&self, written: &OsStr) -> Option<PathBuf> {
        let Place { folder, project, .. } = self.place;
        let written = PathBuf::from(
            (written.to_str()?)
                .replace("{folder_slug}", &slug(folder))
                .replace("{folder_sha256}", &store::sha256([folder.as_os_str().as_bytes()])),
        );
        let moved = self.overrides(Key::Moved).find_map(|(usual, moved)| {
            Some(Path::new(&moved).join(written.strip_prefix(usual).ok()?))
        });
        let path = self.place.expand(moved.unwrap_or(written), project);
        (!self.place.is_diverted(&path)).then_some(path)
    }

    /// The server that the user has put in place of `host`.
    fn endpoint(&self, host: &str) -> Option<Site> {
        let (_, url) = self.overrides(Key::Endpoints).find(|(usual, _)| *usual == host)?;
        Site::of_url(url.to_str()?)
    }

    /// Nothing, if the variable is unset or another layer says what becomes of it.
    fn secret(&self, entry: &Entry, stated: &Policy) -> Option<OsString> {
        let mut binding: Binding = entry.value.to_str()?.parse().ok()?;
        std::env::var_os(&binding.variable).filter(|value| !value.is_empty())?;
        let is_stated = stated.entries.iter().any(|other| {
            matches!(other.key, Key::PassEnv | Key::SetEnv) && *other.pair().0 == *binding.variable
        });
        binding.site = self.endpoint(&binding.site.to_string()).unwrap_or(binding.site);
        (!is_stated).then(|| binding.to_string().into())
    }
}

/// A folder's name among Claude Code's projects, which counts in UTF-16 units.
fn slug(folder: &Path) -> String {
    let plain = |unit| u8::try_from(unit).ok().filter(u8::is_ascii_alphanumeric);
    folder
        .to_string_lossy()
        .encode_utf16()
        .map(|unit| plain(unit).map_or('-', char::from))
        .collect()
}

/// The files below `folder` that do not begin by naming a working folder in `project`.
fn others_history(folder: &Path, project: &Path) -> impl Iterator<Item = PathBuf> {
    let quoted = serde_json::Value::from(project.to_string_lossy()).to_string();
    let start = format!("\"cwd\":{}", &quoted[..quoted.len() - 1]);
    let is_own = move |path: &Path| {
        let mut head = Vec::new();
        let _ = File::open(path).and_then(|file| file.take(HISTORY_HEAD).read_to_end(&mut head));
        let head = String::from_utf8_lossy(&head);
        head.split_once(&start).is_some_and(|(_, rest)| rest.starts_with(['"', '/']))
    };
    let found = ignore::WalkBuilder::new(folder).standard_filters(false).build().flatten();
    found
        .filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file()))
        .map(ignore::DirEntry::into_path)
        .filter(move |path| !is_own(path))
}
