//! The socket calls, served by `netstack`.
//!
//! Every socket that a guest can hold is an end of a unix stream or sequenced pair, from which no
//! address can be reached. That is why a call on one is safe to continue in the kernel whatever
//! the guest does to its memory and descriptors meanwhile.

mod accept;
mod addresses;
mod interfaces;
mod message;
mod options;
mod receive;
mod send;
mod sockets;

use std::time::Instant;

use netstack::{Description, Handled, Peer, SocketId, StackGuard, Waiter};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

pub use accept::{accept, accept4};
pub use addresses::{getpeername, getsockname};
pub use interfaces::interface_ioctl;
pub use options::{getsockopt, setsockopt};
pub use receive::{recvfrom, recvmmsg, recvmsg};
pub use send::{sendmmsg, sendmsg, sendto};
pub use sockets::{bind, connect, listen, shutdown, socket, socketpair};

use crate::call::{Call, Fd, Reply};

/// The socket behind one of the caller's descriptors.
struct Socket<'a> {
    call: &'a Call<'a>,
    fd: Fd,
    id: SocketId,
    description: Description,
    /// The stack addresses each of its messages.
    is_routed: bool,
    /// Set if this call has waited before.
    deadline: Option<Deadline>,
}

/// When a call that has begun to wait gives up.
#[derive(Clone, Copy)]
struct Deadline(Option<Instant>);

impl<'a> Socket<'a> {
    fn of(call: &'a Call<'a>, fd: Fd) -> Result<Self> {
        let stat = call.task.stat_descriptor(fd)?;
        if stat.mode & libc::S_IFMT != libc::S_IFSOCK {
            return Err(Errno::ENOTSOCK);
        }
        let deadline = call.take_progress();
        let (id, stack) = (SocketId(stat.ino), call.sandbox.network.lock()?);
        Ok(Self {
            call,
            fd,
            id,
            description: stack.describe(id)?,
            is_routed: stack.is_routed(id),
            deadline,
        })
    }

    fn stack(&self) -> Result<StackGuard<'static>> {
        self.call.sandbox.network.lock()
    }

    /// Made before the stack is locked, so that no lock of the tracer's is taken under that one.
    fn waiter(&self) -> Waiter {
        Waiter { thread: self.call.task.tid.as_raw(), waker: self.call.waker() }
    }

    fn is_nonblocking(&self) -> Result<bool> {
        Ok(self.call.task.descriptor_flags(self.fd)?.contains(OFlag::O_NONBLOCK))
    }

    /// Waits for the waiter that was left with the stack, as long as the option `timeout` lets.
    /// Fails with `error` after that, or at once if the call may not wait.
    fn wait(&self, flags: i32, timeout: i32, error: Errno) -> Result<Reply> {
        if flags & libc::MSG_DONTWAIT != 0 || self.is_nonblocking()? {
            return Err(error);
        }
        let Deadline(until) = match self.deadline {
            Some(deadline) => deadline,
            None => {
                let patience = self.stack()?.timeout(self.id, timeout);
                Deadline(patience.and_then(|patience| Instant::now().checked_add(patience)))
            }
        };
        if until.is_some_and(|until| until <= Instant::now()) {
            return Err(if error == Errno::EALREADY { Errno::EINPROGRESS } else { error });
        }
        self.call.keep_progress(Deadline(until));
        Ok(Reply::Park { until })
    }
}

impl From<Handled> for Reply {
    fn from(handled: Handled) -> Self {
        match handled {
            Handled::Here => Self::OK,
            Handled::ByKernel => Self::Continue,
        }
    }
}

/// The caller, as the other end of a unix socket will see it.
fn peer(call: &Call) -> Peer {
    Peer {
        pid: call.task.process.pid.as_raw(),
        uid: call.identity.user.effective,
        gid: call.identity.group.effective,
        groups: call.identity.files.groups.clone(),
    }
}

/// The flags that `socket`, `socketpair` and `accept4` take.
#[derive(Clone, Copy)]
struct OpenFlags {
    nonblocking: bool,
    close_on_exec: bool,
}

impl OpenFlags {
    fn decode(bits: i32) -> Result<Self> {
        if bits & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) != 0 {
            return Err(Errno::EINVAL);
        }
        Ok(Self {
            nonblocking: bits & libc::SOCK_NONBLOCK != 0,
            close_on_exec: bits & libc::SOCK_CLOEXEC != 0,
        })
    }
}

/// Whether the call is one that a handler here had the task make, and so is meant for the kernel.
fn is_diverted(call: &Call) -> bool {
    call.task.flow().diverted
}
