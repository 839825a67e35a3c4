//! From a call's directory and path arguments to a place in the file tree.

use nix::Result;
use nix::errno::Errno;
use vfs::{At, Caller, Follow, Kind, Node, Resolve};

use super::{Call, Fd, GuestPath};

bitflags::bitflags! {
    /// The flags of the `*at` calls.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AtFlags: i32 {
        const AT_SYMLINK_NOFOLLOW = libc::AT_SYMLINK_NOFOLLOW;
        const AT_SYMLINK_FOLLOW = libc::AT_SYMLINK_FOLLOW;
        const AT_EMPTY_PATH = libc::AT_EMPTY_PATH;
        const AT_NO_AUTOMOUNT = libc::AT_NO_AUTOMOUNT;
        const AT_STATX_SYNC_TYPE = libc::AT_STATX_SYNC_TYPE;
        const AT_REMOVEDIR = libc::AT_REMOVEDIR;
        const AT_EACCESS = libc::AT_EACCESS;
    }
}

impl AtFlags {
    /// What the calls that act on an existing file all take.
    pub const LOOKUP: Self = Self::AT_SYMLINK_NOFOLLOW.union(Self::AT_EMPTY_PATH);

    /// EINVAL if any other flag is set.
    pub fn only(self, allowed: Self) -> Result<Self> {
        if allowed.contains(self) { Ok(self) } else { Err(Errno::EINVAL) }
    }
}

/// The sentry's copy of a path argument, and the directory that it starts from.
pub struct GuestLocation {
    start: Node,
    path: Vec<u8>,
    resolve: Resolve,
}

impl GuestLocation {
    pub fn at(&self) -> At<'_> {
        At { start: self.start.clone(), path: &self.path, resolve: self.resolve }
    }
}

impl Call<'_> {
    /// Copies a path in, without walking it.
    pub fn location(&self, dir: Fd, path: GuestPath) -> Result<GuestLocation> {
        self.location_of(dir, self.memory().read_path(path)?, Resolve::empty())
    }

    pub fn location_of(&self, dir: Fd, path: Vec<u8>, resolve: Resolve) -> Result<GuestLocation> {
        let start = match path.first() {
            None => return Err(Errno::ENOENT),
            Some(b'/') if !resolve.contains(Resolve::IN_ROOT) => self.vfs().root(),
            Some(_) => self.node_or_cwd(dir)?,
        };
        if start.kind() != Kind::Directory {
            return Err(Errno::ENOTDIR);
        }
        Ok(GuestLocation { start, path, resolve })
    }

    /// The existing file that a call names, minding [`AtFlags::LOOKUP`].
    pub fn lookup(&self, dir: Fd, path: GuestPath, flags: AtFlags) -> Result<Node> {
        self.lookup_as(&self.caller(), dir, self.memory().read_path(path)?, flags)
    }

    pub fn lookup_as(&self, who: &Caller, dir: Fd, path: Vec<u8>, flags: AtFlags) -> Result<Node> {
        if path.is_empty() && flags.contains(AtFlags::AT_EMPTY_PATH) {
            return self.node_or_cwd(dir);
        }
        let nofollow = flags.contains(AtFlags::AT_SYMLINK_NOFOLLOW);
        let follow = if nofollow { Follow::No } else { Follow::Yes };
        self.vfs().lookup(who, &self.location_of(dir, path, Resolve::empty())?.at(), follow)
    }

    /// The file behind a descriptor that was opened for I/O: one from O_PATH gives EBADF.
    pub fn opened_node(&self, fd: Fd) -> Result<Node> {
        self.descriptor(fd)?.opened()?.node(self.sandbox, self.task)
    }

    fn node_or_cwd(&self, fd: Fd) -> Result<Node> {
        match fd {
            Fd::CWD => Ok(self.task.fs().cwd.clone()),
            _ => self.descriptor(fd)?.node(self.sandbox, self.task),
        }
    }
}
