//! The types of settings' values, and how each is read from text and written back.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use super::{Binding, HttpRule};
use crate::image::Source;
use crate::text::{parse_duration, parse_size};

const DNS_PORT: u16 = 53;

/// How a policy file writes a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Syntax {
    /// A TOML number or boolean.
    Bare,
    Text,
    /// A string that may start with `~` or `$HOME`.
    Path,
    /// The name of a variable.
    Variable,
}

pub(crate) trait Value {
    fn syntax() -> Syntax
    where
        Self: Sized,
    {
        Syntax::Text
    }

    /// The value, or what is wrong with `text`.
    fn read(text: &OsStr) -> Result<Self, String>
    where
        Self: Sized;

    /// The spelling that [`Self::read`] takes back.
    fn text(&self) -> OsString;

    fn is_on(&self) -> bool {
        false
    }

    fn as_path(&self) -> Option<&Path> {
        None
    }

    /// Makes a relative path start at `folder`, which is relative to the project's top.
    fn start_at(&mut self, _folder: &Path) {}
}

fn utf8(text: &OsStr) -> Result<&str, String> {
    text.to_str().ok_or_else(|| "expected UTF-8".to_owned())
}

fn one_of<T: Copy>(text: &OsStr, words: &[(&str, T)]) -> Option<T> {
    let text = text.to_str()?.trim();
    words.iter().find(|(word, _)| text.eq_ignore_ascii_case(word)).map(|(_, value)| *value)
}

impl Value for String {
    fn read(text: &OsStr) -> Result<Self, String> {
        utf8(text).map(str::to_owned)
    }

    fn text(&self) -> OsString {
        self.into()
    }
}

/// The name of a variable.
impl Value for OsString {
    fn syntax() -> Syntax {
        Syntax::Variable
    }

    fn read(text: &OsStr) -> Result<Self, String> {
        Ok(text.to_owned())
    }

    fn text(&self) -> OsString {
        self.clone()
    }
}

impl Value for bool {
    fn syntax() -> Syntax {
        Syntax::Bare
    }

    fn read(text: &OsStr) -> Result<Self, String> {
        one_of(text, &[("true", true), ("false", false)])
            .ok_or_else(|| "expected true or false".to_owned())
    }

    fn text(&self) -> OsString {
        self.to_string().into()
    }

    fn is_on(&self) -> bool {
        *self
    }
}

/// A count.
impl Value for u32 {
    fn syntax() -> Syntax {
        Syntax::Bare
    }

    fn read(text: &OsStr) -> Result<Self, String> {
        match utf8(text)?.trim().parse() {
            Ok(count @ 1..) => Ok(count),
            _ => Err("expected a whole number from 1 up".to_owned()),
        }
    }

    fn text(&self) -> OsString {
        self.to_string().into()
    }
}

impl Value for f64 {
    fn syntax() -> Syntax {
        Syntax::Bare
    }

    fn read(text: &OsStr) -> Result<Self, String> {
        match utf8(text)?.trim().parse::<f64>() {
            Ok(number) if number.is_finite() && number > 0.0 => Ok(number),
            _ => Err("expected a number such as 2 or 0.5".to_owned()),
        }
    }

    fn text(&self) -> OsString {
        self.to_string().into()
    }
}

/// A size in bytes.
impl Value for u64 {
    fn read(text: &OsStr) -> Result<Self, String> {
        parse_size(utf8(text)?)
    }

