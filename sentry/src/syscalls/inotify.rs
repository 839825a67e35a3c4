//! inotify.
//!
//! The guest's descriptor is a pipe of packets that the file tree writes events to, so it polls
//! natively, but a native read of it gives one event. It therefore gets one of the few [`NUMBERS`]
//! on which the filter stops `read` and `FIONREAD`, and the sentry answers those for the whole queue.

use std::ops::RangeInclusive;
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use syscalls::Sysno;
use vfs::Watcher;

use super::call::Call;
use crate::abi::numbers::{low_i32, register};
use crate::abi::{Address, AtFlags, Fd, GuestPath, Pointer};
use crate::fd::OpenFile;
use crate::task::{InjectedCall, Outcome, Reply};

/// The last that `select` can take, and that the usual limit of 1,024 allows.
pub const NUMBERS: RangeInclusive<u32> = 1008..=1023;
/// Room for 256 events in place of 16, for an instance whose reads the sentry will not see.
const LARGE_PIPE: u64 = 1 << 20;

pub fn inotify_init(call: &Call) -> Result<Reply> {
    inotify_init1(call, 0)
}

pub fn inotify_init1(call: &Call, flags: i32) -> Result<Reply> {
    if flags & !(libc::IN_CLOEXEC | libc::IN_NONBLOCK) != 0 {
        return Err(Errno::EINVAL);
    }
    let make = || call.vfs().watcher(flags & libc::IN_NONBLOCK != 0);
    let (watcher, file) = call.files().sweeping_on(Errno::EMFILE, make)?;
    let first = call.files().add(
        call,
        file,
        OpenFile::Object(Arc::new(watcher)),
        OFlag::from_bits_retain(flags),
    )?;
    let command = if flags & libc::IN_CLOEXEC == 0 { libc::F_DUPFD } else { libc::F_DUPFD_CLOEXEC };
    let args = [register(first.0), register(command), (*NUMBERS.start()).into()];
    Ok(Reply::Inject(InjectedCall::new(Sysno::fcntl, args).then(move |_, moved| match moved {
        Ok(_) => Outcome::Inject(InjectedCall::close_then_return(first, moved)),
        Err(_) => {
            let args = [register(first.0), register(libc::F_SETPIPE_SZ), LARGE_PIPE];
            let grow = InjectedCall::new(Sysno::fcntl, args);
            Outcome::Inject(grow.then(move |_, _| Outcome::Return(Ok(first.0.into()))))
        }
    })))
}

pub fn inotify_add_watch(call: &Call, fd: Fd, path: GuestPath, mask: u32) -> Result<Reply> {
    let mut flags = AtFlags::empty();
    flags.set(AtFlags::AT_SYMLINK_NOFOLLOW, mask & libc::IN_DONT_FOLLOW != 0);
    let wd = watcher(call, fd)?.add(&call.caller(), &call.lookup(Fd::CWD, path, flags)?, mask)?;
    Ok(Reply::Value(wd.into()))
}

pub fn inotify_rm_watch(call: &Call, fd: Fd, wd: i32) -> Result<Reply> {
    watcher(call, fd)?.remove(wd).map(|()| Reply::OK)
}

fn watcher(call: &Call, fd: Fd) -> Result<Arc<Watcher>> {
    call.descriptor(fd)?.opened()?.object().ok_or(Errno::EINVAL)
}

/// Safe to continue: on any other number the filter passes it.
pub fn read(call: &Call, fd: Fd, buffer: Address, room: usize) -> Result<Reply> {
    let Ok(watcher) = watcher(call, fd) else { return Ok(Reply::Continue) };
    let events = watcher.read(room, call.task.tid.as_raw(), call.waker())?;
    if !events.is_empty() {
        call.memory().write_bytes(buffer, &events).map(|()| Reply::count(events.len()))
    } else if call.task.descriptor_flags(fd)?.contains(OFlag::O_NONBLOCK) {
        Err(Errno::EAGAIN)
    } else {
        Ok(Reply::Park { until: None })
    }
}

/// `FIONREAD`. Safe to continue, as [`read`] is.
pub fn queued_bytes(call: &Call, fd: Fd, out: Pointer<i32>) -> Result<Reply> {
    let Ok(watcher) = watcher(call, fd) else { return Ok(Reply::Continue) };
    call.memory().write(out, &low_i32(watcher.queued_bytes()? as u64)).map(|()| Reply::OK)
}
