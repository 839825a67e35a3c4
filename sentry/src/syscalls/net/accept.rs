//! `accept`: first a token is read from the listener's descriptor, then a connection is taken.

use std::os::fd::AsRawFd;

use netstack::{Network, SocketId};
use nix::Result;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use syscalls::Sysno;

use super::addresses::Out;
use super::socket::{OpenFlags, Socket};
use crate::abi::numbers::register;
use crate::abi::{Address, Fd, Pointer};
use crate::syscalls::call::Call;
use crate::task::{InjectedCall, Outcome, Reply};

/// A token that the task has read. It goes back if a signal or death keeps the task from using it.
struct Token(Option<(&'static Network, SocketId)>);

impl Drop for Token {
    fn drop(&mut self) {
        if let Some((network, id)) = self.0
            && let Ok(mut stack) = network.lock()
        {
            stack.return_token(id);
        }
    }
}

pub fn accept(call: &Call, fd: Fd, address: Address, length: Pointer<i32>) -> Result<Reply> {
    accept4(call, fd, address, length, 0)
}

pub fn accept4(
    call: &Call,
    fd: Fd,
    address: Address,
    length: Pointer<i32>,
    flags: i32,
) -> Result<Reply> {
    let token = call.take_progress::<Token>();
    let flags = OpenFlags::decode(flags)?;
    let socket = Socket::of(call, fd)?;
    let is_waiting = socket.stack()?.has_token(socket.id)?;
    let out = Out::optional(call.memory(), address, length)?;
    let token = token.filter(|token| token.0.is_some_and(|(_, id)| id == socket.id));
    let Some(mut token) = token.or_else(|| is_waiting.then(|| borrow_token(&socket))?) else {
        return if !is_waiting && socket.is_nonblocking()? {
            Err(Errno::EAGAIN)
        } else {
            Ok(read_token(&socket))
        };
    };
    token.0 = None;
    let Some(accepted) = socket.stack()?.accept(socket.id, flags.nonblocking)? else {
        return Ok(read_token(&socket));
    };
    if let Some(out) = out {
        out.write(call.memory(), &accepted.remote.encode(socket.description.family))?;
    }
    match call.add_descriptor(&accepted.fd, flags.close_on_exec) {
        Ok(fd) => Ok(fd.into()),
        Err(errno) => {
            socket.stack()?.put_back(socket.id, accepted);
            Err(errno)
        }
    }
}

/// Reads a token through a copy of the descriptor, which saves an injected call.
fn borrow_token(socket: &Socket) -> Option<Token> {
    let copy = socket.call.files().borrow(socket.call.task, socket.fd)?;
    let is_same = nix::sys::stat::fstat(&copy).is_ok_and(|stat| stat.st_ino == socket.id.0);
    let was_read = is_same && recv(copy.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT) == Ok(1);
    was_read.then(|| Token(Some((socket.call.services.network, socket.id))))
}

/// Has the task read a token itself, so that blocking, timeouts and signals are the kernel's.
fn read_token(socket: &Socket) -> Reply {
    let call = socket.call;
    let (network, id) = (call.services.network, socket.id);
    let own = call.syscall();
    // The token is a zero, and so is the top byte of the argument count that it is read over.
    let buffer = call.task.process.image().stack + 7;
    let read = InjectedCall::blocking(Sysno::read, [register(socket.fd.0), buffer, 1]);
    Reply::Inject(read.then(move |task, result| match result {
        Ok(1) => {
            task.keep_progress(own, Token(Some((network, id))));
            Outcome::Again
        }
        // The listener was shut down.
        Ok(_) | Err(Errno::ECONNRESET) => Outcome::Return(Err(Errno::EINVAL)),
        Err(errno) => Outcome::Return(Err(errno)),
    }))
}
