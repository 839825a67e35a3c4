//! Tells the open files of stored content and of directories apart, and whether each is still open.
//!
//! Before it hands one over, the sentry takes a one-byte OFD lock through it, at an offset that is
//! its tag. The kernel shows that lock in `fdinfo` and drops it at the last close, wherever the
//! descriptor has gone. The guest's own locks never reach the kernel, so nothing conflicts.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use nix::Result;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::host::rights;
use crate::task::Fields;

const READERS: i64 = 1 << 61;
const WRITERS: i64 = 1 << 62;
const READ_LOCK: i16 = 0;
const WRITE_LOCK: i16 = 1;
const UNLOCKED: i16 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag(i64);

fn lock(kind: i16, start: i64, length: i64) -> libc::flock {
    libc::flock { l_type: kind, l_whence: 0, l_start: start, l_len: length, l_pid: 0 }
}

/// It fails on a filesystem without OFD locks.
pub fn mark(file: impl AsFd, flags: OFlag) -> Result<Tag> {
    static NEXT: AtomicI64 = AtomicI64::new(0);
    let (kind, base) = if rights(flags).1 { (WRITE_LOCK, WRITERS) } else { (READ_LOCK, READERS) };
    let offset = base + NEXT.fetch_add(1, Relaxed);
    fcntl(file, FcntlArg::F_OFD_SETLK(&lock(kind, offset, 1))).map(|_| Tag(offset))
}

/// The tag in a descriptor's `fdinfo`.
pub fn read(info: &Fields) -> Option<Tag> {
    info.all("lock").find_map(|line| line.rsplit(' ').next()?.parse().ok()).map(Tag)
}

fn any_in(probe: impl AsFd, start: i64, length: i64) -> Result<bool> {
    let mut found = lock(WRITE_LOCK, start, length);
    fcntl(probe, FcntlArg::F_OFD_GETLK(&mut found)).map(|_| found.l_type != UNLOCKED)
}

/// `probe` is any untagged open file of the same content.
pub fn is_open(probe: impl AsFd, tag: Tag) -> bool {
    any_in(probe, tag.0, 1) != Ok(false)
}

/// Whether the kernel says that no tagged file is open, mapped or in a socket.
pub fn are_all_closed(probe: impl AsFd) -> bool {
    any_in(probe, READERS, 0) == Ok(false)
}

/// True too where the kernel cannot say.
pub fn may_have_writers(probe: impl AsFd) -> bool {
    any_in(probe, WRITERS, 0) != Ok(false)
}

pub fn has_writers(probe: impl AsFd) -> bool {
    any_in(probe, WRITERS, 0) == Ok(true)
}
