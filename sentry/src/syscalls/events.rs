//! Descriptors without a name, which the sentry makes and hands over.

use std::ffi::CString;

use nix::Result;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, TimerFd, TimerFlags};

use super::call::Call;
use crate::abi::GuestPath;
use crate::host;
use crate::task::Reply;

const MAX_MEMFD_NAME: usize = 249;

fn closes_on_exec(flags: i32) -> bool {
    flags & libc::O_CLOEXEC != 0
}

pub fn eventfd(call: &Call, count: u32) -> Result<Reply> {
    eventfd2(call, count, 0)
}

pub fn eventfd2(call: &Call, count: u32, flags: i32) -> Result<Reply> {
    let file =
        EventFd::from_value_and_flags(count, EfdFlags::from_bits(flags).ok_or(Errno::EINVAL)?)?;
    call.add_descriptor(file, closes_on_exec(flags)).map(Reply::from)
}

pub fn epoll_create(call: &Call, size: i32) -> Result<Reply> {
    if size > 0 { epoll_create1(call, 0) } else { Err(Errno::EINVAL) }
}

pub fn epoll_create1(call: &Call, flags: i32) -> Result<Reply> {
    let file = Epoll::new(EpollCreateFlags::from_bits(flags).ok_or(Errno::EINVAL)?)?;
    call.add_descriptor(file.0, closes_on_exec(flags)).map(Reply::from)
}

pub fn timerfd_create(call: &Call, clock: i32, flags: i32) -> Result<Reply> {
    let clock = match clock {
        libc::CLOCK_REALTIME => ClockId::CLOCK_REALTIME,
        libc::CLOCK_MONOTONIC => ClockId::CLOCK_MONOTONIC,
        libc::CLOCK_BOOTTIME => ClockId::CLOCK_BOOTTIME,
        libc::CLOCK_REALTIME_ALARM | libc::CLOCK_BOOTTIME_ALARM => return Err(Errno::EPERM),
        _ => return Err(Errno::EINVAL),
    };
    let file = TimerFd::new(clock, TimerFlags::from_bits(flags).ok_or(Errno::EINVAL)?)?;
    call.add_descriptor(file, closes_on_exec(flags)).map(Reply::from)
}

pub fn memfd_create(call: &Call, name: GuestPath, flags: u32) -> Result<Reply> {
    let known =
        libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING | libc::MFD_EXEC | libc::MFD_NOEXEC_SEAL;
    let name = call
        .memory()
        .read_string(name, MAX_MEMFD_NAME + 1)?
        .and_then(|name| CString::new(name).ok());
    let file = host::memfd(&name.filter(|_| flags & !known == 0).ok_or(Errno::EINVAL)?, flags)?;
    call.add_descriptor(file, flags & libc::MFD_CLOEXEC != 0).map(Reply::from)
}
