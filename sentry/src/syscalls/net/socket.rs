//! What every socket call starts from: the socket behind a descriptor, and how to wait on it.

use std::time::Instant;

use netstack::{Description, Handled, Peer, SocketId, StackGuard, Waiter};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use crate::abi::Fd;
use crate::syscalls::call::Call;
use crate::task::Reply;

/// The socket behind one of the caller's descriptors.
pub struct Socket<'a> {
    pub call: &'a Call<'a>,
    pub fd: Fd,
    pub id: SocketId,
    pub description: Description,
    /// The stack addresses each of its messages.
    pub is_routed: bool,
    /// Set if this call has waited before.
    deadline: Option<Deadline>,
}

/// When a call that has begun to wait gives up.
#[derive(Clone, Copy)]
struct Deadline(Option<Instant>);

impl<'a> Socket<'a> {
    pub fn of(call: &'a Call<'a>, fd: Fd) -> Result<Self> {
        let stat = call.task.stat_descriptor(fd)?;
        if stat.mode & libc::S_IFMT != libc::S_IFSOCK {
            return Err(Errno::ENOTSOCK);
        }
        let deadline = call.take_progress();
        let (id, stack) = (SocketId(stat.ino), call.services.network.lock()?);
        Ok(Self {
            call,
            fd,
            id,
            description: stack.describe(id)?,
            is_routed: stack.is_routed(id),
            deadline,
        })
    }

    pub fn stack(&self) -> Result<StackGuard<'static>> {
        self.call.services.network.lock()
    }

    /// Made before the stack is locked, so that no lock of the tracer's is taken under that one.
    pub fn waiter(&self) -> Waiter {
        Waiter { thread: self.call.task.tid.as_raw(), waker: self.call.waker() }
    }

    pub fn is_nonblocking(&self) -> Result<bool> {
        Ok(self.call.task.descriptor_flags(self.fd)?.contains(OFlag::O_NONBLOCK))
    }

    /// Waits for the waiter that was left with the stack, as long as the option `timeout` lets.
    /// Fails with `error` after that, or at once if the call may not wait.
    pub fn wait(&self, flags: i32, timeout: i32, error: Errno) -> Result<Reply> {
        if flags & libc::MSG_DONTWAIT != 0 || self.is_nonblocking()? {
            return Err(error);
        }
        let Deadline(until) = match self.deadline {
            Some(deadline) => deadline,
            None => {
                let timeout = self.stack()?.timeout(self.id, timeout);
                Deadline(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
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
pub fn peer(call: &Call) -> Peer {
    Peer {
        pid: call.task.process.pid.as_raw(),
        uid: call.identity.user.effective,
        gid: call.identity.group.effective,
        groups: call.identity.files.groups.clone(),
    }
}

/// The flags that `socket`, `socketpair` and `accept4` take.
#[derive(Clone, Copy)]
pub struct OpenFlags {
    pub nonblocking: bool,
    pub close_on_exec: bool,
}

impl OpenFlags {
    pub fn decode(bits: i32) -> Result<Self> {
        if bits & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) != 0 {
            return Err(Errno::EINVAL);
        }
        Ok(Self {
            nonblocking: bits & libc::SOCK_NONBLOCK != 0,
            close_on_exec: bits & libc::SOCK_CLOEXEC != 0,
        })
    }
}
