//! The ioctls of a seccomp listener.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nix::Result;
use nix::errno::Errno;

const RECEIVE: libc::Ioctl = libc::_IOWR::<libc::seccomp_notif>(b'!' as u32, 0);
const SEND: libc::Ioctl = libc::_IOWR::<libc::seccomp_notif_resp>(b'!' as u32, 1);
const ADD_DESCRIPTOR: libc::Ioctl = libc::_IOW::<libc::seccomp_notif_addfd>(b'!' as u32, 3);
const SET_FLAGS: libc::Ioctl = libc::_IOW::<u64>(b'!' as u32, 4);
/// The requests that are made of the listener while it serves.
pub const LISTENER_REQUESTS: [libc::Ioctl; 4] = [RECEIVE, SEND, ADD_DESCRIPTOR, SET_FLAGS];

pub fn set_flags(listener: BorrowedFd<'_>, flags: u64) -> Result<()> {
    // SAFETY: this request takes an integer.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), SET_FLAGS, flags) }).map(drop)
}

pub fn receive(listener: BorrowedFd<'_>) -> Result<libc::seccomp_notif> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut raw = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    // SAFETY: this request fills a `seccomp_notif`.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), RECEIVE, &raw mut raw) })?;
    Ok(raw)
}

/// Fails only if the task was killed, which the tracer then learns.
pub fn send(listener: BorrowedFd<'_>, response: libc::seccomp_notif_resp) {
    // SAFETY: this request reads a `seccomp_notif_resp`.
    unsafe { libc::ioctl(listener.as_raw_fd(), SEND, &raw const response) };
}

pub fn add_descriptor(
    listener: BorrowedFd<'_>,
    request: libc::seccomp_notif_addfd,
) -> Result<RawFd> {
    // SAFETY: this request reads a `seccomp_notif_addfd`.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), ADD_DESCRIPTOR, &raw const request) })
}
