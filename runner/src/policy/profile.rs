//! Profiles: policies that adapt to the user's machine. The built-in ones are in `profiles/`.
//!
//! In a profile, what the user lacks is left out rather than an error: a path to show, or a
//! secret's variable. Its `[profile]` section says how to find the rest.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{IsTerminal, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use review::repository::read_small_file;
use serde_json::Value;

use super::field::Document;
use super::{Place, Preset, Reader, file, registry, store};
use crate::error::{Error, Result};
use crate::secrets::{Binding, Fetched, Site, placeholder};
use crate::spec::{Key, Pattern, Setting, Spec};
use crate::text::display;

/// The profile name that drops the profiles named so far, and the one that the command's name would
/// choose.
pub(super) const NONE: &str = "none";
/// How far into a conversation's file its working folder is looked for.
const HISTORY_HEAD: u64 = 8 << 10;
/// The usual host of a provider that has none. What names it counts only if an endpoint replaces it.
const NO_HOST: &str = "provider.invalid";
/// Claude Code cuts a longer name.
const MAX_SLUG: usize = 200;

macro_rules! built_in {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../profiles/", $name, ".toml")))),*]
    };
}

/// Chosen by the command's name.
pub(super) const AGENTS: &[(&str, &str)] =
    built_in!("aider", "claude", "codex", "copilot", "gemini", "goose", "opencode", "pi", "qwen");
pub(super) const TOOLS: &[(&str, &str)] =
    built_in!("apt", "cargo", "github", "go", "gradle", "maven", "npm", "pip", "uv", "yarn");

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
        let section = &self.data.profile;
        !section.registry_lines.is_empty() || !section.registry_scripts.is_empty()
    }

    /// Its plain settings on this machine, for a run whose other layers are `stated`.
    pub(super) fn settings(&self, stated: &Spec) -> Spec {
        let section = &self.data.profile;
        let mut spec = Spec::default();
        let mut fetched = BTreeMap::new();
        for setting in self.data.spec.settings() {
            for setting in self.adapt(setting, stated, &mut fetched) {
                spec.add(setting, &self.origin);
            }
        }
        let is_logged_in =
            spec.secrets().next().is_some() || spec.persisted().any(|it| it.is_file());
        for port in
            section.login_ports.iter().filter(|_| !is_logged_in && std::io::stdin().is_terminal())
        {
            let is_free = std::net::TcpListener::bind(format!("127.0.0.1:{port}")).is_ok();
            if let Some(setting) =
                Key::Publish.parse(format!("{port}:{port}")).ok().filter(|_| is_free)
            {
                spec.add(setting, format!("{}: for its login", self.origin));
            }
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

    /// What it adds to the program's files in a run with `spec`. One that would name the
    /// placeholder of a variable that is no secret there is left out.
    pub(super) fn presets(&self, spec: &Spec) -> Vec<Preset> {
        let quoted = |text: &str| Value::from(text).to_string().trim_matches('"').to_owned();
        let preset = |(path, entries): (&String, &String)| {
            let mut text = (entries.replace("{folder}", &quoted(self.place.folder.to_str()?)))
                .replace("{project}", &quoted(self.place.project.to_str()?))
                .replace("{folder_name}", &self.folder_name());
            for name in spec.secrets().map(Binding::variable) {
                let placeholder = placeholder(name);
                let end = &placeholder[placeholder.len() - 20..];
                text = text.replace(&format!("{{end of {name}}}"), end);
            }
            let mut entries: Value = serde_json::from_str(&text).ok()?;
            entries.as_object_mut()?.retain(|_, value| !value.to_string().contains("{end of "));
            Some(Preset { path: self.path(path.as_ref())?, entries })
        };
        self.data.profile.presets.iter().filter_map(preset).collect()
    }

    /// What `setting` becomes on this machine. `fetched` keeps what scripts have printed.
    fn adapt(
        &self,
        setting: &Setting,
        stated: &Spec,
        fetched: &mut BTreeMap<String, Option<Fetched>>,
    ) -> Vec<Setting> {
        match setting {
            Setting::Show(path) => {
                Vec::from_iter(self.path(path).filter(|it| it.exists()).map(Setting::Show))
            }
            Setting::Persist(path) => Vec::from_iter(self.path(path).map(Setting::Persist)),
            Setting::Screen(path) => Vec::from_iter(self.path(path).map(Setting::Screen)),
            Setting::AllowNet(rule) => {
                let sites = self.sites(rule.to_string().trim_end_matches(":443")).into_iter();
                sites
                    .map(|it| {
                        Setting::AllowNet(it.map_or_else(|| rule.clone(), |it| it.net_rule()))
                    })
                    .collect()
            }
            Setting::Secrets(binding) => {
                let Some(binding) = self.secret(binding, stated, fetched) else {
                    return Vec::new();
                };
                let at = |site: Option<Site>| {
                    let mut moved = binding.clone();
                    moved.site = site.unwrap_or(moved.site);
                    Setting::Secrets(moved)
                };
                self.sites(&binding.site.to_string()).into_iter().map(at).collect()
            }
            other => vec![other.clone()],
        }
    }

    fn folder_name(&self) -> String {
        let is_plain = |name: &String| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        };
        let mut named = self.data.profile.folder_names.iter().filter_map(|key| self.look_up(key));
        named.find(is_plain).unwrap_or_else(|| self.folder_sha256())
    }

    fn folder_sha256(&self) -> String {
        store::sha256([self.place.folder.as_os_str().as_bytes()])
    }

    /// The value of a variable, or of `FILE#KEY.KEY` in one of the user's JSON, TOML or YAML files.
    fn look_up(&self, name: &str) -> Option<String> {
        let Some((file, keys)) = name.split_once('#') else {
            return std::env::var(name).ok().filter(|value| !value.is_empty());
        };
        let file = self.path(file.as_ref()).filter(|it| registry::is_users_own(it, self.place))?;
        let text = String::from_utf8(read_small_file(&file)?).ok()?;
        let text = text.trim_start_matches('\u{feff}');
        let document: Value = match file.extension()?.to_str()? {
            "json" => serde_json::from_str(text).ok()?,
            "toml" => toml::from_str(text).ok()?,
            _ => {
                let value =
                    text.lines().find_map(|line| line.strip_prefix(keys)?.strip_prefix(':'))?;
                return Some(value.trim().trim_matches(['"', '\'']).to_owned());
            }
        };
        let folder = self.place.folder.to_str()?;
        let mut keys = keys.split('.').map(|key| if key == "{folder}" { folder } else { key });
        keys.try_fold(&document, |at, key| at.get(key))?.as_str().map(str::to_owned)
    }

    /// Where a path of the profile lies here, unless a symlink in the project diverts it.
    fn path(&self, written: &Path) -> Option<PathBuf> {
        let Place { folder, project, .. } = self.place;
        let mut written = written.to_str()?.to_owned();
        if written.contains('{') {
            let dashed =
                folder.to_string_lossy().trim_start_matches('/').replace(['/', '\\', ':'], "-");
            written = (written.replace("{folder_slug}", &slug(folder)))
                .replace("{folder_sha256}", &self.folder_sha256());
            if written.contains("{folder_name}") {
                written = written.replace("{folder_name}", &self.folder_name());
            }
            written = written.replace("{folder_dashed}", &dashed);
        }
        let written = PathBuf::from(written);
        let moved = overrides(&self.data.profile.moved).find_map(|(usual, moved)| {
            Some(Path::new(&moved).join(written.strip_prefix(usual).ok()?).components().collect())
        });
        let path = self.place.expand(moved.unwrap_or(written), project);
        (!self.place.is_diverted(&path)).then_some(path)
    }

    /// The servers that the program reaches for `host`, with `None` for that itself.
    fn sites(&self, host: &str) -> Vec<Option<Site>> {
        let named = |table: &BTreeMap<String, String>| -> Vec<Site> {
            let names = table.iter().filter(|(_, usual)| *usual == host);
            names.filter_map(|(name, _)| Site::of_url(&self.look_up(name)?)).collect()
        };
        let mut sites: Vec<_> = named(&self.data.profile.endpoints).into_iter().map(Some).collect();
        sites.extend((sites.is_empty() && host != NO_HOST).then_some(None));
        sites.extend(named(&self.data.profile.other_endpoints).into_iter().map(Some));
        sites
    }

    /// `None` if the secret has no value here, or another layer passes or sets its variable.
    fn secret(
        &self,
        binding: &Binding,
        stated: &Spec,
        fetched: &mut BTreeMap<String, Option<Fetched>>,
    ) -> Option<Binding> {
        let (variable, mut binding) = (&binding.variable, binding.clone());
        let set = stated.set_variables().map(|assignment| &assignment.name);
        if stated.passed_variables().chain(set).any(|name| **name == **variable) {
            return None;
        } else if self.look_up(variable).is_none() {
            let script = self.data.profile.secret_scripts.get(variable)?;
            let fetch = || {
                let value = String::from_utf8(registry::run_script(script, self.place)?).ok()?;
                value.lines().next().filter(|it| !it.trim().is_empty()).map(|it| Fetched(it.into()))
            };
            binding.fetched = Some(fetched.entry(variable.clone()).or_insert_with(fetch).clone()?);
        }
        Some(binding)
    }
}

