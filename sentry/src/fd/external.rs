//! Descriptors of what is outside the tree: the guest's own pipes, sockets and memory files, and
//! the three that it inherited, which may be anything of the host's.

use std::os::fd::{AsFd, OwnedFd};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::statfs::{FsType, fstatfs};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use vfs::{FileId, Kind, Stat};

use crate::host::{self, id_of, open_without_blocking, rights, stat_file};
use crate::task::Task;

/// Those of pipes and of sockets.
const NAMELESS_FILESYSTEMS: [FsType; 2] = [FsType(0x5049_5045), FsType(0x534f_434b)];

/// The most that the guest was given of one of the host's files.
#[derive(Default)]
struct Inherited {
    readable: bool,
    writable: bool,
    /// Of a regular file, which the sentry's Landlock domain could not open again.
    copies: Vec<OwnedFd>,
}

/// An O_PATH handle of the file, so that what is checked is what is then used.
pub struct ExternalFile {
    handle: OwnedFd,
    real: Stat,
    all: &'static ExternalFiles,
}

pub struct ExternalFiles {
    inherited: Mutex<FxHashMap<FileId, Inherited>>,
    /// The modes that the guest gave to its pipes, sockets and memory files.
    modes: Mutex<FxHashMap<FileId, u32>>,
    real_user: u32,
    /// Its device is that of all memory files.
    stub: FileId,
}

impl ExternalFiles {
    pub fn new(stub: FileId) -> Self {
        let real_user = nix::unistd::geteuid().as_raw();
        Self { inherited: Mutex::default(), modes: Mutex::default(), real_user, stub }
    }

    pub fn is_memory_file(&self, real: &Stat) -> bool {
        real.dev == self.stub.dev
    }

    /// What the real user owns belongs to whichever of the guest's users looks at it.
    pub fn as_seen_by(&self, task: &Task, real: Stat) -> Stat {
        let shared_device =
            Kind::of_mode(real.mode) == Some(Kind::CharDevice) && real.mode & 0o002 != 0;
        if real.uid != self.real_user || shared_device {
            return real;
        }
        let identity = task.identity();
        let mode = self.modes.lock().get(&id_of(&real)).copied().unwrap_or(real.mode);
        Stat { uid: identity.files.uid, gid: identity.files.gid, mode, ..real }
    }

    /// The files whose mode the guest has set.
    pub fn with_modes(&self) -> Vec<FileId> {
        self.modes.lock().keys().copied().collect()
    }

    pub fn forget_modes<'a>(&self, closed: impl Iterator<Item = &'a FileId>) {
        let mut modes = self.modes.lock();
        closed.for_each(|id| _ = modes.remove(id));
    }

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
    pub fn sync(&self, id: FileId) -> Result<()> {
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

impl ExternalFile {
    pub(super) fn new(all: &'static ExternalFiles, handle: OwnedFd, real: Stat) -> Self {
        Self { handle, real, all }
    }

    /// Whether the guest made it, so that nothing done to it touches the host.
    fn is_the_guests(&self) -> bool {
        let (id, kind) = (id_of(&self.real), fstatfs(&self.handle).map(|fs| fs.filesystem_type()));
        let in_memory = self.all.is_memory_file(&self.real) && id != self.all.stub;
        let nameless = in_memory || kind.is_ok_and(|kind| NAMELESS_FILESYSTEMS.contains(&kind));
        nameless && !self.all.inherited.lock().contains_key(&id)
    }

    /// Opens it through `/proc/PID/fd`. A file of the host's never gains rights that way.
    pub fn reopen(&self, flags: OFlag) -> Result<OwnedFd> {
        let reopen = |flags| host::reopen(&self.handle, flags);
        if self.is_the_guests() {
            return open_without_blocking(flags, |first| reopen(first | flags & OFlag::O_TRUNC));
        }
        let covers = |(readable, writable): (bool, bool)| {
            let (read, write) = rights(flags);
            (read || write) && (readable || !read) && (writable || !write)
        };
        let all = self.all.inherited.lock();
        let inherited = all.get(&id_of(&self.real)).ok_or(Errno::ENXIO)?;
        if !covers((inherited.readable, inherited.writable)) {
            return Err(Errno::EACCES);
        } else if inherited.copies.is_empty() {
            return open_without_blocking(flags, reopen);
        }
        let copy =
            inherited.copies.iter().find(|copy| flags_of(copy).map(rights).is_ok_and(covers));
        copy.ok_or(Errno::EACCES)?.try_clone().map_err(|_| Errno::EMFILE)
    }

    /// Only `stat` ever shows it, since nothing but the sentry can open such a file.
    pub fn set_mode(&self, permissions: u32) -> Result<()> {
        if !self.is_the_guests() {
            return Err(Errno::EPERM);
        }
        let mode = self.real.mode & libc::S_IFMT | permissions;
        self.all.modes.lock().insert(id_of(&self.real), mode);
        Ok(())
    }

    pub fn statfs(&self) -> Result<libc::statfs64> {
        host::statfs(self.handle.as_fd())
    }
}