    fn text(&self) -> OsString {
        in_whole_units(*self, &[("T", 1 << 40), ("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)], "")
    }
}

impl Value for Duration {
    fn read(text: &OsStr) -> Result<Self, String> {
        parse_duration(utf8(text)?)
    }

    fn text(&self) -> OsString {
        let seconds = self.as_secs().saturating_add((self.subsec_nanos() > 0).into());
        in_whole_units(seconds, &[("d", 86_400), ("h", 3600), ("m", 60)], "s")
    }
}

fn in_whole_units(amount: u64, units: &[(&str, u64)], smallest: &str) -> OsString {
    let unit = units.iter().find(|(_, size)| amount > 0 && amount.is_multiple_of(*size));
    let (name, size) = unit.copied().unwrap_or((smallest, 1));
    format!("{}{name}", amount / size).into()
}

/// A name server.
impl Value for SocketAddr {
    fn read(text: &OsStr) -> Result<Self, String> {
        let text = utf8(text)?.trim();
        let without_port = |_| text.parse().map(|address: IpAddr| (address, DNS_PORT).into());
        let address = text.parse().or_else(without_port);
        address.map_err(|_| "expected an address, such as 192.0.2.53".to_owned())
    }

    fn text(&self) -> OsString {
        if self.port() == DNS_PORT { self.ip().to_string() } else { self.to_string() }.into()
    }
}

impl Value for PathBuf {
    fn syntax() -> Syntax {
        Syntax::Path
    }

    fn read(text: &OsStr) -> Result<Self, String> {
        Ok(text.into())
    }

    fn text(&self) -> OsString {
        self.into()
    }

    fn as_path(&self) -> Option<&Path> {
        Some(self)
    }

    fn start_at(&mut self, folder: &Path) {
        *self = below(folder, self);
    }
}

impl Value for Source {
    fn read(text: &OsStr) -> Result<Self, String> {
        utf8(text)?.parse().map_err(|error: image::Error| error.to_string())
    }

    fn text(&self) -> OsString {
        self.to_string().into()
    }

    fn as_path(&self) -> Option<&Path> {
        if let Source::Local { path, .. } = self { Some(path) } else { None }
    }

    fn start_at(&mut self, folder: &Path) {
        if let Source::Local { path, .. } = self {
            path.start_at(folder);
        }
    }
}

/// `path` as seen from the project's top, if it is relative to the project's `folder`.
fn below(folder: &Path, path: &Path) -> PathBuf {
    if path.starts_with("~") {
        path.to_owned()
    } else if folder.starts_with("~") {
        // A project's folder that is named `~` must not be read as the home folder.
        Path::new(".").join(folder).join(path)
    } else {
        folder.join(path)
    }
}

/// A path or a glob. A glob without a slash matches throughout the project.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub(crate) text: OsString,
    /// Where a relative pattern starts, from the project's top. It is kept apart from the text,
    /// since a folder's name may hold characters that mean something in a glob.
    pub(crate) folder: PathBuf,
}

impl Pattern {
    /// The pattern with this text.
    pub fn new(path_or_glob: impl Into<OsString>) -> Pattern {
        Pattern { text: path_or_glob.into(), folder: PathBuf::new() }
    }
}

impl Value for Pattern {
    fn syntax() -> Syntax {
        Syntax::Path
    }

    fn read(text: &OsStr) -> Result<Self, String> {
        Ok(Pattern::new(text))
    }

    fn text(&self) -> OsString {
        let is_glob = self.text.as_bytes().iter().any(|byte| b"*?[{".contains(byte));
        let path = Path::new(&self.text);
        if is_glob && path.iter().count() == 1 {
            path.into()
        } else {
            below(&self.folder, path).into()
        }
    }

    fn start_at(&mut self, folder: &Path) {
        self.folder = folder.iter().chain(&self.folder).collect();
    }
}

/// `NAME=VALUE`: a variable that is set.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Assignment {
    /// The variable's name.
    pub name: OsString,
    /// None after the [`Spec`](super::Spec) has been serialised. Then nothing is set.
    pub value: Option<OsString>,
}

impl Assignment {
    /// Sets `name` to `value`.
    pub fn new(name: impl Into<OsString>, value: impl Into<OsString>) -> Assignment {
        Assignment { name: name.into(), value: Some(value.into()) }
    }
}

impl Value for Assignment {
    fn read(text: &OsStr) -> Result<Self, String> {
        let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        match (parts.next(), parts.next()) {
            (Some(name), Some(value)) if !name.is_empty() => Ok(Assignment::new(name, value)),
            _ => Err("expected NAME=VALUE".to_owned()),
        }
    }

    fn text(&self) -> OsString {
        match &self.value {
            Some(value) => [&*self.name, value].join(OsStr::new("=")),
            None => self.name.clone(),
        }
    }
}

macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name { $($(#[$each])* $variant),* }

        impl Value for $name {
            fn read(text: &OsStr) -> Result<Self, String> {
                one_of(text, &[$(($word, $name::$variant)),*])
                    .ok_or_else(|| format!("expected one of {}", [$($word),*].join(", ")))
            }

            fn text(&self) -> OsString {
                match self { $($name::$variant => $word),* }.into()
            }
        }
    };
}

choice! {
    /// What becomes of an overlay when its run is over.
    Afterwards {
        /// Commit it if the command succeeded, and otherwise keep it.
        Commit = "commit",
        /// Drop it.
        Discard = "discard",
        /// Keep it.
        Keep = "keep",
    }
}

choice! {
    /// Which syscalls are logged.
    Traced {
        /// Those that the sentry serves.
        Served = "served",
        /// Every one.
        All = "all",
    }
}

/// Wraps a type of the gateway's, which is no part of this library's interface, with its spelling.
macro_rules! gateway_value {
    ($(#[$doc:meta])* $name:ident($parsed:ty), spelt $spell:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            pub(crate) parsed: $parsed,
            spelling: String,
        }

        /// Two spellings of one meaning are equal.
        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.parsed == other.parsed
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let parsed = text.parse::<$parsed>().map_err(|error| error.to_string())?;
                let spell: fn(String, &$parsed) -> String = $spell;
                Ok($name { spelling: spell(text.trim().to_ascii_lowercase(), &parsed), parsed })
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(&self.spelling)
            }
        }
    };
}

gateway_value! {
    /// A name, `*.name`, an address or a CIDR block, each with an optional `:PORT`.
    NetRule(gateway::Rule),
    // A pasted URL stays, so that a later run can still warn that its path limits nothing.
    spelt |text, rule| if text.contains('/') { text } else { rule.to_string() }
}

gateway_value! {
    /// `NAME:ADDRESS`: what is dialled for a name.
    HostEntry(gateway::HostEntry), spelt |text, _| text
}

gateway_value! {
    /// `[ADDRESS:]HOSTPORT:PORT`: a port of the host that leads to a port inside.
    Publication(gateway::Publication), spelt |text, _| text
}

macro_rules! value_from_str {
    ($($name:ty),*) => {$(
        impl Value for $name {
            fn read(text: &OsStr) -> Result<Self, String> {
                utf8(text)?.parse()
            }

            fn text(&self) -> OsString {
                self.to_string().into()
            }
        }
    )*};
}

value_from_str!(NetRule, HostEntry, Publication, Binding, HttpRule);
