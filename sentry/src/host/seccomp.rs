//! The ioctls of a seccomp listener.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::Result;
use nix::errno::Errno;

use super::descriptors::own;

pub const SYNC_WAKE_UP: u64 = 1;

const RECEIVE: libc::Ioctl = libc::_IOWR::<libc::seccomp_notif>(b'!' as u32, 0);
const SEND: libc::Ioctl = libc::_IOWR::<libc::seccomp_notif_resp>(b'!' as u32, 1);
const IS_VALID: libc::Ioctl = libc::_IOW::<u64>(b'!' as u32, 2);
const ADD_DESCRIPTOR: libc::Ioctl = libc::_IOW::<libc::seccomp_notif_addfd>(b'!' as u32, 3);
const SET_FLAGS: libc::Ioctl = libc::_IOW::<u64>(b'!' as u32, 4);
/// The requests that are made of the listener while it serves.
pub const LISTENER_REQUESTS: [libc::Ioctl; 5] =
    [RECEIVE, SEND, IS_VALID, ADD_DESCRIPTOR, SET_FLAGS];

/// Whether the kernel knows these flags of a filter. It checks them before it reads the program.
pub fn knows_filter_flags(flags: libc::c_ulong) -> bool {
    let (mode, none) = (libc::SECCOMP_SET_MODE_FILTER, std::ptr::null::<libc::sock_fprog>());
    // SAFETY: without a program, the call only fails.
    let result = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, none) };
    Errno::result(result) == Err(Errno::EFAULT)
}

/// A listener to try requests on. Its filter allows everything, and its thread has ended.
pub fn spare_listener() -> Option<OwnedFd> {
    let install = || {
        let code = (libc::BPF_RET | libc::BPF_K).try_into().ok()?;
        let mut allow = libc::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
        let program = libc::sock_fprog { len: 1, filter: &raw mut allow };
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
        nix::sys::prctl::set_no_new_privs().ok()?;
        // SAFETY: the kernel reads the program and its one instruction, and makes a descriptor.
        unsafe { own(libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program)) }.ok()
    };
    std::thread::Builder::new().spawn(install).ok()?.join().ok()?
}

/// Whether the task of a notification still waits for its answer.
pub fn is_waiting(listener: BorrowedFd<'_>, id: u64) -> bool {
    // SAFETY: this request reads an id.
    unsafe { libc::ioctl(listener.as_raw_fd(), IS_VALID, &raw const id) == 0 }
}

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
