//! inotify.
//!
//! The guest's descriptor is a pipe of packets that the file tree writes events to, so it polls
//! natively. But a native read would give one event, and cut it to the buffer. So the descriptor and
//! its copies only ever have one of the few [`NUMBERS`] on which the filter stops reading and
//! copying, and the sentry answers for the whole queue.
//!
//! Each call that is continued here is safe to continue: on any other number the filter passes it.

use std::ops::RangeInclusive;
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use syscalls::Sysno;
use vfs::Watcher;

use super::call::Call;
use crate::abi::numbers::{low_i32, low_u32, register, to_usize};
use crate::abi::{Address, AtFlags, Fd, GuestPath, Pointer};
use crate::fd::OpenFile;
use crate::fd::limit::Lifted;
use crate::task::{InjectedCall, Outcome, Reply};

/// First the last that `select` can take, and then more than the 128 instances of Linux's default.
pub const NUMBERS: &[RangeInclusive<u32>] = &[1008..=1023, 65_280..=65_535];

pub fn inotify_init(call: &Call) -> Result<Reply> {
    inotify_init1(call, 0)
}

pub fn inotify_init1(call: &Call, flags: i32) -> Result<Reply> {
    if flags & !(libc::IN_CLOEXEC | libc::IN_NONBLOCK) != 0 {
        return Err(Errno::EINVAL);
    }
    if call.task.has_no_free_descriptor() {
        return Err(Errno::EMFILE);
    }
    let lifted = Lifted::new(call.task)?;
    let make = || call.vfs().watcher(flags & libc::IN_NONBLOCK != 0);
    let (watcher, file) = call.files().sweeping_on(Errno::EMFILE, make)?;
    let first = call.files().add(
        call,
        file,
        OpenFile::Object(Arc::new(watcher)),
        OFlag::from_bits_retain(flags),
    )?;
    let command = if flags & libc::IN_CLOEXEC == 0 { libc::F_DUPFD } else { libc::F_DUPFD_CLOEXEC };
    let copy = Copying { from: first, command, least: 0, is_move: true, _lifted: lifted };
    Ok(Reply::Inject(copy.try_among(NUMBERS)))
}

/// A descriptor that is being copied to one of the [`NUMBERS`], whatever the guest's own limit is.
struct Copying {
    from: Fd,
    /// `F_DUPFD` or `F_DUPFD_CLOEXEC`.
    command: i32,
    least: u32,
    /// The original is closed afterwards.
    is_move: bool,
    _lifted: Lifted,
}

impl Copying {
    /// There must be a range.
    fn try_among(self, ranges: &'static [RangeInclusive<u32>]) -> InjectedCall {
        let start = self.least.max(*ranges[0].start());
        let args = [register(self.from.0), register(self.command), start.into()];
        InjectedCall::new(Sysno::fcntl, args).then(move |_, copy| match copy {
            Ok(number) if !is_served(low_u32(number.cast_unsigned())) => {
                let close = InjectedCall::new(Sysno::close, [number.cast_unsigned()]);
                Outcome::Inject(close.then(move |_, _| match &ranges[1..] {
                    [] => self.end(Err(Errno::EMFILE)),
                    rest => Outcome::Inject(self.try_among(rest)),
                }))
            }
            // The user's own limit is below these numbers.
            Err(Errno::EINVAL) => self.end(Err(Errno::EMFILE)),
            result => self.end(result),
        })
    }

    fn end(self, result: Result<i64>) -> Outcome {
        match self.is_move {
            true => Outcome::Inject(InjectedCall::close_then_return(self.from, result)),
            false => Outcome::Return(result),
        }
    }
}

fn is_served(number: u32) -> bool {
    NUMBERS.iter().any(|range| range.contains(&number))
}

pub fn dup(call: &Call, fd: Fd) -> Result<Reply> {
    dupfd(call, fd, libc::F_DUPFD, 0)
}

/// `F_DUPFD` and `F_DUPFD_CLOEXEC`.
pub fn dupfd(call: &Call, from: Fd, command: i32, least: u32) -> Result<Reply> {
    if call.task.is_injected() || watcher(call, from).is_err() {
        return Ok(Reply::Continue);
    }
    let copy = Copying { from, command, least, is_move: false, _lifted: Lifted::new(call.task)? };
    Ok(Reply::Inject(copy.try_among(NUMBERS)))
}

/// Also `dup2`. EBADF is Linux's answer to a number that is out of range.
pub fn dup3(call: &Call, from: Fd, to: u32) -> Result<Reply> {
    if is_served(to) || watcher(call, from).is_err() {
        Ok(Reply::Continue)
    } else {
        Err(Errno::EBADF)
    }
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

/// Linux too goes on to a second buffer only if the events fill the first exactly.
pub fn readv(call: &Call, fd: Fd, vectors: Pointer<[u64; 2]>, count: usize) -> Result<Reply> {
    if count > to_usize(register(libc::UIO_MAXIOV)) || watcher(call, fd).is_err() {
        return Ok(Reply::Continue);
    }
    let vectors = call.memory().read_array(vectors, count)?;
    if vectors.iter().all(|&[_, room]| room == 0) {
        return Ok(Reply::OK);
    }
    let [buffer, room] = vectors[0];
    read(call, fd, Address(buffer), to_usize(room))
}

pub fn preadv2(
    call: &Call,
    fd: Fd,
    vectors: Pointer<[u64; 2]>,
    count: usize,
    offset: i64,
) -> Result<Reply> {
    if offset == -1 { readv(call, fd, vectors, count) } else { Ok(Reply::Continue) }
}

/// `FIONREAD`.
pub fn queued_bytes(call: &Call, fd: Fd, out: Pointer<i32>) -> Result<Reply> {
    let Ok(watcher) = watcher(call, fd) else { return Ok(Reply::Continue) };
    call.memory().write(out, &low_i32(watcher.queued_bytes()? as u64)).map(|()| Reply::OK)
}
