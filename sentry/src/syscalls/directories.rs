//! Listing directories, and the state that CLONE_FS shares: working directory and umask.

use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, Whence, lseek};
use syscalls::Sysno;
use vfs::{Kind, Node};

use super::call::Call;
use crate::abi::dirents::{self, Form};
use crate::abi::numbers::register;
use crate::abi::{Address, AtFlags, Fd, GuestPath, Mode};
use crate::answers::layout::LISTING_END;
use crate::fd;
use crate::task::{InjectedCall, Outcome, Reply};

/// The most that one call returns, however large the guest's buffer.
const MAX_LISTING_BYTES: usize = 1 << 20;

pub fn getdents64(call: &Call, fd: Fd, buffer: Address, size: u32) -> Result<Reply> {
    list(call, fd, buffer, size, Form::New)
}

pub fn getdents(call: &Call, fd: Fd, buffer: Address, size: u32) -> Result<Reply> {
    list(call, fd, buffer, size, Form::Old)
}

fn list(call: &Call, fd: Fd, buffer: Address, size: u32, form: Form) -> Result<Reply> {
    let descriptor = call.descriptor(fd)?.opened()?;
    let directory = descriptor.directory().ok_or(Errno::ENOTDIR)?;
    let mut listing = directory.listing.lock();
    // The position is the real file's offset.
    let copy = directory.copy().or_else(|| call.files().borrow(call.task, fd).map(Arc::new));
    let position = match &copy {
        Some(copy) => lseek(copy, 0, Whence::SeekCur)?.cast_unsigned(),
        None => call.task.descriptor_info(fd)?.number("pos", 10).unwrap_or(0),
    };
    let start = position % LISTING_END;
    let entries = match &mut *listing {
        _ if start == 0 && position > 0 => return Ok(Reply::OK),
        Some(entries) if start > 0 => entries,
        other => {
            if call.publisher().is_some() {
                fd::expect_listings(call.task);
            }
            other.insert(call.files().list(call, directory)?)
        }
    };
    let room = (size as usize).min(MAX_LISTING_BYTES);
    let (bytes, next) = dirents::encode(entries, start, LISTING_END, room, form);
    if next == start {
        return if start >= entries.len() as u64 { Ok(Reply::OK) } else { Err(Errno::EINVAL) };
    }
    call.memory().write_bytes(buffer, &bytes)?;
    let count = (bytes.len() as u64).cast_signed();
    let Some(copy) = copy else {
        let seek =
            InjectedCall::new(Sysno::lseek, [register(fd.0), next, register(libc::SEEK_SET)]);
        return Ok(Reply::Inject(seek.then(move |_, moved| Outcome::Return(moved.and(Ok(count))))));
    };
    // By a distance, which shows whether another thread has taken the listing by the shortcut.
    let distance = (next - start).cast_signed();
    if lseek(&copy, distance, Whence::SeekCur)?.cast_unsigned() == position - start + next {
        return Ok(Reply::Value(count));
    }
    _ = lseek(&copy, -distance, Whence::SeekCur);
    Ok(call.restart())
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
    call.services.answers.change_folder(call.task, directory);
    Ok(Reply::OK)
}

pub fn umask(call: &Call, mask: Mode) -> Result<Reply> {
    Ok(Reply::Value(std::mem::replace(&mut call.task.fs().umask, mask.0 & 0o777).into()))
}
