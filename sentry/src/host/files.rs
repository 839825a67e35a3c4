//! Host files that the sentry opens for itself, and their status.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::OnceLock;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, openat};
use nix::sys::stat::{FileStat, Mode};
use vfs::{FileId, Stat, Time};

use crate::abi::numbers::low_u32;

#[allow(clippy::useless_conversion, reason = "the fields are narrower on arm64")]
pub fn stat_of(raw: &FileStat) -> Stat {
    let time = |seconds, nanos: i64| Time { seconds, nanos: low_u32(nanos.cast_unsigned()) };
    Stat {
        dev: raw.st_dev,
        ino: raw.st_ino,
        mode: raw.st_mode,
        nlink: raw.st_nlink.into(),
        uid: raw.st_uid,
        gid: raw.st_gid,
        rdev: raw.st_rdev,
        size: raw.st_size.cast_unsigned(),
        block_size: raw.st_blksize.try_into().unwrap_or(0),
        blocks: raw.st_blocks.cast_unsigned(),
        atime: time(raw.st_atime, raw.st_atime_nsec),
        mtime: time(raw.st_mtime, raw.st_mtime_nsec),
        ctime: time(raw.st_ctime, raw.st_ctime_nsec),
        btime: None,
    }
}

pub fn stat_file(file: impl AsFd) -> Result<Stat> {
    nix::sys::stat::fstat(file).map(|raw| stat_of(&raw))
}

pub fn id_of(stat: &Stat) -> FileId {
    FileId { dev: stat.dev, ino: stat.ino }
}

/// Opens a path that the sentry itself made up, never one of the guest's.
pub fn open_host_file<P: ?Sized + nix::NixPath>(path: &P, flags: OFlag) -> Result<OwnedFd> {
    nix::fcntl::open(path, flags | OFlag::O_CLOEXEC | OFlag::O_NOCTTY, Mode::empty())
}

/// The whole of a file in the host's `/proc`.
pub fn read_host_file(path: &str) -> Result<Vec<u8>> {
    let (file, mut bytes) = (open_host_file(path, OFlag::O_RDONLY)?, Vec::new());
    let mut chunk = [0; 4096];
    loop {
        match nix::unistd::read(&file, &mut chunk)? {
            0 => return Ok(bytes),
            count => bytes.extend(&chunk[..count]),
        }
    }
}

/// Fills a new memory file, and leaves its offset at the start.
pub fn write_at_start(file: impl AsFd, bytes: &[u8]) -> Result<()> {
    let whole = nix::sys::uio::pwrite(file, bytes, 0)? == bytes.len();
    whole.then_some(()).ok_or(Errno::ENOSPC)
}

/// Opens with `open` so that it cannot wait, and then gives the file the `flags` that were asked.
pub fn open_without_blocking(
    flags: OFlag,
    open: impl FnOnce(OFlag) -> Result<OwnedFd>,
) -> Result<OwnedFd> {
    let flags = flags & (OFlag::O_ACCMODE | OFlag::O_APPEND | OFlag::O_NONBLOCK);
    let file = open(flags | OFlag::O_NONBLOCK)?;
    if !flags.contains(OFlag::O_NONBLOCK) {
        fcntl(&file, FcntlArg::F_SETFL(flags))?;
    }
    Ok(file)
}

/// Whether a file opened with `flags` can be read, and written.
pub fn rights(flags: OFlag) -> (bool, bool) {
    let mode = flags & OFlag::O_ACCMODE;
    (
        mode == OFlag::O_RDONLY || mode == OFlag::O_RDWR,
        mode == OFlag::O_WRONLY || mode == OFlag::O_RDWR,
    )
}

/// Whether the sentry itself ran out of something, which says nothing about the file in question.
pub fn is_shortage(errno: Errno) -> bool {
    matches!(errno, Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM)
}

/// This process's `/proc/self/fd`, opened at its first use.
pub fn own_descriptor_folder() -> Result<&'static OwnedFd> {
    static FOLDER: OnceLock<OwnedFd> = OnceLock::new();
    if let Some(folder) = FOLDER.get() {
        return Ok(folder);
    }
    let folder = open_host_file("/proc/self/fd", OFlag::O_PATH | OFlag::O_DIRECTORY)?;
    Ok(FOLDER.get_or_init(|| folder))
}

/// A new open file of what the sentry holds as `file`.
pub fn reopen(file: impl AsFd, flags: OFlag) -> Result<OwnedFd> {
    let name = file.as_fd().as_raw_fd().to_string();
    let flags = flags | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    openat(own_descriptor_folder()?, &*name, flags, Mode::empty())
}
