//! Calls that the sentry has a guest thread make in place of its own.

use nix::Result;
use syscalls::Sysno;

use crate::abi::numbers::register;
use crate::abi::{Fd, Syscall};

type Continuation<T> = Box<dyn FnOnce(&T, Result<i64>) -> Outcome<T> + Send>;

/// A call to run in the guest's own thread, for what only that thread can do.
///
/// It goes through the filter like any other, so it gains the guest nothing. It costs three
/// ptrace stops.
pub struct InjectedCall<T> {
    pub syscall: Syscall,
    /// Signals are blocked until the last call of a chain has ended.
    pub masks_signals: bool,
    /// What the guest's own call returns if this one never runs, where earlier ones did a part.
    pub partial_result: Option<i64>,
    /// Runs on the tracer's thread, so it must be quick.
    pub then: Continuation<T>,
}

/// What follows an injected call.
pub enum Outcome<T> {
    /// The guest's own call ends with this.
    Return(Result<i64>),
    /// The guest's own call arrives anew.
    Again,
    /// Another call runs first.
    Inject(InjectedCall<T>),
}

impl<T> InjectedCall<T> {
    /// A call that does not sleep. Its result is the guest's, unless [`Self::then`] says otherwise.
    pub fn new<const N: usize>(name: Sysno, args: [u64; N]) -> Self {
        Self::of(Syscall::new(name, args), true)
    }

    pub fn of(syscall: Syscall, masks_signals: bool) -> Self {
        let then = Box::new(|_: &T, result| Outcome::Return(result));
        Self { syscall, masks_signals, partial_result: None, then }
    }

    /// A call that may sleep. If a signal comes first or interrupts it, the continuation is dropped
    /// and the guest's own call restarts or fails with EINTR, as the injected one would have.
    pub fn blocking<const N: usize>(name: Sysno, args: [u64; N]) -> Self {
        Self::of(Syscall::new(name, args), false)
    }

    /// Closes a descriptor that was lent to the task, and ends the guest's call with `result`.
    pub fn close_then_return(fd: Fd, result: Result<i64>) -> Self {
        Self::new(Sysno::close, [register(fd.0)]).then(move |_, _| Outcome::Return(result))
    }

    pub fn then(self, then: impl FnOnce(&T, Result<i64>) -> Outcome<T> + Send + 'static) -> Self {
        Self { then: Box::new(then), ..self }
    }
}

/// What a worker asks the tracer to do with a task's call.
pub(super) enum Injection<T> {
    /// Sleep in an endless `ppoll` until woken, signalled or `until`, and then call again.
    Park {
        until: Option<std::time::Instant>,
    },
    Call(InjectedCall<T>),
}
