//! What one of the guest's descriptors stands for.

use std::any::Any;
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::{FileId, Kind, Node, Stat};

use super::directories::Directory;
use crate::abi::Fd;
use crate::host::id_of;
use crate::task::Task;

#[derive(Clone)]
pub enum OpenFile {
    /// A real descriptor of this node's content.
    File(Node),
    Directory(Arc<Directory>),
    /// From O_PATH, with these flags. The guest holds a token: an empty memory file that permits
    /// no I/O.
    Path(Node, OFlag),
    /// Something that a higher layer made, such as an inotify instance.
    Object(Arc<dyn Any + Send + Sync>),
}

impl OpenFile {
    pub(super) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Object(one), Self::Object(other)) => Arc::ptr_eq(one, other),
            _ => self.node() == other.node(),
        }
    }

    pub fn node(&self) -> Option<&Node> {
        match self {
            Self::File(node) | Self::Path(node, _) => Some(node),
            Self::Directory(directory) => Some(&directory.node),
            Self::Object(_) => None,
        }
    }
}

pub struct Descriptor {
    pub fd: Fd,
    /// The kernel's view of it.
    pub real: Stat,
    /// `None` for what is outside the tree: pipes, sockets, memory files, descriptors 0 to 2.
    pub file: Option<OpenFile>,
}

impl Descriptor {
    pub fn id(&self) -> FileId {
        id_of(&self.real)
    }

    pub fn directory(&self) -> Option<&Arc<Directory>> {
        if let Some(OpenFile::Directory(directory)) = &self.file { Some(directory) } else { None }
    }

    /// The flags that it was opened with, if O_PATH is among them.
    pub fn path_flags(&self) -> Option<OFlag> {
        if let Some(OpenFile::Path(_, flags)) = self.file { Some(flags) } else { None }
    }

    pub fn object<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        let Some(OpenFile::Object(object)) = &self.file else { return None };
        object.clone().downcast().ok()
    }

    /// EBADF for a descriptor from O_PATH, as most calls have it.
    pub fn opened(self) -> Result<Self> {
        if self.path_flags().is_some() { Err(Errno::EBADF) } else { Ok(self) }
    }

    /// Its node in the tree, if it has one.
    pub fn tree_node(&self) -> Option<&Node> {
        self.file.as_ref().and_then(OpenFile::node)
    }

    pub fn kind(&self) -> Option<Kind> {
        self.tree_node().map(Node::kind).or(Kind::of_mode(self.real.mode))
    }

    /// Its access mode and status flags.
    pub fn flags(&self, task: &Task) -> Result<OFlag> {
        self.path_flags().map_or_else(|| task.descriptor_flags(self.fd), Ok)
    }
}
