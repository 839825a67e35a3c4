//! A lock on a file that ends with the processes that hold it, and that others can ask about
//! without taking it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

/// An exclusive lock, held until the last copy of its descriptor closes.
#[derive(Debug)]
pub(crate) struct Lock(File);

impl Lock {
    /// Takes the lock at `path`, or returns `None` if another has it. Fails with `NotFound` if
    /// the file's folder is missing, or if its last holder removed the file meanwhile.
    pub(crate) fn try_take(path: &Path) -> io::Result<Option<Lock>> {
        let file = open(path)?;
        match fcntl(&file, FcntlArg::F_OFD_SETLK(&whole_file())) {
            Err(Errno::EAGAIN | Errno::EACCES) => return Ok(None),
            result => result?,
        };
        if file.metadata()?.ino() != path.metadata()?.ino() {
            return Err(ErrorKind::NotFound.into());
        }
        Ok(Some(Lock(file)))
    }

    /// Waits for the lock at `path`, a file that is never removed.
    pub(crate) fn take(path: &Path) -> io::Result<Lock> {
        let file = open(path)?;
        fcntl(&file, FcntlArg::F_OFD_SETLKW(&whole_file()))?;
        Ok(Lock(file))
    }

    pub(crate) fn is_taken(path: &Path) -> bool {
        let mut region = whole_file();
        File::open(path).is_ok_and(|file| fcntl(&file, FcntlArg::F_OFD_GETLK(&mut region)).is_ok())
            && i32::from(region.l_type) != libc::F_UNLCK
    }
}

impl AsFd for Lock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}

fn whole_file() -> libc::flock {
    const WRITE_LOCK: libc::c_short = 1;
    libc::flock { l_type: WRITE_LOCK, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_holder_at_a_time() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lock");
        assert!(!Lock::is_taken(&path));
        let lock = Lock::try_take(&path).unwrap().unwrap();
        assert!(Lock::is_taken(&path));
        assert!(Lock::try_take(&path).unwrap().is_none());
        drop(lock);
        assert!(Lock::try_take(&path).unwrap().is_some());
    }
}
