//! What the sentry tells the runner for the audit log.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::abi::Exit;

/// One thing that a process did.
#[derive(Debug, Serialize, Deserialize)]
pub struct Note {
    /// When.
    pub time: SystemTime,
    /// The process.
    pub pid: i32,
    /// What.
    pub event: AuditEvent,
}

/// What a [`Note`] says. Paths are absolute, and the guest's.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields' names say it")]
pub enum AuditEvent {
    /// It was born. A command's first process has no parent.
    Forked { parent: Option<i32> },
    /// It became another program.
    Executed { program: Vec<u8>, args: Vec<Vec<u8>>, are_args_cut: bool, folder: Vec<u8> },
    /// It ended.
    Exited(Exit),
    /// It opened a file for reading, or changed one.
    Used(FileUse, Vec<u8>),
    /// It renamed a file.
    Moved { from: Vec<u8>, to: Vec<u8> },
    /// It was refused something this many times.
    Refused(Refused, u64),
}

/// What was done with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileUse {
    /// Opened for reading.
    Read,
    /// Opened for writing, created by `open`, or truncated.
    Written,
    /// A folder, link or special file was made.
    Made,
    /// The name was removed.
    Removed,
    /// Its mode, owner, times or extended attributes were set.
    Adjusted,
}

/// What the sentry refused.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Refused {
    /// A path of the host that the view leaves out, and which may not exist.
    Path {
        /// The last folder that could be entered.
        folder: Vec<u8>,
        /// The names below it.
        rest: Vec<u8>,
    },
    /// The syscall of this number.
    Syscall(i32),
}
