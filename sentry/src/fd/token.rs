//! What the guest holds in place of a directory or an O_PATH handle.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::Result;
use nix::fcntl::OFlag;
use nix::unistd::Pid;
use parking_lot::Mutex;
use vfs::{DirEntry, Node, Stat};

use crate::abi::Fd;
use crate::host::{self, stat_file};
use crate::task::Task;

/// An empty memory file that permits no I/O, and what it stands for.
pub struct Token {
    pub node: Node,
    pub flags: OFlag,
    /// The kernel's view of the memory file.
    pub real: Stat,
    /// Shares the guest's offset, which is the position in `listing`. None for O_PATH.
    pub position: Option<OwnedFd>,
    /// Taken anew at position 0, so that changes during a listing skip and repeat nothing.
    pub listing: Mutex<Option<Arc<[DirEntry]>>>,
    /// Set while the guest may still take it for a file: see `directory_reads`.
    pub unused_since_opened_by: Mutex<Option<Pid>>,
}

/// A token's file, before it stands for anything.
pub(super) struct TokenFile {
    pub file: OwnedFd,
    pub real: Stat,
}

impl TokenFile {
    pub fn new() -> Result<Self> {
        // With both access bits set, Linux allows neither reading nor writing.
        let file = host::reopen(host::memfd(c"usrun-token", 0)?, OFlag::O_ACCMODE)?;
        Ok(Self { real: stat_file(&file)?, file })
    }
}

impl Token {
    /// Whether the task's `fd` is this token. False also if the host will not say.
    pub(super) fn is_held_as(&self, sentry: Pid, task: &Task, fd: Fd) -> bool {
        self.position.as_ref().is_some_and(|own| {
            let own = (sentry, own.as_raw_fd());
            task.while_alive(|tid| host::same_description(own, (tid, fd.0))) == Ok(true)
        })
    }
}
