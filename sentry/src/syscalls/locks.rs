//! `flock`, and the lock commands of `fcntl`.

use std::time::{Duration, Instant};

use nix::Result;
use nix::errno::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::call::Call;
use crate::abi::{Fd, Pointer};
use crate::fd::{Access, Descriptor, Family, LockRequest, LockWait, Range};
use crate::task::Reply;

/// An unlock wakes those who wait, but a close does not. So they also look again, ever less often.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(1);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(50);

const READ_LOCK: i16 = 0;
const WRITE_LOCK: i16 = 1;
const UNLOCK: i16 = 2;

#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct RawLock {
    kind: i16,
    whence: i16,
    padding: u32,
    start: i64,
    length: i64,
    pid: i32,
    end_padding: u32,
}

struct Waiting {
    pause: Duration,
    _wait: Option<LockWait>,
}

pub fn flock(call: &Call, fd: Fd, operation: i32) -> Result<Reply> {
    let access = match operation & !libc::LOCK_NB {
        libc::LOCK_SH => Some(Access::Shared),
        libc::LOCK_EX => Some(Access::Exclusive),
        libc::LOCK_UN => None,
        _ => return Err(Errno::EINVAL),
    };
    let request = LockRequest { family: Family::Flock, range: Range::WHOLE, access };
    take(call, &call.descriptor(fd)?.opened()?, request, operation & libc::LOCK_NB == 0)
}

pub fn set(
    call: &Call,
    fd: Fd,
    family: Family,
    lock: Pointer<RawLock>,
    wait: bool,
) -> Result<Reply> {
    let descriptor = call.descriptor(fd)?.opened()?;
    let request = decode(call, &descriptor, family, call.memory().read(lock)?)?;
    let permitted = |access| {
        let (readable, writable) = crate::host::rights(descriptor.flags(call.task)?);
        Ok(if access == Access::Shared { readable } else { writable })
    };
    match request.access.map_or(Ok::<_, Errno>(true), permitted)? {
        true => take(call, &descriptor, request, wait),
        false => Err(Errno::EBADF),
    }
}

pub fn test(call: &Call, fd: Fd, family: Family, lock: Pointer<RawLock>) -> Result<Reply> {
    let (descriptor, asked) = (call.descriptor(fd)?.opened()?, call.memory().read(lock)?);
    let request = decode(call, &descriptor, family, asked)?;
    request.access.ok_or(Errno::EINVAL)?;
    if !call.services.locks.prepare(call, &descriptor, family)? {
        return Ok(call.restart());
    }
    let answer = match call.services.locks.test(call, &descriptor, request)? {
        None => RawLock { kind: UNLOCK, ..asked },
        Some(found) => RawLock {
            kind: if found.access == Access::Shared { READ_LOCK } else { WRITE_LOCK },
            start: found.range.first,
            length: found.range.last.checked_add(1).map_or(0, |end| end - found.range.first),
            pid: found.process.map_or(-1, |pid| pid.as_raw()),
            ..RawLock::default()
        },
    };
    call.memory().write(lock, &answer)?;
    Ok(Reply::OK)
}

fn take(call: &Call, descriptor: &Descriptor, request: LockRequest, wait: bool) -> Result<Reply> {
    let pause = call
        .take_progress::<Waiting>()
        .map_or(FIRST_RETRY_DELAY, |last| MAX_RETRY_DELAY.min(last.pause * 2));
    let locks = call.services.locks;
    if !locks.prepare(call, descriptor, request.family)? {
        return Ok(call.restart());
    }
    let Some(conflict) = locks.take(call, descriptor, request)? else { return Ok(Reply::OK) };
    if !wait {
        return Err(Errno::EAGAIN);
    }
    let holder = conflict.process.filter(|_| request.family == Family::Posix);
    let _wait = holder.map(|holder| locks.note_wait(call.task.process.pid, holder)).transpose()?;
    call.keep_progress(Waiting { pause, _wait });
    Ok(Reply::Park { until: Some(Instant::now() + pause) })
}

fn decode(
    call: &Call,
    descriptor: &Descriptor,
    family: Family,
    raw: RawLock,
) -> Result<LockRequest> {
    let origin = match raw.whence.into() {
        libc::SEEK_SET => 0,
        libc::SEEK_CUR => call.task.descriptor_info(descriptor.fd)?.number("pos", 10).unwrap_or(0),
        libc::SEEK_END => descriptor.real.size,
        _ => return Err(Errno::EINVAL),
    };
    let start = raw.start.checked_add(origin.cast_signed()).ok_or(Errno::EOVERFLOW)?;
    let range = match raw.length {
        _ if start < 0 => return Err(Errno::EINVAL),
        0 => Range { first: start, last: i64::MAX },
        1.. => {
            Range { first: start, last: start.checked_add(raw.length - 1).ok_or(Errno::EOVERFLOW)? }
        }
        _ => Range { first: start + raw.length, last: start - 1 },
    };
    let access = match raw.kind {
        _ if range.first < 0 || family == Family::Description && raw.pid != 0 => {
            return Err(Errno::EINVAL);
        }
        READ_LOCK => Some(Access::Shared),
        WRITE_LOCK => Some(Access::Exclusive),
        UNLOCK => None,
        _ => return Err(Errno::EINVAL),
    };
    Ok(LockRequest { family, range, access })
}
