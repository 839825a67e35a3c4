//! Listing directories, and the state that CLONE_FS shares: working directory and umask.

use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, Whence, lseek};
use syscalls::Sysno;
use vfs::{DirEntry, Kind, Node};

use super::call::Call;
use crate::abi::numbers::{register, to_usize};
use crate::abi::{Address, AtFlags, Fd, GuestPath, Mode};
use crate::task::{InjectedCall, Outcome, Reply};

/// The most that one call returns, however large the guest's buffer.
const MAX_LISTING_BYTES: usize = 1 << 20;
/// An entry's inode, offset and length, its type, and the NUL behind its name.
const ENTRY_OVERHEAD: usize = 20;

pub fn getdents64(call: &Call, fd: Fd, buffer: Address, size: u32) -> Result<Reply> {
    list(call, fd, buffer, size, |rest, name, kind| {
        rest[0] = kind;
        rest[1..][..name.len()].copy_from_slice(name);
    })
}

pub fn getdents(call: &Call, fd: Fd, buffer: Address, size: u32) -> Result<Reply> {
    list(call, fd, buffer, size, |rest, name, kind| {
        rest[..name.len()].copy_from_slice(name);
        rest[rest.len() - 1] = kind;
    })
}

/// `place` puts an entry's name and type behind its length, which is where the two calls differ.
fn list(
    call: &Call,
    fd: Fd,
    buffer: Address,
    size: u32,
    place: fn(&mut [u8], &[u8], u8),
) -> Result<Reply> {
    let descriptor = call.descriptor(fd)?.opened()?;
    let directory = descriptor.directory().ok_or(Errno::ENOTDIR)?;
    let mut listing = directory.listing.lock();
    // The position is the real file's offset.
    let copy = directory.copy().or_else(|| call.files().borrow(call.task, fd).map(Arc::new));
    let start = match &copy {
        Some(copy) => lseek(copy, 0, Whence::SeekCur)?,
        None => call.task.descriptor_info(fd)?.number("pos", 10).unwrap_or(0).cast_signed(),
    };
    let entries = match &mut *listing {
        Some(entries) if start > 0 => entries,
        other => {
            let entries = other.insert(call.vfs().list(&call.caller(), &directory.node)?);
            call.files().directories.note_listed(entries);
            entries
        }
    };
    let rest = entries.get(to_usize(start.cast_unsigned())..).unwrap_or_default();
    let room = (size as usize).min(MAX_LISTING_BYTES);
    let (mut bytes, mut next) = (Vec::with_capacity(room.min(rest.len() * 48)), start);
    for DirEntry { name, ino, kind } in rest {
        let (at, length) = (bytes.len(), (ENTRY_OVERHEAD + name.len()).next_multiple_of(8));
        if at + length > room {
            break;
        }
        next += 1;
        bytes.extend_from_slice(&ino.to_ne_bytes());
        bytes.extend_from_slice(&next.to_ne_bytes());
        bytes.extend_from_slice(&length.to_le_bytes()[..2]);
        bytes.resize(at + length, 0);
        place(&mut bytes[at + 18..], name, (kind.mode_bits() >> 12).to_le_bytes()[0]);
    }
    if next == start {
        return if rest.is_empty() { Ok(Reply::OK) } else { Err(Errno::EINVAL) };
    }
    call.memory().write_bytes(buffer, &bytes)?;
    if let Some(copy) = copy {
        return lseek(copy, next, Whence::SeekSet).map(|_| Reply::count(bytes.len()));
    }
    let count = (bytes.len() as u64).cast_signed();
    let args = [register(fd.0), next.cast_unsigned(), register(libc::SEEK_SET)];
    let seek = InjectedCall::new(Sysno::lseek, args);
    Ok(Reply::Inject(seek.then(move |_, moved| Outcome::Return(moved.and(Ok(count))))))
}

pub fn getcwd(call: &Call, buffer: Address, size: usize) -> Result<Reply> {
    let cwd = call.task.fs().cwd.clone();
    let mut path = call.vfs().path_of(&cwd);
    path.bytes.push(0);
    match path.bytes.len() {
        _ if path.deleted => Err(Errno::ENOENT),
        4097.. => Err(Errno::ENAMETOOLONG),
        length if length > size => Err(Errno::ERANGE),
        length => call.memory().write_bytes(buffer, &path.bytes).map(|()| Reply::count(length)),
    }
}

pub fn chdir(call: &Call, path: GuestPath) -> Result<Reply> {
    enter(call, call.lookup(Fd::CWD, path, AtFlags::empty())?)
}

pub fn fchdir(call: &Call, fd: Fd) -> Result<Reply> {
    enter(call, call.descriptor(fd)?.tree_node().ok_or(Errno::ENOTDIR)?.clone())
}

fn enter(call: &Call, directory: Node) -> Result<Reply> {
    if directory.kind() != Kind::Directory {
        return Err(Errno::ENOTDIR);
    }
    call.vfs().access(&call.caller(), &directory, AccessFlags::X_OK)?;
    call.task.fs().cwd = directory;
    Ok(Reply::OK)
}

pub fn umask(call: &Call, mask: Mode) -> Result<Reply> {
    Ok(Reply::Value(std::mem::replace(&mut call.task.fs().umask, mask.0 & 0o777).into()))
}
