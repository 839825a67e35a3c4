//! Calls that make or receive descriptors.

use std::ffi::CStr;
use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::Result;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::unistd::Pid;

/// Reads from a unix socket, with up to four descriptors that came with those bytes.
pub fn receive_with_descriptors(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
) -> Result<(usize, Vec<OwnedFd>)> {
    let mut space = nix::cmsg_space!([RawFd; 4]);
    let mut data = [IoSliceMut::new(buffer)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut space), flags)?;
    let mut descriptors = Vec::new();
    // With the descriptor table full, the message arrives without them; its reader must cope.
    for control in message.cmsgs().into_iter().flatten() {
        if let ControlMessageOwned::ScmRights(numbers) = control {
            // SAFETY: the kernel just made these descriptors, and nothing else knows them.
            descriptors.extend(numbers.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    Ok((message.bytes, descriptors))
}

/// Takes ownership of what a descriptor-making syscall returned.
///
/// # Safety
/// `result` must be -1, or a descriptor that nothing else owns.
pub(super) unsafe fn own(result: libc::c_long) -> Result<OwnedFd> {
    let number = RawFd::try_from(Errno::result(result)?).map_err(|_| Errno::EBADF)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

/// `memfd_create`, closed on exec.
pub fn memfd(name: &CStr, flags: u32) -> Result<OwnedFd> {
    // SAFETY: the name is a C string, and the call makes a new descriptor.
    unsafe { own(libc::syscall(libc::SYS_memfd_create, name.as_ptr(), flags | libc::MFD_CLOEXEC)) }
}

/// `F_SETSIG`.
pub fn set_io_signal(file: BorrowedFd<'_>, signal: u8) -> Result<()> {
    // SAFETY: this command takes an integer.
    Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), crate::abi::F_SETSIG, i32::from(signal)) })
        .map(drop)
}

/// `pidfd_open`.
pub fn pidfd_open(pid: Pid, flags: u32) -> Result<OwnedFd> {
    // SAFETY: the call takes no pointer and makes a new descriptor.
    unsafe { own(libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), flags)) }
}

/// A copy of another process's descriptor. Docker's default profile refuses it.
pub fn pidfd_getfd(process: BorrowedFd<'_>, number: RawFd) -> Result<OwnedFd> {
    // SAFETY: the call takes no pointer and makes a new descriptor.
    unsafe { own(libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), number, 0)) }
}

/// Whether two descriptors share one open file. Docker's default profile refuses it.
pub fn same_description(one: (Pid, RawFd), other: (Pid, RawFd)) -> Result<bool> {
    const KCMP_FILE: libc::c_long = 0;
    let (first, second) = (libc::c_long::from(one.1), libc::c_long::from(other.1));
    // SAFETY: the call takes no pointer.
    let order = unsafe {
        libc::syscall(libc::SYS_kcmp, one.0.as_raw(), other.0.as_raw(), KCMP_FILE, first, second)
    };
    Ok(Errno::result(order)? == 0)
}

/// The slave of a pseudo-terminal, opened through its master and so never another's.
pub fn terminal_slave(master: BorrowedFd<'_>, flags: i32) -> Result<OwnedFd> {
    let flags = flags | libc::O_CLOEXEC | libc::O_NOCTTY;
    // SAFETY: TIOCGPTPEER takes an integer and makes a new descriptor.
    unsafe { own(libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags).into()) }
}

/// Closes every descriptor above 2. For the start of a process, before anything owns one.
pub fn close_inherited_descriptors() {
    // SAFETY: the call takes no pointer, and the caller has no descriptor in use above 2.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// `fstatfs`, as the kernel's own structure.
pub fn statfs(file: BorrowedFd<'_>) -> Result<libc::statfs64> {
    let mut statfs = std::mem::MaybeUninit::uninit();
    // SAFETY: the call fills the structure when it succeeds.
    unsafe {
        Errno::result(libc::fstatfs64(file.as_raw_fd(), statfs.as_mut_ptr()))?;
        Ok(statfs.assume_init())
    }
}

/// Whether the kernel says that `file`, open for reading, is the only open file of its inode.
///
/// It asks by taking a write lease and giving it back, which needs the file's owner.
pub fn is_only_open_file(file: BorrowedFd<'_>) -> bool {
    // SAFETY: F_SETLEASE takes an integer.
    let set_lease = |kind: i32| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) };
    set_lease(libc::F_WRLCK) == 0 && set_lease(libc::F_UNLCK) == 0
}