/// For each variable in `table` that is set: the default that it overrides, and its value with any
/// path that follows its name.
fn overrides(table: &BTreeMap<String, String>) -> impl Iterator<Item = (&str, OsString)> {
    table.iter().filter_map(|(name, usual)| {
        let (variable, rest) = name.split_at(name.find('/').unwrap_or(name.len()));
        let mut value = std::env::var_os(variable).filter(|value| !value.is_empty())?;
        value.push(rest);
        Some((usual.as_str(), value))
    })
}

/// A folder's name among Claude Code's projects, which counts in UTF-16 units. One that is cut ends
/// in Java's hash of the path, in base 36.
fn slug(folder: &Path) -> String {
    let units: Vec<u16> = folder.to_string_lossy().encode_utf16().collect();
    let plain =
        |&unit| u8::try_from(unit).ok().filter(u8::is_ascii_alphanumeric).map_or('-', char::from);
    let slug: String = units.iter().take(MAX_SLUG).map(plain).collect();
    if units.len() <= MAX_SLUG {
        return slug;
    }
    let hash =
        units.iter().fold(0_i32, |hash, &unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    let rests = std::iter::successors(Some(hash.unsigned_abs()), |rest| {
        Some(rest / 36).filter(|&it| it > 0)
    });
    let digits: Vec<char> = rests.filter_map(|rest| char::from_digit(rest % 36, 36)).collect();
    format!("{slug}-{}", String::from_iter(digits.iter().rev()))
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

#[cfg(test)]
mod tests {
    /// The end is what Claude Code 2.1.358 gave this folder.
    #[test]
    fn a_long_slug_is_cut() {
        let slug = super::slug(format!("/tmp/{:0120}/é{:0120}", 0, 1).as_ref());
        assert_eq!(slug.split_at(super::MAX_SLUG).1, "-m5vtdu");
    }
}
