//! Changing a file's mode, owner, times and size.

use nix::Result;
use nix::errno::Errno;
use nix::unistd::AccessFlags;
use vfs::{Kind, Node, SetTime, Time};

use super::call::Call;
use super::identity::optional_id;
use crate::abi::{AtFlags, Fd, GuestPath, Mode, Pointer};
use crate::fd::{Synthetic, copy_up};
use crate::host::{exchange_limit, send_signal};
use crate::protocol::FileUse;
use crate::task::Reply;

/// Two times, each as seconds and a fraction.
type TimePair = [[i64; 2]; 2];

pub fn chmod(call: &Call, path: GuestPath, mode: Mode) -> Result<Reply> {
    fchmodat(call, Fd::CWD, path, mode)
}

pub fn fchmod(call: &Call, fd: Fd, mode: Mode) -> Result<Reply> {
    set_mode(call, &call.opened_node(fd)?, mode)
}

pub fn fchmodat(call: &Call, dir: Fd, path: GuestPath, mode: Mode) -> Result<Reply> {
    fchmodat2(call, dir, path, mode, AtFlags::empty())
}

pub fn fchmodat2(
    call: &Call,
    dir: Fd,
    path: GuestPath,
    mode: Mode,
    flags: AtFlags,
) -> Result<Reply> {
    set_mode(call, &call.lookup(dir, path, flags.only(AtFlags::LOOKUP)?)?, mode)
}

fn set_mode(call: &Call, node: &Node, Mode(mode): Mode) -> Result<Reply> {
    match Synthetic::of(node).and_then(Synthetic::external) {
        Some(external) => external.set_mode(mode & 0o7777),
        None if node.kind() == Kind::Symlink => Err(Errno::EOPNOTSUPP),
        None => call.vfs().chmod(&call.caller(), node, mode & 0o7777),
    }?;
    call.audit().used(call, FileUse::Adjusted, node);
    Ok(Reply::OK)
}

pub fn chown(call: &Call, path: GuestPath, uid: u32, gid: u32) -> Result<Reply> {
    fchownat(call, Fd::CWD, path, uid, gid, AtFlags::empty())
}

pub fn lchown(call: &Call, path: GuestPath, uid: u32, gid: u32) -> Result<Reply> {
    fchownat(call, Fd::CWD, path, uid, gid, AtFlags::AT_SYMLINK_NOFOLLOW)
}

pub fn fchown(call: &Call, fd: Fd, uid: u32, gid: u32) -> Result<Reply> {
    set_owner(call, &call.opened_node(fd)?, uid, gid)
}

pub fn fchownat(
    call: &Call,
    dir: Fd,
    path: GuestPath,
    uid: u32,
    gid: u32,
    flags: AtFlags,
) -> Result<Reply> {
    set_owner(call, &call.lookup(dir, path, flags.only(AtFlags::LOOKUP)?)?, uid, gid)
}

fn set_owner(call: &Call, node: &Node, uid: u32, gid: u32) -> Result<Reply> {
    let (uid, gid) = (optional_id(uid), optional_id(gid));
    let is_so = |Synthetic { stat, .. }: &Synthetic| {
        uid.is_none_or(|uid| uid == stat.uid) && gid.is_none_or(|gid| gid == stat.gid)
    };
    // Nothing that the sentry supplies changes hands, but giving it to its owner is no change.
    if !Synthetic::of(node).is_some_and(is_so) {
        call.vfs().chown(&call.caller(), node, uid, gid)?;
        call.audit().used(call, FileUse::Adjusted, node);
    }
    Ok(Reply::OK)
}

pub fn utime(call: &Call, path: GuestPath, times: Pointer<[i64; 2]>) -> Result<Reply> {
    let times = call.memory().read_optional(times)?.map(|both| both.map(|seconds| [seconds, 0]));
    set_times(call, Fd::CWD, path, times, AtFlags::empty())
}

pub fn utimes(call: &Call, path: GuestPath, times: Pointer<TimePair>) -> Result<Reply> {
    futimesat(call, Fd::CWD, path, times)
}

pub fn futimesat(call: &Call, dir: Fd, path: GuestPath, times: Pointer<TimePair>) -> Result<Reply> {
    let times = call.memory().read_optional(times)?;
    if times.iter().flatten().any(|[_, micros]| !(0..1_000_000).contains(micros)) {
        return Err(Errno::EINVAL);
    }
    let times = times.map(|both| both.map(|[seconds, micros]| [seconds, micros * 1000]));
    set_times(call, dir, path, times, AtFlags::empty())
}

pub fn utimensat(
    call: &Call,
    dir: Fd,
    path: GuestPath,
    times: Pointer<TimePair>,
    flags: AtFlags,
) -> Result<Reply> {
    set_times(call, dir, path, call.memory().read_optional(times)?, flags)
}

fn set_times(
    call: &Call,
    dir: Fd,
    path: GuestPath,
    times: Option<TimePair>,
    flags: AtFlags,
) -> Result<Reply> {
    let [atime, mtime] = times.unwrap_or([[0, libc::UTIME_NOW]; 2]).map(|time| match time {
        [_, libc::UTIME_NOW] => Ok(SetTime::Now),
        [_, libc::UTIME_OMIT] => Ok(SetTime::Keep),
        [seconds, nanos] => {
            let nanos = u32::try_from(nanos).ok().filter(|&nanos| nanos < 1_000_000_000);
            nanos.map(|nanos| SetTime::To(Time { seconds, nanos })).ok_or(Errno::EINVAL)
        }
    });
    if matches!((atime, mtime), (Ok(SetTime::Keep), Ok(SetTime::Keep))) {
        return Ok(Reply::OK);
    }
    let node = match path.0.is_null() && dir != Fd::CWD {
        true => flags.only(AtFlags::empty()).and_then(|_| call.opened_node(dir)),
        false => call.lookup(dir, path, flags.only(AtFlags::LOOKUP)?),
    }?;
    let (atime, mtime) = (atime?, mtime?);
    // `touch /dev/null` asks for no more than the times that writing to it would leave.
    let touches_device =
        node.kind() == Kind::CharDevice && node.foreign().is_some() && times.is_none();
    if !touches_device {
        call.vfs().set_times(&call.caller(), &node, atime, mtime)?;
        call.audit().used(call, FileUse::Adjusted, &node);
    }
    Ok(Reply::OK)
}

pub fn truncate(call: &Call, path: GuestPath, size: i64) -> Result<Reply> {
    let size = u64::try_from(size).map_err(|_| Errno::EINVAL)?;
    let node = call.lookup(Fd::CWD, path, AtFlags::empty())?;
    check_size_limit(call, &node, size)?;
    call.vfs().truncate(&call.caller(), &node, size)?;
    call.audit().used(call, FileUse::Written, &node);
    copy_up::follow(call.files(), call, &node);
    Ok(Reply::OK)
}

/// As `inode_newsize_ok`, which a file that may not be truncated never reaches.
fn check_size_limit(call: &Call, node: &Node, size: u64) -> Result<()> {
    let [limit, _] = call.task.while_alive(|tid| exchange_limit(tid, libc::RLIMIT_FSIZE, None))?;
    if size > limit && node.kind() == Kind::File && size > call.vfs().stat(node)?.size {
        call.vfs().access(&call.caller(), node, AccessFlags::W_OK)?;
        call.task.while_alive(|tid| send_signal(tid, libc::SIGXFSZ))?;
        return Err(Errno::EFBIG);
    }
    Ok(())
}
