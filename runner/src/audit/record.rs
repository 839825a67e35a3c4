//! The lines of an audit log, as `docs/audit.md` describes them. Within a version, events and
//! fields are only ever added.

#![allow(missing_docs, reason = "the names are those of the format, which the manual describes")]

use std::net::IpAddr;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::overlay::Bytes;

pub(crate) const VERSION: u32 = 1;

/// One line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// Microseconds since 1970.
    pub time_us: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<i32>,
    #[serde(flatten)]
    pub event: Event,
    /// If this line sums up repeats of an earlier one, their number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repeats: Option<u64>,
}

impl Record {
    pub(crate) fn now(event: Event) -> Record {
        Record { time_us: microseconds(SystemTime::now()), pid: None, event, repeats: None }
    }

    /// How many occurrences it stands for.
    pub fn count(&self) -> u64 {
        self.repeats.unwrap_or(1)
    }
}

/// A time as a log writes it: microseconds since 1970.
pub fn microseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros().try_into().unwrap_or(u64::MAX)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    Start(Box<Start>),
    #[non_exhaustive]
    Fork {
        parent: Option<i32>,
    },
    #[non_exhaustive]
    Exec {
        parent: Option<i32>,
        program: Bytes,
        args: Vec<Bytes>,
        args_cut: bool,
        cwd: Bytes,
    },
    #[non_exhaustive]
    Exit {
        code: Option<i32>,
        signal: Option<i32>,
    },
    #[non_exhaustive]
    Read {
        path: Bytes,
    },
    #[non_exhaustive]
    Write {
        path: Bytes,
    },
    #[non_exhaustive]
    Make {
        path: Bytes,
    },
    #[non_exhaustive]
    Remove {
        path: Bytes,
    },
    #[non_exhaustive]
    Adjust {
        path: Bytes,
    },
    #[non_exhaustive]
    Rename {
        from: Bytes,
        to: Bytes,
    },
    #[non_exhaustive]
    Lookup {
        name: String,
    },
    #[non_exhaustive]
    Connect {
        id: u64,
        transport: String,
        host: String,
        port: Option<u16>,
        address: Option<IpAddr>,
        error: Option<String>,
    },
    #[non_exhaustive]
    Close {
        id: u64,
        host: String,
        port: Option<u16>,
        sent: u64,
        received: u64,
    },
    #[non_exhaustive]
    Inbound {
        port: u16,
        sent: u64,
        received: u64,
    },
    #[non_exhaustive]
    HostSocket {
        path: Bytes,
    },
    #[non_exhaustive]
    Ask {
        host: String,
        port: u16,
        answer: String,
    },
    #[non_exhaustive]
    Allow {
        rule: String,
    },
    #[non_exhaustive]
    SshAgent {
        action: String,
        key: Option<String>,
        host: Option<String>,
    },
    #[non_exhaustive]
    RefuseSshAgent {
        request: String,
    },
    RefuseFile(FileRefusal),
    RefuseNet(NetRefusal),
    #[non_exhaustive]
    RefuseSyscall {
        name: String,
        rule: String,
    },
    #[non_exhaustive]
    Limit {
        limit: String,
    },
    Omitted {
        topic: Topic,
        count: u64,
    },
    End,
    /// An event of a later usrun.
    #[serde(other)]
    Unknown,
}

/// The first line: the run, and the settings that gave it access to files or hosts.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Start {
    pub version: u32,
    pub overlay: String,
    pub project: Bytes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rootfs: Option<Bytes>,
    pub command: Vec<Bytes>,
    pub show: Vec<Bytes>,
    #[serde(flatten)]
    pub routes: Routes,
}

/// The network settings that say where names lead and what requests carry.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Routes {
    pub add_host: Vec<String>,
    pub dns: Option<String>,
    /// As `NAME@HOST`, never a value.
    pub secrets: Vec<String>,
    pub allow_http: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileRefusal {
    pub path: Bytes,
    pub folder: bool,
    pub rule: FileRule,
    /// The path or glob that hides it.
    pub pattern: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FileRule {
    NotShown,
    Credential,
    EnvFile,
    Hide,
    /// usrun's own state, or the copy of this log.
    Usrun,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NetRefusal {
    pub host: String,
    pub port: Option<u16>,
    pub rule: NetRule,
    /// The denying rule, the private address, the other site, the request or what went wrong.
    pub detail: Option<String>,
    /// All that as a sentence, with the way out.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NetRule {
    NotAllowed,
    Deny,
    PrivateAddress,
    WrongSite,
    Proxy,
    Request,
    #[serde(other)]
    Other,
}

/// A group of events. Each has its own share of the log, so a flood of one hides no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Topic {
    Programs,
    Reads,
    Changes,
    Network,
    Refusals,
}

impl Topic {
    pub const ALL: &[Topic] =
        &[Topic::Programs, Topic::Reads, Topic::Changes, Topic::Network, Topic::Refusals];

    pub fn name(self) -> &'static str {
        match self {
            Topic::Programs => "programs",
            Topic::Reads => "reads",
            Topic::Changes => "changes",
            Topic::Network => "network",
            Topic::Refusals => "refusals",
        }
    }
}

impl Event {
    /// None for the few lines that are about the run itself.
    pub fn topic(&self) -> Option<Topic> {
        use Event::*;
        Some(match self {
            Fork { .. } | Exec { .. } | Exit { .. } => Topic::Programs,
            Read { .. } => Topic::Reads,
            Write { .. } | Make { .. } | Remove { .. } | Adjust { .. } | Rename { .. } => {
                Topic::Changes
            }
            Lookup { .. } | Connect { .. } | Close { .. } | Inbound { .. } => Topic::Network,
            HostSocket { .. } | Ask { .. } | Allow { .. } | SshAgent { .. } => Topic::Network,
            RefuseFile(_) | RefuseNet(_) | RefuseSyscall { .. } | RefuseSshAgent { .. } => {
                Topic::Refusals
            }
            Start(_) | Limit { .. } | Omitted { .. } | End | Unknown => return None,
        })
    }

    /// The files that it names.
    pub fn paths(&self) -> Vec<&std::path::Path> {
        use Event::*;
        let paths = match self {
            Read { path } | Write { path } | Make { path } | Remove { path } => vec![path],
            Adjust { path } | HostSocket { path } | Exec { program: path, .. } => vec![path],
            RefuseFile(refusal) => vec![&refusal.path],
            Rename { from, to } => vec![from, to],
            _ => Vec::new(),
        };
        paths.into_iter().map(|path| path.0.as_ref()).collect()
    }
}
