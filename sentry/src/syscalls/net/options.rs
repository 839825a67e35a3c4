//! `setsockopt` and `getsockopt`.
//!
//! The level and the name are registers. Only the few that the stack leaves to the kernel are ever
//! continued, and those are harmless with any value.

use nix::Result;
use nix::errno::Errno;

use super::addresses::Out;
use super::socket::Socket;
use crate::abi::{Address, Fd, Pointer};
use crate::syscalls::call::Call;
use crate::task::Reply;

/// No option that is served has a longer value.
const MAX_VALUE: usize = 256;

pub fn setsockopt(
    call: &Call,
    fd: Fd,
    level: i32,
    name: i32,
    value: Address,
    length: i32,
) -> Result<Reply> {
    let socket = Socket::of(call, fd)?;
    let length = usize::try_from(length).map_err(|_| Errno::EINVAL)?;
    let value = call.memory().read_bytes(value, length.min(MAX_VALUE))?;
    socket.stack()?.set_option(socket.id, level, name, &value).map(Reply::from)
}

pub fn getsockopt(
    call: &Call,
    fd: Fd,
    level: i32,
    name: i32,
    value: Address,
    length: Pointer<i32>,
) -> Result<Reply> {
    let socket = Socket::of(call, fd)?;
    let out = Out::read(call.memory(), value, length)?;
    let Some(mut bytes) = socket.stack()?.option(socket.id, level, name)? else {
        return Ok(Reply::Continue);
    };
    if (level, name) == (libc::SOL_SOCKET, libc::SO_PEERGROUPS) && bytes.len() > out.room {
        return out.write(call.memory(), &bytes).and(Err(Errno::ERANGE));
    }
    bytes.truncate(out.room);
    out.write(call.memory(), &bytes).map(|()| Reply::OK)
}
