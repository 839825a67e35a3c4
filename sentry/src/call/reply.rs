//! How a handler ends a call.

use std::sync::Arc;
use std::time::Instant;

use nix::Result;
use syscalls::Sysno;

use super::Fd;
use crate::abi::numbers::register;
use crate::host::{Notification, Syscall};
use crate::sandbox::Sandbox;
use crate::tasks::Task;

pub enum Reply {
    /// The call returns this.
    Value(i64),
    /// The kernel runs the call. Only a checked row may say so, and only if that is safe with any
    /// bytes in guest memory and any descriptor that the guest could swap in.
    Continue,
    /// As `Continue`, for a call that names this task: its id is not freed until the call has run.
    ContinueOn(Arc<Task>),
    /// The task sleeps, open to signals, until its [`super::Call::waker`] is woken or `until`.
    /// The call then arrives anew, perhaps early.
    Park { until: Option<Instant> },
    /// The task runs another call in place of this one.
    Divert(Diversion),
    /// The answer comes later, and until then only SIGKILL reaches the task.
    Later(fn(&'static Sandbox, Arc<Task>, Notification)),
}

impl Reply {
    pub const OK: Self = Self::Value(0);

    pub fn count(count: usize) -> Self {
        Self::Value((count as u64).cast_signed())
    }
}

impl From<Fd> for Reply {
    fn from(fd: Fd) -> Self {
        Self::Value(fd.0.into())
    }
}

type Continuation = Box<dyn FnOnce(&Task, Result<i64>) -> Outcome + Send>;

/// A call to run in the guest's own thread, for what only that thread can do.
///
/// It goes through the filter like any other, so it gains the guest nothing. It costs three
/// ptrace stops.
pub struct Diversion {
    pub syscall: Syscall,
    /// Signals are held back until the last diversion of a chain has ended.
    pub shielded: bool,
    /// What the guest's own call returns if this one never runs, where earlier ones did a part.
    pub so_far: Option<i64>,
    /// Runs on the tracer's thread, so it must be quick.
    pub then: Continuation,
}

/// What follows a diverted call.
pub enum Outcome {
    /// The guest's own call ends with this.
    Return(Result<i64>),
    /// The guest's own call arrives anew.
    Again,
    /// Another call runs first.
    Divert(Diversion),
}

impl Diversion {
    /// A call that does not sleep. Its result is the guest's, unless [`Self::then`] says otherwise.
    pub fn new<const N: usize>(name: Sysno, args: [u64; N]) -> Self {
        let then = Box::new(|_: &Task, result| Outcome::Return(result));
        Self { syscall: Syscall::new(name, args), shielded: true, so_far: None, then }
    }

    /// A call that may sleep. If a signal comes first or interrupts it, the continuation is dropped
    /// and the guest's own call restarts or fails with EINTR, as the diverted one would have.
    pub fn blocking<const N: usize>(name: Sysno, args: [u64; N]) -> Self {
        Self { shielded: false, ..Self::new(name, args) }
    }

    /// Closes a descriptor that was lent to the task, and ends the guest's call with `result`.
    pub fn close_then_return(fd: Fd, result: Result<i64>) -> Self {
        Self::new(Sysno::close, [register(fd.0)]).then(move |_, _| Outcome::Return(result))
    }

    pub fn then(self, then: impl FnOnce(&Task, Result<i64>) -> Outcome + Send + 'static) -> Self {
        Self { then: Box::new(then), ..self }
    }
}

/// A result as the kernel puts it in a register.
pub fn encode(result: Result<i64>) -> i64 {
    result.unwrap_or_else(|errno| -(errno as i64))
}
