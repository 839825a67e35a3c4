//! The calls to the host kernel that carry data, and the only `unsafe` of this crate.
//!
//! Nothing here blocks or raises SIGPIPE, whatever flags the guest has set on a description.
#![allow(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::Result;
use nix::errno::Errno;
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, Shutdown};

const SENDING: MsgFlags = MsgFlags::MSG_DONTWAIT.union(MsgFlags::MSG_NOSIGNAL);

fn queue_length(fd: &OwnedFd, request: libc::Ioctl) -> Result<usize> {
    let mut length: libc::c_int = 0;
    // SAFETY: both requests that are passed here write one int.
    Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw mut length) })?;
    usize::try_from(length).map_err(|_| Errno::EIO)
}

/// The bytes that wait to be read.
pub(crate) fn unread(fd: &OwnedFd) -> Result<usize> {
    queue_length(fd, libc::FIONREAD)
}

/// The kernel memory charged for what a unix socket has sent and its peer has not read.
pub(crate) fn charged(fd: &OwnedFd) -> Result<usize> {
    queue_length(fd, libc::TIOCOUTQ)
}

pub(crate) fn send(fd: &OwnedFd, bytes: &[u8]) -> Result<usize> {
    socket::send(fd.as_raw_fd(), bytes, SENDING)
}

pub(crate) fn receive(fd: &OwnedFd, buffer: &mut [u8]) -> Result<usize> {
    socket::recv(fd.as_raw_fd(), buffer, MsgFlags::MSG_DONTWAIT)
}

pub(crate) fn peek(fd: &OwnedFd, buffer: &mut [u8]) -> Result<usize> {
    socket::recv(fd.as_raw_fd(), buffer, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_PEEK)
}

/// Reads one byte that is thrown away and then fills the buffer. Returns the bytes taken in all.
pub(crate) fn skip_and_receive(fd: &OwnedFd, buffer: &mut [u8]) -> Result<usize> {
    let mut skipped = [0];
    let mut parts = [IoSliceMut::new(&mut skipped), IoSliceMut::new(buffer)];
    Ok(socket::recvmsg::<()>(fd.as_raw_fd(), &mut parts, None, MsgFlags::MSG_DONTWAIT)?.bytes)
}

/// Shuts a direction down. That fails only where the connection has ended already.
pub(crate) fn shut_down(fd: &OwnedFd, how: Shutdown) {
    let _ = socket::shutdown(fd.as_raw_fd(), how);
}

pub(crate) fn send_datagram(fd: &OwnedFd, bytes: &[u8], files: &[OwnedFd]) -> Result<usize> {
    let files: Vec<RawFd> = files.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&files)];
    let control = if files.is_empty() { &[] } else { &rights[..] };
    socket::sendmsg::<()>(fd.as_raw_fd(), &[IoSlice::new(bytes)], control, SENDING, None)
}

/// Takes a packet and the descriptors sent with it, or gives `None` at the end of the stream.
///
/// The socket must have `SO_TIMESTAMP` set: only the stamp tells an empty packet from the end.
pub(crate) fn receive_datagram(
    fd: &OwnedFd,
    buffer: &mut [u8],
) -> Result<Option<(usize, Vec<OwnedFd>)>> {
    let mut control = nix::cmsg_space!(libc::timeval, [RawFd; 253]);
    let mut parts = [IoSliceMut::new(buffer)];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = socket::recvmsg::<()>(fd.as_raw_fd(), &mut parts, Some(&mut control), flags)?;
    let mut stamped = false;
    let mut files = Vec::new();
    for item in message.cmsgs()? {
        stamped = true;
        if let ControlMessageOwned::ScmRights(numbers) = item {
            // SAFETY: the kernel has just installed these descriptors, and nothing else knows them.
            files.extend(numbers.into_iter().map(|number| unsafe { OwnedFd::from_raw_fd(number) }));
        }
    }
    Ok(stamped.then_some((message.bytes, files)))
}
