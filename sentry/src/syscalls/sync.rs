//! Durability, reserving space, and the hints about caching.

use nix::Result;
use nix::errno::Errno;
use vfs::Kind;

use super::call::Call;
use crate::abi::Fd;
use crate::task::Reply;

pub fn fsync(call: &Call, fd: Fd) -> Result<Reply> {
    let descriptor = call.descriptor(fd)?.opened()?;
    match (descriptor.kind(), descriptor.tree_node()) {
        (Some(Kind::File | Kind::Directory), Some(node)) if node.foreign().is_none() => {
            call.vfs().sync(&call.caller(), Some(node))?;
        }
        (Some(Kind::File), None) => {
            (call.worker.before_slow_work)();
            call.files().sync_external(descriptor.id())?;
        }
        _ => return Err(Errno::EINVAL),
    }
    Ok(Reply::OK)
}

pub fn syncfs(call: &Call, fd: Fd) -> Result<Reply> {
    call.descriptor(fd)?.opened()?;
    call.vfs().sync(&call.caller(), None)?;
    Ok(Reply::OK)
}

pub fn sync(call: &Call) -> Result<Reply> {
    // This call has no way to fail.
    _ = call.vfs().sync(&call.caller(), None);
    Ok(Reply::OK)
}

pub fn fadvise64(call: &Call, fd: Fd, _offset: i64, length: i64, advice: i32) -> Result<Reply> {
    let known = (libc::POSIX_FADV_NORMAL..=libc::POSIX_FADV_NOREUSE).contains(&advice);
    match call.descriptor(fd)?.opened()?.kind() {
        Some(Kind::Fifo) => Err(Errno::ESPIPE),
        _ if length < 0 || !known => Err(Errno::EINVAL),
        _ => Ok(Reply::OK),
    }
}

pub fn readahead(call: &Call, fd: Fd) -> Result<Reply> {
    let regular = call.descriptor(fd)?.opened()?.kind() == Some(Kind::File);
    if regular { Ok(Reply::OK) } else { Err(Errno::EINVAL) }
}

/// Asked to wait for the writing, it does all that `fsync` does.
pub fn sync_file_range(call: &Call, fd: Fd, offset: i64, length: i64, flags: u32) -> Result<Reply> {
    match call.descriptor(fd)?.opened()?.kind() {
        _ if flags > 7 || offset < 0 || length < 0 => Err(Errno::EINVAL),
        Some(Kind::File | Kind::Directory) if flags & libc::SYNC_FILE_RANGE_WAIT_AFTER != 0 => {
            fsync(call, fd)
        }
        Some(Kind::File | Kind::Directory) => Ok(Reply::OK),
        _ => Err(Errno::ESPIPE),
    }
}

/// Only its registers are looked at, and on any descriptor the call is as harmless as a write.
pub fn fallocate_past_end(call: &Call, _: Fd, mode: i32, _: i64, length: i64) -> Result<Reply> {
    if mode & libc::FALLOC_FL_PUNCH_HOLE == 0 {
        call.services.limiter.admit_allocation(length.try_into().unwrap_or(0))?;
    }
    Ok(Reply::Continue)
}
