//! Profiles: policies that adapt to the user's machine. The built-in ones are in `profiles/`.
//!
//! In a profile, what the user lacks is left out rather than an error: a path to show, or a
//! secret's variable. Its `[profile]` section says how to find the rest.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::field::Document;
use super::{Place, Reader, file, registry, store};
use crate::error::{Error, Result};
use crate::secrets::{Binding, Site};
use crate::spec::{Pattern, Setting, Spec};
use crate::text::display;

/// The profile name that drops the profiles named so far, and the one that the command's name would
/// choose.
pub(super) const NONE: &str = "none";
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

pub(super) struct Profile<'a> {
    origin: String,
    data: Document,
    place: &'a Place,
}

impl<'a> Profile<'a> {
    /// The user's profile of this name, or else the built-in one.
    pub(super) fn load(name: &str, place: &'a Place, reader: &mut Reader) -> Result<Self> {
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

    pub(super) fn arguments(&self) -> &[String] {
        &self.data.profile.arguments
    }

    pub(super) fn learns_registries(&self) -> bool {
        !self.data.profile.registry_lines.is_empty()
    }

    /// Its plain settings on this machine, for a run whose other layers are `stated`.
    pub(super) fn settings(&self, stated: &Spec) -> Spec {
        let section = &self.data.profile;
        let mut spec = Spec::default();
        for setting in self.data.spec.settings().filter_map(|setting| self.adapt(setting, stated)) {
            spec.add(setting, &self.origin);
        }
        for folder in section.shared_history.iter().filter_map(|path| self.path(path.as_ref())) {
            let origin = format!("{}: another project's conversation", self.origin);
            // Each is distinct, and there may be thousands.
            for path in others_history(&folder, &self.place.project) {
                spec.push(Setting::Hide(Pattern::new(path)), &origin);
            }
            spec.add(Setting::Persist(folder), &self.origin);
        }
        let files = section.registry_files.iter().filter_map(|path| self.path(path.as_ref()));
        for (site, source) in registry::learn(section, files, self.place) {
            spec.add(Setting::AllowNet(site.net_rule()), format!("{}, from {source}", self.origin));
        }
        spec
    }

    /// What `setting` becomes on this machine, if anything.
    fn adapt(&self, setting: &Setting, stated: &Spec) -> Option<Setting> {
        match setting {
            Setting::Show(path) => self.path(path).filter(|path| path.exists()).map(Setting::Show),
            Setting::Persist(path) => self.path(path).map(Setting::Persist),
            Setting::AllowNet(rule) => {
                let moved = self.endpoint(rule.to_string().trim_end_matches(":443"));
                Some(Setting::AllowNet(moved.map_or_else(|| rule.clone(), |site| site.net_rule())))
            }
            Setting::Secrets(binding) => self.secret(binding, stated).map(Setting::Secrets),
            other => Some(other.clone()),
        }
    }

    /// Where a path of the profile lies here, unless a symlink in the project diverts it.
    fn path(&self, written: &Path) -> Option<PathBuf> {
        let Place { folder, project, .. } = self.place;
        let written = PathBuf::from(
            (written.to_str()?)
                .replace("{folder_slug}", &slug(folder))
                .replace("{folder_sha256}", &store::sha256([folder.as_os_str().as_bytes()])),
        );
        let moved = overrides(&self.data.profile.moved).find_map(|(usual, moved)| {
            Some(Path::new(&moved).join(written.strip_prefix(usual).ok()?))
        });
        let path = self.place.expand(moved.unwrap_or(written), project);
        (!self.place.is_diverted(&path)).then_some(path)
    }

    /// The server that the user has put in place of `host`.
    fn endpoint(&self, host: &str) -> Option<Site> {
        let (_, url) = overrides(&self.data.profile.endpoints).find(|(usual, _)| *usual == host)?;
        Site::of_url(url.to_str()?)
    }

    /// The secret as it applies here. `None` if the variable is unset, or another layer passes or
    /// sets it.
    fn secret(&self, binding: &Binding, stated: &Spec) -> Option<Binding> {
        let variable = binding.variable.clone();
        std::env::var_os(&variable).filter(|value| !value.is_empty())?;
        let set = stated.set_variables().map(|assignment| &assignment.name);
        let is_stated = stated.passed_variables().chain(set).any(|name| **name == *variable);
        let site = self.endpoint(&binding.site.to_string()).unwrap_or_else(|| binding.site.clone());
        (!is_stated).then_some(Binding { variable, site })
    }
}

/// For each variable in `table` that is set: the default that it overrides, and its value.
fn overrides(table: &BTreeMap<String, String>) -> impl Iterator<Item = (&str, OsString)> {
    table.iter().filter_map(|(variable, usual)| {
        Some((usual.as_str(), std::env::var_os(variable).filter(|value| !value.is_empty())?))
    })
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
