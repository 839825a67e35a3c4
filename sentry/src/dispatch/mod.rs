//! Takes the guest's calls and the tracer's events, and brings each to the module that handles it.

mod abort;
mod dispatcher;
mod lifecycle;
mod placement;
mod pool;
mod reporter;
mod restarts;
pub mod socket_errors;
mod strace;
mod watchdog;

pub use abort::{Abort, FAILED};
pub use dispatcher::Dispatcher;
pub use lifecycle::TracerHooks;
pub use placement::Placement;
pub use reporter::Reporter;
