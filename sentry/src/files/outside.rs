//! Descriptors of what is outside the tree: the guest's own pipes, sockets and memory files, and
//! the three that it inherited, which may be anything of the host's.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, readlink};
use nix::sys::statfs::{FsType, fstatfs};
use vfs::{FileId, Kind, Node, Stat};

use super::{Body, OpenFiles, Special, id_of, open_at_once, rights, stat_file};
use crate::call::Fd;
use crate::sandbox::Sandbox;
use crate::tasks::Task;

/// Those of pipes and of sockets.
const NAMELESS_FILESYSTEMS: [FsType; 2] = [FsType(0x5049_5045), FsType(0x534f_434b)];

/// The most that the guest was given of one of the host's files.
#[derive(Default)]
pub struct Inherited {
    readable: bool,
    writable: bool,
    /// Of a regular file, which the sentry's Landlock domain could not open again.
    copies: Vec<OwnedFd>,
}

/// An O_PATH handle of the file, so that what is checked is what is then used.
pub struct Outside {
    handle: OwnedFd,
    real: Stat,
}

impl OpenFiles {
    /// Notes one of a command's descriptors 0 to 2.
    pub fn inherit(&self, file: &OwnedFd) -> Result<()> {
        let real = stat_file(file)?;
        let kind = Kind::of_mode(real.mode);
        if matches!(kind, Some(Kind::Directory | Kind::Socket)) {
            return Err(Errno::EBADF);
        }
        let (readable, writable) = rights(flags_of(file)?);
        let mut all = self.inherited.lock();
        let inherited = all.entry(id_of(&real)).or_default();
        inherited.readable |= readable;
        inherited.writable |= writable;
        if kind == Some(Kind::File) {
            inherited.copies.retain(|copy| flags_of(copy).map(rights) != Ok((readable, writable)));
            inherited.copies.push(file.try_clone().map_err(|_| Errno::EMFILE)?);
        }
        Ok(())
    }

    /// `fsync` of a regular file outside the tree. If it is not the host's, it is in memory.
    pub fn sync_inherited(&self, id: FileId) -> Result<()> {
        let copy = self
            .inherited
            .lock()
            .get(&id)
            .and_then(|file| file.copies.first().map(OwnedFd::try_clone));
        copy.map_or(Ok(()), |copy| nix::unistd::fsync(copy.map_err(|_| Errno::EMFILE)?))
    }
}

fn flags_of(file: impl AsFd) -> Result<OFlag> {
    fcntl(file, FcntlArg::F_GETFL).map(OFlag::from_bits_retain)
}

/// What the real user owns belongs to whichever of the guest's users looks at it.
pub fn as_seen_by(sandbox: &Sandbox, task: &Task, real: Stat) -> Stat {
    let shared_device =
        Kind::of_mode(real.mode) == Some(Kind::CharDevice) && real.mode & 0o002 != 0;
    if real.uid != sandbox.files.real_user || shared_device {
        return real;
    }
    let identity = task.identity();
    let mode = sandbox.files.modes.lock().get(&id_of(&real)).copied().unwrap_or(real.mode);
    Stat { uid: identity.files.uid, gid: identity.files.gid, mode, ..real }
}

pub fn node(sandbox: &'static Sandbox, task: &Task, fd: Fd) -> Result<Node> {
    let handle = task.descriptor_handle(fd)?;
    let real = stat_file(&handle)?;
    if let Some(terminal) = sandbox.terminals.node_of(&real) {
        return Ok(terminal);
    }
    let name = readlink(&*format!("/proc/self/fd/{}", handle.as_raw_fd()))?.into_vec();
    let stat = as_seen_by(sandbox, task, real);
    Ok(Special::new(name, stat, Body::Outside(Outside { handle, real })).into_node())
}

impl Outside {
    /// Whether the guest made it, so that nothing done to it touches the host.
    fn is_the_guests(&self, sandbox: &Sandbox) -> bool {
        let (id, kind) = (id_of(&self.real), fstatfs(&self.handle).map(|fs| fs.filesystem_type()));
        let in_memory = id.dev == sandbox.stub.id().dev && id != sandbox.stub.id();
        let nameless = in_memory || kind.is_ok_and(|kind| NAMELESS_FILESYSTEMS.contains(&kind));
        nameless && !sandbox.files.inherited.lock().contains_key(&id)
    }

    /// Opens it through `/proc/PID/fd`. A file of the host's never gains rights that way.
    pub fn reopen(&self, sandbox: &Sandbox, flags: OFlag) -> Result<OwnedFd> {
        let reopen = |flags| sandbox.files.reopen(&self.handle, flags);
        if self.is_the_guests(sandbox) {
            return open_at_once(flags, |quick| reopen(quick | flags & OFlag::O_TRUNC));
        }
        let covers = |(readable, writable): (bool, bool)| {
            let (read, write) = rights(flags);
            (read || write) && (readable || !read) && (writable || !write)
        };
        let all = sandbox.files.inherited.lock();
        let inherited = all.get(&id_of(&self.real)).ok_or(Errno::ENXIO)?;
        if !covers((inherited.readable, inherited.writable)) {
            return Err(Errno::EACCES);
        } else if inherited.copies.is_empty() {
            return open_at_once(flags, reopen);
        }
        let copy =
            inherited.copies.iter().find(|copy| flags_of(copy).map(rights).is_ok_and(covers));
        copy.ok_or(Errno::EACCES)?.try_clone().map_err(|_| Errno::EMFILE)
    }

    /// Only `stat` ever shows it, since nothing but the sentry can open such a file.
    pub fn set_mode(&self, sandbox: &Sandbox, permissions: u32) -> Result<()> {
        if !self.is_the_guests(sandbox) {
            return Err(Errno::EPERM);
        }
        sandbox
            .files
            .modes
            .lock()
            .insert(id_of(&self.real), self.real.mode & libc::S_IFMT | permissions);
        Ok(())
    }

    pub fn statfs(&self) -> Result<libc::statfs64> {
        crate::host::statfs(self.handle.as_fd())
    }
}
