//! The table of a policy's keys: where each stands in a file, its flag, and its values.

use netstack::{HostEntry, Publication, Rule};

use crate::limits::parse_size;
use crate::secrets::{Binding, HttpRule};
use crate::text::parse_duration;

/// How a key is written, and how layers combine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    /// Layers add up.
    List,
    /// `NAME=VALUE` entries, written as a table. For each name the last layer wins.
    Table,
    /// The last layer wins.
    Single,
}

/// What one value of a key is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Text,
    Path,
    /// A path or a glob.
    Pattern,
    Switch,
    Choice(&'static [&'static str]),
    Count,
    Number,
    Size,
    Duration,
    Variable,
    NetRule,
    HostEntry,
    Publication,
    NameServer,
    Secret,
    HttpRule,
}

/// A row of the table.
pub(crate) struct Row {
    pub(crate) section: &'static str,
    pub(crate) name: &'static str,
    pub(crate) flag: Option<&'static str>,
    pub(crate) shape: Shape,
    pub(crate) kind: Kind,
}

macro_rules! keys {
    ($($key:ident: $section:literal $name:literal, $flag:expr, $shape:ident of $kind:expr;)*) => {
        /// A setting that a policy can hold.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Key { $($key),* }

        impl Key {
            /// In the order in which they are printed.
            pub(crate) const ALL: &[Key] = &[$(Key::$key),*];

            pub(crate) fn row(self) -> Row {
                use Kind::*;
                match self {
                    $(Key::$key => Row {
                        section: $section,
                        name: $name,
                        flag: $flag,
                        shape: Shape::$shape,
                        kind: $kind,
                    }),*
                }
            }
        }
    };
}

keys! {
    Version: "" "version", None, Single of Count;
    Extends: "" "extends", None, List of Path;
    Profiles: "" "profiles", Some("profile"), List of Text;

    Name: "run" "name", Some("name"), Single of Text;
    Afterwards: "run" "afterwards", None, Single of Choice(&["commit", "discard", "keep"]);
    Root: "run" "root", Some("root"), Single of Switch;
    Quiet: "run" "quiet", Some("quiet"), Single of Switch;
    Strace: "run" "strace", Some("strace"), Single of Choice(&["served", "all"]);
    Audit: "run" "audit", Some("audit"), Single of Path;

    Rootfs: "files" "rootfs", Some("rootfs"), Single of Path;
    Show: "files" "show", Some("show"), List of Path;
    Hide: "files" "hide", Some("hide"), List of Pattern;
    Persist: "files" "persist", Some("persist"), List of Path;

    PassEnv: "env" "pass", Some("env"), List of Variable;
    SetEnv: "env" "set", Some("env"), Table of Text;

    AllowNet: "network" "allow", Some("allow-net"), List of NetRule;
    DenyNet: "network" "deny", Some("deny-net"), List of NetRule;
    AllowHttp: "network" "allow_http", Some("allow-http"), List of HttpRule;
    Secrets: "network" "secrets", Some("secret"), List of Secret;
    AddHost: "network" "add_host", Some("add-host"), List of HostEntry;
    Dns: "network" "dns", Some("dns"), Single of NameServer;
    Publish: "network" "publish", Some("publish"), List of Publication;
    AllowSocket: "network" "allow_socket", Some("allow-socket"), List of Path;
    Pcap: "network" "pcap", Some("pcap"), Single of Path;
    Ask: "network" "ask", Some("ask"), Single of Switch;

    Memory: "limits" "memory", Some("memory"), Single of Size;
    Pids: "limits" "pids", Some("pids"), Single of Count;
    Cpus: "limits" "cpus", Some("cpus"), Single of Number;
    Disk: "limits" "disk", Some("disk"), Single of Size;
    Timeout: "limits" "timeout", Some("timeout"), Single of Duration;

    RequireLandlock: "require" "landlock", None, Single of Switch;
    RequireCgroups: "require" "cgroups", None, Single of Switch;

    Arguments: "profile" "arguments", None, List of Text;
    Moved: "profile" "moved", None, Table of Text;
    Endpoints: "profile" "endpoints", None, Table of Text;
    SharedHistory: "profile" "shared_history", None, List of Path;
    RegistryCommands: "profile" "registry_commands", None, List of Text;
    RegistryFiles: "profile" "registry_files", None, List of Path;
    RegistryVariables: "profile" "registry_variables", None, List of Variable;
    RegistryLines: "profile" "registry_lines", None, List of Text;
}

