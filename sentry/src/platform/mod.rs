//! Interception: the seccomp listener, and the one thread that holds every task with ptrace.
//!
//! It knows no file, socket or syscall table. The layers above drive it through [`Platform`], and
//! it reaches them only through the traits in `hooks`.

mod handle;
mod hooks;
mod injection;
mod listener;
mod rendezvous;
mod tracee;
mod tracer;

pub use handle::TracerHandle;
pub use hooks::{CallHooks, Entry, Lifecycle, Repair, Thread};
pub use injection::{InjectedCall, Outcome};
pub use listener::{Listener, Notification};
pub use tracer::Tracer;

/// What any thread may use to receive, answer and steer the calls of tasks of type `T`.
pub struct Platform<T> {
    pub listener: Listener,
    pub tracer: TracerHandle<T>,
}
pub use tracee::REFRESH_CALL;
