//! Interception: the seccomp listener, and the one thread that holds every task with ptrace.
//!
//! It knows no file, socket or syscall table. The layers above drive it through [`Platform`], and
//! it reaches them only through the traits in `hooks`.

mod answering;
mod deferral;
mod handle;
mod hooks;
mod injection;
mod listener;
mod rendezvous;
mod stop;
mod tracee;
mod tracer;
mod waits;

pub use answering::Platform;
pub use handle::TracerHandle;
pub use hooks::{CallHooks, Entry, Lifecycle, Repair, Thread};
pub use injection::{InjectedCall, Outcome};
pub use listener::{Listener, Notification};
pub use tracee::REFRESH_CALL;
pub use tracer::Tracer;
