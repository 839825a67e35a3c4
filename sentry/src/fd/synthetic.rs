//! The nodes that the sentry supplies: all of `/proc`, `/sys` and the devices, and those of
//! files outside the tree.

use std::any::Any;
use std::hash::BuildHasher;
use std::os::fd::OwnedFd;
use std::sync::{Arc, LazyLock};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::{Caller, Dentry, DirEntry, Foreign, Kind, Node, Stat, Time, Vfs};

use super::external::ExternalFile;
use crate::host;
use crate::task::PendingCall;

/// The device of generated files. Linux numbers its own nameless filesystems up from 0:1.
const DEVICE: u64 = libc::makedev(0, 0xf_fff0);

type Opener = dyn Fn(&PendingCall, OFlag) -> Result<OwnedFd> + Send + Sync;
type LinkText = dyn Fn(&Caller) -> Result<Vec<u8>> + Send + Sync;
type LinkTarget = dyn Fn(&Caller) -> Result<Dentry> + Send + Sync;

pub struct Synthetic {
    path: Vec<u8>,
    /// As of the lookup that made this node.
    pub stat: Stat,
    body: Body,
}

pub enum Body {
    Folder(Box<dyn Folder>),
    File(Box<Opener>),
    Link(Box<LinkText>),
    /// A link that leads to a node, whatever its path may be by now.
    MagicLink(&'static Vfs, Box<LinkTarget>),
    External(ExternalFile),
}

pub trait Folder: Send + Sync {
    fn names(&self, caller: &Caller) -> Result<Vec<Vec<u8>>>;
    /// `path` is the child's own.
    fn child(&self, caller: &Caller, name: &[u8], path: Vec<u8>) -> Result<Node>;
}

impl Synthetic {
    pub fn new(path: impl Into<Vec<u8>>, stat: Stat, body: Body) -> Self {
        Self { path: path.into(), stat, body }
    }

    /// A node that belongs to root, with a number that follows from its path.
    pub fn generated(path: impl Into<Vec<u8>>, permissions: u32, body: Body) -> Self {
        static STARTED: LazyLock<Time> = LazyLock::new(Time::now);
        let (kind, nlink) = match body {
            Body::Folder(_) => (Kind::Directory, 2),
            Body::Link(_) | Body::MagicLink(..) => (Kind::Symlink, 1),
            Body::File(_) | Body::External(_) => (Kind::File, 1),
        };
        let path = path.into();
        let (ino, mode) =
            (rustc_hash::FxBuildHasher.hash_one(&path) >> 12, kind.mode_bits() | permissions);
        let (atime, mtime, ctime) = (*STARTED, *STARTED, *STARTED);
        let stat = Stat {
            dev: DEVICE,
            ino,
            mode,
            nlink,
            block_size: 1024,
            atime,
            mtime,
            ctime,
            ..Stat::default()
        };
        Self { path, stat, body }
    }

    pub fn folder(path: impl Into<Vec<u8>>, folder: impl Folder + 'static) -> Self {
        Self::generated(path, 0o555, Body::Folder(Box::new(folder)))
    }

    pub fn link(path: impl Into<Vec<u8>>, text: &'static str) -> Self {
        Self::generated(path, 0o777, Body::Link(Box::new(move |_| Ok(text.into()))))
    }

    /// A read-only file whose content is made when it is opened.
    pub fn text(
        path: impl Into<Vec<u8>>,
        content: impl Fn(&PendingCall) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        Self::read_only(path, move |call| {
            let file = host::memfd(c"usrun-text", 0)?;
            host::write_at_start(&file, &content(call)?)?;
            host::reopen(file, OFlag::O_RDONLY)
        })
    }

    /// A file that not even the guest's root may open for writing.
    pub fn read_only(
        path: impl Into<Vec<u8>>,
        open: impl Fn(&PendingCall) -> Result<OwnedFd> + Send + Sync + 'static,
    ) -> Self {
        let open = move |call: &PendingCall, flags| match flags & OFlag::O_ACCMODE {
            OFlag::O_RDONLY => open(call),
            _ => Err(Errno::EACCES),
        };
        Self::generated(path, 0o444, Body::File(Box::new(open)))
    }

    pub fn owned_by(mut self, uid: u32, gid: u32) -> Self {
        (self.stat.uid, self.stat.gid) = (uid, gid);
        self
    }

    /// Takes every permission from all but the owner.
    pub fn private(mut self) -> Self {
        self.stat.mode &= !0o077;
        self
    }

    pub fn into_node(self) -> Node {
        Node::new_foreign(Arc::new(self))
    }

    pub fn of(node: &Node) -> Option<&Self> {
        (node.foreign()? as &dyn Any).downcast_ref()
    }

    pub fn external(&self) -> Option<&ExternalFile> {
        if let Body::External(external) = &self.body { Some(external) } else { None }
    }

    pub fn is_external(&self) -> bool {
        self.external().is_some()
    }

    pub fn open(&self, call: &PendingCall, flags: OFlag) -> Result<OwnedFd> {
        match &self.body {
            Body::File(open) => open(call, flags),
            Body::External(external) => external.reopen(flags),
            Body::Folder(_) => Err(Errno::EISDIR),
            Body::Link(_) | Body::MagicLink(..) => Err(Errno::ELOOP),
        }
    }
}

impl Foreign for Synthetic {
    fn kind(&self) -> Kind {
        Kind::of_mode(self.stat.mode).unwrap_or(Kind::File)
    }

    fn stat(&self) -> Result<Stat> {
        Ok(self.stat)
    }

    fn path(&self) -> Vec<u8> {
        self.path.clone()
    }

    fn lookup(&self, caller: &Caller, name: &[u8]) -> Result<Node> {
        let Body::Folder(folder) = &self.body else { return Err(Errno::ENOTDIR) };
        folder.child(caller, name, [&self.path, &b"/"[..], name].concat())
    }

    fn list(&self, caller: &Caller) -> Result<Vec<DirEntry>> {
        let Body::Folder(folder) = &self.body else { return Err(Errno::ENOTDIR) };
        let entry = |name: Vec<u8>| {
            let child = self.lookup(caller, &name).ok()?;
            Some(DirEntry {
                name: name.into(),
                ino: Self::of(&child)?.stat.ino,
                kind: child.kind(),
            })
        };
        Ok(folder.names(caller)?.into_iter().filter_map(entry).collect())
    }

    fn read_link(&self, caller: &Caller) -> Result<Vec<u8>> {
        match &self.body {
            Body::Link(text) => text(caller),
            Body::MagicLink(vfs, target) => {
                let path = vfs.path_of_dentry(&target(caller)?);
                Ok([&path.bytes[..], if path.deleted { b" (deleted)" } else { b"" }].concat())
            }
            _ => Err(Errno::EINVAL),
        }
    }

    fn jump(&self, caller: &Caller) -> Result<Option<Node>> {
        if let Body::MagicLink(_, target) = &self.body {
            target(caller).map(|dentry| Some(dentry.node))
        } else {
            Ok(None)
        }
    }
}

/// The number that a name in `/proc` or `/dev/pts` stands for: digits without a leading zero.
pub fn number_named(name: &[u8]) -> Option<i32> {
    let plain = name.iter().all(u8::is_ascii_digit) && (name == b"0" || !name.starts_with(b"0"));
    str::from_utf8(name).ok().filter(|_| plain)?.parse().ok()
}
