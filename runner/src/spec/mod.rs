//! A sandbox's settings as one typed value.
//!
//! Flags, policy files, profiles, the [`Builder`](crate::Builder)'s methods and the server's
//! requests each produce a [`Spec`], which is put [on top of](Spec::extend) another or
//! [narrows](Spec::narrow) it. Text is parsed once, on the way in.
//!
//! ```
//! use usrun::{Setting, Spec};
//!
//! let mut spec = Spec::default();
//! spec.add(Setting::AllowNet("example.org".parse().unwrap()), "the defaults");
//! spec.add(Setting::Memory(2 << 30), "the defaults");
//!
//! let mut request = Spec::default();
//! request.add(Setting::Memory(8 << 30), "the request");
//! spec.narrow(&request);
//! assert_eq!(spec.memory(), Some(&(2 << 30)));
//! ```

mod print;
mod setting;
mod stored;
#[cfg(test)]
mod tests;
mod value;

pub(crate) use self::print::FILE_VERSION;
pub use self::setting::{Key, Setting};
pub(crate) use self::setting::{Row, Shape};
pub(crate) use self::stored::newer_version;
pub use self::value::{Afterwards, Assignment, HostEntry, NetRule, Pattern, Publication, Traced};
pub(crate) use self::value::{Syntax, Value};
use crate::limits::Limits;
pub use crate::secrets::{Binding, HttpRule};

/// A sandbox's settings, in the order of their layers, each with its origin.
///
/// A relative path starts at the project's top, and `~` is the home folder.
///
/// It serialises to a self-describing format such as JSON, with a version, and without the values
/// of variables, which may be credentials.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    entries: Vec<Entry>,
}

/// A setting and its origin.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Entry {
    /// The key and its value.
    pub setting: Setting,
    /// Where it came from, such as a flag, or a file and line.
    pub origin: String,
}

impl Spec {
    /// Adds a setting on top of those so far. Lists add up, and for a single value the last wins,
    /// but nothing takes a requirement back.
    pub fn add(&mut self, setting: Setting, origin: impl Into<String>) {
        let key = setting.key();
        // The order of profiles matters, so a repeated one counts.
        let is_repeat = key != Key::Profiles && self.contains(&setting);
        let is_required =
            matches!(key, Key::RequireLandlock | Key::RequireCgroups) && self.is_on(key);
        if !is_repeat && !is_required {
            self.entries.retain(|earlier| !setting.replaces(&earlier.setting));
            self.push(setting, origin);
        }
    }

    /// Like [`Self::add`] but without the search for duplicates, for a list item that is known to
    /// be new.
    pub(crate) fn push(&mut self, setting: Setting, origin: impl Into<String>) {
        self.entries.push(Entry { setting, origin: origin.into() });
    }

    /// Puts `layer` on top.
    pub fn extend(&mut self, layer: Spec) {
        for Entry { setting, origin } in layer.entries {
            self.add(setting, origin);
        }
    }

    /// Takes from `other` only what restricts: hidden paths, denied hosts, requirements, and
    /// limits that are lower.
    pub fn narrow(&mut self, other: &Spec) {
        fn is_lower<T: PartialOrd>(new: &T, own: Option<&T>) -> bool {
            own.is_none_or(|own| new < own)
        }
        for Entry { setting, origin } in &other.entries {
            let restricts = match setting {
                Setting::Hide(_) | Setting::DenyNet(_) => true,
                Setting::RequireLandlock(is_on) | Setting::RequireCgroups(is_on) => *is_on,
                Setting::Memory(bytes) => is_lower(bytes, self.memory()),
                Setting::Pids(count) => is_lower(count, self.pids()),
                Setting::Cpus(count) => is_lower(count, self.cpus()),
                Setting::Disk(bytes) => is_lower(bytes, self.disk()),
                Setting::Timeout(time) => is_lower(time, self.timeout()),
                _ => false,
            };
            if restricts {
                self.add(setting.clone(), origin);
            }
        }
    }

    /// Removes the settings that `keep` refuses.
    pub fn retain(&mut self, mut keep: impl FnMut(&Setting) -> bool) {
        self.entries.retain(|entry| keep(&entry.setting));
    }

    /// Every setting with its origin, the lowest layer first.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Every setting, the lowest layer first.
    pub fn settings(&self) -> impl Iterator<Item = &Setting> {
        self.entries.iter().map(|entry| &entry.setting)
    }

    /// Whether it holds this key with this value.
    pub fn contains(&self, setting: &Setting) -> bool {
        self.settings().any(|own| own == setting)
    }

    /// Whether `key` is a switch that has been set to true.
    pub fn is_on(&self, key: Key) -> bool {
        self.settings().any(|setting| setting.key() == key && setting.as_value().is_on())
    }

    /// Its limits together.
    pub fn limits(&self) -> Limits {
        Limits {
            memory: self.memory().copied(),
            pids: self.pids().copied(),
            cpus: self.cpus().copied(),
            disk: self.disk().copied(),
            timeout: self.timeout().copied(),
            require_cgroups: self.is_on(Key::RequireCgroups),
        }
    }

    /// Adds each limit that is set.
    pub fn add_limits(&mut self, limits: Limits, origin: &str) {
        let Limits { memory, pids, cpus, disk, timeout, require_cgroups } = limits;
        let settings = [
            memory.map(Setting::Memory),
            pids.map(Setting::Pids),
            cpus.map(Setting::Cpus),
            disk.map(Setting::Disk),
            timeout.map(Setting::Timeout),
            require_cgroups.then_some(Setting::RequireCgroups(true)),
        ];
        settings.into_iter().flatten().for_each(|setting| self.add(setting, origin));
    }

    /// The same settings, given that their relative paths were written in `folder`, which is
    /// itself relative to the project's top.
    pub(crate) fn written_in(mut self, folder: &std::path::Path) -> Spec {
        self.entries.iter_mut().for_each(|entry| entry.setting.as_value_mut().start_at(folder));
        self
    }
}
