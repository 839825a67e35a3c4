//! The guest's descriptors: what each one stands for, and how files become descriptors.
//!
//! The kernel keeps the guest's descriptor tables, and the sentry never sees `close` or `dup`. So
//! it knows a descriptor by the real file behind it, whose device and inode it looks up in
//! [`OpenFiles`].

mod copy_up;
mod descriptor;
pub mod directory_reads;
mod fifo;
mod lock_ranges;
mod locks;
mod open;
mod outside;
mod special;
mod table;
mod tags;
mod token;

use std::os::fd::{AsFd, OwnedFd};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::{FileStat, Mode};
use vfs::{FileId, Stat, Time};

pub use copy_up::{Replacement, follow_copy_up, replace_descriptors};
pub use descriptor::{Descriptor, OpenFile};
pub use lock_ranges::{Access, Range};
pub use locks::{Family, Locks, Request as LockRequest, Wait as LockWait};
pub use open::{hand_over, open_to_execute};
pub use special::{Body, Folder, Special};
pub use table::{OpenFiles, SWEEPS_TO_FORGET, scan};
pub use token::Token;

use crate::abi::numbers::low_u32;

pub fn stat_of(raw: &FileStat) -> Stat {
    let time = |seconds, nanos: i64| Time { seconds, nanos: low_u32(nanos.cast_unsigned()) };
    Stat {
        dev: raw.st_dev,
        ino: raw.st_ino,
        mode: raw.st_mode,
        nlink: raw.st_nlink,
        uid: raw.st_uid,
        gid: raw.st_gid,
        rdev: raw.st_rdev,
        size: raw.st_size.cast_unsigned(),
        block_size: low_u32(raw.st_blksize.cast_unsigned()),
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
pub fn open_at_once(flags: OFlag, open: impl FnOnce(OFlag) -> Result<OwnedFd>) -> Result<OwnedFd> {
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