impl Key {
    /// Its name with its section, as in `network.allow`.
    pub(crate) fn full_name(self) -> String {
        match self.row() {
            Row { section: "", name, .. } => name.to_owned(),
            Row { section, name, .. } => format!("{section}.{name}"),
        }
    }

    /// Whether only a profile may hold it.
    pub(super) fn is_for_profiles(self) -> bool {
        self.row().section == "profile"
    }
}

impl Kind {
    /// The value in its one spelling, or what is wrong with it.
    pub(crate) fn clean(self, value: &str) -> Result<String, String> {
        let text = value.trim();
        let lower = text.to_ascii_lowercase();
        let expect = |is_valid: bool, clean: &str, expected: &str| match is_valid {
            true => Ok(clean.to_owned()),
            false => Err(format!("expected {expected}")),
        };
        match self {
            _ if value.contains('\0') => Err("a value cannot hold a NUL character".to_owned()),
            Kind::Text => Ok(value.to_owned()),
            Kind::Path | Kind::Pattern => path(value),
            Kind::Switch => expect(lower == "true" || lower == "false", &lower, "true or false"),
            Kind::Choice(words) => {
                expect(words.contains(&&*lower), &lower, &format!("one of {}", words.join(", ")))
            }
            Kind::Count => match text.parse::<u32>() {
                Ok(count @ 1..) => Ok(count.to_string()),
                _ => Err("expected a whole number from 1 up".to_owned()),
            },
            Kind::Number => match text.parse::<f64>() {
                Ok(number) if number.is_finite() && number > 0.0 => Ok(number.to_string()),
                _ => Err("expected a number such as 2 or 0.5".to_owned()),
            },
            Kind::Size => {
                let units = [("T", 1 << 40), ("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)];
                parse_size(text).map(|bytes| in_whole_units(bytes, &units, ""))
            }
            Kind::Duration => {
                let units = [("d", 86_400), ("h", 3600), ("m", 60)];
                parse_duration(text).map(|time| in_whole_units(time.as_secs(), &units, "s"))
            }
            Kind::Variable => expect(
                !text.is_empty() && !text.contains(['=', '$', ' ']),
                text,
                "a variable's name alone; env.set gives one a value",
            ),
            // A pasted URL stays, so that the run can warn that its path limits nothing.
            Kind::NetRule => parsed::<Rule>(text).map(|rule| match text.contains('/') {
                true => lower,
                false => rule.to_string(),
            }),
            Kind::HostEntry => parsed::<HostEntry>(text).map(|_| lower),
            Kind::Publication => parsed::<Publication>(text).map(|_| lower),
            Kind::NameServer => expect(
                crate::network::name_server(text).is_ok(),
                &lower,
                "an address, such as 192.0.2.53",
            ),
            Kind::Secret => parsed::<Binding>(text).map(|binding| binding.to_string()),
            Kind::HttpRule => parsed::<HttpRule>(text).map(|rule| rule.to_string()),
        }
    }
}

fn parsed<T: std::str::FromStr<Err: ToString>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

fn path(text: &str) -> Result<String, String> {
    match text.split('/').next().unwrap_or_default() {
        _ if text.is_empty() => Err("expected a path".to_owned()),
        first @ ("$HOME" | "${HOME}") => Ok(text.replacen(first, "~", 1)),
        first if first.starts_with('$') => {
            Err("variables are not expanded; write the path, with ~ for the home folder".to_owned())
        }
        _ => Ok(text.to_owned()),
    }
}

fn in_whole_units(amount: u64, units: &[(&str, u64)], smallest: &str) -> String {
    let unit = units.iter().find(|(_, size)| amount > 0 && amount.is_multiple_of(*size));
    let (name, size) = unit.copied().unwrap_or((smallest, 1));
    format!("{}{name}", amount / size)
}
