//! The table of settings: each one's type, its place in a policy file, and its flag.
//!
//! A row makes a variant of [`Key`] and of [`Setting`], and a getter on [`Spec`].

use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{
    Afterwards, Assignment, Binding, HostEntry, HttpRule, NetRule, Pattern, Publication, Spec,
    Syntax, Traced, Value,
};
use crate::error::{Error, Result};
use crate::image::Source;
use crate::text::display;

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

/// Where a key stands in a policy file, and how its values are written there.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub(crate) section: &'static str,
    pub(crate) name: &'static str,
    pub(crate) flag: Option<&'static str>,
    pub(crate) shape: Shape,
    pub(crate) syntax: Syntax,
}

impl Row {
    pub(crate) fn full_name(&self) -> String {
        match self.section {
            "" => self.name.to_owned(),
            section => format!("{section}.{}", self.name),
        }
    }
}

macro_rules! getter {
    (Single $(#[$doc:meta])* $name:ident $key:ident $type:ty) => {
        $(#[$doc])*
        pub fn $name(&self) -> Option<&$type> {
            self.settings().find_map(|setting| match setting {
                Setting::$key(value) => Some(value),
                _ => None,
            })
        }
    };
    ($many:ident $(#[$doc:meta])* $name:ident $key:ident $type:ty) => {
        $(#[$doc])*
        pub fn $name(&self) -> impl Iterator<Item = &$type> {
            self.settings().filter_map(|setting| match setting {
                Setting::$key(value) => Some(value),
                _ => None,
            })
        }
    };
}

macro_rules! settings {
    ($(
        $(#[$doc:meta])*
        $key:ident($type:ty) as $getter:ident: $shape:ident, $section:literal $name:literal, $flag:expr;
    )*) => {
        /// A [`Setting`] without its value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Key { $($(#[$doc])* $key),* }

        /// One value of one key.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Setting { $($(#[$doc])* $key($type)),* }

        impl Key {
            /// Every key, in the order in which a policy file is printed.
            pub const ALL: &[Key] = &[$(Key::$key),*];

            pub(crate) fn row(self) -> Row {
                match self {
                    $(Key::$key => Row {
                        section: $section,
                        name: $name,
                        flag: $flag,
                        shape: Shape::$shape,
                        syntax: <$type>::syntax(),
                    }),*
                }
            }

            /// The setting, or what is wrong with `text`.
            pub(crate) fn read(self, text: &OsStr) -> Result<Setting, String> {
                match self {
                    $(Key::$key => <$type as Value>::read(text).map(Setting::$key)),*
                }
            }
        }

        impl Setting {
            /// Which setting it is.
            pub fn key(&self) -> Key {
                match self { $(Setting::$key(_) => Key::$key),* }
            }

            pub(super) fn as_value(&self) -> &dyn Value {
                match self { $(Setting::$key(value) => value),* }
            }

            pub(super) fn as_value_mut(&mut self) -> &mut dyn Value {
                match self { $(Setting::$key(value) => value),* }
            }
        }

        impl Spec {
            $(getter!($shape $(#[$doc])* $getter $key $type);)*
        }
    };
}

settings! {
    /// The name of a profile, which [`Policy::load`](crate::Policy::load) turns into settings.
    Profiles(String) as profiles: List, "" "profiles", Some("profile");

    /// The overlay to create or resume.
    Name(String) as name: Single, "run" "name", Some("name");
    /// What the caller should do with the overlay when the run is over.
    Afterwards(Afterwards) as afterwards: Single, "run" "afterwards", None;
    /// Whether commands run as uid 0, with no real privilege.
    Root(bool) as root: Single, "run" "root", Some("root");
    /// Whether the caller should print no closing summary.
    Quiet(bool) as quiet: Single, "run" "quiet", Some("quiet");
    /// Which syscalls the caller should log, with [`Builder::strace`](crate::Builder::strace).
    Strace(Traced) as strace: Single, "run" "strace", Some("strace");
    /// A file that gets a copy of the audit log.
    Audit(PathBuf) as audit: Single, "run" "audit", Some("audit");
    /// Whether the caller should let commands set and read the clipboard through its terminal.
    AllowClipboard(bool) as allows_clipboard: Single, "run" "allow_clipboard", Some("allow-clipboard");

    /// An unpacked image that takes the place of the host's files.
    Rootfs(PathBuf) as rootfs: Single, "files" "rootfs", Some("rootfs");
    /// A container image that does. Of this and `Rootfs`, the later one counts.
    Image(Source) as image: Single, "files" "image", Some("image");
    /// Whether commands get a copy of the project as it is at the overlay's start.
    Isolate(bool) as isolate: Single, "files" "isolate", Some("isolate");
    /// Keep the verified downloads of committed runs for the project's later ones.
    KeepCaches(bool) as keeps_caches: Single, "files" "keep_caches", Some("keep-caches");
    /// A path of the host that commands see.
    Show(PathBuf) as shown: List, "files" "show", Some("show");
    /// A path or glob that commands do not see.
    Hide(Pattern) as hidden: List, "files" "hide", Some("hide");
    /// A path whose changes are copied to the host as they happen.
    Persist(PathBuf) as persisted: List, "files" "persist", Some("persist");
    /// A path at and below which only an agent's login and conversations are persisted.
    Screen(PathBuf) as screened: List, "files" "screen", None;

    /// The name of a variable that is passed even if it looks like a credential.
    PassEnv(OsString) as passed_variables: List, "env" "pass", Some("env");
    /// A variable that is set.
    SetEnv(Assignment) as set_variables: Table, "env" "set", Some("env");

    /// Destinations that commands may reach.
    AllowNet(NetRule) as allowed: List, "network" "allow", Some("allow-net");
    /// Destinations that are refused, whatever allows them.
    DenyNet(NetRule) as denied: List, "network" "deny", Some("deny-net");
    /// Requests that a host may receive. It is refused all others.
    AllowHttp(HttpRule) as http_rules: List, "network" "allow_http", Some("allow-http");
    /// A variable whose value only one host receives.
    Secrets(Binding) as secrets: List, "network" "secrets", Some("secret");
    /// A variable whose value logs git in to one host. Commands get no placeholder for it.
    GitCredentials(Binding) as git_credentials: List, "network" "git_credentials", Some("git-credential");
    /// Whether commands may sign commits, and log in to allowed hosts, through the user's ssh agent.
    SshAgent(bool) as ssh_agent: Single, "network" "ssh_agent", Some("ssh-agent");
    /// Whether the addresses that stand for allowed names look public.
    PublicAddresses(bool) as public_addresses: Single, "network" "public_addresses", None;
    /// The address that is dialled for a name.
    AddHost(HostEntry) as added_hosts: List, "network" "add_host", Some("add-host");
    /// The server at which allowed names are looked up.
    Dns(SocketAddr) as name_server: Single, "network" "dns", Some("dns");
    /// A port of the host that leads to a port inside.
    Publish(Publication) as published: List, "network" "publish", Some("publish");
    /// A unix socket of the host that commands may connect to.
    AllowSocket(PathBuf) as sockets: List, "network" "allow_socket", Some("allow-socket");
    /// A file that gets the sandbox's packets.
    Pcap(PathBuf) as pcap: Single, "network" "pcap", Some("pcap");
    /// Whether the caller should ask about connections, with [`Builder::ask`](crate::Builder::ask).
    Ask(bool) as ask: Single, "network" "ask", Some("ask");

    /// The most bytes of resident memory.
    Memory(u64) as memory: Single, "limits" "memory", Some("memory");
    /// The most processes and threads.
    Pids(u32) as pids: Single, "limits" "pids", Some("pids");
    /// The most processors' worth of time.
    Cpus(f64) as cpus: Single, "limits" "cpus", Some("cpus");
    /// The most bytes in the overlay.
    Disk(u64) as disk: Single, "limits" "disk", Some("disk");
    /// The longest time from the sandbox's start. As text it is rounded up to whole seconds.
    Timeout(Duration) as timeout: Single, "limits" "timeout", Some("timeout");

    /// Whether to refuse to start on a kernel without Landlock.
    RequireLandlock(bool) as requires_landlock: Single, "require" "landlock", None;
    /// Whether to refuse to start unless a cgroup enforces the memory and processor limits.
    RequireCgroups(bool) as requires_cgroups: Single, "require" "cgroups", None;
}

impl Key {
    /// Its name in a policy file, with its section, as in `network.allow`.
    pub fn full_name(self) -> String {
        self.row().full_name()
    }

    /// The flag of the `usrun` command that sets it, without the dashes.
    pub fn flag(self) -> Option<&'static str> {
        self.row().flag
    }

    /// Reads a value as its flag takes it. The error names the flag.
    pub fn parse(self, text: impl AsRef<OsStr>) -> Result<Setting> {
        let text = text.as_ref();
        self.read(text).map_err(|problem| {
            let name = self.flag().map_or_else(|| self.full_name(), |flag| format!("--{flag}"));
            Error::BadOption(display(match self {
                // The text may be a credential.
                Key::Secrets | Key::GitCredentials | Key::SetEnv => format!("{name}: {problem}"),
                Key::AllowHttp => format!("{name} '{}': {problem}", display(text)),
                _ => format!("{name} {}: {problem}", display(text)),
            }))
        })
    }
}

impl Setting {
    /// Its value, as a policy file spells it.
    pub fn text(&self) -> OsString {
        self.as_value().text()
    }

    /// Its value, if that is a path.
    pub(crate) fn path(&self) -> Option<&Path> {
        self.as_value().as_path()
    }

    pub(super) fn replaces(&self, earlier: &Setting) -> bool {
        match (self, earlier) {
            (Setting::PassEnv(name), Setting::SetEnv(earlier))
            | (Setting::SetEnv(Assignment { name, .. }), Setting::SetEnv(earlier)) => {
                *name == earlier.name
            }
            (Setting::Image(_), Setting::Rootfs(_)) | (Setting::Rootfs(_), Setting::Image(_)) => {
                true
            }
            _ => self.key() == earlier.key() && self.key().row().shape == Shape::Single,
        }
    }
}
