//! One call of the guest, as its handler sees it.
//!
//! A handler decodes, asks one of the [`Services`], and returns a [`Reply`] or the guest's errno.
//! It copies what it needs from guest memory once, and acts only on that copy.

use std::ops::Deref;
use std::sync::Arc;

use netstack::Network;
use nix::Result;
use nix::fcntl::OFlag;
use vfs::{Caller, CreateMode, Node, Opened, Resolve, Vfs};

use crate::abi::{AtFlags, Fd, GuestPath};
use crate::answers::{Answers, Patcher, Publisher};
use crate::audit::Audit;
use crate::devfs::Terminals;
use crate::exec::{Commands, Stub};
use crate::fd::{self, Descriptor, Files, GuestLocation, Locks};
use crate::ipc::Ipc;
use crate::limits::Limiter;
use crate::task::{Identity, PendingCall, Reply, Tasks};

/// The modules that handlers call on. None of them is given this in turn.
pub struct Services {
    pub vfs: &'static Arc<Vfs>,
    pub network: &'static Network,
    pub tasks: &'static Tasks,
    pub files: &'static Files,
    pub answers: &'static Answers,
    pub patcher: &'static Patcher,
    pub locks: &'static Locks,
    pub terminals: &'static Terminals,
    pub commands: &'static Commands,
    pub stub: &'static Stub,
    pub ipc: &'static Ipc,
    pub limiter: &'static Limiter,
    pub audit: &'static Audit,
    /// Read-locked while a call is served, so that a checkpoint can come between calls.
    pub serving: &'static parking_lot::RwLock<()>,
}

/// A [`PendingCall`], and what it may use. Lower layers take only the first.
pub struct Call<'a> {
    pub pending: PendingCall<'a>,
    pub services: &'static Services,
}

impl<'a> Deref for Call<'a> {
    type Target = PendingCall<'a>;

    fn deref(&self) -> &Self::Target {
        &self.pending
    }
}

impl Call<'_> {
    pub fn vfs(&self) -> &'static Arc<Vfs> {
        self.services.vfs
    }

    pub fn files(&self) -> &'static Files {
        self.services.files
    }

    pub fn audit(&self) -> &'static Audit {
        self.services.audit
    }

    /// Leave to publish answers, if the caller would look for them.
    pub fn publisher(&self) -> Option<Publisher> {
        self.services.patcher.publisher_for(self.task)
    }

    pub fn set_identity(&self, identity: Identity) {
        self.task.set_identity(identity);
        self.services.answers.admit(self.task);
    }

    /// What the caller's descriptor is at this moment. Another thread can swap it the next.
    pub fn descriptor(&self, fd: Fd) -> Result<Descriptor> {
        self.files().identify(self.task, fd)
    }

    /// The file behind a descriptor that was opened for I/O: one from O_PATH gives EBADF.
    pub fn opened_node(&self, fd: Fd) -> Result<Node> {
        self.files().node(self.task, &self.descriptor(fd)?.opened()?)
    }

    /// Copies a path in, without walking it.
    pub fn location(&self, dir: Fd, path: GuestPath) -> Result<GuestLocation> {
        self.location_of(dir, self.memory().read_path(path)?, Resolve::empty())
    }

    pub fn location_of(&self, dir: Fd, path: Vec<u8>, resolve: Resolve) -> Result<GuestLocation> {
        self.files().location(self.task, dir, path, resolve)
    }

    /// The existing file that a call names, minding [`AtFlags::LOOKUP`].
    pub fn lookup(&self, dir: Fd, path: GuestPath, flags: AtFlags) -> Result<Node> {
        self.lookup_as(&self.caller(), dir, self.memory().read_path(path)?, flags)
    }

    pub fn lookup_as(&self, who: &Caller, dir: Fd, path: Vec<u8>, flags: AtFlags) -> Result<Node> {
        self.files().lookup(self.task, who, dir, path, flags)
    }

    /// The mode that the caller asks a new file to have.
    pub fn create_mode(&self, mode: u32) -> CreateMode {
        CreateMode { mode: mode & 0o7777, umask: self.task.fs().umask }
    }

    /// Gives the caller a descriptor of what it has opened.
    pub fn install(&self, opened: Opened, flags: OFlag) -> Result<Reply> {
        if let Opened::File { node, .. } = &opened {
            self.audit().opened(self, node, flags);
        }
        fd::install(self.files(), self.services.locks, self, opened, flags)
    }
}
