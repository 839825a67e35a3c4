//! inotify. The guest's descriptor is a packet socket that the file tree writes events to.

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::Watcher;

use super::call::Call;
use crate::abi::{AtFlags, Fd, GuestPath};
use crate::fd::OpenFile;
use crate::task::Reply;

pub fn inotify_init(call: &Call) -> Result<Reply> {
    inotify_init1(call, 0)
}

pub fn inotify_init1(call: &Call, flags: i32) -> Result<Reply> {
    if flags & !(libc::IN_CLOEXEC | libc::IN_NONBLOCK) != 0 {
        return Err(Errno::EINVAL);
    }
    let (watcher, file) = call.vfs().watcher(flags & libc::IN_NONBLOCK != 0)?;
    let flags = OFlag::from_bits_retain(flags);
    call.files().add(call, file, OpenFile::Watcher(watcher), flags).map(Reply::from)
}

pub fn inotify_add_watch(call: &Call, fd: Fd, path: GuestPath, mask: u32) -> Result<Reply> {
    let mut flags = AtFlags::empty();
    flags.set(AtFlags::AT_SYMLINK_NOFOLLOW, mask & libc::IN_DONT_FOLLOW != 0);
    with_watcher(call, fd, |watcher| {
        let wd = watcher.add(&call.caller(), &call.lookup(Fd::CWD, path, flags)?, mask)?;
        Ok(Reply::Value(wd.into()))
    })
}

pub fn inotify_rm_watch(call: &Call, fd: Fd, wd: i32) -> Result<Reply> {
    with_watcher(call, fd, |watcher| watcher.remove(wd).map(|()| Reply::OK))
}

fn with_watcher(
    call: &Call,
    fd: Fd,
    work: impl FnOnce(&Watcher) -> Result<Reply>,
) -> Result<Reply> {
    match call.descriptor(fd)?.opened()?.file.as_deref() {
        Some(OpenFile::Watcher(watcher)) => work(watcher),
        _ => Err(Errno::EINVAL),
    }
}
