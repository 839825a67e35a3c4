//! The plain values that cross the crate's boundary. Nothing here owns a resource or a lock.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// The outcome of a guest's file call.
pub type Result<T> = std::result::Result<T, nix::errno::Errno>;

/// A task's filesystem ids. They are virtual; uid 0 overrides permissions as in Linux.
#[derive(Clone, Debug)]
pub struct Credentials {
    /// The filesystem user id.
    pub uid: u32,
    /// The filesystem group id.
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Arc<[u32]>,
}

impl Credentials {
    /// Whether permission checks are overridden.
    pub fn is_root(&self) -> bool {
        self.uid == 0
    }

    /// Whether `gid` is the primary group or a supplementary one.
    pub fn in_group(&self, gid: u32) -> bool {
        self.gid == gid || self.groups.contains(&gid)
    }
}

/// The task on whose behalf a call is made.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    /// The ids that permissions are checked against.
    pub credentials: &'a Credentials,
    /// The process, for `/proc/self`.
    pub pid: i32,
    /// The thread, for `/proc/thread-self`.
    pub tid: i32,
    /// Called ahead of a large copy or a sync, so that another thread can take over serving.
    pub before_slow_work: &'a dyn Fn(),
}

bitflags::bitflags! {
    /// Limits on a path walk, with the values of `openat2`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Resolve: u64 {
        /// Cross no mount point.
        const NO_XDEV = 0x01;
        /// Follow no link such as `/proc/self/fd/0`.
        const NO_MAGICLINKS = 0x02;
        /// Follow no link of any kind.
        const NO_SYMLINKS = 0x04;
        /// Stay below the starting folder.
        const BENEATH = 0x08;
        /// Treat the starting folder as the root.
        const IN_ROOT = 0x10;
        /// Fail with EAGAIN rather than change anything.
        const CACHED = 0x20;
    }
}

/// Whether a symlink in a path's last place is followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Follow {
    /// The walk ends at the link's target.
    Yes,
    /// The walk ends at the link.
    No,
}

/// A file's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    /// A regular file.
    File,
    /// A folder.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A named pipe.
    Fifo,
    /// The name of a unix socket.
    Socket,
    /// A character device.
    CharDevice,
    /// A block device.
    BlockDevice,
}

impl Kind {
    /// The `S_IFMT` bits of this type.
    pub fn mode_bits(self) -> u32 {
        match self {
            Kind::File => libc::S_IFREG,
            Kind::Directory => libc::S_IFDIR,
            Kind::Symlink => libc::S_IFLNK,
            Kind::Fifo => libc::S_IFIFO,
            Kind::Socket => libc::S_IFSOCK,
            Kind::CharDevice => libc::S_IFCHR,
            Kind::BlockDevice => libc::S_IFBLK,
        }
    }

    /// The type that a mode's `S_IFMT` bits name.
    pub fn of_mode(mode: u32) -> Option<Kind> {
        Some(match mode & libc::S_IFMT {
            libc::S_IFREG => Kind::File,
            libc::S_IFDIR => Kind::Directory,
            libc::S_IFLNK => Kind::Symlink,
            libc::S_IFIFO => Kind::Fifo,
            libc::S_IFSOCK => Kind::Socket,
            libc::S_IFCHR => Kind::CharDevice,
            libc::S_IFBLK => Kind::BlockDevice,
            _ => return None,
        })
    }
}

/// A point in time, counted from the Unix epoch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Time {
    /// Whole seconds; negative before 1970.
    pub seconds: i64,
    /// Nanoseconds after that second.
    pub nanos: u32,
}

impl Time {
    /// The present time.
    pub fn now() -> Time {
        let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Time { seconds: since.as_secs().cast_signed(), nanos: since.subsec_nanos() }
    }
}

/// What `stat` reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    /// The device that holds the file.
    pub dev: u64,
    /// The file's number on that device.
    pub ino: u64,
    /// Type and permission bits.
    pub mode: u32,
    /// The number of hard links.
    pub nlink: u64,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The device that a device node stands for.
    pub rdev: u64,
    /// The length in bytes.
    pub size: u64,
    /// The preferred size of a read or write.
    pub block_size: u32,
    /// The space taken, in units of 512 bytes.
    pub blocks: u64,
    /// The last access.
    pub atime: Time,
    /// The last change of content.
    pub mtime: Time,
    /// The last change of any kind.
    pub ctime: Time,
    /// The creation, where it is known.
    pub btime: Option<Time>,
}

impl Stat {
    /// The type that `mode` names; a regular file if it names none.
    pub fn kind(&self) -> Kind {
        Kind::of_mode(self.mode).unwrap_or(Kind::File)
    }

    /// The mode without its type.
    pub fn permissions(&self) -> u32 {
        self.mode & 0o7777
    }

    /// The device and inode numbers.
    pub fn id(&self) -> FileId {
        FileId { dev: self.dev, ino: self.ino }
    }
}

/// A real file of the host kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId {
    /// Its `st_dev`.
    pub dev: u64,
    /// Its `st_ino`.
    pub ino: u64,
}

/// One name in a folder's listing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DirEntry {
    /// The name.
    pub name: Box<[u8]>,
    /// The `st_ino` of the file that it names.
    pub ino: u64,
    /// That file's type.
    pub kind: Kind,
}

/// What `utimensat` does to one timestamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetTime {
    /// Leave it.
    Keep,
    /// Set it to the present.
    Now,
    /// Set it to this.
    To(Time),
}

/// What a rename does when the new name is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rename {
    /// Replace the file there.
    Replace,
    /// Fail with EEXIST.
    NoReplace,
    /// Swap the two; the name must be taken.
    Exchange,
}

/// Whether `setxattr` needs the attribute to exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XattrMode {
    /// Either way.
    Any,
    /// It must not exist.
    Create,
    /// It must exist.
    Replace,
}

/// Where a node is in the guest's tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodePath {
    /// The absolute path, or the last one that it had.
    pub bytes: Vec<u8>,
    /// Whether that name has been removed.
    pub deleted: bool,
}

/// The permission bits that a caller asks a new file to have.
#[derive(Clone, Copy, Debug)]
pub struct CreateMode {
    /// The bits.
    pub mode: u32,
    /// Those to take away, unless the folder has a default ACL.
    pub umask: u32,
}

impl From<u32> for CreateMode {
    fn from(mode: u32) -> CreateMode {
        CreateMode { mode, umask: 0 }
    }
}
