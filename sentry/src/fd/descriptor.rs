//! What one of the guest's descriptors stands for.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::{FileId, Kind, Node, Stat};

use super::token::Token;
use crate::abi::Fd;
use crate::host::id_of;
use crate::task::Task;

pub enum OpenFile {
    /// A real descriptor of this node's content.
    File {
        node: Node,
        /// How often the host's own file was opened since the last copy-up was followed.
        host_opens: AtomicU32,
    },
    Token(Token),
    /// The guest's end of an inotify instance.
    Watcher(vfs::Watcher),
}

impl OpenFile {
    pub fn of(node: Node) -> Self {
        Self::File { node, host_opens: AtomicU32::new(0) }
    }

    pub fn node(&self) -> Option<&Node> {
        match self {
            Self::File { node, .. } | Self::Token(Token { node, .. }) => Some(node),
            Self::Watcher(_) => None,
        }
    }
}

pub struct Descriptor {
    pub fd: Fd,
    /// The kernel's view of it.
    pub real: Stat,
    /// `None` for what is outside the tree: pipes, sockets, memory files, descriptors 0 to 2.
    pub file: Option<Arc<OpenFile>>,
}

impl Descriptor {
    pub fn id(&self) -> FileId {
        id_of(&self.real)
    }

    pub fn token(&self) -> Option<&Token> {
        match self.file.as_deref() {
            Some(OpenFile::Token(token)) => Some(token),
            _ => None,
        }
    }

    /// EBADF for a descriptor from O_PATH, as most calls have it.
    pub fn opened(self) -> Result<Self> {
        let path_only = self.token().is_some_and(|token| token.flags.contains(OFlag::O_PATH));
        if path_only { Err(Errno::EBADF) } else { Ok(self) }
    }

    /// Its node in the tree, if it has one.
    pub fn tree_node(&self) -> Option<&Node> {
        self.file.as_deref().and_then(OpenFile::node)
    }

    pub fn kind(&self) -> Option<Kind> {
        self.tree_node().map(Node::kind).or(Kind::of_mode(self.real.mode))
    }

    /// Its access mode and status flags.
    pub fn flags(&self, task: &Task) -> Result<OFlag> {
        self.token().map_or_else(|| task.descriptor_flags(self.fd), |token| Ok(token.flags))
    }
}
